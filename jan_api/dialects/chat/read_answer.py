"""Reads a chat upstream's answer as events."""

from jan_api.conversation import Json, Reasoning, Text
from jan_api.dialects.chat.calls import CallTracker, Slot
from jan_api.dialects.chat.reasoning import join_details, text_of
from jan_api.dialects.chat.shapes import CHUNK, DONE, FAILED_REASONS, STOP_REASONS, CallDelta, Said
from jan_api.dialects.chat.think_tags import ThinkTags
from jan_api.dialects.decoding import CallIds, ReportedError, malformed, parse
from jan_api.dialects.ordering import Part
from jan_api.dialects.translating import EventReader
from jan_api.sse import data_of
from jan_api.wire import encode


class ChatReader(EventReader):
    def __init__(self, ids: CallIds, names: dict[str, str], estimate: int) -> None:
        super().__init__(ids, names, estimate)
        self._tracker = CallTracker(ids)
        self._parts: dict[Slot, Part] = {}
        self._tags = ThinkTags()
        self._details: list[Json] = []

    def feed(self, frames: list[bytes]) -> None:
        for frame in frames:
            data = data_of(frame)
            if data == DONE:
                self.is_done = True
                self.is_complete = self.has_output
                return
            if data:
                self._read(data)

    def feed_whole(self, body: bytes) -> None:
        self._read(body)
        if not self.has_output:
            raise malformed()
        self.is_complete = True

    def finish(self) -> None:
        self._end_prose()
        super().finish()

    def _read(self, data: bytes) -> None:
        chunk = parse(CHUNK, data)
        if chunk.error:
            raise ReportedError(data)
        if chunk.usage:
            self.usage = chunk.usage.read() or self.usage
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        if said := choice.delta or choice.message:
            self._read_said(said, whole=choice.delta is None)
        if choice.finish_reason:
            if choice.finish_reason in FAILED_REASONS:
                raise ReportedError(data)
            self.has_output = self.is_complete = True
            self.reason = STOP_REASONS.get(choice.finish_reason, "end")
            if self.reason == "end" and isinstance(choice.stop_reason, str):
                self.reason, self.stop_sequence = "stop_sequence", choice.stop_reason

    def _read_said(self, said: Said, whole: bool) -> None:
        thought = said.reasoning_content or said.reasoning
        if said.reasoning_details:
            self._details += said.reasoning_details
            thought = thought or text_of(said.reasoning_details)
        if thought:
            self._say(Reasoning, thought)
        if content := said.content or said.refusal:
            if self._details:
                self._seal_reasoning()
            if not isinstance(content, str):
                self._read_parts(content)
            elif self._tags.is_over:
                self._say(Text, content)
            else:
                for kind, piece in self._tags.feed(content):
                    self._say(kind, piece)
        if said.tool_calls:
            self._end_prose()
            for delta in said.tool_calls:
                self._read_call(delta, whole)

    def _read_parts(self, parts: list[Json]) -> None:
        """Mistral's reasoning models answer in parts."""
        for part in parts:
            thinking = part.get("thinking")
            if isinstance(thinking, list):
                self._say(Reasoning, text_of([item for item in thinking if isinstance(item, dict)]))
            elif part.get("text"):
                self._say(Text, str(part["text"]))

    def _say(self, kind: type[Text] | type[Reasoning], piece: str) -> None:
        self.has_output = True
        self.pieces += 1
        self.blocks.text(kind, piece)

    def _read_call(self, delta: CallDelta, whole: bool) -> None:
        slot, opens, arguments = self._tracker.add(delta, whole=whole)
        if slot.call is None:
            return
        self.pieces += 1
        if opens:
            self._parts[slot] = self.open_call(slot.call)
        if arguments:
            self.blocks.write(self._parts[slot], arguments)

    def _end_prose(self) -> None:
        for kind, piece in self._tags.flush():
            if not piece.isspace() or self.is_complete:
                self._say(kind, piece)
        if self._details:
            self._seal_reasoning()

    def _seal_reasoning(self) -> None:
        details, self._details = join_details(self._details), []
        if any(detail.get("signature") or detail.get("data") for detail in details):
            self.blocks.seal(Reasoning("", encode(details).decode(), "details"))
