"""The neutral form of an answer.

A stream is `Start`, then blocks one at a time (`BlockStart`, `Delta`s, `BlockEnd`), then one `Finish`;
or it raises. Streams move in batches, one for each read from the upstream. In every layer, None is a tick:
nothing has happened for a while, and whoever holds the client may want to send a keep-alive.
"""

from collections.abc import Generator, Iterable, Iterator
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from jan_api.conversation import Json, Reasoning, Text, ToolCall

T = TypeVar("T")

TICK_SECONDS = 5.0

StopReason = Literal["end", "length", "tool_calls", "stop_sequence", "refusal"]
Output = Text | Reasoning | ToolCall


class Usage(Struct, frozen=True):
    """`input` is the whole prompt, cached tokens included; `output` includes `reasoning`."""

    input: int = 0
    output: int = 0
    cached: int = 0
    cache_written: int = 0
    reasoning: int = 0
    # The rest is for pricing one answer, and a sum leaves them out. The part of `cache_written` that is
    # kept for an hour; the provider's own web searches; and its own figure, in billionths of a dollar.
    cache_written_long: int = 0
    searches: int = 0
    cost: int | None = None
    # If the provider also ran a model on the side, as to compact: the answer's own counts, and that run's.
    parts: "tuple[Usage, Usage] | None" = None

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input + other.input,
            self.output + other.output,
            self.cached + other.cached,
            self.cache_written + other.cache_written,
            self.reasoning + other.reasoning,
        )


class Start(Struct):
    """`usage` may be an estimate."""

    usage: Usage = Usage()


class BlockStart(Struct):
    """The block's text or arguments are empty here, and follow as deltas."""

    block: Output


class Delta(Struct, gc=False):
    text: str


class BlockEnd(Struct):
    """`seal` has the signature and issuer of a reasoning block, which are known only at its end."""

    seal: Reasoning | None = None


class Finish(Struct):
    """`extension` holds fields of our own for the top level of the reply."""

    reason: StopReason
    usage: Usage = Usage()
    stop_sequence: str | None = None
    extension: Json = {}


Event = Start | BlockStart | Delta | BlockEnd | Finish
Batches = Iterator[list[Event] | None]
# Yields output as it comes, and ticks. The last of the output is its return value, so that everything has
# been freed by the time the client sees the end.
Flow = Generator[T | None, None, T]


class Reply(Struct):
    blocks: list[Output]
    finish: Finish


def complete(block: Output, text: str, end: BlockEnd) -> Output:
    """The block that a `BlockStart`, its joined deltas and its `BlockEnd` describe."""
    if isinstance(block, ToolCall):
        return replace(block, arguments=text)
    return replace(end.seal or block, text=text)


def collect(events: Iterable[Event]) -> Reply:
    blocks: list[Output] = []
    pieces: list[str] = []
    for event in events:
        if isinstance(event, Delta):
            pieces.append(event.text)
        elif isinstance(event, BlockStart):
            blocks.append(event.block)
            pieces = []
        elif isinstance(event, BlockEnd):
            blocks[-1] = complete(blocks[-1], "".join(pieces), event)
        elif isinstance(event, Finish):
            return Reply(blocks, event)
    raise ValueError("The events end without a Finish.")


def run_to_end(waiting: Generator[object, None, T]) -> T:
    """What a generator returns, for a caller that has no use for its ticks."""
    try:
        while True:
            next(waiting)
    except StopIteration as stop:
        result: T = stop.value
        return result
