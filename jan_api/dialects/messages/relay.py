"""Passes on a Messages answer as it came, and rewrites only what a client would choke on."""

from jan_api.conversation import Json
from jan_api.dialects.decoding import CallIds, Decoder, ReportedError, malformed, parse, parse_object
from jan_api.dialects.messages.shapes import EVENT, WireBlock, WireEvent
from jan_api.sse import data_of, event_frame
from jan_api.wire import encode


class MessagesRelay(Decoder[bytes]):
    def __init__(self, ids: CallIds) -> None:
        super().__init__()
        self._ids = ids
        self._called_tools = False
        self._is_stream = False

    def feed(self, frames: list[bytes]) -> None:
        self._is_stream = True
        for frame in frames:
            if not (data := data_of(frame)) or data == b"[DONE]":
                continue
            event = self._parse(data)
            if event.type == "message_stop":
                self.is_done = True
                self.is_complete = self.has_output
                return
            if not event.type.replace("_", "").isalnum():
                raise malformed()
            if event.type != "ping" or self.has_output:
                # Clients go by the `event:` line, which some upstreams leave out.
                data = self._check(event, data).replace(b"\n", b" ")
                self.items.append(b"event: %b\ndata: %b\n\n" % (event.type.encode(), data))

    def feed_whole(self, body: bytes) -> None:
        message = self._parse(body)
        if message.content is None:
            raise malformed()
        fixes = [self._check_block(block) for block in message.content]
        stop = self._check_stop(message.stop_reason)
        if stop or any(fixes):
            written = parse_object(body) | stop
            written["content"] = [block | fix for block, fix in zip(written["content"], fixes, strict=True)]
            body = encode(written)
        self.pieces = len(body) // 4
        self.has_output = self.is_complete = True
        self.items.append(body)

    def finish(self) -> None:
        if self._is_stream:
            self.items.append(event_frame({"type": "message_stop"}))

    def _parse(self, data: bytes) -> WireEvent:
        event = parse(EVENT, data)
        if event.error:
            raise ReportedError(data)
        self.usage = event.update_usage(self.usage)
        return event

    def _check(self, event: WireEvent, data: bytes) -> bytes:
        field, fix = "", {}
        if event.type == "content_block_delta":
            delta = event.delta
            if not self.has_output and delta and (delta.text == "" or delta.thinking == ""):
                return data
            self.has_output = True
            self.pieces += 1
        elif event.content_block:
            self.has_output |= event.content_block.type not in ("text", "thinking")
            field, fix = "content_block", self._check_block(event.content_block)
        elif event.delta and event.delta.stop_reason:
            self.has_output = self.is_complete = True
            field, fix = "delta", self._check_stop(event.delta.stop_reason)
        if not fix:
            return data
        written = parse_object(data)
        return encode(written | {field: written[field] | fix})

    def _check_block(self, block: WireBlock) -> Json:
        if block.type != "tool_use":
            return {}
        self._called_tools = True
        fix: Json = {"input": {}} if block.input is None else {}
        claimed = self._ids.claim(block.id)
        return fix if claimed == block.id else fix | {"id": claimed}

    def _check_stop(self, reason: str | None) -> Json:
        return {"stop_reason": "tool_use"} if self._called_tools and reason == "end_turn" else {}
