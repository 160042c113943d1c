"""The table of the routes that call a model. The blueprints and the OpenAPI description are built from it."""

from collections.abc import Iterable
from functools import partial
from typing import Literal

from msgspec import Struct

from jan_api.conversation import Json
from jan_api.dialects.chat import CHAT
from jan_api.dialects.dialect import Dialect
from jan_api.dialects.messages import MESSAGES
from jan_api.dialects.ollama import OLLAMA, OLLAMA_GENERATE
from jan_api.dialects.responses import RESPONSES

MAX_ANSWER_BYTES = 64 * 2**20
_HELLO = [{"role": "user", "content": "Hello"}]
_TEXTS = ("string", "array")


class Endpoint(Struct, frozen=True, eq=False):
    """One POST route.

    A "relay" carries no conversation: its body goes to the same path of the model's server. So does that
    of a "pass", whose answer is not even read. The others read a conversation, to "answer" it, to "count"
    its tokens, to "compact" it, or to answer it in the tool "loop".
    """

    path: str
    dialect: Dialect
    does: Literal["answer", "count", "compact", "loop", "relay", "pass"]
    summary: str
    example: Json
    # For a relay: the JSON types of the fields that it needs.
    required: dict[str, tuple[str, ...]] = {}
    # The model writes text, which can be streamed and counts as output.
    generates: bool = True
    max_answer_bytes: int = MAX_ANSWER_BYTES
    # Its requests may refer to stored responses, and its answers are stored.
    stores: bool = False
    # The field with its texts, each of which has to fit the model's window.
    batch_field: str = ""
    # Its blueprint has a view of its own for it, which goes on to the steps that all routes share.
    has_own_view: bool = False
    # For a relay: fields that are no part of this API, and go only to a server's own route.
    hints: tuple[str, ...] = ()
    # Its body is a multipart form with a `file`.
    takes_form: bool = False
    # A server has it beside its /v1, and not under that.
    is_at_root: bool = False
    # Its clients expect a server with one model, and may name none.
    guesses_model: bool = False
    # False if the server answers without running the model, so that there is no need to queue.
    takes_slot: bool = True

    @property
    def has_conversation(self) -> bool:
        return self.does not in ("relay", "pass")


_media = partial(Endpoint, dialect=CHAT, does="pass", generates=False)
_llama = partial(Endpoint, dialect=CHAT, does="pass", is_at_root=True, guesses_model=True)
_tokenizer = partial(_llama, generates=False, takes_slot=False)


ENDPOINTS = {
    endpoint.path: endpoint
    for endpoint in (
        Endpoint("/chat/completions", CHAT, "answer", "Chat with a model", {"messages": _HELLO}),
        Endpoint(
            "/orchestrations", CHAT, "loop", "Chat, with the gateway running MCP tools", {"messages": _HELLO}
        ),
        Endpoint("/responses", RESPONSES, "answer", "Get a response", {"input": "Hello"}, stores=True),
        Endpoint(
            "/responses/compact",
            RESPONSES,
            "compact",
            "Shorten a conversation",
            {"input": _HELLO},
            stores=True,
        ),
        Endpoint(
            "/responses/input_tokens",
            RESPONSES,
            "count",
            "Count a request's tokens",
            {"input": "Hello"},
            generates=False,
            stores=True,
        ),
        Endpoint(
            "/messages", MESSAGES, "answer", "Create a message", {"messages": _HELLO, "max_tokens": 256}
        ),
        Endpoint(
            "/messages/count_tokens",
            MESSAGES,
            "count",
            "Count a prompt's tokens",
            {"messages": _HELLO},
            generates=False,
        ),
        Endpoint(
            "/completions",
            CHAT,
            "relay",
            "Continue a text",
            {"prompt": "Once", "max_tokens": 16},
            {"prompt": _TEXTS},
        ),
        # 2,048 vectors of 3,072 floats come to 130 MB.
        Endpoint(
            "/embeddings",
            CHAT,
            "relay",
            "Embed texts",
            {"input": "Hello"},
            {"input": _TEXTS},
            generates=False,
            max_answer_bytes=512 * 2**20,
            batch_field="input",
        ),
        Endpoint(
            "/rerank",
            CHAT,
            "relay",
            "Rank documents",
            {"query": "pet", "documents": ["cat", "tax"], "top_n": 1},
            {"query": ("string",), "documents": ("array",)},
            generates=False,
            batch_field="documents",
        ),
        Endpoint("/api/chat", OLLAMA, "answer", "Chat with a model", {"messages": _HELLO}, has_own_view=True),
        Endpoint(
            "/api/generate",
            OLLAMA_GENERATE,
            "answer",
            "Answer one prompt",
            {"prompt": "Hello"},
            has_own_view=True,
        ),
        *(
            Endpoint(
                path,
                OLLAMA,
                "relay",
                summary,
                {name: "Hello"},
                {name: types},
                generates=False,
                has_own_view=True,
            )
            for path, summary, name, types in (
                ("/api/embed", "Embed texts", "input", _TEXTS),
                ("/api/embeddings", "Embed one text", "prompt", ("string",)),
            )
        ),
        _media("/audio/transcriptions", summary="Transcribe speech", example={}, takes_form=True),
        _media("/audio/translations", summary="Translate speech into English", example={}, takes_form=True),
        _media(
            "/audio/speech",
            summary="Speak a text",
            example={"input": "Hello", "voice": "alloy"},
            required={"input": ("string",)},
        ),
        _media(
            "/images/generations",
            summary="Draw an image",
            example={"prompt": "A lighthouse"},
            required={"prompt": ("string",)},
        ),
        _llama(
            "/fim/completions",
            summary="Fill a gap in code, as Mistral does",
            example={"prompt": "def add(", "suffix": "return a + b", "max_tokens": 16},
            required={"prompt": ("string",)},
            is_at_root=False,
        ),
        _llama(
            "/infill",
            summary="Fill a gap in code",
            example={"input_prefix": "def add(", "input_suffix": "return a + b", "n_predict": 16},
            required={"input_prefix": _TEXTS, "input_suffix": _TEXTS},
        ),
        _llama("/completion", summary="Continue a text", example={"prompt": "Once", "n_predict": 16}),
        _tokenizer("/tokenize", summary="Turn a text into tokens", example={"content": "Hello"}),
        _tokenizer("/detokenize", summary="Turn tokens into a text", example={"tokens": [100]}),
        _tokenizer("/apply-template", summary="Show the prompt for a chat", example={"messages": _HELLO}),
    )
}
# Those whose blueprints are built from the table alone.
DIALECTS = tuple(dict.fromkeys(it.dialect for it in ENDPOINTS.values() if not it.has_own_view))


def dialect_of(path: str, headers: Iterable[str]) -> Dialect:
    """The dialect in which a request to any path gets its errors."""
    if path in ENDPOINTS:
        return ENDPOINTS[path].dialect
    if path.startswith("/api/"):
        return OLLAMA
    sent = set(headers)
    for dialect in DIALECTS:
        if path.startswith(dialect.path) or not sent.isdisjoint(dialect.passed_headers[:1]):
            return dialect
    return CHAT
