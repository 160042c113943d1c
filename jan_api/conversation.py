"""The neutral form of a request, which every dialect is read into and written from.

`source` is the wire object that a value was read from. A writer of the same dialect lays its own
fields over it, so fields that we do not know survive a repair.
"""

from typing import Any, Literal

from msgspec import Struct

Json = dict[str, Any]
Role = Literal["system", "developer", "user", "assistant", "tool"]
SYSTEM_ROLES = ("system", "developer")


class Text(Struct):
    text: str
    source: Json | None = None


class Media(Struct):
    """An image, document or sound, given as base64 `data` or by `url`."""

    kind: Literal["image", "document", "audio"]
    media_type: str = ""
    data: str = ""
    url: str = ""
    name: str = ""
    detail: str = ""
    source: Json | None = None


class Reasoning(Struct):
    """A model's thinking. Only the `issuer` can verify the `signature`, so only it gets that back.

    For "redacted" the signature is Anthropic's encrypted block, and for "details" it is the JSON of
    OpenRouter's `reasoning_details`. For "responses" it holds that API's encrypted reasoning.
    """

    text: str = ""
    signature: str = ""
    issuer: Literal["", "anthropic", "redacted", "details", "responses"] = ""


class ToolCall(Struct):
    """`arguments` is JSON text, possibly cut off. `signature` is Gemini's thought signature."""

    id: str
    name: str
    arguments: str = ""
    signature: str = ""
    source: Json | None = None


class ToolReference(Struct):
    """Makes a deferred tool available from here on."""

    name: str
    source: Json | None = None


class Opaque(Struct):
    """Content that only its own dialect can express, unless it has a `text` to stand in for it."""

    label: str
    source: Json
    text: str | None = None


Content = Text | Media | ToolReference | Opaque


class ToolResult(Struct):
    call_id: str
    content: list[Content]
    is_error: bool = False
    source: Json | None = None


Block = Content | Reasoning | ToolCall | ToolResult


class Message(Struct):
    """A "tool" message holds the results of the assistant message before it, and nothing else."""

    role: Role
    blocks: list[Block]
    source: Json | None = None


class Tool(Struct, frozen=True, eq=False):
    """Compared by identity: reuse the same objects and the work done on them is reused too.

    A `hosted` tool names a type that its vendor runs, such as web search, and has no schema.
    """

    name: str
    description: str
    schema: Json
    strict: bool | None = None
    deferred: bool = False
    hosted: str = ""
    source: Json | None = None


class ToolChoice(Struct, frozen=True):
    mode: Literal["auto", "none", "required", "named"]
    name: str = ""


class OutputFormat(Struct):
    """Asks for JSON; without a schema, any object will do."""

    schema: Json | None = None
    name: str = "output"
    strict: bool | None = None
    description: str | None = None


class Thinking(Struct):
    """How much to reason. An `effort` of "none" turns it off; an empty one leaves it to the model."""

    effort: str = ""
    budget: int | None = None

    def named_effort(self) -> str:
        if self.effort or not self.budget:
            return self.effort
        return "low" if self.budget < 4096 else "medium" if self.budget < 16_384 else "high"


class Prompt(Struct):
    """The system prompt is the run of system and developer messages at the start."""

    # The name of the dialect that it was read from.
    dialect: str
    messages: list[Message]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice | None = None
    parallel_tools: bool | None = None
    max_tokens: int | None = None
    stop: list[str] = []
    # Under their chat names: temperature, top_p, top_k, seed and so on.
    sampling: Json = {}
    output_format: OutputFormat | None = None
    thinking: Thinking | None = None
    # In the client's API, a model may think without being asked to; and an answer names its stop sequence.
    thinks_unasked: bool = True
    names_stop: bool = False
    # Fields in use that no other dialect can honour.
    untranslatable: list[str] = []
    # A Responses client's items, which are relayed in place of `messages`. None once we have changed those.
    source: list[Json] | None = None
    # The client asks for a summary to stand in for the conversation. The last message puts that in words.
    compacts: bool = False


def count_system(messages: list[Message]) -> int:
    """How many messages make up the system prompt."""
    for at, message in enumerate(messages):
        if message.role not in SYSTEM_ROLES:
            return at
    return len(messages)


def call_ids(messages: list[Message]) -> set[str]:
    return {block.id for message in messages for block in message.blocks if type(block) is ToolCall}
