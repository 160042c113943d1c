"""Ollama's routes, for apps that speak nothing else. None of them changes which models there are."""

import hashlib
import re
from datetime import UTC, datetime, timedelta

from flask import Blueprint, Response
from msgspec import Raw
from msgspec.structs import replace

from jan_api.config.schema import LlamaCppEngine
from jan_api.conversation import Json
from jan_api.dialects.ollama import relayed
from jan_api.dialects.ollama.shapes import STREAM_TYPE, Said, timestamp
from jan_api.dialects.ollama.write_answer import GenerateWriter
from jan_api.errors import GatewayError
from jan_api.gateway.endpoints import ENDPOINTS
from jan_api.gateway.request import MAX_MODEL_NAME, missing_model
from jan_api.routing.facts import Candidates, ListedModel
from jan_api.web.body import read_json
from jan_api.web.context import RequestContext, current_context
from jan_api.web.model_routes import call_model
from jan_api.web.operator import ids_to_unload
from jan_api.web.rendering import json_response
from jan_api.wire import NULL, Fields, read_values, take

blueprint = Blueprint("ollama", __name__)

# The release of Ollama whose API this is. Clients go by it to tell what they may ask for.
_VERSION = "0.24.0"
# Clients find a model's window under the name of its architecture, which few servers tell.
_ARCHITECTURE = "gateway"
_NO_DATE = "1970-01-01T00:00:01Z"
_FOREVER_SECONDS = 100 * 365 * 86_400
_UNLOAD_SECONDS = 10.0
_NO_KEEP_ALIVE = (0, "0", "0s", "0m", "0h")
_NO_MESSAGES = re.compile(rb"null|\[\s*\]")
_RAW_TEXT = replace(ENDPOINTS["/completions"], hints=("raw",))


@blueprint.get("/api/version")
def version() -> Response:
    return json_response({"version": _VERSION})


@blueprint.get("/api/tags")
def tags() -> Response:
    context = current_context()
    context.runtime.engines.rescan()
    models = context.runtime.catalog.listing(context.caller, fresh=True)
    return json_response({"models": [_write_tag(model) for model in models]})


@blueprint.get("/api/ps")
def loaded() -> Response:
    """Only an admin sees any, since it shows what other keys are doing."""
    context, models = current_context(), []
    engines, settings = context.runtime.engines, context.runtime.config.engines
    for model in context.runtime.catalog.listing(context.caller) if context.caller.admin else ():
        if (managed := engines.models().get(model.id)) and managed.is_loaded:
            engine = settings.mlx if managed.kind == "mlx" else settings.llamacpp
            seconds = (engine or LlamaCppEngine()).unload_after or _FOREVER_SECONDS
            process = {
                "size": engines.describe_process(managed)["memory_bytes"],
                "size_vram": 0,
                "context_length": model.context_window or 0,
                # At the latest, unless it is used again.
                "expires_at": timestamp(
                    datetime.now(UTC) + timedelta(seconds=min(seconds, _FOREVER_SECONDS))
                ),
            }
            models.append(_write_tag(model) | process)
    return json_response({"models": models})


@blueprint.post("/api/show")
def show() -> Response:
    context = current_context()
    context.runtime.catalog.wait_for_lists()
    name, candidates = _resolve(context, read_json(context))
    model = ListedModel.of(name, candidates)
    info: Json = {"general.architecture": _ARCHITECTURE, "general.basename": name}
    parameters = ""
    if model.context_window:
        info[f"{_ARCHITECTURE}.context_length"] = model.context_window
        # Continue reads only this. It also sends it back, and an Ollama would then reserve all of it.
        if not any(target.facts.windows for target in candidates.targets):
            parameters = f"num_ctx {model.context_window}"
    return json_response(
        {"modelfile": "", "parameters": parameters, "template": ""}
        | {"details": _write_tag(model)["details"], "model_info": info, "modified_at": _NO_DATE}
        | {"capabilities": ["embedding"] if model.is_embedding else _capabilities(context, candidates)}
    )


@blueprint.post("/api/chat")
def chat() -> Response:
    context = current_context()
    fields = _read_streamed(context)
    if _NO_MESSAGES.fullmatch(fields.get("messages", NULL)):
        return _load_or_unload(context, fields, {"message": Said("assistant", "")})
    return call_model(ENDPOINTS["/api/chat"], fields)


@blueprint.post("/api/generate")
def generate() -> Response:
    context = current_context()
    fields = _read_streamed(context)
    if not any(read_values(fields, "prompt", "suffix", "images").values()):
        return _load_or_unload(context, fields, {"response": ""})
    if not relayed.is_completion(fields):
        return call_model(ENDPOINTS["/api/generate"], fields)
    context.call.withheld += relayed.left_behind(fields)
    writer = GenerateWriter(_name_in(fields), fields, None)
    response = call_model(_RAW_TEXT, relayed.as_completion(fields))
    if context.call.stream:
        return Response(relayed.stream_completion(writer, response.iter_encoded()), content_type=STREAM_TYPE)
    response.set_data(relayed.write_completion(writer, b"".join(response.iter_encoded())))
    return response


@blueprint.post("/api/embed")
def embed() -> Response:
    return _embed(current_context(), is_single=False)


@blueprint.post("/api/embeddings")
def embed_one() -> Response:
    return _embed(current_context(), is_single=True)


@blueprint.post("/api/pull")
def pull() -> Response:
    """`ollama run` tries to pull any model that it does not find, and shows this."""
    message = (
        "No model can be pulled through this gateway. `ollama list` shows its models, "
        "and its operator can add one with `jan-api pull`."
    )
    raise GatewayError(403, message, reason="a client cannot pull")


@blueprint.after_request
def _explain_missing_key(response: Response) -> Response:
    """For a 401, the `ollama` command hides our words and tells its user to sign in to Ollama's cloud."""
    context = current_context()
    is_command = context.sent_headers.get("user-agent", "").startswith("ollama/")
    if response.status_code != 401 or not is_command or context.presented:
        return response
    message = (
        "This gateway needs an API key, which the ollama command cannot send. Use a proxy that adds one."
    )
    return json_response({"error": message}, 403)


def _embed(context: RequestContext, *, is_single: bool) -> Response:
    fields = read_json(context)
    if (request := relayed.as_embeddings(fields, "prompt" if is_single else "input")) is None:
        name, _ = _resolve(context, fields)
        return json_response({"embedding": []} if is_single else {"model": name, "embeddings": []})
    context.call.withheld += relayed.left_behind(fields)
    response = call_model(ENDPOINTS["/embeddings"], request)
    body = b"".join(response.iter_encoded())
    response.set_data(relayed.write_embeddings(context.call.model_asked, body, is_single=is_single))
    return response


def _read_streamed(context: RequestContext) -> Fields:
    fields = read_json(context)
    if fields.get("stream", NULL) == NULL:
        fields["stream"] = Raw(b"true")
    return fields


def _name_in(fields: Fields) -> str:
    body = read_values(fields, "model", "name")
    if not (name := take(body, "model", str, "") or take(body, "name", str, "")):
        raise missing_model()
    return str(name)[:MAX_MODEL_NAME]


def _resolve(context: RequestContext, fields: Fields) -> tuple[str, Candidates]:
    name = context.call.model_asked = _name_in(fields)
    return name, context.runtime.catalog.resolve(name, context.caller)


def _load_or_unload(context: RequestContext, fields: Fields, said: Json) -> Response:
    """What a request with nothing to answer means. A model is loaded by its first real call."""
    name, candidates = _resolve(context, fields)
    unloads = read_values(fields, "keep_alive").get("keep_alive") in _NO_KEEP_ALIVE
    if unloads and not context.caller.admin:
        raise GatewayError(403, "Only the operator's key, or an admin's, may unload a model.")
    if unloads:
        context.runtime.engines.unload(ids_to_unload(candidates), _UNLOAD_SECONDS)
    head = {"model": name, "created_at": timestamp()}
    return json_response(head | said | {"done": True, "done_reason": "unload" if unloads else "load"})


def _capabilities(context: RequestContext, candidates: Candidates) -> list[str]:
    """What some member is not known to lack, since a call goes first to one that can take all of it."""
    facts = map(context.runtime.catalog.facts_of, candidates.targets)
    quirks = [it.quirks(it.dialects[0], None, native=False) for it in facts]
    has = {
        "completion": True,
        "tools": any(it.tools for it in quirks),
        "vision": any(it.vision for it in quirks),
        "thinking": any(it.thinking != "none" for it in quirks),
    }
    return [name for name in has if has[name]]


def _write_tag(model: ListedModel) -> Json:
    details = dict.fromkeys(("parent_model", "format", "parameter_size", "quantization_level"), "")
    tag = {
        "name": model.id,
        "model": model.id,
        "modified_at": _NO_DATE,
        "size": 0,
        "digest": hashlib.sha256(model.id.encode()).hexdigest(),
        "details": details | {"family": _ARCHITECTURE, "families": [_ARCHITECTURE]},
    }
    # As Ollama marks its cloud's models, so that an app, or another gateway, does not take them for local.
    return tag | {"remote_model": model.id, "remote_host": "hosted"} if model.is_hosted else tag
