"""gunicorn's threaded worker, changed so that no client can stall it and no signal cuts a stream silently."""

import ctypes
import errno
import gc
import logging
import os
import platform
import select
import signal
import sys
import threading
import time
from concurrent.futures import Future
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

from gunicorn.workers.gthread import ThreadWorker

from jan_api.clock import clock
from jan_api.errors import GatewayError
from jan_api.runtime.capacity import find_capacity
from jan_api.server.banner import print_banner
from jan_api.server.client_socket import TIMEOUT_SECONDS, ClientSocket
from jan_api.server.response import take_short_cuts
from jan_api.server.thread_pool import ElasticThreadPool

if TYPE_CHECKING:
    from jan_api.runtime.state import Runtime

log = logging.getLogger("jan_api")
# The part of gunicorn's grace period that is kept for ending streams and stopping children.
CLEAN_UP_SECONDS = 5
_LAST_WRITES_SECONDS = 2
_TRIM_SECONDS = 5.0
_OBJECTS_PER_COLLECTION = 5000
# A busy client's next request is served by the same thread, which saves two hand-overs.
_NEXT_REQUEST_SECONDS = 0.05
# Time for the master to close its copy of the listening socket.
_SHORTEST_DRAIN_SECONDS = 0.2
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_EXHAUSTED_SECONDS = 0.02
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


class Worker(ThreadWorker):  # type: ignore[misc]
    """One worker process, from its fork to its exit.

    Its main thread accepts, takes signals and drains, and alone writes its attributes. `_serve` and what
    that calls run on the pool.
    """

    alive: bool
    nr_conns: int
    worker_connections: int
    runtime: "Runtime | None" = None
    _stop_began: float | None = None

    def init_process(self) -> None:
        self._heap, self._next_trim = _Heap(), 0.0
        self._capacity = find_capacity()
        self.worker_connections = min(self.worker_connections, self._capacity.connections)
        threading.stack_size(self._capacity.stack_bytes)
        clock.start()
        # Each request reads some twenty settings, which would otherwise go through `__getattr__`.
        self.cfg.__dict__.update({name: setting.get() for name, setting in self.cfg.settings.items()})
        take_short_cuts()
        super().init_process()

    def notify(self) -> None:
        """The accept loop's heartbeat, which comes at least once a second."""
        super().notify()
        if (now := time.monotonic()) >= self._next_trim:
            self._next_trim = now + _TRIM_SECONDS
            self._heap.trim()
        if self.nr_conns >= self.worker_connections:
            self._close_idlest()

    def accept(self, listener: Any) -> None:
        """gunicorn would end the worker, and with it every stream, for want of one file descriptor."""
        try:
            super().accept(listener)
        except OSError as error:
            if error.errno not in _EXHAUSTED:
                raise
            self._close_idlest()
            time.sleep(_EXHAUSTED_SECONDS)

    def _close_idlest(self) -> None:
        """A connection that is only kept alive makes way for a new one."""
        if self.keepalived_conns:
            self.keepalived_conns[0].timeout = 0
            self.murder_keepalived()

    def get_thread_pool(self) -> ElasticThreadPool:
        return ElasticThreadPool(min(self.cfg.threads, self._capacity.threads))

    def init_signals(self) -> None:
        super().init_signals()
        signal.signal(signal.SIGHUP, self._handle_hup)

    def _handle_hup(self, sig: int, frame: FrameType | None) -> None:
        if self.runtime:
            self.runtime.reloader.file.forget()

    def run(self) -> None:
        runtime = self.runtime = self.wsgi.extensions["jan_api"]
        runtime.draining = self._stop_began is not None
        if self.age == 1:
            if (calls := self._capacity.calls) < runtime.config.server.max_requests:
                cause = self._capacity.cause
                log.warning("Under %s a worker takes %d calls at once; raise it for more.", cause, calls)
            # On a thread, since it waits for the upstreams' lists of models.
            self.tpool.run(partial(print_banner, runtime, self.sockets[0].getsockname()))
        # What start-up built stays for good, and need not be scanned by every collection.
        gc.freeze()
        # One agent request makes more objects than the default allows, and frees them all itself.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        try:
            super().run()
        finally:
            runtime.close()

    def enqueue_req(self, conn: Any) -> None:
        if not conn.initialized and not self.cfg.is_ssl and not isinstance(conn.sock, ClientSocket):
            plain = conn.sock
            conn.sock = ClientSocket(plain.family, plain.type, plain.proto, plain.detach())
            # Or gunicorn would keep a connection that says nothing for the whole keep-alive time.
            conn.data_ready = True
        self.tpool.run(partial(self._serve, conn))

    def _serve(self, conn: Any) -> None:
        outcome: Future[object] = Future()
        result: object = False
        try:
            result = self._handle_while_busy(conn)
            if not result:
                has_stalled = isinstance(conn.sock, ClientSocket) and conn.sock.read_timeout <= 0
                # The wait for a lingering peer happens here, and not on the thread that accepts.
                conn.close(graceful=not has_stalled)
        except OSError:
            conn.close()
        finally:
            outcome.set_result(result)
            self.method_queue.defer(self.finish_request, conn, outcome)

    def _handle_while_busy(self, conn: Any) -> object:
        client = conn.sock
        if not isinstance(client, ClientSocket):
            return self.handle(conn)
        while True:
            client.read_timeout = TIMEOUT_SECONDS
            result = self.handle(conn)
            if result is not True or not self.alive:
                return result
            if not client.is_ready(select.POLLIN, _NEXT_REQUEST_SECONDS):
                return result

    def handle_request(self, req: Any, conn: Any) -> object:
        client = conn.sock
        if not isinstance(client, ClientSocket):
            return super().handle_request(req, conn)
        client.head = b""
        try:
            return super().handle_request(req, conn)
        finally:
            client.flush()

    def _keepalive_after(self, conn: Any, keepalive: bool) -> bool:
        """gunicorn would look for the rest of a body now, and again before the next request."""
        if keepalive and getattr(conn.parser.mesg.body.reader, "length", None) == 0:
            conn.parser.mesg = None
            return True
        return bool(super()._keepalive_after(conn, keepalive))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Goes on accepting, so that /ready and new calls get a 503 instead of hanging."""
        if self._stop_began is None:
            self._stop_began = time.monotonic()
        if self.runtime:
            self.runtime.draining = True
        self.method_queue.defer(lambda: None)

    def handle_quit(self, sig: int, frame: FrameType | None) -> None:
        if self.runtime is None:
            sys.exit(0)
        self.handle_exit(sig, frame)
        self._stop_began = float("-inf")

    def is_parent_alive(self) -> bool:
        """Without a master nobody would end a long drain, so the worker quits at once."""
        if self.ppid != os.getppid():
            self.handle_quit(signal.SIGQUIT, None)
        return True

    def wait_for_and_dispatch_events(self, timeout: float) -> None:
        if self._stop_began is not None and self.alive and self.runtime:
            self._drain(self.runtime, time.monotonic() - self._stop_began)
        super().wait_for_and_dispatch_events(timeout if self._stop_began is None else min(timeout, 0.05))

    def _drain(self, runtime: "Runtime", elapsed: float) -> None:
        if elapsed < _SHORTEST_DRAIN_SECONDS:
            return
        grace = self.cfg.graceful_timeout
        time_for_calls = grace - CLEAN_UP_SECONDS if grace > CLEAN_UP_SECONDS else grace / 2
        if runtime.calls and elapsed < time_for_calls:
            return
        for call in runtime.calls.live():
            # Not 503, which tells a front proxy that nothing was done and the call may be replayed.
            call.cancel(GatewayError(502, "The gateway shut down before the answer was complete; try again."))
        self.alive = False
        # gunicorn now waits for the open connections, and would start its grace period afresh.
        self.cfg.__dict__["graceful_timeout"] = _LAST_WRITES_SECONDS
        self._close_listeners()

    def _close_listeners(self) -> None:
        """Connections that the kernel has already accepted would be reset, so they are taken first."""
        self.set_accept_enabled(False)
        for listener in self.sockets:
            before = None
            while before != self.nr_conns:
                before = self.nr_conns
                self.accept(listener)
            listener.close()
        self.sockets: list[Any] = []
        self._cap_keepalive(time.monotonic() + _SHORTEST_DRAIN_SECONDS)


class _Heap:
    """Has glibc give freed memory back. Left alone it keeps each thread's peak, which adds up after a burst.

    Make it before any thread starts. With another C library it does nothing.
    """

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        if self._libc:
            # Threads allocate under the interpreter's lock, so more arenas would gain nothing.
            self._libc.mallopt(_M_ARENA_MAX, 1)
            # Between our own trims, an agent's request reuses the pages of the one before it.
            self._libc.mallopt(_M_MMAP_THRESHOLD, 2 * 2**20)
            self._libc.mallopt(_M_TRIM_THRESHOLD, 8 * 2**20)

    def trim(self) -> None:
        if self._libc:
            self._libc.malloc_trim(0)
