"""The parts of a Messages answer that we read, and the tables for its stop reasons, usage and errors."""

from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from jan_api.conversation import Json
from jan_api.dialects.decoding import ReportedError
from jan_api.dialects.reported_cost import ReportedCost
from jan_api.errors import GatewayError
from jan_api.events import StopReason, Usage

WIRE_REASONS: dict[StopReason, str] = {
    "end": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "stop_sequence": "stop_sequence",
    "refusal": "refusal",
}
STOP_REASONS: dict[str, StopReason] = {wire: reason for reason, wire in WIRE_REASONS.items()} | {
    "model_context_window_exceeded": "length",
    "schema_enforcement_failed": "refusal",
}
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}

# Iterations that are billed, and are not in an answer's own counts.
_RUNS_ASIDE = ("compaction", "advisor_message")
_NOTHING = Usage()


class OutputDetails(Struct, gc=False):
    thinking_tokens: int | None = None


class CacheCreation(Struct, gc=False):
    ephemeral_1h_input_tokens: int | None = None


class ServerToolUse(Struct, gc=False):
    web_search_requests: int | None = None


class WireUsage(ReportedCost, gc=False):
    """The three input counts are disjoint."""

    input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens: int | None = None
    output_tokens_details: OutputDetails | None = None
    cache_creation: CacheCreation | None = None
    server_tool_use: ServerToolUse | None = None
    # The model's runs within this answer, each of which has a `type`.
    iterations: "list[WireUsage] | None" = None
    type: str | None = None

    def update(self, known: Usage | None) -> Usage | None:
        """Counts are cumulative, and a later event may leave some out."""
        known = known or _NOTHING
        own, aside = known.parts or (known, _NOTHING)
        own = self._counts(own)
        if self.iterations:
            runs = (run._counts(_NOTHING) for run in self.iterations if run.type in _RUNS_ASIDE)
            aside = sum(runs, _NOTHING)
        long = self.cache_creation and self.cache_creation.ephemeral_1h_input_tokens
        searches = self.server_tool_use and self.server_tool_use.web_search_requests
        usage = replace(
            own + aside,
            cache_written_long=long or known.cache_written_long,
            searches=searches or known.searches,
            cost=known.cost if (cost := self.nanos()) is None else cost,
            parts=None if aside is _NOTHING else (own, aside),
        )
        return usage if usage.input or usage.output else None

    def _counts(self, known: Usage) -> Usage:
        given = (self.input_tokens, self.cache_read_input_tokens, self.cache_creation_input_tokens)
        earlier = (known.input - known.cached - known.cache_written, known.cached, known.cache_written)
        # Zero is a count only beside another; all zeros are how some upstreams leave them out.
        fresh, cached, written = (
            old if new is None or not any(given) else new for new, old in zip(given, earlier, strict=True)
        )
        thinking = (self.output_tokens_details or OutputDetails()).thinking_tokens or known.reasoning
        return Usage(fresh + cached + written, self.output_tokens or known.output, cached, written, thinking)


class WireBlock(Struct, gc=False):
    """A content block, or a delta to one, or the delta to the message."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    data: Any = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    stop_reason: str | None = None
    stop_sequence: str | None = None


class WireEvent(Struct, gc=False):
    """An event of a stream, or a whole message."""

    type: str = ""
    index: int = 0
    delta: WireBlock | None = None
    content_block: WireBlock | None = None
    message: "WireEvent | str | None" = None
    content: list[WireBlock] | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None
    usage: WireUsage | None = None
    error: Any = None

    def check(self, data: bytes, known: Usage | None) -> Usage | None:
        """Raises the error that this is, or else gives the usage as it now stands."""
        if self.error:
            raise ReportedError(data)
        usage = self.message.usage if isinstance(self.message, WireEvent) else self.usage
        return usage.update(known) if usage else known


EVENT = msgspec.json.Decoder(WireEvent)


def write_usage(usage: Usage) -> Json:
    """The fields of a `message_delta`; a message has a few more."""
    return {
        "input_tokens": max(usage.input - usage.cached - usage.cache_written, 0),
        "cache_creation_input_tokens": usage.cache_written,
        "cache_read_input_tokens": usage.cached,
        "output_tokens": usage.output,
        "output_tokens_details": {"thinking_tokens": usage.reasoning} if usage.reasoning else None,
        "server_tool_use": None,
    }


def write_error(error: GatewayError) -> Json:
    fallback = "api_error" if error.status >= 500 else "invalid_request_error"
    body: Json = {"type": _ERROR_TYPES.get(error.status, fallback), "message": error.message}
    if error.code == "insufficient_quota":
        body["type"] = "billing_error"
    if error.details:
        body["details"] = list(error.details)
    return {"type": "error", "error": body, "request_id": None}
