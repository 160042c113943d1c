"""Writes an answer for a Messages client."""

from msgspec import Raw
from msgspec.structs import replace

from jan_api.conversation import Json, Prompt, Reasoning, ServedCall, Text, ToolCall
from jan_api.dialects.messages import search
from jan_api.dialects.messages.shapes import WIRE_REASONS, write_error, write_usage
from jan_api.dialects.reasoning_token import write_token
from jan_api.errors import GatewayError
from jan_api.events import BlockEnd, BlockStart, Delta, Event, Finish, Output, Reply, Start, Usage
from jan_api.sse import event_frame
from jan_api.wire import Fields, encode, is_json_object, new_id

# Claude Code stops counting pings after 600 s, but goes on counting empty deltas.
_PINGS_SUFFICE_SECONDS = 480
_DELTAS = {
    Text: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    ToolCall: ("input_json_delta", "partial_json"),
    ServedCall: ("input_json_delta", "partial_json"),
}


class MessagesWriter:
    """Writes one call's answer for a Messages client, whole or as a stream, on that call's thread."""

    def __init__(self, model: str, fields: Fields, prompt: Prompt | None) -> None:
        self._model = model
        self._has_started = False
        self._index = -1
        self._block: Output | None = None
        # The open block is one that we opened only to send empty deltas in.
        self._is_filler = False
        self._before = self._after = b""
        self._searches: list[ServedCall] = []
        # Of the open block, once there are sources to cite.
        self._pieces: list[str] = []

    def reply(self, reply: Reply) -> Json:
        message = self._message(reply.finish.usage) | _write_stop(reply.finish)
        for block in reply.blocks:
            message["content"].append(_write_block(block))
            if isinstance(block, ServedCall):
                message["content"].append(self._write_search_result(block))
            elif isinstance(block, Text) and self._searches:
                message["content"][-1]["citations"] = (
                    search.write_citations(block.text, self._searches) or None
                )
        message["usage"] |= search.write_usage(self._searches)
        return message | reply.finish.extension

    def stream(self, events: list[Event]) -> bytes:
        frames: list[bytes] = []
        for event in events:
            if isinstance(event, Delta):
                frames += (self._before, encode(event.text), self._after)
                if self._searches:
                    self._pieces.append(event.text)
            elif isinstance(event, BlockStart):
                frames.append(self._start_block(event.block))
            elif isinstance(event, BlockEnd):
                frames.append(self._end_block(event.seal))
            elif isinstance(event, Start):
                frames.append(self._start(event.usage))
            else:
                frames.append(self._finish(event))
        return b"".join(frames)

    def keep_alive(self, silent_seconds: float) -> bytes:
        frames = event_frame({"type": "ping"})
        if silent_seconds < _PINGS_SUFFICE_SECONDS:
            return frames
        if self._block is None or _is_redacted(self._block):
            frames += self._start(Usage()) + self._end_block(None) + self._start_block(Text(""))
            self._is_filler = True
        return frames + self._before + b'""' + self._after

    def error(self, error: GatewayError) -> bytes:
        return event_frame(write_error(error))

    def _message(self, usage: Usage) -> Json:
        absent = dict.fromkeys(("cache_creation", "inference_geo", "service_tier", "speed"))
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            **dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container", "diagnostics")),
            "usage": write_usage(usage) | absent,
        }

    def _start(self, usage: Usage) -> bytes:
        if self._has_started:
            return b""
        self._has_started = True
        return event_frame({"type": "message_start", "message": self._message(usage)})

    def _start_block(self, block: Output) -> bytes:
        is_filler, self._is_filler = self._is_filler, False
        if is_filler and isinstance(block, Text):
            return b""
        frames = self._end_block(None)
        self._index += 1
        self._block, self._pieces = block, []
        kind, field = _DELTAS[type(block)]
        self._before, _, self._after = self._delta({"type": kind, field: ""}).rpartition(b'""')
        empty = _write_block(replace(block, arguments="{}") if isinstance(block, ToolCall) else block)
        if empty["type"] == "thinking":
            empty["signature"] = ""
        return frames + self._open(empty | {"input": {}} if isinstance(block, ServedCall) else empty)

    def _open(self, block: Json) -> bytes:
        return event_frame({"type": "content_block_start", "index": self._index, "content_block": block})

    def _close(self) -> bytes:
        return event_frame({"type": "content_block_stop", "index": self._index})

    def _write_search_result(self, call: ServedCall) -> Json:
        self._searches.append(call)
        return search.write_result(call)

    def _delta(self, delta: Json) -> bytes:
        return event_frame({"type": "content_block_delta", "index": self._index, "delta": delta})

    def _end_block(self, reasoning: Reasoning | None) -> bytes:
        block, self._block = self._block, None
        if block is None:
            return b""
        frames = b""
        if isinstance(block, Reasoning) and not _is_redacted(block):
            frames = self._delta({"type": "signature_delta", "signature": _signature(reasoning or block)})
        elif isinstance(block, Text) and self._searches:
            for citation in search.write_citations("".join(self._pieces), self._searches):
                frames += self._delta({"type": "citations_delta", "citation": citation})
        frames += self._close()
        if isinstance(block, ServedCall):
            self._index += 1
            frames += self._open(self._write_search_result(block)) + self._close()
        return frames

    def _finish(self, finish: Finish) -> bytes:
        usage = write_usage(finish.usage) | search.write_usage(self._searches)
        delta = {"type": "message_delta", "delta": _write_stop(finish), "usage": usage}
        return (
            self._end_block(None)
            + event_frame(delta | finish.extension)
            + event_frame({"type": "message_stop"})
        )


def _write_stop(finish: Finish) -> Json:
    reason = WIRE_REASONS[finish.reason]
    return {
        "stop_reason": reason,
        "stop_sequence": finish.stop_sequence,
        "stop_details": None,
        "container": None,
    }


def _is_redacted(block: Output) -> bool:
    return isinstance(block, Reasoning) and block.issuer == "redacted"


def _signature(block: Reasoning) -> str:
    return block.signature if block.issuer == "anthropic" else write_token(replace(block, text=""))


def _write_block(block: Output) -> Json:
    if isinstance(block, Text):
        return {"type": "text", "text": block.text, "citations": None}
    if isinstance(block, ServedCall):
        return search.write_use(block)
    if isinstance(block, ToolCall):
        # An empty object in place of broken arguments would let the tool run with its defaults.
        value = Raw(block.arguments) if is_json_object(block.arguments) else {"INVALID_JSON": block.arguments}
        return {
            "type": "tool_use",
            "id": block.id,
            "name": block.name,
            "input": value,
            "caller": {"type": "direct"},
        }
    if block.issuer == "redacted":
        return {"type": "redacted_thinking", "data": block.signature}
    return {"type": "thinking", "thinking": block.text, "signature": _signature(block)}
