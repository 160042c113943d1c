"""The part of reading an upstream's answer as events that does not depend on its dialect."""

from msgspec.structs import replace

from jan_api.conversation import ToolCall
from jan_api.dialects.decoding import CallIds, Decoder
from jan_api.dialects.ordering import Part, Sequencer
from jan_api.events import Event, Finish, Output, Start, StopReason, Usage


class EventReader(Decoder[Event]):
    """`names` maps shortened tool names back. `estimate` stands in until the upstream counts the prompt."""

    def __init__(self, ids: CallIds, names: dict[str, str], estimate: int) -> None:
        super().__init__()
        self.ids = ids
        self._names = names
        self.start = Start(Usage(input=estimate))
        self.items.append(self.start)
        self.blocks = Sequencer(self.items)
        self.reason: StopReason = "end"
        self.stop_sequence: str | None = None
        self._calls: list[ToolCall] = []

    def open_call(self, call: ToolCall) -> Part:
        self.has_output = True
        self._calls.append(call)
        return self.blocks.open(replace(call, name=self._names.get(call.name, call.name)))

    def replayable(self) -> list[Output]:
        return [*self.blocks.sealed, *self._calls]

    def finish(self) -> None:
        self.blocks.close(cut_off=self.reason == "length")
        reason = self.reason
        if reason not in ("length", "refusal"):
            # Upstreams get this wrong both ways, and agents go by it.
            reason = "tool_calls" if self._calls else "end" if reason == "tool_calls" else reason
        # With zero usage an agent would never compact.
        self.usage = self.usage or Usage(self.start.usage.input, self.pieces)
        self.items.append(Finish(reason, self.usage, self.stop_sequence))
