"""The parts of a Responses answer that we read."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from jan_api.conversation import Json
from jan_api.dialects.decoding import ReportedError, malformed, parse, parse_object
from jan_api.dialects.reported_cost import ReportedCost
from jan_api.events import StopReason, Usage
from jan_api.wire import encode

ENDINGS = ("response.completed", "response.incomplete", "response.failed")


class Details(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class WireUsage(ReportedCost, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: Details | None = None
    output_tokens_details: Details | None = None

    def read(self, searches: int) -> Usage | None:
        if not (self.input_tokens or self.output_tokens):
            return None
        details = self.input_tokens_details or Details()
        return Usage(
            self.input_tokens or 0,
            self.output_tokens or 0,
            details.cached_tokens or 0,
            details.cache_write_tokens or 0,
            (self.output_tokens_details or Details()).reasoning_tokens or 0,
            searches=searches,
            cost=self.nanos(),
        )


class WireResponse(Struct):
    """A whole answer, or the one in a stream's last event."""

    status: str | None = None
    output: list[Json] | None = None
    usage: WireUsage | None = None
    incomplete_details: Json | None = None
    error: Any = None

    def read_usage(self) -> Usage | None:
        return self.usage.read(sum(map(_is_search, self.output or ()))) if self.usage else None

    def stop_reason(self) -> StopReason:
        if self.status != "incomplete":
            return "end"
        return "refusal" if (self.incomplete_details or {}).get("reason") == "content_filter" else "length"


class WireEvent(Struct):
    """An event of a stream. Those of unknown types may give these names to anything."""

    type: str = ""
    delta: Any = None
    output_index: Any = None
    summary_index: Any = None
    item_id: Any = None
    item: Any = None
    # It repeats the request's tools, so it is parsed only when it has to be.
    response: Raw = Raw()
    error: Any = None

    def raise_if_failed(self, data: bytes) -> None:
        if self.type in ("error", "response.error") or (self.error and not self.type):
            raise _reported(self.error or parse_object(data) | {"type": None})

    def shows_work(self) -> bool:
        """Whether the model has begun. It may then reason, or run the vendor's tools, for minutes."""
        if type(self.item) is not dict:
            return bool(self.delta)
        return self.item.get("type") != "message" or self.type.endswith(".done")


EVENT = msgspec.json.Decoder(WireEvent)
_RESPONSE = msgspec.json.Decoder(WireResponse)


def read_response(data: bytes | Raw, event_type: str = "") -> WireResponse:
    """Raises the error that it holds, if it failed."""
    response = parse(_RESPONSE, bytes(data))
    if response.error or response.status in ("failed", "cancelled") or event_type == "response.failed":
        raise _reported(response.error or "the response failed")
    if not event_type and (response.output is None or response.status in ("queued", "in_progress")):
        raise malformed()
    if event_type == "response.incomplete":
        response.status = "incomplete"
    return response


def _is_search(item: Json) -> bool:
    """OpenAI bills each search, but not the pages that the model then opens. Its usage has no count."""
    if item.get("type") != "web_search_call":
        return False
    action = item.get("action")
    return type(action) is not dict or action.get("type") == "search"


def _reported(error: Any) -> ReportedError:
    """These errors have a code but no type, and the type is what tells whose fault it is."""
    if type(error) is dict and not error.get("type"):
        code = str(error.get("code"))
        if code.startswith("invalid_") or "image" in code or "policy" in code:
            error = error | {"type": "invalid_request_error"}
    return ReportedError(encode({"error": error}))
