"""Workers, the real supervisor process and a scripted engine. A sleeping process plays gunicorn's master."""

import itertools
import shutil
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import requests

from jan_api.call import Call
from jan_api.config.schema import Config, Engines, LlamaCppEngine, Model
from jan_api.engines import run
from jan_api.engines.inventory import take_inventory
from jan_api.engines.local import LocalEngines
from jan_api.engines.protocol import EngineFailure
from jan_api.engines.run import Run
from jan_api.errors import GatewayError, UpstreamError
from jan_api.events import run_to_end
from tests.engines import scripted_llama
from tests.engines.files import write_gguf
from tests.engines.processes import marked
from tests.support.processes import is_running
from tests.support.waiting import wait_until


class Rig:
    def __init__(self, folder, run_dir):
        self.folder, self.run_dir = folder, run_dir
        self.command = str(scripted_llama.install(folder))
        self.owner = subprocess.Popen(["sleep", "600"])
        self.workers = []
        self._earlier = set(psutil.Process().children(recursive=True))
        for name in ("good", "slow", "corrupt"):
            write_gguf(folder / f"{name}.gguf")

    def config(self, models=None, **settings):
        settings = {"models_dir": self.folder, "command": self.command, **settings}
        return Config(engines=Engines(llamacpp=LlamaCppEngine(**settings)), models=models or {})

    def worker(self, config=None):
        self.workers.append(LocalEngines(config or self.config(), self.run_dir, self.owner.pid))
        return self.workers[-1]

    def processes(self, mark=""):
        return marked(set(psutil.Process().children(recursive=True)) - self._earlier, mark)


@pytest.fixture
def rig(tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as run_dir:
        rig = Rig(tmp_path, Path(run_dir, "user/gateway"))
        rig.run_dir.mkdir(parents=True)
        yield rig
        started = rig.processes()
        for worker in rig.workers:
            worker.close()
        # Not reaped yet: a master that is a zombie is gone all the same.
        rig.owner.kill()
        wait_until(lambda: not any(map(is_running, started)), "the engines to end with their owner")
        rig.owner.wait()


def acquire(worker, model, call=None):
    with answering(worker, model, call) as address:
        return address


@contextmanager
def answering(worker, model, call=None):
    call = call or Call("POST", "/chat/completions")
    with call.attempt(model, model):
        yield run_to_end(worker.acquire(model, call))


def loaded(worker):
    return {name for name, model in worker.models().items() if model.is_loaded}


def is_up(address):
    return requests.get(f"{address.base_url}/health", timeout=10).ok


def test_without_models_nothing_is_started(rig):
    threads = set(threading.enumerate())
    worker = rig.worker(Config())
    assert (worker.models(), worker.status(), rig.processes()) == ({}, [], [])
    assert set(threading.enumerate()) <= threads


def test_workers_share_one_engine_which_outlives_any_of_them(rig):
    workers = [rig.worker() for _ in range(3)]
    with ThreadPoolExecutor(12) as pool:
        [address] = set(pool.map(acquire, workers * 4, ["good"] * 12))
    assert len(rig.processes("engines.supervisor")) == len(rig.processes("--alias good")) == 1
    for worker in workers:
        worker.close()
    assert acquire(rig.worker(), "good") == address


def test_no_key_is_inherited_or_on_a_command_line(rig, monkeypatch):
    for name in ("OPENAI_API_KEY", "KEY_1", "NVIDIA_API_KEY", "HF_TOKEN"):
        monkeypatch.setenv(name, "secret")
    address = acquire(rig.worker(), "good")
    [engine] = rig.processes("--alias good")
    assert "secret" not in engine.environ().values()
    assert address.base_url.startswith("http://127.0.0.1:")
    assert not rig.processes(address.api_key)


def test_the_engine_has_the_last_word_on_what_a_model_can_do(rig):
    worker = rig.worker()
    before = worker.models()
    assert before["good"].context_window == 4096
    worker.reconfigure(rig.config())
    assert worker.models() is before
    acquire(worker, "good")
    model = worker.models()["good"]
    assert (model.context_window, model.slots, model.shared_context, model.vision) == (777, 2, 777, True)
    assert (model.chat_template, model.is_loaded) == ("{{ loaded }}", True)
    later = rig.worker()
    wait_until(lambda: later.models()["good"] == model, "a new worker to hear the same")


def test_a_model_that_dies_loading_gives_the_engines_reason(rig):
    worker = rig.worker()
    with pytest.raises(UpstreamError, match=scripted_llama.REASON):
        acquire(worker, "corrupt")
    assert worker.status()[0]["models"][0]["state"] == "failed"
    wait_until(lambda: worker.status()[0]["state"] == "up", "the engine to be found sound")
    assert acquire(worker, "good").model == "good"


@pytest.mark.parametrize("mark", ["--alias good", "engines.supervisor"])
def test_whatever_is_killed_comes_back_and_leaves_no_orphan(rig, mark):
    worker = rig.worker()
    before = acquire(worker, "good")
    [model], [victim] = rig.processes("--alias good"), rig.processes(mark)
    victim.kill()
    wait_until(lambda: not is_running(model), "the old model to end")
    wait_until(lambda: worker.condition("good").pid != before.pid, "the worker to hear of it")
    assert acquire(worker, "good") != before
    assert len(rig.processes("--alias good")) == 1


def test_an_engine_that_has_hung_up_but_not_yet_exited_is_not_handed_out(rig):
    worker = rig.worker()
    before = acquire(worker, "good")
    requests.get(f"{before.base_url}/die-slowly", timeout=10)
    worker.report_failure("good")
    assert acquire(worker, "good").base_url != before.base_url


@pytest.mark.real
def test_a_waiting_request_outlasts_one_supervisor_but_not_two(rig):
    worker, seen = rig.worker(), []
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(acquire, worker, "slow")
        for _ in range(2):
            seen.extend(wait_until(lambda: [it for it in rig.processes("--alias slow") if it not in seen]))
            assert not waiting.done()
            rig.processes("engines.supervisor")[0].kill()
        assert "has stopped" in str(waiting.exception(10))


def test_a_waiting_request_can_be_cancelled(rig):
    worker, call = rig.worker(), Call("POST", "/chat/completions")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(acquire, worker, "slow", call)
        wait_until(lambda: rig.processes("--alias slow"))
        call.cancel(GatewayError(499, "left"))
        assert waiting.exception(10).status == 499


def test_a_load_that_new_settings_cut_short_goes_on_under_them(rig, capfd):
    worker, call = rig.worker(), Call("POST", "/chat/completions")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(acquire, worker, "slow", call)
        try:
            [first] = wait_until(lambda: rig.processes("--alias slow"))
            worker.reconfigure(rig.config(args=["--threads", "1"]))
            wait_until(lambda: rig.processes("--alias slow") not in ([], [first]), "a second load")
            assert not waiting.done()
        finally:
            call.cancel(GatewayError(499, "left"))
    assert "could not start" not in capfd.readouterr().err


def test_an_engine_that_is_installed_later_is_noticed(rig, monkeypatch):
    monkeypatch.setenv("PATH", str(rig.run_dir))
    worker = rig.worker(rig.config(command="llama-server"))
    assert "brew install" in worker.status()[0]["problem"]
    scripted_llama.install(rig.run_dir)
    wait_until(lambda: worker.poll() or worker.status()[0]["state"] == "up")
    assert acquire(worker, "good").model == "good"


def test_a_load_has_a_deadline(rig, monkeypatch):
    monkeypatch.setattr(run, "LOAD_SECONDS", 0.2)
    inventory, ended = take_inventory(rig.config()), threading.Event()
    slow = Run(inventory.programs["llama.cpp"], inventory.models["slow"], ended.set)
    assert ended.wait(20)
    assert "had not loaded after" in slow.problem
    assert not rig.processes("--alias slow")


@pytest.mark.parametrize("is_working", [False, True])
def test_a_silent_process_is_frozen_only_if_it_uses_no_cpu(monkeypatch, is_working):
    monkeypatch.setattr(run, "_PROBE_SECONDS", 0)
    seconds = itertools.count(step=int(is_working))
    pulse = run._Pulse(SimpleNamespace(get=lambda *_: None, cpu_seconds=lambda: next(seconds)))
    with nullcontext() if is_working else pytest.raises(EngineFailure, match="frozen"):
        assert [pulse.take() for _ in range(10)] == [None] * 10


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"args": ["--bad-flag"]}, "invalid argument: --bad-flag"), ({"command": "nowhere"}, "brew install")],
)
def test_an_engine_that_cannot_start_says_why_until_the_config_is_fixed(rig, settings, cause):
    worker = rig.worker(rig.config(**settings))
    with pytest.raises(UpstreamError, match=cause):
        acquire(worker, "good")
    wait_until(lambda: worker.status()[0]["state"] == "down")
    assert cause in worker.status()[0]["problem"]
    worker.reconfigure(rig.config())
    assert acquire(worker, "good").model == "good"


def test_models_follow_their_folder(rig):
    worker = rig.worker()
    acquire(worker, "good")
    write_gguf(rig.folder / "later/new.gguf")
    (rig.folder / "good.gguf").unlink()
    wait_until(lambda: worker.poll() or list(worker.models()) == ["corrupt", "slow", "later"])
    assert acquire(worker, "later").model == "later"
    with pytest.raises(UpstreamError, match="no longer"):
        acquire(worker, "good")
    wait_until(lambda: not rig.processes("--alias good"))


def test_a_model_makes_room_only_when_no_worker_has_an_answer_on_it(rig):
    write_gguf(rig.folder / "other.gguf")
    first, second = (rig.worker(rig.config(args=["--models-max", "1"])) for _ in range(2))
    acquire(first, "good")
    with ThreadPoolExecutor(2) as pool:
        # The supervisor has not heard of this call when the other worker asks.
        with answering(first, "good") as address:
            waiting = pool.submit(acquire, second, "other")
            wait_until(lambda: first.condition("good").is_leaving, "its turn to end")
            behind = pool.submit(acquire, first, "good")
            assert is_up(address)
            assert not waiting.done()
        assert waiting.result(20).model == "other"
        assert behind.result(20) != address


def test_new_args_wait_for_open_answers_and_leave_other_models_alone(rig):
    write_gguf(rig.folder / "other.gguf")
    worker = rig.worker(rig.config(args=["-c", "512"]))
    other = acquire(worker, "other")
    with ThreadPoolExecutor(1) as pool:
        with answering(worker, "good") as address:
            worker.reconfigure(rig.config({"good": Model(args=["-c", "1024"])}, args=["-c", "512"]))
            waiting = pool.submit(acquire, worker, "good")
            wait_until(lambda: worker.condition("good").is_leaving)
            assert is_up(address)
        assert "-c 512 -c 1024" in " ".join(psutil.Process(waiting.result(20).pid).cmdline())
    assert acquire(worker, "other") == other


def test_an_unload_waits_for_another_workers_answer(rig):
    first, second = rig.worker(), rig.worker()
    with answering(first, "good") as address:
        wait_until(lambda: loaded(second))
        assert second.unload(["good", "slow"], 0.3) == {"good": False}
        assert is_up(address)
    wait_until(lambda: not rig.processes("--alias good"))
    acquire(second, "good")
    assert second.unload(["good"], 20) == {"good": True}
    assert not rig.processes("--alias good")


def test_an_idle_model_is_unloaded_and_keeps_what_was_learned_of_it(rig):
    worker = rig.worker(rig.config(unload_after=0.2))
    acquire(worker, "good")
    wait_until(lambda: not loaded(worker) and not rig.processes("--alias good"))
    assert worker.models()["good"].context_window == 777


@pytest.mark.parametrize("supervisor_dies", [False, True])
def test_engines_outlive_a_cleaning_of_the_temporary_folder(rig, supervisor_dies):
    worker = rig.worker()
    address, [supervisor] = acquire(worker, "good"), rig.processes("engines.supervisor")
    if supervisor_dies:
        supervisor.suspend()
    shutil.rmtree(rig.run_dir.parent, ignore_errors=True)
    if supervisor_dies:
        supervisor.kill()
    wait_until((rig.run_dir / "engines/supervisor").exists)
    assert (acquire(rig.worker(), "good") == address) != supervisor_dies
    assert rig.run_dir.parent.stat().st_mode & 0o077 == 0


@pytest.mark.real
def test_a_frozen_supervisor_is_replaced_when_a_request_needs_it(rig):
    write_gguf(rig.folder / "other.gguf")
    worker = rig.worker()
    acquire(worker, "good")
    rig.processes("engines.supervisor")[0].suspend()
    assert acquire(worker, "other").model == "other"
