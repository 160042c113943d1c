"""The parts of a chat answer that we read, and the tables for its stop reasons and usage."""

from typing import Any

import msgspec
from msgspec import Struct

from jan_api.conversation import Json, ToolCall
from jan_api.dialects.decoding import ReportedError
from jan_api.dialects.reported_cost import ReportedCost
from jan_api.events import StopReason, Usage

DONE_FRAME = b"data: [DONE]\n\n"
FINISH_REASONS: dict[StopReason, str] = {
    "stop_sequence": "stop",
    "end": "stop",
    "length": "length",
    "tool_calls": "tool_calls",
    "refusal": "content_filter",
}
# The last three are what Mistral and some proxies say for "length".
STOP_REASONS: dict[str, StopReason] = {wire: reason for reason, wire in FINISH_REASONS.items()} | {
    "model_length": "length",
    "max_tokens": "length",
    "MAX_TOKENS": "length",
}
# The second is DeepSeek's.
FAILED_REASONS = ("error", "insufficient_system_resource")


class Function(Struct, gc=False):
    name: str | None = None
    arguments: str | Json | None = None


class CallDelta(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    type: str | None = None
    function: Function | None = None
    extra_content: Any = None


class Said(Struct, gc=False):
    """A chunk's `delta`, or a whole answer's `message`."""

    role: str | None = None
    content: str | list[Json] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[Json] | None = None
    tool_calls: list[CallDelta] | None = None
    audio: Any = None
    function_call: Any = None

    def pieces(self) -> list[object]:
        """Whatever the model said here, in any field."""
        prose = (
            self.content,
            self.refusal,
            self.reasoning_content or self.reasoning or self.reasoning_details,
        )
        calls = [call.function.arguments or "{}" for call in self.tool_calls or () if call.function]
        return [piece for piece in (*prose, *calls, self.function_call) if piece]


class Choice(Struct, gc=False):
    index: int | None = None
    delta: Said | None = None
    message: Said | None = None
    # The output of /completions.
    text: str | None = None
    finish_reason: str | None = None
    # vLLM names the stop sequence that matched.
    stop_reason: Any = None


class Details(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class WireUsage(ReportedCost, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: Details | None = None
    completion_tokens_details: Details | None = None
    prompt_cache_hit_tokens: int | None = None

    def read(self) -> Usage | None:
        """Gemini counts thinking in the total alone, and rerankers report nothing but the total."""
        prompt = self.prompt_tokens or (0 if self.completion_tokens else self.total_tokens) or 0
        output = max(self.completion_tokens or 0, (self.total_tokens or 0) - prompt)
        details = self.prompt_tokens_details or Details()
        cached = details.cached_tokens or self.prompt_cache_hit_tokens or 0
        reasoning = (self.completion_tokens_details or Details()).reasoning_tokens or 0
        written = details.cache_write_tokens or 0
        if cached + written > prompt:
            # Through OpenRouter, Gemini reports the tokens that it has just stored as read too.
            written = max(min(written, prompt) - cached, 0)
        return (
            Usage(prompt, output, cached, written, reasoning, cost=self.nanos()) if prompt or output else None
        )


class Chunk(Struct, gc=False):
    """A chunk of a stream, or a whole answer."""

    object: str | None = None
    choices: list[Choice] | None = None
    usage: WireUsage | None = None
    error: Any = None
    # llama-server's own counts.
    timings: Any = None
    prompt_progress: Any = None

    def read_usage(self) -> Usage | None:
        if self.usage:
            return self.usage.read()
        if total := _count(self.prompt_progress, "total"):
            return Usage(total, cached=_count(self.prompt_progress, "cache"))
        cached, fresh, output = (_count(self.timings, it) for it in ("cache_n", "prompt_n", "predicted_n"))
        return Usage(cached + fresh, output, cached) if output else None

    def raise_if_failed(self, data: bytes) -> None:
        if self.error or any(choice.finish_reason in FAILED_REASONS for choice in self.choices or ()):
            raise ReportedError(data)


CHUNK = msgspec.json.Decoder(Chunk)


def _count(counts: Any, name: str) -> int:
    count = counts.get(name) if type(counts) is dict else None
    return count if type(count) is int else 0


def write_usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": usage.cache_written},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }


def split_part(part: Json) -> tuple[str, str]:
    """The reasoning and the text in one part of an answer, as Mistral's reasoning models write them."""
    thinking = part.get("thinking")
    if type(thinking) is list:
        thinking = "".join(str(item.get("text") or "") for item in thinking if type(item) is dict)
    return str(thinking or ""), str(part.get("text") or "")


def signature_of(extra_content: Any) -> str:
    google = extra_content.get("google") if type(extra_content) is dict else None
    signature = google.get("thought_signature") if type(google) is dict else None
    return signature if type(signature) is str else ""


def write_call(call: ToolCall) -> Json:
    written: Json = {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }
    if call.signature:
        written["extra_content"] = {"google": {"thought_signature": call.signature}}
    return written
