"""A worker's view of the models that this machine runs."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Collection, Generator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from jan_api.call import Attempt, Call
from jan_api.config.schema import Config
from jan_api.engines.inventory import Inventory, take_inventory
from jan_api.engines.memory import memory_of
from jan_api.engines.protocol import (
    Condition,
    Doubt,
    EngineKind,
    Learned,
    Load,
    Message,
    ModelAddress,
    ModelSpec,
    Outcome,
    Report,
    Traits,
    Unload,
    Use,
)
from jan_api.engines.supervisor_client import SupervisorClient
from jan_api.errors import UpstreamError
from jan_api.events import TICK_SECONDS

log = logging.getLogger("jan_api")

_RESCAN_SECONDS = 2.0
# How often the supervisor is told of a change in use, and how often while it waits for a lease.
_USE_SECONDS, _LEAVING_SECONDS = 0.2, 0.01
_SILENT_SECONDS = 20.0
_ENGINE_STATES = {"loaded": "up", "loading": "starting", "failed": "down", "unloaded": "idle"}


class LocalModel(Traits, frozen=True, kw_only=True):
    """A managed model as of one moment."""

    id: str
    kind: EngineKind
    embedding: bool = False
    is_discovered: bool = False
    is_loaded: bool = False

    @classmethod
    def of(cls, spec: ModelSpec, traits: Traits, *, is_loaded: bool = False) -> "LocalModel":
        return cls(
            id=spec.id,
            kind=spec.kind,
            embedding=spec.embedding,
            is_discovered=spec.is_discovered,
            is_loaded=is_loaded,
            **asdict(traits),
        )


class _Wait:
    """The requests that wait for one model."""

    def __init__(self) -> None:
        self.outcome: Outcome | None = None
        self.sleepers: dict[Call, threading.Event] = {}
        self.has_lost_a_supervisor = False


class _Leases:
    """The processes that a worker may send calls to, and the calls that it has there, under one supervisor.

    A call holds its process until the attempt that it was in has ended, so nobody has to let go of one.
    """

    def __init__(self) -> None:
        self.open: dict[str, ModelAddress] = {}
        self.outcomes = 0
        self._holds: dict[Call, tuple[int, Attempt | None]] = {}
        self._used: set[int] = set()
        self._told = Use()

    def hold(self, call: Call, address: ModelAddress) -> None:
        attempt = call.attempts[-1] if call.attempts and call.attempts[-1].ended is None else None
        self._holds[call] = address.pid, attempt
        self._used.add(address.pid)

    def let_go(self, call: Call) -> None:
        self._holds.pop(call, None)

    def is_awaited(self) -> bool:
        """Whether it has calls on a process that is to be stopped."""
        return not self._told.calls.keys() <= {address.pid for address in self.open.values()}

    def news(self) -> Use | None:
        """None if the supervisor knows it all."""
        self._holds = {call: hold for call, hold in self._holds.items() if not _has_ended(call, hold[1])}
        calls = {address.pid: 0 for address in self.open.values()}
        calls |= Counter(pid for pid, _ in self._holds.values())
        told, used = self._told, sorted(self._used)
        self._told, self._used = Use(calls, [], self.outcomes), set()
        return Use(calls, used, self.outcomes) if used or self._told != told else None


def _has_ended(call: Call, attempt: Attempt | None) -> bool:
    return bool(call.duration_seconds) or (attempt is not None and attempt.ended is not None)


class LocalEngines:
    """The managed models as one worker sees them: which there are, and where the loaded ones answer.

    It lasts as long as the worker. The watcher's thread changes the inventory, the supervisor client's
    thread brings reports, a thread of its own tells the supervisor what is in use, and request threads wait
    in `acquire`; each of them writes under the lock.
    """

    def __init__(self, config: Config, run_dir: Path, owner_pid: int) -> None:
        self._config = config
        self._inventory = Inventory()
        self._report = Report()
        self._models: dict[str, LocalModel] = {}
        self._learned: dict[str, Learned] = {}
        self._leases = _Leases()
        self._waits: dict[str, _Wait] = {}
        self._silent_seconds = 0.0
        self._lock = threading.Condition(threading.Lock())
        self._scanning = threading.RLock()
        self._closed = threading.Event()
        self._teller: threading.Thread | None = None
        self._next_scan = 0.0
        self._supervisor = SupervisorClient(run_dir / "engines", owner_pid, self._hear, self._lose_supervisor)
        self.reconfigure(config)

    def models(self) -> Mapping[str, LocalModel]:
        """The same object, for as long as nothing in it has changed."""
        return self._models

    def has_usable_model(self) -> bool:
        """Whether any model could answer: its engine can run, and it has not failed to load."""
        engines = (engine for engine in self.status() if engine["state"] != "down")
        return any(model["state"] != "failed" for engine in engines for model in engine["models"])

    def acquire(self, model_id: str, call: Call) -> Generator[None, None, ModelAddress]:
        """Yields ticks until the model is loaded. A load goes on when its client leaves.

        No worker can unload it until the call's open attempt has ended, or with none open, the call.
        """
        with self._lock:
            if address := self._leases.open.get(model_id):
                self._leases.hold(call, address)
                return address
            wait, wake = self._join_wait(model_id, call)
        try:
            call.on_cancel(wake.set)
            while not wake.wait(TICK_SECONDS):
                yield
            call.raise_if_cancelled()
        finally:
            call.on_cancel(None)
            with self._lock:
                del wait.sleepers[call]
        assert wait.outcome
        if wait.outcome.address is None:
            raise UpstreamError("down", wait.outcome.problem)
        return wait.outcome.address

    def report_failure(self, model_id: str) -> None:
        """The next request for it waits until the supervisor has checked it."""
        with self._lock:
            self._leases.open.pop(model_id, None)
            self._supervisor.send(Doubt(model_id))

    def unload(self, model_ids: Collection[str], seconds: float) -> dict[str, bool]:
        """For each that was loaded, whether it has gone within `seconds`. The rest go after their answers."""

        def have_gone() -> dict[str, bool]:
            return {name: self.condition(name).pid != pid for name, pid in pids.items()}

        with self._lock:
            conditions = {name: self.condition(name) for name in model_ids}
            pids = {name: it.pid for name, it in conditions.items() if it.pid and it.state == "loaded"}
            self._supervisor.send(Unload(list(pids.values())))
            self._lock.wait_for(lambda: all(have_gone().values()), seconds)
            return have_gone()

    def condition(self, model_id: str) -> Condition:
        return self._report.models.get(model_id, Condition())

    def describe_process(self, model: LocalModel) -> dict[str, Any]:
        """Its slots are counted over all workers."""
        condition = self.condition(model.id)
        return {
            "state": condition.state,
            "memory_bytes": memory_of(condition.pid) if condition.pid else 0,
            "slots": model.slots,
            "free_slots": model.slots and max(model.slots - condition.calls, 0),
        }

    def status(self) -> list[dict[str, Any]]:
        inventory, report = self._inventory, self._report
        return [_engine_status(kind, inventory, report) for kind in inventory.programs]

    def reconfigure(self, config: Config) -> None:
        with self._scanning:
            inventory, known = take_inventory(config), set(self._inventory.problems())
            for problem in inventory.problems():
                if problem not in known:
                    log.warning("%s", problem)
            with self._lock:
                # The supervisor must have the manifest before any request can name one of its models.
                self._supervisor.follow(inventory.manifest())
                old, self._config, self._inventory = self._inventory, config, inventory
                # The supervisor renews these at once, unless the model has to be loaded in another way.
                if old.manifest() != inventory.manifest():
                    self._leases.open.clear()
                self._list_models()

    def poll(self) -> None:
        """Follows the model folders."""
        if time.monotonic() >= self._next_scan:
            self._next_scan = time.monotonic() + _RESCAN_SECONDS
            self.rescan()

    def rescan(self) -> None:
        with self._scanning:
            if self._inventory.is_stale():
                self.reconfigure(self._config)

    def close(self) -> None:
        """The engines go on for the other workers, and stop when the owner does."""
        self._closed.set()
        self._supervisor.close()

    def _join_wait(self, model_id: str, call: Call) -> tuple[_Wait, threading.Event]:
        if model_id not in self._models or self._closed.is_set():
            raise UpstreamError("down", f"`{model_id}` is no longer among the local models")
        # Or a call could wait for the room that it takes up itself.
        self._leases.let_go(call)
        if model_id not in self._waits:
            self._waits[model_id] = _Wait()
            self._tell_use()
            self._supervisor.send(Load(model_id))
        if self._teller is None:
            self._teller = threading.Thread(target=self._keep_telling, name="engines-use", daemon=True)
            self._teller.start()
        wait = self._waits[model_id]
        return wait, wait.sleepers.setdefault(call, threading.Event())

    def _keep_telling(self) -> None:
        with self._lock:
            while not self._closed.is_set():
                pause = _LEAVING_SECONDS if self._leases.is_awaited() else _USE_SECONDS
                self._lock.wait(pause)
                self._tell_use()
                # Counted in rounds, so that time in which the whole machine stood still is left out.
                self._silent_seconds += pause
                if self._silent_seconds > _SILENT_SECONDS and self._waits:
                    self._end_frozen_supervisor()

    def _tell_use(self) -> None:
        if use := self._leases.news():
            self._supervisor.send(use)

    def _end_frozen_supervisor(self) -> None:
        self._silent_seconds = 0
        if pid := self._report.supervisor_pid:
            log.warning("The process that runs the local engines is frozen; restarting it")
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _hear(self, message: Message) -> None:
        with self._lock:
            self._silent_seconds = 0
            if isinstance(message, Outcome):
                self._leases.outcomes += 1
                self._settle(message)
            elif isinstance(message, Learned):
                self._learned[message.model.id] = message
                self._list_models()
            elif isinstance(message, Report):
                self._follow(message)
            self._lock.notify_all()

    def _follow(self, report: Report) -> None:
        before, self._report = _loaded(self._report), report
        staying = {it.pid for it in report.models.values() if not it.is_leaving}
        self._leases.open = {name: it for name, it in self._leases.open.items() if it.pid in staying}
        if _loaded(report) != before:
            self._list_models()

    def _lose_supervisor(self, reason: str) -> None:
        with self._lock:
            self._leases = _Leases()
            self._follow(Report())
            for model_id, wait in list(self._waits.items()):
                if wait.has_lost_a_supervisor or self._closed.is_set():
                    self._settle(Outcome(model_id, problem=reason))
                else:
                    wait.has_lost_a_supervisor = True
                    self._supervisor.send(Load(model_id))
            self._lock.notify_all()

    def _settle(self, outcome: Outcome) -> None:
        """Every request that has waited gets the model, however soon another is to take its place."""
        address, wait = outcome.address, self._waits.pop(outcome.model_id, None)
        if address and not self.condition(outcome.model_id).is_leaving:
            self._leases.open[outcome.model_id] = address
        if wait:
            wait.outcome = outcome
            for call, wake in wait.sleepers.items():
                if address:
                    self._leases.hold(call, address)
                wake.set()

    def _list_models(self) -> None:
        models = {name: self._describe(spec) for name, spec in self._inventory.models.items()}
        if models != self._models:
            self._models = models

    def _describe(self, spec: ModelSpec) -> LocalModel:
        learned = self._learned.get(spec.id)
        traits = learned.traits if learned and learned.model == spec else spec.traits
        return LocalModel.of(spec, traits, is_loaded=self.condition(spec.id).state == "loaded")


def _loaded(report: Report) -> set[str]:
    return {name for name, condition in report.models.items() if condition.state == "loaded"}


def _engine_status(kind: EngineKind, inventory: Inventory, report: Report) -> dict[str, Any]:
    conditions = {model.id: report.models.get(model.id, Condition()) for model in inventory.models_of(kind)}
    processes = [report.llama] if kind == "llama.cpp" else list(conditions.values())
    states = {process.state for process in processes}
    state = next((shown for state, shown in _ENGINE_STATES.items() if state in states), "idle")
    problems = [*inventory.problems_of(kind), *(process.problem for process in processes if process.problem)]
    return {
        "name": kind,
        "state": "down" if inventory.programs[kind].missing else state,
        "problem": "\n".join(problems) or None,
        "models": [{"id": name, "state": c.state, "problem": c.problem} for name, c in conditions.items()],
    }
