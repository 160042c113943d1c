"""Reads a chat upstream's answer as events."""

from jan_api.conversation import Json, Reasoning, Text
from jan_api.dialects.chat.calls import CallTracker, Slot
from jan_api.dialects.chat.reasoning import ThinkTags, join_details, text_of
from jan_api.dialects.chat.shapes import CHUNK, STOP_REASONS, CallDelta, Chunk, Said, split_part
from jan_api.dialects.decoding import CallIds, malformed
from jan_api.dialects.translating import EventReader, Part
from jan_api.events import Delta
from jan_api.wire import encode


class ChatReader(EventReader):
    """Reads the first choice of one chat answer, whole or streamed, as neutral events."""

    shape = CHUNK

    def __init__(self, ids: CallIds, names: dict[str, str], estimate: int) -> None:
        super().__init__(ids, names, estimate)
        self._tracker = CallTracker(ids)
        self._parts: dict[Slot, Part] = {}
        self._tags = ThinkTags()
        self._details: list[Json] = []
        # Most chunks only add to a text that is under way, and take a short cut.
        self._is_mid_text = False

    def read(self, chunk: Chunk, data: bytes) -> None:
        choice = chunk.choices[0] if chunk.choices else None
        if chunk.usage or chunk.timings or chunk.prompt_progress:
            self.usage = chunk.read_usage() or self.usage
            if chunk.prompt_progress and self.usage:
                self.start.usage = self.usage
        if chunk.error or (choice and choice.finish_reason):
            chunk.raise_if_failed(data)
        if choice is None:
            return
        said = choice.delta or choice.message
        if (
            said
            and self._is_mid_text
            and type(text := said.content) is str
            and text
            and said == Said(content=text)
        ):
            self.note_output(text)
            if self.text is None or (text := self.text.feed(text)):
                self.items.append(Delta(text))
        elif said:
            self._read_said(said, choice.delta is None)
            self._is_mid_text = self._tags.is_over and not self._details and self.blocks.live is Text
        if choice.finish_reason:
            self.has_output = self.is_complete = True
            self.reason = STOP_REASONS.get(choice.finish_reason, "end")
            if self.reason == "end" and isinstance(choice.stop_reason, str):
                self.reason, self.stop_sequence = "stop_sequence", choice.stop_reason

    def read_whole(self, chunk: Chunk, body: bytes) -> None:
        self.read(chunk, body)
        if not self.has_output:
            raise malformed()

    def finish(self) -> None:
        self._end_prose()
        super().finish()

    def _read_said(self, said: Said, whole: bool) -> None:
        thought = said.reasoning_content or said.reasoning
        if said.reasoning_details:
            self._details += said.reasoning_details
            thought = thought or text_of(said.reasoning_details)
        if thought:
            self.say(Reasoning, thought)
        if content := said.content or said.refusal:
            if self._details:
                self._seal_reasoning()
            if not isinstance(content, str):
                self._read_parts(content)
            elif self._tags.is_over:
                self.say(Text, content)
            else:
                for kind, piece in self._tags.feed(content):
                    if kind is Reasoning:
                        self.repair.note("think_tags")
                    self.say(kind, piece)
        if said.tool_calls:
            self._end_prose()
            for delta in said.tool_calls:
                self._read_call(delta, whole)

    def _read_parts(self, parts: list[Json]) -> None:
        for thought, text in map(split_part, parts):
            if thought:
                self.say(Reasoning, thought)
            elif text:
                self.say(Text, text)

    def _read_call(self, delta: CallDelta, whole: bool) -> None:
        slot, opens, arguments = self._tracker.add(delta, whole=whole)
        if slot.call is None:
            return
        if opens:
            self._parts[slot] = self.open_call(slot.call)
        if arguments:
            self.add_arguments(self._parts[slot], arguments)

    def _end_prose(self) -> None:
        for kind, piece in self._tags.flush():
            if not piece.isspace() or self.is_complete:
                self.say(kind, piece)
        if self._details:
            self._seal_reasoning()

    def _seal_reasoning(self) -> None:
        details, self._details = join_details(self._details), []
        if any(detail.get("signature") or detail.get("data") for detail in details):
            self.blocks.seal(Reasoning("", encode(details).decode(), "details"))
