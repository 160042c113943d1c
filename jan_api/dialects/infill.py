"""Calls llama-server's /infill for a completion that has a `suffix`, which its /v1 would ignore."""

import time
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from jan_api.conversation import Json
from jan_api.dialects.decoding import DONE, parse
from jan_api.dialects.rewrite import Need, Rewrite
from jan_api.dialects.writing import untranslatable
from jan_api.quirks import Quirks
from jan_api.sse import Framer, data_of
from jan_api.wire import Fields, encode, new_id, read_value, take, take_strings


class _Piece(Struct):
    """One event of a stream, or the whole answer."""

    content: str = ""
    stop: bool = False
    stop_type: str = ""
    tokens_evaluated: int = 0
    tokens_predicted: int = 0
    error: Any = None


_PIECE = msgspec.json.Decoder(_Piece)


class Infill(Rewrite):
    """The route takes OpenAI's sampling fields and `max_tokens` as they are."""

    dialect = "infill"
    path = "/infill"
    stream_type = "event-stream"

    def __init__(
        self, quirks: Quirks, choose_window: Callable[[Need], int | None] = lambda need: None
    ) -> None:
        super().__init__(quirks, choose_window)
        self._framer = Framer()
        self._head: Json = {"id": new_id("cmpl-"), "object": "text_completion", "created": int(time.time())}

    def write(self, body: Json, sent: Fields, dropped: list[str], estimate: int) -> Json:
        rest = {name: read_value(name, encode(value)) for name, value in body.items()}
        if type(prompt := rest.pop("prompt")) is not str:
            raise untranslatable("A `prompt` that is not one text, with a `suffix`,")
        if rest.get("logprobs") or any(rest.get(name) not in (None, 1) for name in ("n", "best_of")):
            raise untranslatable("`logprobs`, `n` or `best_of` with a `suffix`")
        self._head["model"] = rest["model"]
        gap = {"input_prefix": prompt, "input_suffix": take(rest, "suffix", str)}
        return rest | gap | {"stop": take_strings(rest, "stop")}

    def feed(self, data: bytes) -> list[bytes]:
        frames = []
        for event in filter(None, map(data_of, self._framer.feed(data))):
            chunk = self._convert(event)
            usage = chunk.pop("usage", None)
            frames.append(encode(chunk))
            if usage:
                frames += [encode(chunk | {"choices": [], "usage": usage}), DONE]
        return [b"data: " + frame for frame in frames]

    def read_whole(self, body: bytes) -> bytes:
        return encode(self._convert(body))

    def _convert(self, data: bytes) -> Json:
        piece = parse(_PIECE, data)
        if piece.error:
            return {"error": piece.error}
        choice = {"index": 0, "text": piece.content, "logprobs": None, "finish_reason": None}
        if not piece.stop:
            return self._head | {"choices": [choice]}
        choice["finish_reason"] = "length" if piece.stop_type == "limit" else "stop"
        read, written = piece.tokens_evaluated, piece.tokens_predicted
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return self._head | {"choices": [choice], "usage": usage}
