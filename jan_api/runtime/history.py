"""The part of the status report that comes from the usage log: the last calls, and the sums for a period."""

import calendar
import contextlib
import heapq
import sqlite3
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jan_api.errors import FieldError
from jan_api.telemetry import usage_log
from jan_api.telemetry.row import Row
from jan_api.telemetry.usage_log import DAY, HOUR, MINUTE, open_empty, open_for_reading

# The length of a chart's steps.
_STEPS = {"1h": MINUTE, "today": HOUR, "24h": HOUR, "7d": 4 * HOUR, "month": DAY, "30d": DAY}
_SPANS = {"1h": HOUR, "24h": DAY, "7d": 7 * DAY, "30d": 30 * DAY}
_ROWS_SHOWN = 50


def check_range(name: str) -> None:
    if name not in _STEPS:
        raise FieldError("range", f"must be one of {', '.join(_STEPS)}")


def newest(rows: Iterable[Row]) -> list[Row]:
    distinct = {row.id: row for row in rows}
    return heapq.nlargest(_ROWS_SHOWN, distinct.values(), key=lambda row: row.ended_at)


def read_history(path: Path, range_name: str, unsaved: list[Row], problems: list[str]) -> dict[str, Any]:
    """A log that cannot be read counts as empty, and adds to `problems`."""
    try:
        with contextlib.closing(open_for_reading(path, timeout=0.2)) as db:
            return _read(db, range_name, unsaved)
    except (OSError, sqlite3.Error) as error:
        if not any(str(path) in problem for problem in problems):
            problems.append(f"The usage log {path} cannot be read: {error}.")
        with contextlib.closing(open_empty()) as db:
            return _read(db, range_name, unsaved)


def _read(db: sqlite3.Connection, range_name: str, unsaved: list[Row]) -> dict[str, Any]:
    (since, last), step = _period(range_name, int(time.time())), _STEPS[range_name]
    by_key = usage_log.report(db, since, "key")
    failures = usage_log.latest(db, _ROWS_SHOWN, failed=True)
    return {
        "recent": newest(usage_log.latest(db, _ROWS_SHOWN) + unsaved),
        "failures": newest(failures + [row for row in unsaved if row.failed]),
        "usage": {
            "range": range_name,
            "since": since,
            "step": step,
            "total": by_key.total,
            "series": usage_log.series(db, since, step, last // step - since // step + 1),
            "keys": by_key.groups[:_ROWS_SHOWN],
            "models": usage_log.report(db, since, "model").groups[:_ROWS_SHOWN],
        },
    }


def _period(range_name: str, now: int) -> tuple[int, int]:
    """Its first and last second. It begins where `jan-api usage --since` would, so their totals are equal."""
    if range_name in _SPANS:
        return now - _SPANS[range_name], now
    midnight, today = now // DAY * DAY, time.gmtime(now)
    if range_name == "today":
        return midnight, midnight + DAY - 1
    first = midnight - (today.tm_mday - 1) * DAY
    return first, first + calendar.monthrange(today.tm_year, today.tm_mon)[1] * DAY - 1
