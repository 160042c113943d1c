"""The supervisor's decisions, in simulated time, with runs that are no processes."""

import itertools
import random
from collections import Counter, deque

import pytest

from jan_api.call import Call
from jan_api.engines import local, residency
from jan_api.engines.local import LocalEngines
from jan_api.engines.protocol import Load, Manifest, ModelAddress, ModelSpec, Program, Report
from jan_api.engines.residency import Residency, Tenant

STEP = 0.05


class PlayedRun:
    def __init__(self, world, program, model):
        self.program, self.model, self.traits = program, model, model.traits
        self.state, self.address, self.problem, self.is_stopping = "loading", None, "", False
        self.pid, self.began, self.load_seconds, self.loaded_at = len(world.started) + 1, world.now, 0.5, 0
        world.started.append(self)

    @property
    def is_sound(self):
        return self.state == "loaded" and not self.is_stopping

    def memory(self):
        return self.model.memory

    def stop(self):
        self.is_stopping = True

    def go_on(self, now):
        if self.is_stopping:
            self.state = "ended"
        elif self.state == "loading" and self.model.id == "broken":
            self.state, self.problem = "ended", "no memory"
        elif self.state == "loading" and now >= self.began + self.load_seconds:
            self.state, self.loaded_at = "loaded", now
            self.address = ModelAddress("", "", self.model.id, self.pid)


class Worker:
    """The real worker's side, whose messages are late by chance in both directions."""

    def __init__(self, world):
        self.up, self.down = deque(), deque()
        self.tenant = Tenant(self.down.append)
        self.engines = LocalEngines(local.Config(), world.folder, 0)
        self.engines._supervisor.send = self.up.append
        self.engines._teller = self.engines._list_models = lambda: None
        self.engines._models = world.residency.manifest.models
        world.residency.join(self.tenant)


class World:
    def __init__(self, names, folder=None, *, memory=0, **limits):
        self.now, self.started, self.workers, self.folder = 0.0, [], [], folder
        self.residency = Residency(lambda program, model: PlayedRun(self, program, model))
        models = {name: ModelSpec(id=name, kind="mlx", location=name, memory=memory) for name in names}
        self.residency.manifest = Manifest(models, {"mlx": Program([], **limits)})

    def step(self, chance=lambda: True):
        self.now += STEP
        for run in self.residency.runs.values():
            run.go_on(self.now)
        for worker in self.workers:
            while worker.up and chance():
                self.residency.hear(worker.tenant, worker.up.popleft(), self.now)
        answers = self.residency.advance(self.now)
        for worker in self.workers:
            worker.down.append(Report(models=self.residency.conditions()))
            worker.down.extend(outcome for tenant, outcome in answers if tenant is worker.tenant)
            while worker.down and (chance() or len(worker.down) > 10):
                worker.engines._hear(worker.down.popleft())
            worker.engines._tell_use()
        return [outcome for _, outcome in answers]

    def ask(self, name):
        """As a worker that leaves once it has its answer."""
        tenant = Tenant(lambda _: None)
        self.residency.join(tenant)
        self.residency.hear(tenant, Load(name), self.now)
        [outcome] = next(filter(None, iter(self.step, None)))
        self.step()
        self.residency.part(tenant)
        return outcome


def client(world, worker, names, rng, waits):
    """One call after another. It yields for each step of time."""
    while True:
        call, name, asked = Call("POST", "/"), rng.choice(names), world.now
        with call.attempt(name, name):
            address = yield from worker.engines.acquire(name, call)
            waits.append((name, world.now - asked))
            for _ in range(rng.randrange(1, 40)):
                assert not world.started[address.pid - 1].is_stopping, "an answer was cut"
                yield


@pytest.mark.parametrize(("seed", "room"), [(1, 4), (2, 4), (3, 1), (4, 2)])
def test_no_answer_is_cut_and_no_model_starves_however_late_the_messages(tmp_path, monkeypatch, seed, room):
    monkeypatch.setattr(local, "TICK_SECONDS", 0)
    rng, names, waits = random.Random(seed), list("abcdef"), []
    world = World(names, tmp_path, room=room, unload_after=0.5)
    world.workers = [Worker(world) for _ in range(3)]
    # Most keep one model busy without a pause, and some wander.
    habits = [*map(list, "aabbccdde"), names, names, ["f"]]
    clients = [client(world, *pair, rng, waits) for pair in zip(itertools.cycle(world.workers), habits)]
    while world.now < 120:
        world.step(lambda: rng.random() < 0.7)
        assert len(world.residency.runs) <= room
        for one in clients:
            next(one)
    assert min(Counter(name for name, _ in waits)[name] for name in names) >= 5
    assert max(seconds for _, seconds in waits) < 40 / room
    assert len(world.started) < len(waits) / 2


def test_failed_starts_are_repeated_ever_more_slowly():
    world = World(["broken"])
    while world.now < 100:
        assert world.ask("broken").problem == "Model `broken` could not start: no memory"
    gaps = [later.began - run.began for run, later in itertools.pairwise(world.started)]
    assert gaps == pytest.approx([0.5, 1, 2, 4, 8, 16, 30, 30], abs=4 * STEP)


def test_a_crashed_model_comes_back_unasked_and_later_after_a_second_crash(caplog):
    world = World(["a"])
    world.ask("a")
    for delay in (0.5, 1):
        crashed, at = world.started[-1], world.now
        crashed.state, crashed.problem = "ended", "it exited with 1"
        while world.now < at + 5:
            world.step()
        assert world.started[-1].began - at == pytest.approx(delay, abs=3 * STEP)
    assert "Model `a` has stopped: it exited with 1" in caplog.text


@pytest.mark.parametrize(("total", "left"), [(25, ["a", "c"]), (30, ["a", "b", "c"]), (5, ["c"])])
def test_the_least_recently_used_model_gives_way_when_memory_is_short(monkeypatch, total, left):
    monkeypatch.setattr(residency, "free_memory", lambda used: total - used)
    world = World("abc", memory=10)
    for name in "abac":
        assert world.ask(name).address
    assert sorted(world.residency.runs) == left
