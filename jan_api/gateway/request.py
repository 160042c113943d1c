"""A client's request, read and checked."""

from collections.abc import Callable

from msgspec import Raw, Struct
from msgspec.structs import replace

from jan_api.conversation import Prompt
from jan_api.dialects.served import unfold
from jan_api.errors import FieldError
from jan_api.forms import Upload
from jan_api.gateway.endpoints import Endpoint
from jan_api.repairs.vectors import read_dimensions
from jan_api.wire import Fields, check_text, encode, read_values, take

MAX_MODEL_NAME = 512
# No setting is this long, so a field that is holds a part of the conversation.
_LONGEST_SETTING = 2**16
# The byte that opens a JSON value of each type, and its name in a sentence.
_JSON_TYPES = {
    "string": (ord('"'), "a string"),
    "array": (ord("["), "an array"),
    "object": (ord("{"), "an object"),
}


class ClientRequest(Struct):
    """What a client asks of a model. It belongs to the request's thread."""

    endpoint: Endpoint
    # The body's top level, with its values as they were sent.
    fields: Fields
    # The client's headers that go on to an upstream of the same dialect.
    headers: dict[str, str]
    # It may be empty at first, because the tool loop can choose one.
    model: str
    stream: bool
    # The conversation as `fields` has it, and as it is to be sent. Both are None for a relayed route.
    original: Prompt | None = None
    prompt: Prompt | None = None
    # This is one turn of the tool loop, so its answer is read by us and not by the client.
    is_turn: bool = False
    # The length of the vectors that it asks for.
    dimensions: int | None = None
    # The files of a form.
    uploads: list[Upload] = []
    # Set by `let_go`, after which there is nothing left to estimate it from.
    input_tokens: int | None = None
    # A prompt whose tokens have been estimated, and how many they are.
    estimate: tuple[Prompt, int] | None = None
    on_let_go: Callable[[], None] | None = None

    def size(self) -> int:
        return sum(map(len, self.fields.values()))

    def let_go(self, input_tokens: int) -> None:
        """Frees the conversation, once it is sure not to be sent again. The settings and tools stay."""
        self.input_tokens, self.estimate = input_tokens, None
        # In place, since the writer has this dict too. Until it is copied, a value holds the whole body.
        for name, value in list(self.fields.items()):
            if len(value) > _LONGEST_SETTING and name != "tools":
                del self.fields[name]
            else:
                self.fields[name] = value.copy()
        if self.prompt:
            self.original = self.prompt = replace(self.prompt, messages=[], source=None)
        if self.on_let_go:
            self.on_let_go()


def read_request(endpoint: Endpoint, fields: Fields, headers: dict[str, str]) -> ClientRequest:
    head = read_values(fields, "model", "stream")
    model, stream = take(head, "model", str, ""), take(head, "stream", bool, False)
    if len(model) > MAX_MODEL_NAME:
        raise FieldError("model", f"is over {MAX_MODEL_NAME} characters long")
    request = ClientRequest(endpoint, fields, headers, model, stream and endpoint.generates)
    if endpoint.has_conversation:
        request.original = endpoint.dialect.read_request(fields)
        request.prompt = unfold(request.original)
        return request
    if not (model or endpoint.guesses_model):
        raise missing_model()
    if endpoint.does == "pass":
        request.stream = stream or read_values(fields, "stream_format").get("stream_format") == "sse"
    check_text(fields)
    if endpoint.batch_field:
        request.dimensions = read_dimensions(fields)
    for name, types in endpoint.required.items():
        expected = dict(map(_JSON_TYPES.__getitem__, types))
        if name not in fields or memoryview(fields[name])[0] not in expected:
            raise FieldError(name, f"is required, and must be {' or '.join(expected.values())}")
    return request


def hosted_tools_of(request: ClientRequest) -> Fields:
    """As a `tools` field, wherever in the request they are: Responses can also have them in its input."""
    tools = request.original.tools if request.original else ()
    return {"tools": Raw(encode([tool.source for tool in tools if tool.hosted]))}


def missing_model() -> FieldError:
    return FieldError("model", "is required; GET /models lists the choices")
