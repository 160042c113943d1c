"""The part of reading an upstream's answer as events that does not depend on its dialect."""

from collections import deque

from msgspec.structs import replace

from jan_api.conversation import Prompt, Reasoning, Text, ToolCall
from jan_api.dialects.decoding import CallIds, Decoder, Pieces
from jan_api.events import BlockEnd, BlockStart, Delta, Event, Finish, Output, Start, StopReason, Usage
from jan_api.quirks import Quirks
from jan_api.repairs.answer import AnswerRepair, TextRepair
from jan_api.repairs.arguments import CallRepair
from jan_api.wire import new_id


class Part:
    """A block on its way out. `pieces` holds arguments, reasoning, or text that has to wait."""

    def __init__(self, block: Output) -> None:
        self.block = block
        self.pieces = Pieces()
        self.seal: Reasoning | None = None

    def can_end(self) -> bool:
        return not isinstance(self.block, ToolCall) or self.pieces.is_object()


class Sequencer:
    """Puts output into blocks that open one at a time, in whatever order its pieces arrive.

    The first part in the queue streams live. Others wait only behind a call that is still unfinished.
    """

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


class EventReader(Decoder[Event]):
    """Reads one upstream answer as neutral events. Each dialect has a subclass.

    A subclass gives what it reads to `say`, `open_call` and `add_arguments`, where the repairs apply.
    `names` maps shortened tool names back. `estimate` stands in until the upstream counts the prompt.
    """

    def __init__(self, ids: CallIds, names: dict[str, str], estimate: int) -> None:
        super().__init__()
        self.ids = ids
        self._names = names
        self._estimate = estimate
        self.start = Start(Usage(input=estimate))
        self.items.append(self.start)
        self.blocks = Sequencer(self.items)
        self.reason: StopReason = "end"
        self.stop_sequence: str | None = None
        # None if text can go straight to `blocks`.
        self.text: TextRepair | None = None
        self._calls: dict[Part, tuple[ToolCall, CallRepair]] = {}

    @property
    def is_stopped(self) -> bool:
        """What comes after a stop sequence is read only for its usage."""
        return self.text is not None and self.text.stop_sequence is not None

    def use(self, repair: AnswerRepair) -> None:
        self.repair, self.text = repair, repair.text()

    def hold_to(self, prompt: Prompt, quirks: Quirks) -> None:
        """Lets a reader apply those of the prompt's settings that its API cannot be relied on for."""

    def open_call(self, call: ToolCall) -> Part:
        self.note_output(call.name)
        if self.is_stopped:
            return Part(call)
        if self.text and (held := self.text.before_call()):
            self.blocks.text(Text, held)
        return self._open_call(call)

    def say(self, kind: type[Text] | type[Reasoning], piece: str) -> None:
        self.note_output(piece)
        if self.text and (kind is Text or self.text.stop_sequence):
            piece = self.text.feed(piece)
        elif self.text:
            self.text.note_reasoning(piece)
        if piece:
            self.blocks.text(kind, piece)

    def add_arguments(self, part: Part, piece: str) -> None:
        self.note_output(piece)
        if part in self._calls:
            self._write_arguments(part, self._calls[part][1].feed(piece))

    def replayable(self) -> list[Output]:
        calls = [replace(call, arguments="".join(part.pieces)) for part, (call, _) in self._calls.items()]
        return [*self.blocks.sealed, *calls]

    def finish(self) -> None:
        if self.text:
            self._finish_text(self.text)
        for part, (_, repair) in self._calls.items():
            self._write_arguments(part, repair.flush())
        self.blocks.close(cut_off=self.reason == "length")
        # With zero usage an agent would never compact.
        usage = self.usage or Usage(output=self.pieces)
        self.usage = replace(usage, input=usage.input or self._estimate)
        reason = true_reason(self.reason, has_calls=bool(self._calls))
        self.items.append(
            Finish(reason, self.usage, self.stop_sequence if reason == "stop_sequence" else None)
        )

    def _finish_text(self, text: TextRepair) -> None:
        if text.stop_sequence:
            self.reason, self.stop_sequence = "stop_sequence", text.stop_sequence
        rest, calls = text.finish(self.reason)
        if rest:
            self.blocks.text(Text, rest)
        for call in calls:
            part = self._open_call(ToolCall(new_id("call_"), call.name))
            self._write_arguments(part, self._calls[part][1].feed(call.arguments))

    def _open_call(self, call: ToolCall) -> Part:
        repair = self.repair.call(self._names.get(call.name, call.name))
        part = self.blocks.open(replace(call, name=repair.name))
        self._calls[part] = call, repair
        return part

    def _write_arguments(self, part: Part, piece: str) -> None:
        # Anthropic's SDK raises on arguments that so far are only white space.
        if piece and (part.pieces or not piece.isspace()):
            self.blocks.write(part, piece)


def true_reason(reason: StopReason, *, has_calls: bool) -> StopReason:
    """Upstreams get this wrong both ways, and agents go by it."""
    if reason in ("length", "refusal"):
        return reason
    return "tool_calls" if has_calls else "end" if reason == "tool_calls" else reason
