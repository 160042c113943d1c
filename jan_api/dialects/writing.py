"""What the writers of all dialects have in common."""

from typing import Protocol

from jan_api.conversation import Json, Media, Opaque, Thinking
from jan_api.errors import GatewayError, UpstreamError
from jan_api.events import Event, Reply
from jan_api.wire import present

_OPENAI_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Writer(Protocol):
    """Writes one answer for a client: as a whole `reply`, or as a stream."""

    def reply(self, reply: Reply) -> Json: ...

    def stream(self, events: list[Event]) -> bytes: ...

    def keep_alive(self, silent_seconds: float) -> bytes:
        """`silent_seconds` is 0 while frames are relayed, since those are not this writer's to extend."""

    def error(self, error: GatewayError) -> bytes: ...


def openai_error(error: GatewayError) -> Json:
    fallback = "server_error" if error.status >= 500 else "invalid_request_error"
    body: Json = {
        "message": error.message,
        "type": _OPENAI_ERROR_TYPES.get(error.status, fallback),
        "param": error.param,
        "code": error.code,
    }
    if error.code == "insufficient_quota":
        body["type"] = error.code
    if error.details:
        body["details"] = list(error.details)
    return {"error": body}


def untranslatable(what: str) -> UpstreamError:
    """Another member of a group may speak the client's own dialect, so this does not end the search."""
    problem = "cannot be translated for this model's API"
    message = f"{what} {problem}; remove it, or choose a model that takes it."
    return UpstreamError("unfit", message, status=400, reason=f"part of the request {problem}")


def failure_text(text: str) -> str:
    """For an API that has no flag for a failed call, the result's text has to say it."""
    return text if text[:5].upper() == "ERROR" else f"ERROR: {text}"


def write_opaque(block: Opaque, native: bool) -> Json:
    if not native:
        raise untranslatable(f"Content of type `{block.label[:80]}`")
    return block.source


def over(source: Json | None, native: bool, fields: Json) -> Json:
    """`fields`, with whatever else the client wrote there if the upstream speaks the client's dialect."""
    return source | fields if native and source else fields


def url_of(media: Media) -> str:
    return media.url or f"data:{media.media_type};base64,{media.data}"


def template_thinking(thinking: Thinking) -> Json:
    """For an engine that reads how much to think only from its chat template's arguments."""
    is_on = thinking.effort != "none"
    effort = thinking.named_effort() if is_on else ""
    return {"chat_template_kwargs": present(enable_thinking=is_on, reasoning_effort=effort or None)}
