"""The OpenAPI description. It names the fields that the gateway reads; the vendors' docs have the rest."""

from jan_api import __version__
from jan_api.conversation import Json
from jan_api.dialects.chat import CHAT
from jan_api.dialects.messages import MESSAGES
from jan_api.dialects.ollama import OLLAMA, OLLAMA_GENERATE
from jan_api.dialects.ollama.shapes import STREAM_TYPE, THINK_LEVELS
from jan_api.dialects.responses import RESPONSES
from jan_api.gateway.endpoints import ENDPOINTS, Endpoint

# The description is public, so swagger/start.js puts the name of a real model in place of this.
_MODEL = "MODEL"
# For the routes that take no chat model: a regex that picks one. It is tried on each id, with " embedding"
# added for a model that is known to embed.
_RERANKER = "rerank|marco"
_MODEL_PATTERNS = {
    "/rerank": _RERANKER,
    **dict.fromkeys(("/embeddings", "/api/embed", "/api/embeddings"), f"^(?!.*({_RERANKER})).*embed"),
    **dict.fromkeys(("/audio/transcriptions", "/audio/translations"), "whisper|transcribe|parakeet"),
    "/fim/completions": "codestral-(latest|2[45])",
    "/audio/speech": r"\btts\b|kokoro",
    "/images/generations": r"\bimage\b|dall-e|\bflux|stable-diffusion|sdxl",
}
# For the routes that pass on more than JSON.
_ANSWER_TYPES = {
    **dict.fromkeys(("/audio/transcriptions", "/audio/translations"), ("application/json", "text/*")),
    "/audio/speech": ("audio/*", "application/octet-stream", "text/event-stream"),
    **dict.fromkeys(
        ("/images/generations", "/infill", "/completion"), ("application/json", "text/event-stream")
    ),
}
_STRING: Json = {"type": "string"}
_INTEGER: Json = {"type": "integer"}
_NUMBER: Json = {"type": "number"}
_BOOLEAN: Json = {"type": "boolean"}
_OBJECT: Json = {"type": "object"}


def _array(items: Json) -> Json:
    return {"type": "array", "items": items}


def _either(*choices: Json) -> Json:
    return {"anyOf": list(choices)}


def _shape(required: str, **properties: Json) -> Json:
    return {"type": "object", "required": required.split(), "properties": properties}


_CONTENT = _either(_STRING, _array(_shape("type", type=_STRING, text=_STRING)))
_TEXTS = _either(_STRING, _array(_STRING))
_COMMON: dict[str, Json] = {"model": _STRING, "stream": _BOOLEAN, "temperature": _NUMBER, "top_p": _NUMBER}
_LOOP: dict[str, Json] = {
    "max_turns": _INTEGER | {"description": "Tool loop: 1 to 20, default 8."},
    "assistant_id": _STRING | {"description": "Tool loop: one of Jan's assistants."},
}


def _messages(*roles: str) -> Json:
    return _array(_shape("role", role={"enum": list(roles)}, content=_CONTENT)) | {"minItems": 1}


_CHAT = (
    _COMMON
    | _LOOP
    | {
        "messages": _messages("system", "developer", "user", "assistant", "tool"),
        "tools": _array(
            _shape("function", type=_STRING, function=_shape("name", name=_STRING, parameters=_OBJECT))
        ),
        "tool_choice": _either({"enum": ["auto", "none", "required"]}, _OBJECT),
        "max_completion_tokens": _INTEGER,
        "stop": _TEXTS,
        "response_format": _OBJECT,
        "reasoning_effort": _STRING,
    }
)
_MESSAGES = (
    _COMMON
    | _LOOP
    | {
        "system": _CONTENT,
        "messages": _messages("user", "assistant", "system"),
        "tools": _array(_shape("name", name=_STRING, description=_STRING, input_schema=_OBJECT)),
        "tool_choice": _OBJECT,
        "max_tokens": _INTEGER,
        "stop_sequences": _array(_STRING),
        "thinking": _OBJECT,
        "output_config": _OBJECT,
    }
)
_RESPONSES = (
    _COMMON
    | _LOOP
    | {
        "instructions": _STRING,
        "input": _either(_STRING, _array(_OBJECT)),
        "tools": _array(_shape("type", type=_STRING, name=_STRING, parameters=_OBJECT)),
        "previous_response_id": _STRING,
        "store": _BOOLEAN | {"description": "Unless false, the response is kept in memory, for this key."},
        "max_output_tokens": _INTEGER,
        "reasoning": _OBJECT,
        "text": _OBJECT,
    }
)
_OLLAMA: dict[str, Json] = {
    "model": _STRING,
    "stream": _BOOLEAN | {"default": True},
    "format": _either({"enum": ["json"]}, _OBJECT),
    "think": _either(_BOOLEAN, {"enum": list(THINK_LEVELS)}),
    "options": _shape("", temperature=_NUMBER, num_predict=_INTEGER, stop=_array(_STRING)),
}
_OLLAMA_MESSAGE = _shape(
    "role", role={"enum": ["system", "user", "assistant", "tool"]}, content=_STRING, images=_array(_STRING)
)
_OLLAMA_PROMPT = dict.fromkeys(("prompt", "system", "suffix"), _STRING) | {
    "images": _array(_STRING),
    "raw": _BOOLEAN,
}
# Each dialect's required field, and all its fields.
_CONVERSATIONS = {
    CHAT: ("messages", _CHAT),
    MESSAGES: ("messages", _MESSAGES),
    RESPONSES: ("input", _RESPONSES),
    OLLAMA: ("messages", _OLLAMA | {"messages": _array(_OLLAMA_MESSAGE), "tools": _CHAT["tools"]}),
    OLLAMA_GENERATE: ("prompt", _OLLAMA | _OLLAMA_PROMPT),
}


def _get(tag: str, summary: str, media_type: str = "application/json", *, public: bool = False) -> Json:
    responses = {"200": {"description": "Success.", "content": {media_type: {}}}}
    failure = {"default": {"description": "An error, in the envelope of the route's dialect."}}
    operation: Json = {"tags": [tag], "summary": summary, "responses": responses | failure}
    return {"get": operation | {"security": []} if public else operation}


def _post(tag: str, summary: str, required: str, fields: dict[str, Json], **example: object) -> Json:
    operation = _get(tag, summary)["get"]
    if "stream" in fields:
        stream_type = STREAM_TYPE if tag == OLLAMA.vendor else "text/event-stream"
        operation["responses"]["200"]["content"][stream_type] = {}
    content = {"application/json": {"schema": _shape(required, **fields), "example": example}}
    return {"post": operation | {"requestBody": {"required": True, "content": content}}}


def _named(parameter: str, **more: str) -> Json:
    return {"parameters": [{"name": parameter, "in": "path", "required": True, "schema": _STRING, **more}]}


def _describe_form(endpoint: Endpoint) -> Json:
    operation = _get(endpoint.dialect.vendor, endpoint.summary)["get"]
    schema = _shape("model file", model=_STRING | {"example": _MODEL}, file=_STRING | {"format": "binary"})
    body = {"required": True, "content": {"multipart/form-data": {"schema": schema}}}
    return {"post": operation | {"requestBody": body}}


def _describe(endpoint: Endpoint) -> Json:
    if endpoint.takes_form:
        return _describe_form(endpoint)
    if not endpoint.has_conversation:
        fields = _COMMON if endpoint.generates and not endpoint.is_at_root else {"model": _STRING}
        fields = fields | {name: {"type": list(types)} for name, types in endpoint.required.items()}
        needed = " ".join(endpoint.required)
    else:
        needed, fields = _CONVERSATIONS[endpoint.dialect]
    if endpoint.does == "compact":
        fields = {name: fields[name] for name in ("model", "input", "instructions", "previous_response_id")}
    if endpoint.does == "loop":
        return _post("Tools", endpoint.summary, needed, fields, model=_MODEL, **endpoint.example)
    needed = needed if endpoint.guesses_model else f"model {needed}"
    tag = "llama.cpp" if endpoint.is_at_root else endpoint.dialect.vendor
    return _post(tag, endpoint.summary, needed, fields, model=_MODEL, **endpoint.example)


def _model_paths() -> Json:
    paths = {path: _describe(endpoint) for path, endpoint in ENDPOINTS.items()}
    for path, pattern in _MODEL_PATTERNS.items():
        paths[path]["post"]["x-model-pattern"] = pattern
    for path, types in _ANSWER_TYPES.items():
        paths[path]["post"]["responses"]["200"]["content"] = {name: {} for name in types}
    return paths | {
        "/responses/{id}": _get(RESPONSES.vendor, "Get a stored response")
        | {"delete": _get(RESPONSES.vendor, "Delete a stored response")["get"]}
        | _named("id", description="The `id` in an answer of POST /responses."),
        "/api/version": _get(OLLAMA.vendor, "The release of Ollama whose API this is"),
        "/api/tags": _get(OLLAMA.vendor, "List the models that this key may use"),
        "/api/ps": _get(OLLAMA.vendor, "List the managed models that are loaded"),
        "/api/show": _post(
            OLLAMA.vendor, "Describe a model, alias or group", "model", {"model": _STRING}, model=_MODEL
        ),
        "/api/pull": _post(OLLAMA.vendor, "Always refused: only the operator adds models", "", {}),
        "/models": _get("Models", "List the models that this key may use"),
        "/key": _get("Models", "This key's name and rights, and what it has left"),
        "/models/{name}": _get("Models", "Describe a model, alias or group") | _named("name", example=_MODEL),
    }


def _operator_paths() -> Json:
    return {
        "/mcp": _post(
            "Tools",
            "List and call this key's tools, as an MCP client",
            "jsonrpc method",
            {"jsonrpc": _STRING, "id": _either(_STRING, _INTEGER), "method": _STRING, "params": _OBJECT},
            jsonrpc="2.0",
            id=1,
            method="tools/list",
        ),
        "/alpha/search": _post(
            "Tools",
            "Search the web, as Codex asks for it",
            "commands",
            {"commands": _OBJECT, "settings": _OBJECT},
            commands={"search_query": [{"q": "llama.cpp"}]},
        ),
        "/approvals": _get("Tools", "List the tool calls that wait for approval"),
        "/approvals/{id}": _post(
            "Tools", "Allow or deny a tool call", "allow", {"allow": _BOOLEAN}, allow=True
        )
        | _named("id", description="An `id` from GET /approvals."),
        "/unload": _post(
            "Operations", "Unload a managed model; {} unloads them all", "", {"model": _STRING}, model=_MODEL
        ),
        "/health": _get("Operations", "Is the process alive?", public=True),
        "/ready": _get("Operations", "Can it serve a model?", public=True),
        "/metrics": _get("Operations", "Prometheus metrics", "text/plain"),
        "/status": _get("Operations", "The operator's page", "text/html", public=True),
        "/status/data": _get("Operations", "What the operator's page shows"),
        "/status/trace/{id}": _get("Operations", "One call by its x-request-id, or `latest`")
        | _named("id", example="latest"),
    }


def describe_api(prefix: str) -> Json:
    summary = "The OpenAI, Anthropic and Ollama APIs, for every model that this gateway can reach."
    return {
        "openapi": "3.1.0",
        "info": {"title": "jan-api", "version": __version__, "description": summary},
        "servers": [{"url": prefix or "/"}],
        "security": [{"bearer": []}, {"apiKey": []}],
        "components": {
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            }
        },
        "paths": _model_paths() | _operator_paths(),
    }
