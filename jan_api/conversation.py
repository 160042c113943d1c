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


class Source(Struct):
    """A page that a web search found."""

    url: str
    title: str


class ServedCall(ToolCall, kw_only=True, omit_defaults=True):
    """A call to a hosted tool that the gateway serves, as the client is shown it and later sends it back.

    It is a "search"; a call to an "mcp" server's tool; a "question" to the client, whether such a call may
    run; or the "listing" of a server's tools. In a stream it has its arguments from the start, and the tool
    loop fills in the rest before its `BlockEnd`.
    """

    form: Literal["search", "mcp", "question", "listing"] = "search"
    # The part of the client's id for it that follows the dialect's prefix.
    item_id: str
    # As the client knows them.
    server: str = ""
    tool: str = ""
    outcome: str = ""
    # What the model is given; None until the call has run.
    output: list[str | Media] | None = None
    sources: list[Source] = []
    listed: list[Json] = []
    # The model said nothing after it, until it had the results.
    ends_turn: bool = False
    # The client's answer to a question.
    is_approved: bool | None = None

    def result(self) -> ToolResult:
        content: list[Content] = [Text(it) if isinstance(it, str) else it for it in self.output or ()]
        return ToolResult(self.id, content, is_error=self.outcome != "ok")


Block = Content | Reasoning | ToolCall | ToolResult


class Message(Struct):
    """A "tool" message holds the results of the assistant message before it, and nothing else."""

    role: Role
    blocks: list[Block]
    source: Json | None = None


class WebSearch(Struct, frozen=True):
    """A client's wish for web search. A domain covers its subdomains, and may have a path."""

    max_uses: int | None = None
    allowed: tuple[str, ...] = ()
    blocked: tuple[str, ...] = ()


class ToolFilter(Struct, frozen=True):
    """Picks some of a server's tools. None stands for any."""

    names: tuple[str, ...] | None = None
    read_only: bool | None = None

    def matches(self, name: str, is_read_only: bool) -> bool:
        return (self.names is None or name in self.names) and self.read_only in (None, is_read_only)


class ServerTools(Struct, frozen=True):
    """A client's wish for the tools of one MCP server."""

    label: str
    # It also says where a vendor would find that server. The gateway does not even read the address.
    has_address: bool
    allowed: ToolFilter
    always_asked: ToolFilter
    never_asked: ToolFilter

    def needs_approval(self, name: str, is_read_only: bool) -> bool:
        """The client's own, which is apart from an operator's."""
        return self.always_asked.matches(name, is_read_only) or not self.never_asked.matches(
            name, is_read_only
        )


class Tool(Struct, frozen=True, eq=False):
    """Compared by identity: reuse the same objects and the work done on them is reused too.

    A `hosted` tool names a type that its vendor runs, such as web search, and has no schema. It has a
    `service` if the gateway knows how to run it instead.
    """

    name: str
    description: str
    schema: Json
    strict: bool | None = None
    deferred: bool = False
    hosted: str = ""
    source: Json | None = None
    service: WebSearch | ServerTools | None = None


class ToolChoice(Struct, frozen=True):
    mode: Literal["auto", "none", "required", "named"]
    name: str = ""
    # For a hosted tool that stands for many: the MCP server that is meant, and perhaps one of its tools.
    server: str = ""
    tool: str = ""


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
    # For hosted tools: the most calls to them all, the MCP servers whose tools the client has been shown, and
    # the calls that it has just approved.
    max_tool_calls: int | None = None
    listed_servers: list[str] = []
    approved: list[ServedCall] = []

    def depends_on(self, hosted: Tool) -> bool:
        """Whether the client would take a plain answer for that tool's results."""
        is_chosen = self.tool_choice is not None and self.tool_choice.name == hosted.name
        return is_chosen or all(tool.hosted == hosted.hosted for tool in self.tools)


def count_system(messages: list[Message]) -> int:
    """How many messages make up the system prompt."""
    for at, message in enumerate(messages):
        if message.role not in SYSTEM_ROLES:
            return at
    return len(messages)


def call_ids(messages: list[Message]) -> set[str]:
    return {block.id for message in messages for block in message.blocks if type(block) is ToolCall}
