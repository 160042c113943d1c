"""What happened to one call, from whichever worker served it or from the usage log."""

import contextlib
import sqlite3
from collections.abc import Callable

from msgspec import Struct

from jan_api.errors import GatewayError
from jan_api.runtime.capture import ShownBody
from jan_api.runtime.state import Runtime
from jan_api.telemetry import usage_log
from jan_api.telemetry.row import Row, row_of
from jan_api.telemetry.usage_log import LATEST, no_such_call


class Trace(Struct):
    """The answer of GET /status/trace/ID."""

    call: Row
    in_flight: bool = False
    # `server.capture`. Even with it, there are no bodies for an older call or one that had a wrong key.
    capture: int = 0
    bodies: list[ShownBody] = []


def trace_lookups(runtime: Runtime) -> tuple[Callable[..., object], ...]:
    """For the other workers to call."""

    def recent_call(call_id: str) -> list[Trace]:
        live = (row_of(call, call.elapsed()) for call in runtime.calls.live() if call.id == call_id)
        traces = [Trace(row, in_flight=True) for row in live]
        traces += (Trace(row) for row in runtime.recorder.unsaved() if call_id in (row.id, LATEST))
        return traces[-1:]

    def captured_bodies(call_id: str) -> list[ShownBody]:
        return runtime.capture.show(call_id)

    return recent_call, captured_bodies


def find_trace(runtime: Runtime, call_id: str) -> Trace:
    """`LATEST` stands for the call that ended last."""
    # The workers first, or a row that is saved meanwhile would be in neither place.
    answers = runtime.rpc.call_all("recent_call", list[Trace], call_id)
    found = [trace for answer in answers for trace in answer or ()]
    if call_id == LATEST or not found:
        try:
            path = runtime.recorder.usage_path
            with contextlib.closing(usage_log.open_for_reading(path, timeout=1)) as db:
                found += [Trace(row)] if (row := usage_log.find(db, call_id)) else []
        except (OSError, sqlite3.Error) as error:
            if not found:
                raise GatewayError(503, f"The usage log {path} cannot be read: {error}.") from None
    if not found:
        raise GatewayError(404, no_such_call(call_id), reason="no such call")
    trace = max(found, key=lambda it: it.call.ended_at)
    trace.capture = runtime.capture.most_calls
    if trace.capture:
        captured = runtime.rpc.call_all("captured_bodies", list[ShownBody], trace.call.id)
        trace.bodies = next(filter(None, captured), [])
    return trace
