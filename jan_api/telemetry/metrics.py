"""Prometheus metrics: what is counted, and how it is written out.

All workers add to one file, so that no count falls when a worker is replaced.
"""

import contextlib
import json
import sqlite3
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

from jan_api.money import Budget, to_usd
from jan_api.telemetry.row import Finished

# A metric's name, then the values of its labels. A histogram's last value is a bucket's index, or "sum".
Series = tuple[str | int, ...]

_BUCKET_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)
_COUNTERS = {
    "requests": ("Finished model calls.", ("route", "model", "key", "status")),
    "errors": ("Model calls that failed. A client that left is no failure.", ("route", "model", "status")),
    "tokens": ("Tokens used. Input includes cached tokens.", ("model", "key", "type")),
    "cached_tokens": ("Input tokens that the upstream had cached.", ("model", "key")),
    "cost_usd": ("What the tokens with a known price cost.", ("model", "key")),
    "unpriced_tokens": ("Input and output tokens whose cost is unknown.", ("model", "key")),
    "failovers": ("Times that a call moved on from this member to another.", ("model",)),
    "cooldowns": ("Times that a call made this member, or a key of it, cool down.", ("model",)),
    "repairs": ("Attempts whose request or answer needed this kind of repair.", ("model", "kind")),
    "tool_calls": ("Tool calls that the gateway handled.", ("server", "outcome")),
}
_HISTOGRAMS = {
    "queue_wait_seconds": "Time that a call waited for a slot, of the calls that had to.",
    "time_to_first_token_seconds": "Time from a request's arrival to the model's first output.",
    "request_duration_seconds": "Time from a request's arrival to the end of a successful answer.",
}
_GAUGES = {
    "requests_in_flight": "Model calls in flight.",
    "requests_queued": "Those of them that wait for a slot.",
    "approvals_waiting": "Tool calls that wait for an operator's approval.",
    "workers": "Workers that answered this scrape.",
    "problems": "Warnings at the top of the status page, such as a usage log that cannot be written.",
}
_BUDGET_GAUGES = {
    "limit_usd": "The budget of a key or a provider.",
    "spent_usd": "What has been spent of it in this UTC day or month.",
}

_ADD = """
INSERT INTO counts SELECT key, value FROM json_each(?) WHERE true
ON CONFLICT (series) DO UPDATE SET count = count + excluded.count
"""


class SharedCounts:
    """The counts of all workers, in a file that lasts as long as the gateway. Any thread may use it."""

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
    timings: dict[tuple[str, str], list[float]] = defaultdict(list)
    for call in finished:
        # After the loop, `model` is the one that the call ended on.
        row, model, key = call.row, "", call.row.key_name
        for index, attempt in enumerate(call.attempts):
            model, kept = attempt.label, row.attempt_list[index]
            if kept.input_tokens or kept.output_tokens:
                counts["tokens", model, key, "input"] += kept.input_tokens
                counts["tokens", model, key, "output"] += kept.output_tokens
                counts["cached_tokens", model, key] += kept.cached_tokens
            if kept.cost_nanos is None:
                counts["unpriced_tokens", model, key] += kept.input_tokens + kept.output_tokens
            elif kept.cost_nanos:
                # Whole billionths until they are written out.
                counts["cost_usd", model, key] += kept.cost_nanos
            if attempt.failed_over:
                counts["failovers", model] += 1
            if attempt.cooled:
                counts["cooldowns", model] += 1
            for kind in attempt.repairs:
                counts["repairs", model, kind] += 1
        counts["requests", row.route, model, key, row.status] += 1
        if row.failed:
            counts["errors", row.route, model, row.status] += 1
        if row.queued_ms:
            timings["queue_wait_seconds", model].append(row.queued_ms / 1000)
        # Counting tokens has no first token, and is so quick that it would hide how long answers take.
        if row.first_token_ms is not None:
            timings["time_to_first_token_seconds", model].append(row.first_token_ms / 1000)
            if row.status < 400:
                timings["request_duration_seconds", model].append(row.duration_ms / 1000)
        for run in call.tool_runs:
            counts["tool_calls", run.server, run.outcome] += 1
    for histogram, seconds in timings.items():
        counts[*histogram, "sum"] = sum(seconds)
        for bucket, count in Counter(map(partial(bisect_left, _BUCKET_SECONDS), seconds)).items():
            counts[*histogram, bucket] = count
    return counts


def write_metrics(
    counts: Mapping[Series, float],
    gauges: Mapping[str, int],
    up: Mapping[str, bool],
    budgets: Sequence[Budget] = (),
) -> bytes:
    # Not at the top: a gateway that nobody scrapes does without the library's memory.
    from prometheus_client import core, generate_latest

    families: list[core.Metric] = []
    for name, (meaning, labels) in _COUNTERS.items():
        families.append(counter := core.CounterMetricFamily(f"jan_api_{name}", meaning, labels=labels))
        for series, count in counts.items():
            if series[0] == name:
                value = to_usd(int(count)) if name == "cost_usd" else count
                counter.add_metric([str(label) for label in series[1:]], value)
    bounds = [*(str(float(bound)) for bound in _BUCKET_SECONDS), "+Inf"]
    for name, meaning in _HISTOGRAMS.items():
        families.append(histogram := core.HistogramMetricFamily(f"jan_api_{name}", meaning, labels=["model"]))
        for model in sorted({str(series[1]) for series in counts if series[0] == name}):
            running = accumulate(counts.get((name, model, index), 0) for index in range(len(bounds)))
            histogram.add_metric([model], list(zip(bounds, running, strict=True)), counts[name, model, "sum"])
    for name, meaning in _GAUGES.items():
        families.append(core.GaugeMetricFamily(f"jan_api_{name}", meaning, gauges[name]))
    for name, meaning in _BUDGET_GAUGES.items():
        gauge = core.GaugeMetricFamily(f"jan_api_budget_{name}", meaning, labels=["kind", "name", "per"])
        families.append(gauge)
        for budget in budgets:
            if (usd := getattr(budget, name)) is not None:
                gauge.add_metric([budget.kind, budget.name, budget.per], usd)
    meaning = "1 while a provider or a managed engine can be reached."
    families.append(reachable := core.GaugeMetricFamily("jan_api_upstream_up", meaning, labels=["upstream"]))
    for name, is_up in up.items():
        reachable.add_metric([name], is_up)
    return generate_latest(SimpleNamespace(collect=lambda: families))
