"""Passes on a Messages answer as it came, and rewrites only what a client would choke on."""

from msgspec import Raw

from jan_api.conversation import Json
from jan_api.dialects.decoding import CallIds, Decoder, malformed, parse_object
from jan_api.dialects.messages.shapes import EVENT, STOP_REASONS, WIRE_REASONS, WireBlock, WireEvent
from jan_api.dialects.translating import true_reason
from jan_api.repairs.arguments import CallRepair
from jan_api.sse import event_frame, relayed_frame
from jan_api.wire import encode

# The fields that the SDKs expect in a block even at its start, and their empty values.
_REQUIRED: dict[str, list[tuple[str, object]]] = {
    "text": [("text", "")],
    "thinking": [("thinking", ""), ("signature", "")],
    "tool_use": [("input", {})],
}


class MessagesRelay(Decoder[bytes]):
    """Relays one Messages answer, and passes its calls through the answer's repairs."""

    shape = EVENT

    def __init__(self, ids: CallIds) -> None:
        super().__init__()
        self._ids = ids
        self._has_calls = False
        self._is_stream = False
        # Those that are open, by their block's index.
        self._calls: dict[int, CallRepair] = {}

    def read(self, event: WireEvent, data: bytes) -> None:
        if self.has_output and event.type == "content_block_delta":
            delta = event.delta
            self.note_output((delta and (delta.text or delta.thinking or delta.partial_json)) or "")
            if self._calls and event.index in self._calls and event.delta:
                self._add_deltas(
                    self._calls[event.index].relay(event.delta.partial_json or "", data, _with_json)
                )
                return
        else:
            self._is_stream = True
            self.usage = event.check(data, self.usage)
            if not event.type.replace("_", "").isalnum():
                raise malformed()
            if event.type == "content_block_stop":
                self._end_calls([event.index])
            elif event.type in ("message_delta", "message_stop"):
                self._end_calls([*self._calls])
            if event.type == "message_stop":
                self.end_stream()
            if self.is_done or (event.type == "ping" and not self.has_output):
                return
            data = self._mend(event, data)
        # Clients go by the `event:` line, which some upstreams leave out.
        self.items.append(relayed_frame(event.type, data))

    def read_whole(self, message: WireEvent, body: bytes) -> None:
        self.usage = message.check(body, self.usage)
        if message.content is None:
            raise malformed()
        fixes = [self._check_block(block, index) for index, block in enumerate(message.content)]
        stop = self._check_stop(message.stop_reason)
        if stop or any(fixes):
            written = parse_object(body) | stop
            written["content"] = [block | fix for block, fix in zip(written["content"], fixes, strict=True)]
            body = encode(written)
        self.items.append(body)

    def finish(self) -> None:
        if self._is_stream:
            self.items.append(event_frame({"type": "message_stop"}))

    def _add_deltas(self, events: list[bytes]) -> None:
        self.items += [relayed_frame("content_block_delta", data) for data in events]

    def _end_calls(self, indexes: list[int]) -> None:
        for index in indexes:
            if call := self._calls.pop(index, None):
                self._add_deltas(call.relay_rest(_with_json))

    def _mend(self, event: WireEvent, data: bytes) -> bytes:
        """The SDK raises on a start or an end that has no usage."""
        fixes: dict[str, Json] = {}
        delta = event.delta or WireBlock()
        if isinstance(event.message, WireEvent) and event.message.stop_reason:
            self.has_output = self.is_complete = True
        if isinstance(event.message, WireEvent) and not event.message.usage:
            fixes["message"] = {"usage": {"input_tokens": 0, "output_tokens": 0}}
        elif event.type == "content_block_delta" and "" not in (delta.text, delta.thinking):
            self.note_output("")
        elif event.content_block:
            fixes["content_block"] = self._check_block(event.content_block, event.index)
        elif delta.stop_reason:
            self.has_output = self.is_complete = True
            fixes["delta"] = self._check_stop(delta.stop_reason)
            fixes["usage"] = {} if event.usage else {"output_tokens": self.pieces}
        if not any(fixes.values()):
            return data
        written = parse_object(data)
        return encode(written | {name: (written.get(name) or {}) | fix for name, fix in fixes.items()})

    def _check_block(self, block: WireBlock, index: int) -> Json:
        """The fields that have to change."""
        if block.type not in ("text", "thinking") or block.text or block.thinking:
            self.note_output(block.text or block.thinking or str(block.input))
        fix = {name: empty for name, empty in _REQUIRED.get(block.type, ()) if getattr(block, name) is None}
        if block.type != "tool_use":
            return fix
        self._has_calls = True
        if (claimed := self._ids.claim(block.id)) != block.id:
            fix["id"] = claimed
        call = self._calls[index] = self.repair.call(block.name or "")
        if block.name and call.name != block.name:
            fix["name"] = call.name
        if block.input and call.whole(encode(block.input).decode()) and call.repaired:
            fix["input"] = Raw(call.repaired)
        return fix

    def _check_stop(self, reason: str | None) -> Json:
        said = STOP_REASONS.get(reason or "end_turn")
        if said is None or said == (true := true_reason(said, has_calls=self._has_calls)):
            return {}
        return {"stop_reason": WIRE_REASONS[true]}


def _with_json(data: bytes, text: str) -> bytes:
    return encode(parse_object(data) | {"delta": {"type": "input_json_delta", "partial_json": text}})
