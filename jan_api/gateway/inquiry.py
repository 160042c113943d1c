"""A client's request, read and checked."""

from msgspec import Struct

from jan_api.conversation import DialectName, Prompt
from jan_api.errors import FieldError
from jan_api.gateway.dialects import CLIENT_DIALECTS
from jan_api.wire import Fields, check_text, read_values, take

MAX_MODEL_NAME = 512
# For the routes that carry no conversation: their required fields, and the bytes that each may start with.
_PLAIN_FIELDS = {
    "/completions": {"prompt": (b'"[', "a string or an array")},
    "/embeddings": {"input": (b'"[', "a string or an array")},
    "/rerank": {"query": (b'"', "a string"), "documents": (b"[", "an array")},
}


class Inquiry(Struct):
    dialect: DialectName
    path: str
    fields: Fields
    model: str
    stream: bool
    # None on the routes that carry no conversation.
    prompt: Prompt | None
    # The `anthropic-*` headers, which go on to an upstream that speaks Messages.
    headers: dict[str, str]


def read_inquiry(dialect: DialectName, path: str, fields: Fields, headers: dict[str, str]) -> Inquiry:
    """The model may be empty here, because the tool loop can choose one."""
    head = read_values(fields, "model", "stream")
    model, stream = take(head, "model", str, ""), take(head, "stream", bool, False)
    if len(model) > MAX_MODEL_NAME:
        raise FieldError("model", f"is over {MAX_MODEL_NAME} characters long")
    if path not in _PLAIN_FIELDS:
        return Inquiry(
            dialect, path, fields, model, stream, CLIENT_DIALECTS[dialect].read_request(fields), headers
        )
    if not model:
        raise missing_model()
    check_text(fields)
    for name, (openers, expected) in _PLAIN_FIELDS[path].items():
        if name not in fields or memoryview(fields[name])[0] not in openers:
            raise FieldError(name, f"is required, and must be {expected}")
    return Inquiry(dialect, path, fields, model, stream and path == "/completions", None, headers)


def missing_model() -> FieldError:
    return FieldError("model", "is required; GET /models lists the choices")
