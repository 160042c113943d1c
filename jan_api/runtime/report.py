"""What the operator sees of the whole gateway: the status page's data, the metrics and the approvals."""

import re
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from jan_api import __version__
from jan_api.errors import GatewayError
from jan_api.routing.scheduler import Load
from jan_api.runtime.history import check_range, newest, read_history
from jan_api.runtime.state import Runtime
from jan_api.telemetry.metrics import write_metrics
from jan_api.telemetry.row import Row, row_of
from jan_api.telemetry.text import printable
from jan_api.wire import encode

LIVE_SHOWN = 100
# Workers find out for themselves, so they can disagree. The newest evidence is shown, or else the worst.
_STATE_RANK = {"unknown": -1, "connecting": 1, "cooling": 1, "down": 2}
_TROUBLED = ("down", "cooling", "failing", "failed")


class Pulse(Struct):
    """What one worker adds to the metrics."""

    in_flight: int
    problems: list[str]
    providers: list[dict[str, Any]]
    loads: dict[str, Load]
    approvals_waiting: int


class Snapshot(Pulse):
    """What only one worker knows."""

    started_at: float
    tool_servers: list[dict[str, Any]]
    approvals: list[dict[str, Any]]
    settled: list[dict[str, Any]]
    live: list[Row]
    # The ids of those that wait for a slot.
    queued: list[str]
    # Calls that are not in the usage log yet, and may not get there while its disk is full.
    unsaved: list[Row]


class _Verdict(Struct):
    settled: bool = False
    refusal: tuple[int, str] | None = None


def answer_other_workers(runtime: Runtime) -> None:
    """Lets any worker report for all of them, and find the responses that another has stored."""
    started_at = time.time()

    def pulse() -> Pulse:
        runtime.recorder.flush_metrics()
        waiting = len(runtime.toolbox.approvals.pending())
        return Pulse(
            len(runtime.calls), runtime.problems(), runtime.catalog.status(), runtime.queue.loads(), waiting
        )

    def snapshot() -> Snapshot:
        live = sorted(runtime.calls.live(), key=lambda call: call.clock)
        unsaved, approvals = runtime.recorder.unsaved(), runtime.toolbox.approvals.pending()
        return Snapshot(
            in_flight=len(live),
            problems=runtime.problems(),
            providers=runtime.catalog.status(),
            loads=runtime.queue.loads(),
            started_at=started_at,
            tool_servers=runtime.toolbox.status(),
            approvals=approvals,
            approvals_waiting=len(approvals),
            settled=runtime.toolbox.approvals.settled(),
            live=[row_of(call, call.elapsed()) for call in live[:LIVE_SHOWN]],
            queued=[call.id for call in live[:LIVE_SHOWN] if call.is_queued],
            unsaved=newest(unsaved) + newest(row for row in unsaved if row.failed),
        )

    def settle(approval_id: str, allow: bool, approver: str | None) -> _Verdict:
        try:
            return _Verdict(runtime.toolbox.approvals.settle(approval_id, allow, approver))
        except GatewayError as error:
            return _Verdict(refusal=(error.status, error.message))

    cancelling = (runtime.calls.calls_known_as, runtime.calls.cancel_call)
    runtime.rpc.listen(pulse, snapshot, settle, *cancelling, *runtime.responses.lookups())


def settle_approval(runtime: Runtime, approval_id: str, allow: bool, approver: str | None) -> None:
    verdicts = runtime.rpc.call_all("settle", _Verdict, approval_id, allow, approver)
    for verdict in filter(None, verdicts):
        if verdict.refusal:
            raise GatewayError(*verdict.refusal)
        if verdict.settled:
            return
    if None in verdicts:
        raise GatewayError(503, "A worker did not answer. Check whether the call still waits.")
    raise GatewayError(404, "No tool call with that id is waiting. It may be settled or have timed out.")


def status_data(runtime: Runtime, range_name: str) -> dict[str, Any]:
    check_range(range_name)
    answers = runtime.rpc.call_all("snapshot", Snapshot)
    snapshots = [answer for answer in answers if answer]
    live = sorted((row for one in snapshots for row in one.live), key=lambda row: -row.duration_ms)
    problems, loads = _problems(runtime, answers), _loads(snapshots)
    providers = _merge(row for one in snapshots for row in one.providers)
    queued = {id for one in snapshots for id in one.queued}
    unsaved = [row for one in snapshots for row in one.unsaved]
    status: dict[str, Any] = {
        "version": __version__,
        "now": time.time(),
        "started_at": min(one.started_at for one in snapshots),
        "draining": runtime.draining,
        "ready": runtime.is_ready(),
        "workers": len(snapshots),
        "port": runtime.config.server.port,
        "prefix": runtime.config.server.prefix,
        "key_required": runtime.keyring.required,
        "capture": runtime.config.server.capture,
        "budgets": runtime.budgets(),
        "providers": [row | {"in_flight": _running_at(row["name"], loads)} for row in providers],
        "queue": [{"model": name, **asdict(it)} for name, it in loads.items() if it.slots or it.waiting],
        "engines": runtime.engines.status(),
        "tool_servers": _merge(row for one in snapshots for row in one.tool_servers),
        "models": runtime.catalog.listing(),
        "approvals": _approvals(snapshots),
        "settled": [row for one in snapshots for row in one.settled],
        "in_flight": sum(one.in_flight for one in snapshots),
        "live": [asdict(row) | {"is_queued": row.id in queued} for row in live[:LIVE_SHOWN]],
        **read_history(runtime.recorder.usage_path, range_name, unsaved, problems),
        "problems": problems,
    }
    tone, summary = _health(status)
    places = _places(runtime, [*live, *status["recent"], *status["failures"]])
    return status | {"health": {"tone": tone, "summary": summary}, "places": places}


def _places(runtime: Runtime, rows: list[Row]) -> dict[str, str]:
    """Whether each member that these calls tried is local or hosted, if it still exists."""
    members = {attempt.member for row in rows for attempt in row.attempt_list}
    found = filter(None, map(runtime.catalog.names().resolve, members))
    targets = (target for candidates in found for target in candidates.targets)
    return {it.name: "local" if it.facts.is_local else "hosted" for it in targets if it.name in members}


def _health(status: dict[str, Any]) -> tuple[str, str]:
    """The whole in a few words, for both the page and `jan-api status`."""
    if status["draining"]:
        return "warn", "Shutting down"
    if not status["ready"] and status["models"]:
        return "bad", "No upstream is up"
    managed = [model for engine in status["engines"] for model in engine["models"]]
    parts = [*status["providers"], *status["engines"], *managed, *status["tool_servers"]]
    troubles = len(status["problems"]) + sum(part["state"] in _TROUBLED for part in parts)
    tone, summary = ("good", "Serving") if status["models"] else ("warn", "No models")
    if troubles:
        return "warn", f"{summary}, with {troubles} problem{'s' * (troubles > 1)}"
    return tone, summary


def pending_approvals(runtime: Runtime) -> list[dict[str, Any]]:
    answers = runtime.rpc.call_all("snapshot", Snapshot)
    waiting = _approvals(filter(None, answers))
    if None in answers and not waiting:
        raise GatewayError(503, "A worker did not answer, and a tool call may be waiting there. Try again.")
    return waiting


def metrics_text(runtime: Runtime) -> bytes:
    answers = runtime.rpc.call_all("pulse", Pulse)
    pulses = [answer for answer in answers if answer]
    gauges = {
        "requests_in_flight": sum(pulse.in_flight for pulse in pulses),
        "requests_queued": sum(load.waiting for load in _loads(pulses).values()),
        "approvals_waiting": sum(pulse.approvals_waiting for pulse in pulses),
        "workers": len(pulses),
        "problems": len(_problems(runtime, answers)),
    }
    providers = _merge(row for pulse in pulses for row in pulse.providers)
    up = {row["name"]: row["state"] not in ("down", "unknown") for row in providers}
    up |= {f"managed/{row['name']}": row["state"] != "down" for row in runtime.engines.status()}
    try:
        return write_metrics(runtime.recorder.counts.read(), gauges, up, runtime.budgets())
    except sqlite3.Error as error:
        raise GatewayError(503, f"The metrics file in {runtime.run_dir} cannot be read: {error}.") from None


def _problems(runtime: Runtime, answers: Sequence[Pulse | None]) -> list[str]:
    problems = list(dict.fromkeys(problem for answer in answers if answer for problem in answer.problems))
    if len(answers) > 1 and not runtime.config.server.redis_url and (names := runtime.limited()):
        problems.append(
            f"Keys and providers with limits are refused ({', '.join(names[:5])}), because several workers "
            "can count them only through Redis. Set `server.redis_url`, or run one worker."
        )
    if silent := answers.count(None):
        problems.append(
            f"{silent} of {len(answers)} workers did not answer, so their live calls are missing."
        )
    return problems


def _loads(pulses: Sequence[Pulse]) -> dict[str, Load]:
    """For each member in use, over all workers."""
    loads: dict[str, Load] = {}
    for pulse in pulses:
        for name, load in pulse.loads.items():
            total = loads.setdefault(name, Load(load.slots, 0, 0))
            total.running += load.running
            total.waiting += load.waiting
    return dict(sorted(loads.items()))


def _running_at(provider: str, loads: dict[str, Load]) -> int:
    return sum(load.running for name, load in loads.items() if name.startswith(f"{provider}/"))


def _approvals(snapshots: Iterable[Snapshot]) -> list[dict[str, Any]]:
    waiting = sorted(
        (row for one in snapshots for row in one.approvals), key=lambda row: row["waiting_since"]
    )
    return [row | {"argument_lines": list(argument_lines(row["arguments"]))} for row in waiting]


def argument_lines(arguments: dict[str, Any] | list[Any], indent: str = "") -> Iterator[str]:
    """Exactly what the tool would get: a browser would round long numbers, and hide some characters.

    A value is JSON on one line, unless it holds a text of several. Each of those stands behind a bar, so
    that none can pass for another argument.
    """
    if isinstance(arguments, list):
        labelled = [("-", value) for value in arguments]
    else:
        labelled = [(f"{_label(name)}:", value) for name, value in arguments.items()]
    for label, value in labelled:
        if not _has_lines(value):
            yield printable(f"{indent}{label} {encode(value).decode()}")
            continue
        yield printable(indent + label)
        if isinstance(value, str):
            for line in value.split("\n"):
                yield f"{indent}  │ " + "\t".join(map(printable, line.split("\t")))
        else:
            yield from argument_lines(value, f"{indent}  ")


def _label(name: str) -> str:
    return name if re.fullmatch(r"\w[\w-]*", name, re.ASCII) else encode(name).decode()


def _has_lines(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_lines, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and "\n" in value


def _merge(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    by_name: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        by_name.setdefault(row["name"], []).append(row)
    return [max(views, key=_weight) for views in by_name.values()]


def _weight(view: dict[str, Any]) -> tuple[float, int, bool]:
    return view.get("checked_at", 0), _STATE_RANK.get(view["state"], 0), bool(view["problem"])
