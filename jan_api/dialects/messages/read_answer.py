"""Reads a Messages upstream's answer as events."""

from jan_api.conversation import Reasoning, Text, ToolCall
from jan_api.dialects.decoding import CallIds, malformed
from jan_api.dialects.messages.shapes import EVENT, STOP_REASONS, WireBlock, WireEvent
from jan_api.dialects.translating import EventReader, Part
from jan_api.wire import encode


class MessagesReader(EventReader):
    """Reads one Messages answer, whole or streamed, as neutral events."""

    shape = EVENT

    def __init__(self, ids: CallIds, names: dict[str, str], estimate: int) -> None:
        super().__init__(ids, names, estimate)
        self._parts: dict[int, Part] = {}
        self._signatures: dict[int, list[str]] = {}

    def read(self, event: WireEvent, data: bytes) -> None:
        if event.type == "content_block_delta" and event.delta:
            self._read_delta(event.index, event.delta)
            return
        self.usage = event.check(data, self.usage)
        if event.type == "content_block_start" and event.content_block:
            self._start_block(event.index, event.content_block)
        elif event.type == "content_block_stop":
            self._stop_block(event.index)
        elif isinstance(event.message, WireEvent) and event.message.stop_reason:
            # A call from Anthropic's code execution comes whole, in the stream's first event.
            self.read_whole(event.message, data)
        elif event.type == "message_start" and self.usage and self.usage.input:
            self.start.usage = self.usage
        elif event.type == "message_delta" and event.delta and event.delta.stop_reason:
            self._stop(event.delta.stop_reason, event.delta.stop_sequence)
        elif event.type == "message_stop":
            self.end_stream()

    def read_whole(self, message: WireEvent, body: bytes) -> None:
        self.usage = message.check(body, self.usage)
        if message.content is None:
            raise malformed()
        for index, block in enumerate(message.content):
            self._start_block(index, block)
            self._stop_block(index)
        self._stop(message.stop_reason or "", message.stop_sequence)

    def _start_block(self, index: int, block: WireBlock) -> None:
        if block.type == "tool_use" and block.name:
            self._parts[index] = self.open_call(ToolCall(self.ids.claim(block.id), block.name))
            if block.input:
                self.add_arguments(self._parts[index], encode(block.input).decode())
        elif block.type == "redacted_thinking":
            self.has_output = True
            self.blocks.seal(Reasoning("", str(block.data), "redacted"))
        self._read_delta(index, block)

    def _read_delta(self, index: int, delta: WireBlock) -> None:
        if delta.text:
            self.say(Text, delta.text)
        elif delta.thinking:
            self.say(Reasoning, delta.thinking)
        elif delta.partial_json and index in self._parts:
            self.add_arguments(self._parts[index], delta.partial_json)
        if delta.signature:
            self.has_output = True
            self._signatures.setdefault(index, []).append(delta.signature)

    def _stop_block(self, index: int) -> None:
        # llama-server stops all its blocks at the very end, with no signature to wait for.
        if signature := "".join(self._signatures.pop(index, ())):
            self.blocks.seal(Reasoning("", signature, "anthropic"))

    def _stop(self, reason: str, sequence: str | None) -> None:
        self.has_output = self.is_complete = True
        self.reason, self.stop_sequence = STOP_REASONS.get(reason, "end"), sequence
