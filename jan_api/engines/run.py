"""One run of one model: its process is started, watched while it loads and serves, and stopped."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Literal

import msgspec

from jan_api.engines.child import Child
from jan_api.engines.llama import LlamaServer, Props
from jan_api.engines.memory import memory_of
from jan_api.engines.mlx import MlxServer
from jan_api.engines.protocol import EngineFailure, ModelAddress, ModelSpec, Program, Traits

log = logging.getLogger("jan_api")

LOAD_SECONDS = 600.0
_LOADING_POLL_SECONDS = 0.03
_ALIVE_POLL_SECONDS = 0.2
_PROBE_EVERY_SECONDS = 2.0
_PROBE_SECONDS = 3.0
# Probes are counted and not timed, so that a machine which has slept does not find every engine frozen.
_FROZEN_PROBES = 4
_ENGINES: dict[str, Callable[[Program, ModelSpec], Child]] = {"llama.cpp": LlamaServer, "mlx": MlxServer}


class Run:
    """One process of one model, from before its start until it has gone.

    A thread of its own does all that takes time, writes the attributes, and calls `on_change`. The
    supervisor's thread reads them, and may `doubt` or `stop` it.
    """

    def __init__(self, program: Program, model: ModelSpec, on_change: Callable[[], None]) -> None:
        self.program, self.model = program, model
        self.state: Literal["loading", "loaded", "ended"] = "loading"
        self.pid: int | None = None
        # These are set once it has loaded.
        self.address: ModelAddress | None = None
        self.traits = model.traits
        self.loaded_at = self.load_seconds = 0.0
        # Why it has ended, unless it was told to.
        self.problem = ""
        self.is_stopping = False
        self._doubts = self._doubts_cleared = 0
        self._on_change = on_change
        self._wake = threading.Event()
        threading.Thread(target=self._live, daemon=True).start()

    @property
    def is_sound(self) -> bool:
        """Whether it may be given calls."""
        return self.state == "loaded" and not self.is_stopping and self._doubts == self._doubts_cleared

    def memory(self) -> int:
        return memory_of(self.pid) if self.pid else 0

    def doubt(self) -> None:
        self._doubts += 1
        self._wake.set()

    def stop(self) -> None:
        self.is_stopping = True
        self._wake.set()

    def _live(self) -> None:
        try:
            if self.program.missing:
                raise EngineFailure(self.program.missing)
            child = _ENGINES[self.model.kind](self.program, self.model)
            self.pid = child.address.pid
            try:
                self._load(child)
                self._watch(child)
            finally:
                self.is_stopping = True
                child.stop()
        except Exception as error:
            # Whatever went wrong, requests are waiting to hear of it.
            self.problem = str(error)
        self.state = "ended"
        self._on_change()

    def _load(self, child: Child) -> None:
        began, pulse = time.monotonic(), _Pulse(child)
        while pulse.take() != 200:
            if not child.is_alive():
                child.stop()
                raise EngineFailure(child.complaint() or child.ending())
            if time.monotonic() > child.progressed_at + LOAD_SECONDS:
                raise EngineFailure(f"it had not loaded after {LOAD_SECONDS:g} s")
            if self.is_stopping:
                return
            time.sleep(_LOADING_POLL_SECONDS)
        self.traits = _corrected(self.model, child)
        self.address, self.loaded_at = child.address, time.monotonic()
        self.load_seconds = self.loaded_at - began
        log.info("Model `%s` is ready after %.1f s", self.model.id, self.load_seconds)
        self.state = "loaded"
        self._on_change()

    def _watch(self, child: Child) -> None:
        pulse, due = _Pulse(child), 0.0
        while not self.is_stopping:
            self._wake.clear()
            if not child.is_alive():
                raise EngineFailure(child.ending())
            doubts = self._doubts
            if doubts != self._doubts_cleared or time.monotonic() >= due:
                status, due = pulse.take(), time.monotonic() + _PROBE_EVERY_SECONDS
                if status == 503:
                    raise EngineFailure("it can no longer generate")
                if status is None:
                    # A process that dies drops its connections a moment before it is seen to have exited.
                    child.wait(1)
                if doubts != self._doubts_cleared and child.is_alive() and pulse.is_beating:
                    self._doubts_cleared = doubts
                    self._on_change()
            self._wake.wait(_ALIVE_POLL_SECONDS)


class _Pulse:
    """Tells a frozen process from a slow one: only the frozen one is silent and also uses no CPU."""

    def __init__(self, child: Child) -> None:
        self._child = child
        self._cpu_seconds: float | None = None
        self._missed = 0
        # It has answered, or is known to have worked since the probe before.
        self.is_beating = True

    def take(self) -> int | None:
        """The status of its /health, if it answers. Raises `EngineFailure` once it is frozen."""
        began = time.monotonic()
        if reply := self._child.get("/health", _PROBE_SECONDS):
            self._cpu_seconds, self._missed, self.is_beating = None, 0, True
            return reply.status
        # A refusal comes at once, and from a process that is starting or ending.
        if time.monotonic() - began < _PROBE_SECONDS:
            self.is_beating = False
            return None
        before, self._cpu_seconds = self._cpu_seconds, self._child.cpu_seconds()
        self.is_beating = before is not None and before != self._cpu_seconds
        self._missed = 0 if self.is_beating else self._missed + 1
        if self._missed >= _FROZEN_PROBES:
            raise EngineFailure("it was frozen")
        return None


def _corrected(model: ModelSpec, child: Child) -> Traits:
    """The engine has the last word on what it says anything about."""
    foreseen, reply = model.traits, child.get("/props", 30)
    try:
        props = msgspec.json.decode(reply.body if reply else b"", type=Props)
    except ValueError:
        return foreseen
    context, slots = props.default_generation_settings.n_ctx, props.total_slots or foreseen.slots
    window, shared = context - model.spare_tokens if context else None, foreseen.shared_context
    if model.embedding and window:
        # It does not say how much one batch holds.
        window = min(window, foreseen.context_window or window)
    if shared and context and context != foreseen.context_window:
        shared = context
    return Traits(
        context_window=window or foreseen.context_window,
        slots=slots,
        shared_context=shared if slots != 1 else None,
        vision=bool(props.modalities.get("vision", foreseen.vision)),
        chat_template=None if model.embedding else props.templates or foreseen.chat_template,
    )
