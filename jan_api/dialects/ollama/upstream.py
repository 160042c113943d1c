"""Calls Ollama's own routes in place of its /v1, which takes no window and cuts what does not fit."""

import base64
import struct
import time
from collections.abc import Callable
from typing import Any, ClassVar

import msgspec
from msgspec import Raw, Struct

from jan_api.conversation import Json
from jan_api.dialects.decoding import DONE, estimate_tokens, malformed, parse, parse_object
from jan_api.dialects.ollama.dropped_calls import DroppedCalls
from jan_api.dialects.ollama.shapes import (
    NAME,
    SAMPLING_OPTIONS,
    STREAM_TYPE,
    Call,
    Function,
    field_names,
)
from jan_api.dialects.ollama.write_messages import write_forced_format, write_messages
from jan_api.dialects.rewrite import Need, Rewrite
from jan_api.dialects.writing import untranslatable
from jan_api.errors import UpstreamError
from jan_api.quirks import Quirks
from jan_api.sse import MAX_FRAME_BYTES, check_answer
from jan_api.wire import Fields, encode, new_id, present, read_value, read_values, take, take_strings

# A model's `defaults` give these beside OpenAI's fields.
_OWN_OPTIONS = (
    *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap"),
    *("typical_p", "repeat_last_n"),
)
# These leave the answer as it is.
_UNNEEDED = {
    *("stream_options", "user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "n", "best_of", "options"),
}
_IMPOSSIBLE = ("logit_bias", "audio", "functions", "grammar", "json_schema", "web_search_options", "echo")


class _Message(Struct):
    content: str = ""
    thinking: str = ""
    tool_calls: list[Call] | None = None


class _Chunk(Struct):
    """One line of an answer from /api/chat or /api/generate, or all of it."""

    done: bool | None = None
    done_reason: str = ""
    model: str = ""
    message: _Message = msgspec.field(default_factory=_Message)
    response: str = ""
    logprobs: list[Json] | None = None
    prompt_eval_count: int = 0
    eval_count: int = 0
    error: Any = None
    status: int | None = None


class _Vectors(Struct):
    embeddings: list[Raw]
    model: str = ""
    prompt_eval_count: int = 0


_CHUNK, _VECTORS = msgspec.json.Decoder(_Chunk), msgspec.json.Decoder(_Vectors)
_FUNCTION, _FLOATS = msgspec.json.Decoder(Function), msgspec.json.Decoder(list[float])


class _OwnRoute(Rewrite):
    dialect = NAME
    stream_type = STREAM_TYPE

    def write(self, body: Json, sent: Fields, dropped: list[str], estimate: int) -> Json:
        """Each step takes the fields that it has read out of `rest`, and what remains is dropped."""
        rest = {name: read_value(name, encode(value)) for name, value in body.items()}
        for name in _IMPOSSIBLE:
            if rest.get(name):
                raise untranslatable(f"`{name}`")
        for name in ("n", "best_of"):
            if rest.get(name) not in (None, 1):
                raise untranslatable(f"`{name}`")
        # A client of Ollama's has these, and no other API can carry them this far.
        own = read_values(sent, "options", "keep_alive", "raw")
        options = take(own, "options", dict, {})
        carried = {"keep_alive", *(f"options.{name}" for name in options)}
        options = take(rest, "options", dict, {}) | _take_out(rest, *_OWN_OPTIONS) | options
        written = (
            _take_out(rest, "model", "keep_alive") | _take_out(own, "keep_alive", "raw") | {"truncate": False}
        )
        # The body has the limit too, and there it may have been lowered.
        options.pop("num_predict", None)
        written |= self._write(rest, options)
        limit = options.get("num_predict") if "stream" in written else 0
        asked = take(options, "num_ctx", int, 0)
        self.window = self.choose_window(Need(self._tokens(written, estimate), limit, asked))
        dropped[:] = [name for name in dropped if name not in carried]
        dropped += field_names({name: value for name, value in rest.items() if name not in _UNNEEDED})
        return written | {"options": options | present(num_ctx=self.window)}

    def _write(self, rest: Json, options: Json) -> Json:
        raise NotImplementedError

    def _tokens(self, written: Json, estimate: int) -> int:
        return estimate


class _Generation(_OwnRoute):
    """What /api/chat and /api/generate share: their options, and an answer of one JSON object a line."""

    # The `object` of a chunk and of a whole answer, and what their ids begin with.
    names: ClassVar[tuple[str, str, str]]

    def __init__(self, quirks: Quirks, choose_window: Callable[[Need], int | None]) -> None:
        super().__init__(quirks, choose_window)
        self._pending = bytearray()
        self._head: Json = {"id": new_id(self.names[2]), "object": self.names[0], "created": int(time.time())}

    def feed(self, data: bytes) -> list[bytes]:
        self._pending += data
        if b"\n" not in data:
            if len(self._pending) > MAX_FRAME_BYTES:
                raise UpstreamError("down", f"sent a line of over {MAX_FRAME_BYTES >> 20} MB")
            return []
        *lines, self._pending = self._pending.split(b"\n")
        return [b"data: " + it for line in lines if line.strip() for it in self._read_line(bytes(line))]

    def read_whole(self, body: bytes) -> bytes:
        answer = self._convert(parse(_CHUNK, body), "message")
        return encode(answer if "error" in answer else answer | {"object": self.names[1]})

    def _write(self, rest: Json, options: Json) -> Json:
        limit = take(rest, "max_completion_tokens", int, take(rest, "max_tokens", int, -1))
        if limit >= 0:
            # To Ollama, 0 is no limit.
            options["num_predict"] = max(limit, 1)
        options |= _take_out(rest, *SAMPLING_OPTIONS) | present(stop=take_strings(rest, "stop") or None)
        stream = take(rest, "stream", bool, False)
        _take_out(rest, "max_completion_tokens", "max_tokens", "stop", "stream")
        # Or it would forget the start of the prompt when the answer fills the window.
        return {"stream": stream, "shift": False}

    def _read_line(self, line: bytes) -> list[bytes]:
        check_answer(line)
        chunk = self._convert(parse(_CHUNK, line), "delta")
        if (usage := chunk.pop("usage", None)) is None:
            return [encode(chunk)] if chunk else []
        return [encode(chunk), encode(chunk | {"choices": [], "usage": usage}), DONE]

    def _convert(self, chunk: _Chunk, field: str) -> Json:
        """Empty if there is nothing to pass on yet."""
        if chunk.error:
            return {"error": {"message": str(chunk.error), "code": chunk.status}}
        if chunk.done is None or (field == "message" and not chunk.done):
            raise malformed()
        if not (choice := self._choice(chunk, field)) or "error" in choice:
            return choice
        reason = None
        if chunk.done:
            reason = "length" if chunk.done_reason == "length" else choice.get("finish_reason", "stop")
        answer = self._head | {
            "model": chunk.model,
            "choices": [choice | {"index": 0, "finish_reason": reason}],
        }
        if chunk.done:
            answer["usage"] = _usage(chunk.prompt_eval_count, chunk.eval_count)
        return answer

    def _choice(self, chunk: _Chunk, field: str) -> Json:
        raise NotImplementedError


class _Chat(_Generation):
    """Ollama has no `tool_choice`. So a call that is required is asked for as JSON of a call's shape."""

    path = "/api/chat"
    names = ("chat.completion.chunk", "chat.completion", "chatcmpl-")

    def __init__(self, quirks: Quirks, choose_window: Callable[[Need], int | None]) -> None:
        super().__init__(quirks, choose_window)
        # The text so far, while that is to become a call.
        self._forced: list[str] | None = None
        self._dropped: DroppedCalls | None = None
        self._wants_logprobs = False
        self._calls = 0
        self._has_begun = False

    def _write(self, rest: Json, options: Json) -> Json:
        written: Json = super()._write(rest, options) | {"messages": write_messages(rest.pop("messages"))}
        written |= _take_out(rest, "tools", "logprobs", "top_logprobs")
        written |= present(think=_take_think(rest), format=_take_format(rest))
        choice = rest.pop("tool_choice", None)
        if choice in ("required", "any") and written.get("tools"):
            written["format"], self._forced = write_forced_format(written["tools"]), []
        elif choice not in (None, "auto"):
            raise untranslatable("`tool_choice`")
        if rest.get("parallel_tool_calls") or self._forced is not None:
            rest.pop("parallel_tool_calls", None)
        self._wants_logprobs = bool(written.get("logprobs"))
        if written.get("tools") and self._forced is None:
            self._dropped = DroppedCalls()
            written |= present(logprobs=self.quirks.drops_calls or None)
        return written

    def _choice(self, chunk: _Chunk, field: str) -> Json:
        text, calls = chunk.message.content, chunk.message.tool_calls or []
        if self._forced is not None:
            self._forced.append(text)
            text = ""
            if chunk.done and not (calls or self._calls or chunk.done_reason == "length"):
                try:
                    calls = [Call(function=parse(_FUNCTION, "".join(self._forced).encode()))]
                except UpstreamError:
                    return _no_call("`tool_choice` requires a tool call, and this model did not write one.")
        elif (dropped := self._dropped) and not (calls or self._calls):
            dropped.note(chunk.message.thinking, text, chunk.logprobs or [])
            if chunk.done:
                text += dropped.recover()
                if chunk.done_reason == "stop" and dropped.is_all_lost(chunk.eval_count):
                    return _no_call("Ollama has dropped a tool call that it could not read. Ask again.")
        if not self._wants_logprobs:
            chunk.logprobs = None
        if not (text or calls or chunk.message.thinking or chunk.logprobs or chunk.done):
            return {}
        said = present(
            role=None if self._has_begun else "assistant", reasoning=chunk.message.thinking or None
        )
        said["content"], self._has_begun = text, True
        if calls:
            said["tool_calls"] = [self._write_call(call) for call in calls]
        choice: Json = {field: said, "logprobs": None}
        if chunk.logprobs:
            choice["logprobs"] = {"content": [{"top_logprobs": []} | it for it in chunk.logprobs]}
        return choice | {"finish_reason": "tool_calls"} if self._calls else choice

    def _write_call(self, call: Call) -> Json:
        self._calls += 1
        arguments = encode(parse_object(bytes(call.function.arguments))).decode()
        function = {"name": call.function.name, "arguments": arguments}
        call_id = call.id or new_id("call_")
        return {"index": self._calls - 1, "id": call_id, "type": "function", "function": function}


class _Generate(_Generation):
    path = "/api/generate"
    names = ("text_completion", "text_completion", "cmpl-")

    def _write(self, rest: Json, options: Json) -> Json:
        prompts = rest.pop("prompt")
        prompts = prompts if type(prompts) is list else [prompts]
        if len(prompts) != 1 or type(prompts[0]) is not str:
            raise untranslatable("A `prompt` that is not one text")
        written = super()._write(rest, options) | {"prompt": prompts[0]} | _take_out(rest, "suffix", "raw")
        if top := take(rest, "logprobs", int, 0):
            written |= {"logprobs": True, "top_logprobs": top}
        rest.pop("logprobs", None)
        return written

    def _choice(self, chunk: _Chunk, field: str) -> Json:
        if not (chunk.response or chunk.logprobs or chunk.done):
            return {}
        return {"text": chunk.response, "logprobs": chunk.logprobs and {"content": chunk.logprobs}}


class _Embed(_OwnRoute):
    path = "/api/embed"
    _is_base64 = False

    def _write(self, rest: Json, options: Json) -> Json:
        self._is_base64 = rest.pop("encoding_format", None) == "base64"
        texts = take_strings(rest, "input")
        _take_out(rest, "input", "stream")
        return {"input": texts} | _take_out(rest, "dimensions")

    def _tokens(self, written: Json, estimate: int) -> int:
        return round(max(map(estimate_tokens, written["input"]), default=0))

    def feed(self, data: bytes) -> list[bytes]:
        raise malformed()

    def read_whole(self, body: bytes) -> bytes:
        answer = parse(_VECTORS, body)
        data = [
            {"object": "embedding", "index": index, "embedding": _pack(it) if self._is_base64 else it}
            for index, it in enumerate(answer.embeddings)
        ]
        usage = {"prompt_tokens": answer.prompt_eval_count, "total_tokens": answer.prompt_eval_count}
        return encode({"object": "list", "data": data, "model": answer.model, "usage": usage})


OWN_ROUTES: dict[str, type[Rewrite]] = {
    "/chat/completions": _Chat,
    "/completions": _Generate,
    "/embeddings": _Embed,
}


def _no_call(problem: str) -> Json:
    return {"error": {"message": problem, "code": "tool_use_failed"}}


def _take_out(rest: Json, *names: str) -> Json:
    return present(**{name: rest.pop(name, None) for name in names})


def _take_think(rest: Json) -> bool | str | None:
    """Clients say it in any of three ways."""
    effort = take(rest, "reasoning_effort", str, take(rest, "reasoning", dict, {}).get("effort"))
    _take_out(rest, "reasoning_effort", "reasoning")
    if take(rest, "chat_template_kwargs", dict, {}) == {"enable_thinking": False}:
        del rest["chat_template_kwargs"]
        return False
    return False if effort == "none" else effort


def _take_format(rest: Json) -> Json | str | None:
    wanted = rest.pop("response_format", None) or {"type": "text"}
    if wanted["type"] == "text":
        return None
    if wanted["type"] not in ("json_object", "json_schema"):
        raise untranslatable("`response_format`")
    return (wanted.get("json_schema") or wanted).get("schema") or "json"


def _usage(prompt: int, output: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}


def _pack(vector: Raw) -> str:
    numbers = parse(_FLOATS, bytes(vector))
    try:
        return base64.b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()
    except OverflowError:
        raise malformed() from None
