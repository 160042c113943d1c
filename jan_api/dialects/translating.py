"""The part of reading an upstream's answer as events that does not depend on its dialect."""

from msgspec.structs import replace

from jan_api.conversation import Reasoning, Text, ToolCall
from jan_api.dialects.decoding import CallIds, Decoder
from jan_api.dialects.ordering import Part, Sequencer
from jan_api.events import Event, Finish, Output, Start, StopReason, Usage


class EventReader(Decoder[Event]):
    """`names` maps shortened tool names back. `estimate` stands in until the upstream counts the prompt."""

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
        self._calls: list[tuple[ToolCall, Part]] = []

    def open_call(self, call: ToolCall) -> Part:
        self.note_output(call.name)
        part = self.blocks.open(replace(call, name=self._names.get(call.name, call.name)))
        self._calls.append((call, part))
        return part

    def say(self, kind: type[Text] | type[Reasoning], piece: str) -> None:
        self.note_output(piece)
        self.blocks.text(kind, piece)

    def add_arguments(self, part: Part, piece: str) -> None:
        # Anthropic's SDK raises on arguments that so far are only white space.
        if part.pieces or not piece.isspace():
            self.note_output(piece)
            self.blocks.write(part, piece)

    def replayable(self) -> list[Output]:
        calls = [replace(call, arguments="".join(part.pieces)) for call, part in self._calls]
        return [*self.blocks.sealed, *calls]

    def finish(self) -> None:
        self.blocks.close(cut_off=self.reason == "length")
        # With zero usage an agent would never compact.
        usage = self.usage or Usage(output=self.pieces)
        self.usage = replace(usage, input=usage.input or self._estimate)
        reason = true_reason(self.reason, has_calls=bool(self._calls))
        self.items.append(
            Finish(reason, self.usage, self.stop_sequence if reason == "stop_sequence" else None)
        )


def true_reason(reason: StopReason, *, has_calls: bool) -> StopReason:
    """Upstreams get this wrong both ways, and agents go by it."""
    if reason in ("length", "refusal"):
        return reason
    return "tool_calls" if has_calls else "end" if reason == "tool_calls" else reason
