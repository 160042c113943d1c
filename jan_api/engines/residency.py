"""Decides which models are loaded, for all the workers of a gateway. It never cuts an answer."""

import logging
import math
from collections.abc import Callable, Iterable

from jan_api.engines.memory import free_memory
from jan_api.engines.protocol import (
    Condition,
    Doubt,
    Learned,
    Load,
    Manifest,
    Message,
    ModelSpec,
    Outcome,
    Program,
    Unload,
    Use,
)
from jan_api.engines.run import LOAD_SECONDS, Run

log = logging.getLogger("jan_api")

_FIRST_DELAY, _LONGEST_DELAY = 0.5, 30.0
# A crash after this long is not held against the next start.
_STEADY_SECONDS = 60.0
# A busy model that another waits for may stay for this many times its loading time, within these bounds.
_TURN_LOADS, _SHORTEST_TURN_SECONDS, _LONGEST_TURN_SECONDS = 4, 2.0, 60.0
# A caller that sends one call after another is back within a model's loading time, or at most this.
_LONGEST_PAUSE_SECONDS = 1.0


class Tenant:
    """One worker's leases, for as long as it is connected.

    A worker that has a lease on a process sends it calls without asking. So a process is first reported as
    leaving, and stopped only when every worker has then said that it has no lease on it.
    """

    def __init__(self, send: Callable[[Message], None]) -> None:
        self.send = send
        self._use = Use()
        self._outcomes = 0
        # For each process: the number of the outcome that last leased it, and when it was last in use.
        self._leased: dict[int | None, int] = {}
        self._used_at: dict[int | None, float] = {}

    def count(self, outcome: Outcome, now: float) -> None:
        self._outcomes += 1
        if outcome.address:
            self._leased[outcome.address.pid], self._used_at[outcome.address.pid] = self._outcomes, now

    def note(self, use: Use, now: float) -> None:
        was_busy = [pid for pid, calls in self._use.calls.items() if calls]
        self._used_at |= {pid: now for pid in (*was_busy, *use.used) if pid in self._leased}
        self._use = use

    def forget(self, run: Run) -> None:
        self._leased.pop(run.pid, None)
        self._used_at.pop(run.pid, None)

    def calls_on(self, run: Run) -> int:
        return self._use.calls.get(run.pid or 0, 0)

    def holds(self, run: Run) -> bool:
        return run.pid in self._use.calls or self._is_unheard(run)

    def last_use(self, run: Run, now: float) -> float:
        return now if self.calls_on(run) or self._is_unheard(run) else self._used_at.get(run.pid, -math.inf)

    def _is_unheard(self, run: Run) -> bool:
        return self._leased.get(run.pid, 0) > self._use.outcomes


class _Demand:
    """The workers that wait for one model. With none, the model has crashed and is to come back."""

    def __init__(self, since: float) -> None:
        self.since = since
        self.tenants: list[Tenant] = []


class _Setback:
    """A model's failures in a row."""

    def __init__(self) -> None:
        self.delay = self.retry_at = 0.0
        # Why it could not load. After a crash there is none, and requests wait for the next start.
        self.problem = ""

    def add(self, problem: str, now: float) -> None:
        self.delay = min(max(2 * self.delay, _FIRST_DELAY), _LONGEST_DELAY)
        self.problem, self.retry_at = problem, now + self.delay


class Residency:
    """The models that are loaded, and the workers that wait for others. It lasts as long as the supervisor.

    One thread calls it: `advance` after each message or change, and now and then. Nothing here waits.
    """

    def __init__(self, start: Callable[[Program, ModelSpec], Run]) -> None:
        self.manifest = Manifest({}, {})
        self.tenants: list[Tenant] = []
        self.runs: dict[str, Run] = {}
        self._start = start
        # The oldest first, and served in that order, so that no model starves.
        self._demands: dict[str, _Demand] = {}
        self._setbacks: dict[str, _Setback] = {}
        self._learned: dict[str, Learned] = {}
        self._dismissed: set[Run] = set()
        # Of the runs that have been seen to be loaded.
        self._used_at: dict[Run, float] = {}
        # Worked out afresh each time, so that a busy model stays after all if another falls idle first.
        self._leaving: set[Run] = set()

    def join(self, tenant: Tenant) -> None:
        self.tenants.append(tenant)
        for learned in self._learned.values():
            tenant.send(learned)

    def part(self, tenant: Tenant) -> None:
        self.tenants.remove(tenant)
        for demand in self._demands.values():
            demand.tenants = [other for other in demand.tenants if other is not tenant]

    def hear(self, tenant: Tenant, message: Message, now: float) -> None:
        if isinstance(message, Use):
            tenant.note(message, now)
        elif isinstance(message, Load):
            self._demands.setdefault(message.model_id, _Demand(now)).tenants.append(tenant)
        elif isinstance(message, Doubt) and message.model_id in self.runs:
            self.runs[message.model_id].doubt()
        elif isinstance(message, Unload):
            self._dismissed |= {run for run in self._used_at if run.pid in message.pids}
        elif isinstance(message, Manifest):
            self._follow(message)

    def advance(self, now: float) -> list[tuple[Tenant, Outcome]]:
        """Starts and stops what is due, and returns the outcomes that are to be sent."""
        answers = []
        for run in list(self.runs.values()):
            self._review(run, now)
        self._leaving = {run for run in self.runs.values() if self._has_to_go(run, now)}
        # Each of these makes room for one model that waits.
        unclaimed = set(self._leaving)
        for model_id, demand in list(self._demands.items()):
            if outcome := self._serve(model_id, demand, unclaimed, now):
                del self._demands[model_id]
                for tenant in demand.tenants:
                    tenant.count(outcome, now)
                    answers.append((tenant, outcome))
        for run in self._leaving:
            if not any(tenant.holds(run) for tenant in self.tenants):
                run.stop()
        return answers

    def conditions(self) -> dict[str, Condition]:
        setbacks = self._setbacks.items()
        conditions = {name: Condition("failed", it.problem) for name, it in setbacks if it.problem}
        for name, run in self.runs.items():
            calls = sum(tenant.calls_on(run) for tenant in self.tenants)
            is_leaving = run in self._leaving
            conditions[name] = Condition(
                "loaded" if run.address else "loading", None, run.pid, is_leaving, calls
            )
        return conditions

    def _follow(self, manifest: Manifest) -> None:
        old, self.manifest = self.manifest, manifest
        for model_id, model in old.models.items():
            if not _loads_alike(model, old.programs[model.kind], manifest):
                self._setbacks.pop(model_id, None)
                self._learned.pop(model_id, None)

    def _is_current(self, run: Run) -> bool:
        return _loads_alike(run.model, run.program, self.manifest)

    def _review(self, run: Run, now: float) -> None:
        if run.state == "ended":
            self._bury(run, now)
        elif run.state == "loaded":
            if run not in self._used_at and self._is_current(run):
                learned = self._learned[run.model.id] = Learned(run.model, run.traits)
                for tenant in self.tenants:
                    tenant.send(learned)
            # Kept here too, since a worker may leave.
            self._used_at[run] = max(self._used_at.get(run, now), _last_use(run, self.tenants, now))

    def _bury(self, run: Run, now: float) -> None:
        name, is_wanted = run.model.id, self._is_current(run) and run not in self._dismissed
        del self.runs[name]
        self._dismissed.discard(run)
        self._used_at.pop(run, None)
        for tenant in self.tenants:
            tenant.forget(run)
        if not run.problem or (run.address and now - run.loaded_at > _STEADY_SECONDS):
            self._setbacks.pop(name, None)
        if not (run.problem and is_wanted):
            log.info("Model `%s` has been unloaded", name)
            return
        setback = self._setbacks.setdefault(name, _Setback())
        if run.address:
            setback.add("", now)
            log.warning("Model `%s` has stopped: %s. It restarts in %g s", name, run.problem, setback.delay)
            self._demands.setdefault(name, _Demand(now))
        else:
            setback.add(f"Model `{name}` could not start: {run.problem}", now)
            log.warning("%s", setback.problem)

    def _has_to_go(self, run: Run, now: float) -> bool:
        if run.is_stopping or not self._is_current(run):
            return True
        if run not in self._used_at:
            return False
        limit = self.manifest.programs[run.model.kind].unload_after or math.inf
        is_forgotten = now - self._used_at[run] >= limit and run.model.id not in self._demands
        return is_forgotten or run in self._dismissed

    def _serve(self, model_id: str, demand: _Demand, unclaimed: set[Run], now: float) -> Outcome | None:
        """Takes a demand one step further. None while it has to wait."""
        model, run = self.manifest.models.get(model_id), self.runs.get(model_id)
        if model is None:
            return Outcome(model_id, problem=f"`{model_id}` is no longer among the local models")
        if run and run not in self._leaving:
            return Outcome(model_id, run.address) if run.is_sound and run in self._used_at else None
        if (setback := self._setbacks.get(model_id)) and now < setback.retry_at:
            return Outcome(model_id, problem=setback.problem) if setback.problem else None
        rivals = [run] if run else self._in_the_way(model)
        if not rivals:
            if setback:
                setback.problem = ""
            self.runs[model_id] = self._start(self.manifest.programs[model.kind], model)
        elif not demand.tenants or now - demand.since > LOAD_SECONDS:
            problem = (
                f"`{model_id}` could not be loaded, since the answers in its way took too long; try again"
            )
            return Outcome(model_id, problem=problem)
        elif not run:
            self._make_room(rivals, demand, unclaimed, now)
        return None

    def _in_the_way(self, model: ModelSpec) -> list[Run]:
        """The runs of which one has to go before this model can load; none if there is room."""
        siblings = [run for run in self.runs.values() if run.model.kind == model.kind]
        if len(siblings) >= (self.manifest.programs[model.kind].room or math.inf):
            return siblings
        taken = {run: run.memory() if run.address else run.model.memory for run in self.runs.values()}
        if model.memory <= free_memory(sum(taken.values())):
            return []
        # One that is small, or on a graphics card, would free too little to be worth a swap.
        return [run for run, memory in taken.items() if memory >= model.memory / 10]

    def _is_awaited(self, run: Run) -> bool:
        demand = self._demands.get(run.model.id)
        return demand is not None and demand.since <= run.loaded_at

    def _make_room(self, rivals: list[Run], demand: _Demand, unclaimed: set[Run], now: float) -> None:
        # One that has only just loaded first serves those who waited for it.
        settled = [run for run in rivals if run in self._used_at and not self._is_awaited(run)]
        staying = [run for run in settled if run not in self._leaving]
        going = [run for run in rivals if run in unclaimed]
        idle = sorted(
            (run for run in staying if _is_idle(run, self.tenants, now)), key=self._used_at.__getitem__
        )
        overdue = [run for run in staying if min(now - demand.since, now - run.loaded_at) >= _turn(run)]
        nearly_gone = [run for run in going if not any(it.calls_on(run) for it in self.tenants)]
        # The sooner its room is free, the better.
        choices = [*nearly_gone, *idle, *going, *sorted(overdue, key=lambda run: run.loaded_at)]
        if choices:
            self._leaving.add(choices[0])
            unclaimed.discard(choices[0])


def _loads_alike(model: ModelSpec, program: Program, manifest: Manifest) -> bool:
    """Whether the manifest has this model, and would start it in the same way."""
    if manifest.models.get(model.id) != model:
        return False
    other = manifest.programs[model.kind]
    return (other.command, other.environment) == (program.command, program.environment)


def _last_use(run: Run, tenants: Iterable[Tenant], now: float) -> float:
    return max((tenant.last_use(run, now) for tenant in tenants), default=-math.inf)


def _is_idle(run: Run, tenants: Iterable[Tenant], now: float) -> bool:
    return now - _last_use(run, tenants, now) > min(run.load_seconds, _LONGEST_PAUSE_SECONDS)


def _turn(run: Run) -> float:
    return min(max(_TURN_LOADS * run.load_seconds, _SHORTEST_TURN_SECONDS), _LONGEST_TURN_SECONDS)
