"""Puts an upstream's output into blocks that open one at a time, in whatever order its pieces arrive."""

from collections import deque

from msgspec.structs import replace

from jan_api.conversation import Reasoning, Text, ToolCall
from jan_api.events import BlockEnd, BlockStart, Delta, Event, Output
from jan_api.wire import is_json_object


class Part:
    """A block on its way out. `pieces` holds arguments, reasoning, or text that has to wait."""

    def __init__(self, block: Output) -> None:
        self.block = block
        self.pieces: list[str] = []
        self.seal: Reasoning | None = None
        self._pieces_checked = 0

    def can_end(self) -> bool:
        """Arguments that were unfinished are parsed again only once there are more of them."""
        if not isinstance(self.block, ToolCall):
            return True
        has_grown, self._pieces_checked = len(self.pieces) > self._pieces_checked, len(self.pieces)
        return has_grown and is_json_object("".join(self.pieces))


class Sequencer:
    """The first part in the queue streams live. Others wait only behind a call that is still unfinished."""

    def __init__(self, events: list[Event]) -> None:
        self.sealed: list[Reasoning] = []
        self._events = events
        self._queue: deque[Part] = deque()
        # The kind of text that can go straight out, if any.
        self.live: type | None = None
        self._blanks: list[tuple[type, str]] = []

    def text(self, kind: type[Text] | type[Reasoning], piece: str) -> None:
        if self.live is kind:
            self._events.append(Delta(piece))
            if kind is Reasoning:
                self._queue[0].pieces.append(piece)
            return
        last = self._queue[-1] if self._queue else None
        if last is None or type(last.block) is not kind or last.seal:
            # Templates put line breaks between calls, and those are no block of their own.
            if last and isinstance(last.block, ToolCall) and piece.isspace():
                self._blanks.append((kind, piece))
                return
            piece = "".join(blank for its_kind, blank in self._blanks if its_kind is kind) + piece
            last = self.open(kind(""))
        self.write(last, piece)

    def seal(self, seal: Reasoning) -> None:
        """Ends the reasoning that is under way, or else adds a block that has only a signature."""
        last = self._queue[-1] if self._queue else None
        if last is None or not isinstance(last.block, Reasoning) or last.seal or seal.issuer == "redacted":
            last = self.open(Reasoning(issuer=seal.issuer, signature=seal.signature))
        last.seal = seal
        self.sealed.append(replace(seal, text="".join(last.pieces)))
        self.live = None

    def open(self, block: Output) -> Part:
        queue = self._queue
        part = Part(block)
        queue.append(part)
        self._blanks.clear()
        if len(queue) == 1:
            self._begin(part)
        while len(queue) > 1 and queue[0].can_end():
            self._end_first()
        self.live = type(block) if len(queue) == 1 and not isinstance(block, ToolCall) else None
        return part

    def write(self, part: Part, piece: str) -> None:
        part.pieces.append(piece)
        if self._queue and part is self._queue[0]:
            self._events.append(Delta(piece))

    def close(self, *, cut_off: bool) -> None:
        while self._queue:
            first = self._queue[0]
            # A call with no parameters often has no arguments at all, which is not JSON.
            is_whole = not cut_off or len(self._queue) > 1
            if is_whole and isinstance(first.block, ToolCall) and not first.pieces:
                self.write(first, "{}")
            self._end_first()

    def _begin(self, part: Part) -> None:
        self._events.append(BlockStart(part.block))
        self._events.extend(map(Delta, part.pieces))

    def _end_first(self) -> None:
        self._events.append(BlockEnd(self._queue.popleft().seal))
        if self._queue:
            self._begin(self._queue[0])
