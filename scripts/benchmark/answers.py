"""The bytes of an upstream's answers, in the dialects that upstreams speak."""

import functools
from dataclasses import dataclass
from typing import Any

from msgspec.json import encode

from .script import EMBEDDING_WIDTH

Json = dict[str, Any]


@dataclass(frozen=True)
class Frames:
    """A stream is `start`, a `delta` for each piece, then `end`."""

    start: tuple[bytes, ...]
    delta: bytes
    end: tuple[bytes, ...]

    def carrying(self, piece: str) -> bytes:
        return self.delta % encode(piece)


def _frame(data: Json) -> bytes:
    name = b"event: %s\n" % data["type"].encode() if "type" in data else b""
    return name + b"data: " + encode(data).replace(b'"%s"', b"%s") + b"\n\n"


def _chat_object(kind: str, choices: list[Json], **more: Any) -> Json:
    head = {"id": "chatcmpl-9f2c41d07b6e", "object": kind, "created": 1_750_000_000, "model": "bench"}
    return {**head, "choices": choices, **more}


def _chunk(delta: Json, finish: str | None = None) -> bytes:
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
    return _frame(_chat_object("chat.completion.chunk", [choice]))


def llama_end(prompt_tokens: int, cached: int, tokens: int, timings: Json, with_usage: bool) -> list[bytes]:
    """How llama-server ends a stream: its timings ride on the last chunk."""
    usage = _chat_usage(tokens, prompt_tokens) | {"prompt_tokens_details": {"cached_tokens": cached}}
    chunks = [_chat_object("chat.completion.chunk", [{"index": 0, "delta": {}, "finish_reason": "stop"}])]
    if with_usage:
        chunks.append(_chat_object("chat.completion.chunk", [], usage=usage))
    chunks[-1]["timings"] = timings
    return [*map(_frame, chunks), b"data: [DONE]\n\n"]


def _chat_usage(tokens: int, prompt: int = 100) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": tokens, "total_tokens": prompt + tokens}


def _chat_end(finish: str, tokens: int) -> tuple[bytes, ...]:
    usage = _frame(_chat_object("chat.completion.chunk", [], usage=_chat_usage(tokens)))
    return _chunk({}, finish), usage, b"data: [DONE]\n\n"


def _message(content: list[Json], stop: str | None, tokens: int) -> Json:
    head = {"id": "msg_9f2c41d07b6e", "type": "message", "role": "assistant", "model": "bench"}
    usage = {"input_tokens": 100, "output_tokens": tokens}
    return {**head, "content": content, "stop_reason": stop, "stop_sequence": None, "usage": usage}


def _chat_frames(is_call: bool, tokens: int) -> Frames:
    role = _chunk({"role": "assistant", "content": ""})
    if not is_call:
        return Frames((role,), _chunk({"content": "%s"}), _chat_end("stop", tokens))
    opening = _chunk({"tool_calls": [_chat_call(0, "call_1", "write", "")]})
    delta = _chunk({"tool_calls": [{"index": 0, "function": {"arguments": "%s"}}]})
    return Frames((role, opening), delta, _chat_end("tool_calls", tokens))


def _messages_frames(is_call: bool, tokens: int) -> Frames:
    block: Json = {"type": "text", "text": ""}
    delta = {"type": "text_delta", "text": "%s"}
    if is_call:
        block = {"type": "tool_use", "id": "toolu_1", "name": "write", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": "%s"}
    stop = {"stop_reason": "tool_use" if is_call else "end_turn", "stop_sequence": None}
    start = (
        _frame({"type": "message_start", "message": _message([], None, 1)}),
        _frame({"type": "content_block_start", "index": 0, "content_block": block}),
    )
    end = (
        _frame({"type": "content_block_stop", "index": 0}),
        _frame({"type": "message_delta", "delta": stop, "usage": {"output_tokens": tokens}}),
        _frame({"type": "message_stop"}),
    )
    return Frames(start, _frame({"type": "content_block_delta", "index": 0, "delta": delta}), end)


def _responses_frames(tokens: int) -> Frames:
    """The events at the end repeat a text of the right length."""
    response = {"id": "resp_9f2c41d07b6e", "object": "response", "model": "bench", "status": "in_progress"}
    item = {"id": "msg_9f2c41d07b6e", "type": "message", "role": "assistant", "content": []}
    whole = item | {"content": [{"type": "output_text", "text": "word " * tokens}]}
    usage = {"input_tokens": 100, "output_tokens": tokens}
    start = (
        _frame({"type": "response.created", "response": response | {"output": []}}),
        _frame({"type": "response.output_item.added", "output_index": 0, "item": item}),
    )
    place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    done = response | {"status": "completed", "output": [whole], "usage": usage}
    end = (
        _frame({"type": "response.output_item.done", "output_index": 0, "item": whole}),
        _frame({"type": "response.completed", "response": done}),
    )
    return Frames(start, _frame({"type": "response.output_text.delta", **place, "delta": "%s"}), end)


@functools.cache
def frames(dialect: str, is_call: bool, tokens: int) -> Frames:
    if dialect == "responses":
        return _responses_frames(tokens)
    return (_chat_frames if dialect == "chat" else _messages_frames)(is_call, tokens)


def whole_text(dialect: str, text: str, tokens: int) -> bytes:
    if dialect == "messages":
        return encode(_message([{"type": "text", "text": text}], "end_turn", tokens))
    message = {"role": "assistant", "content": text}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}
    return encode(_chat_object("chat.completion", [choice], usage=_chat_usage(tokens)))


def _chat_call(index: int, call_id: str, name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"index": index, "id": call_id, "type": "function", "function": function}


def tool_call_stream(name: str, arguments_by_id: dict[str, Json]) -> list[bytes]:
    calls = [
        _chat_call(index, call_id, name, encode(arguments).decode())
        for index, (call_id, arguments) in enumerate(arguments_by_id.items())
    ]
    return [_chunk({"role": "assistant", "tool_calls": calls}), *_chat_end("tool_calls", len(calls))]


def embeddings(opening: str, count: int) -> bytes:
    """The opening travels in `id`, since a list of vectors has no text."""
    usage = encode({"prompt_tokens": count, "total_tokens": count})
    head = b'{"id":%s,"object":"list","model":"bench",' % encode(opening)
    return b'%s"data":%s,"usage":%s}' % (head, _vectors(count), usage)


@functools.cache
def _vectors(count: int) -> bytes:
    vector = [round(position * 0.61803398875 % 1 - 0.5, 9) for position in range(EMBEDDING_WIDTH)]
    return encode([{"object": "embedding", "index": index, "embedding": vector} for index in range(count)])


def model_list(count: int) -> bytes:
    models = [{"id": f"listed-{number}", "object": "model"} for number in range(count)]
    return encode({"object": "list", "data": models})


def error(message: str) -> Json:
    """One envelope that both dialects accept."""
    return {"type": "error", "error": {"type": "api_error", "message": message}}


def error_frame(message: str) -> bytes:
    return _frame(error(message))
