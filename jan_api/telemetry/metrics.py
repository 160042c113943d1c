"""Counts calls in one file that all workers add to, so that no count falls when a worker is replaced."""

import contextlib
import json
import sqlite3
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from jan_api.telemetry.row import Finished

# A metric's name, then the values of its labels. A histogram's last value is a bucket's index, or "sum".
Series = tuple[str | int, ...]

BUCKET_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)

_ADD = """
INSERT INTO counts SELECT key, value FROM json_each(?) WHERE true
ON CONFLICT (series) DO UPDATE SET count = count + excluded.count
"""


class SharedCounts:
    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / "metrics.sqlite3"

    def add(self, finished: list[Finished]) -> None:
        if finished:
            counts = {json.dumps(series): count for series, count in _count(finished).items()}
            with contextlib.closing(self._open()) as db, db:
                db.execute(_ADD, (json.dumps(counts),))

    def read(self) -> dict[Series, float]:
        with contextlib.closing(self._open()) as db:
            (counts,) = db.execute("SELECT json_group_object(series, count) FROM counts").fetchone()
        return {tuple(json.loads(series)): count for series, count in json.loads(counts).items()}

    def _open(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._path, timeout=1)
        # The file goes with the gateway, so it need not survive a power cut.
        db.execute("PRAGMA synchronous = OFF")
        db.execute("CREATE TABLE IF NOT EXISTS counts (series TEXT PRIMARY KEY, count) WITHOUT ROWID")
        return db


def _count(finished: Iterable[Finished]) -> dict[Series, float]:
    counts: dict[Series, float] = defaultdict(int)
    for call in finished:
        row, model, key = call.row, call.model_label, call.row.key_name
        counts["requests", row.route, model, key, row.status] += 1
        if row.failed:
            counts["errors", row.route, model, row.status] += 1
        if row.input_tokens or row.output_tokens:
            counts["tokens", model, key, "input"] += row.input_tokens
            counts["tokens", model, key, "output"] += row.output_tokens
            counts["cached_tokens", model, key] += row.cached_tokens
        # Counting tokens has no first token, and is so quick that it would hide how long answers take.
        if row.first_token_ms is not None:
            _observe(counts, "time_to_first_token_seconds", model, row.first_token_ms / 1000)
            if row.status < 400:
                _observe(counts, "request_duration_seconds", model, row.duration_ms / 1000)
        if call.failovers:
            counts["failovers", model] += call.failovers
        if call.cooldowns:
            counts["cooldowns", model] += call.cooldowns
        for run in call.tool_runs:
            counts["tool_calls", run.server, run.outcome] += 1
    return counts


def _observe(counts: dict[Series, float], name: str, model: str, seconds: float) -> None:
    counts[name, model, bisect_left(BUCKET_SECONDS, seconds)] += 1
    counts[name, model, "sum"] += seconds
