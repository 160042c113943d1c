"""Keeps one MCP server connected, and its tool list fresh, for as long as it is configured."""

import logging
import math
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import parse_qsl

from jan_api.clock import clock
from jan_api.config.schema import ToolServer
from jan_api.conversation import Json, Tool
from jan_api.tools.failures import ServerFailure, SessionExpired, Unreachable, WrongTransport

if TYPE_CHECKING:
    from jan_api.tools.mcp_client import Connection

T = TypeVar("T")
log = logging.getLogger("jan_api")

POOL_SIZE = 128
# Above the 10 s for which the SDK waits on an older server that ignores its first question.
CONNECT_SECONDS = 15.0
_LONGEST_CONNECT_SECONDS = 120.0
_BACKOFF_SECONDS = (0.0, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0)
# Trying a closed port costs next to nothing, and a server that has just started should be found soon.
_LONGEST_KNOCK_SECONDS = 4.0
# A connection that lasted this long clears the backoff; one that dies at once does not.
_STEADY_SECONDS = 10.0
# Not every server announces its changes, and a dead HTTP server shows only when asked.
_REFRESH_SECONDS = 30.0
_SHORTEST_LISTING_SECONDS = 5.0
# Progress puts a call's timeout off, but not beyond this.
LONGEST_CALL_SECONDS = 3600.0
_SHORTEST_SECRET = 8
_LONGEST_PROBLEM = 400


class McpTool(Tool, frozen=True, eq=False, kw_only=True):
    """A tool, with all that its server says about it."""

    entry: Json

    @property
    def is_read_only(self) -> bool:
        return (self.entry.get("annotations") or {}).get("readOnlyHint") is True


class _Deadline:
    """When a wait times out. `extend` starts the timeout again, up to the ceiling."""

    def __init__(self, timeout: float) -> None:
        self.allowed_seconds = self._timeout = timeout
        self._began = clock.now()

    def extend(self) -> None:
        ceiling = max(self._timeout, LONGEST_CALL_SECONDS)
        self.allowed_seconds = min(clock.now() - self._began + self._timeout, ceiling)

    def seconds_left(self) -> float:
        return self._began + self.allowed_seconds - clock.now()


class Session:
    """One MCP server over all its connections, until the config drops or changes it.

    A thread of its own connects, lists and reconnects, and writes the public attributes. `call` runs on the
    threads of its `pool`, which may hang up a connection that is of no more use.
    """

    def __init__(
        self, name: str, server: ToolServer, timeout: float, run_dir: Path, connect_timeout: float
    ) -> None:
        self.name = name
        self.server = server
        self.timeout = timeout
        self.transport = _transports_for(server)[0]
        self.state = "connecting"
        self.problem = ""
        self.tools: tuple[Tool, ...] = ()
        # Done once the first attempt to connect has ended, either way.
        self.tried: Future[None] = Future()
        # Each server has its own, so that calls which hang on one keep no other's waiting.
        self.pool = ThreadPoolExecutor(POOL_SIZE, thread_name_prefix="tool")
        self._run_dir = run_dir
        self._connect_timeout = connect_timeout
        self._listing: list[Json] = []
        # What a call gets: the connection, or the reason why there is none. Pending while we connect.
        self._line: Future[Connection] = Future()
        self._calls: set[Future[Json]] = set()
        self._progressed_at = -math.inf
        self._stopped: Future[None] = Future()
        self._aborted: Future[None] = Future()
        self._recheck = threading.Event()
        self._lock = threading.Lock()
        self.thread = threading.Thread(target=self._keep_connected, name="mcp-session", daemon=True)
        self.thread.start()

    def call(
        self, tool: str, arguments: Json, abandoned: Future[None], on_progress: Callable[[Json], None]
    ) -> Json:
        """Raises `ServerFailure`, `TimeoutError`, or `CancelledError` once `abandoned` is done."""
        deadline = _Deadline(self.timeout)

        def hear(progress: Json) -> None:
            self._progressed_at = clock.now()
            deadline.extend()
            on_progress(progress)

        def begin(connection: "Connection") -> Future[Json]:
            return connection.call_tool(tool, arguments, hear)

        # The only call ever sent again is one that the server is known to have turned away.
        with suppress(SessionExpired):
            return self._send(begin, deadline, abandoned)
        return self._send(begin, deadline, abandoned)

    def listed(self) -> tuple[Tool, ...] | None:
        """Its tools, or None while it has not said which they are."""
        return self.tools if self.tools or self.state == "up" else None

    def retire(self) -> None:
        """Takes no more calls, and disconnects when those that are running have ended."""
        with self._lock:
            if not self._stopped.done():
                self._stopped.set_result(None)
        self._recheck.set()

    def abort(self) -> None:
        self.retire()
        if not self._aborted.done():
            self._aborted.set_result(None)

    def _send(
        self, begin: "Callable[[Connection], Future[Json]]", deadline: _Deadline, abandoned: Future[None]
    ) -> Json:
        while True:
            line = self._line
            connection = _result(line, deadline, abandoned)
            if connection.is_closed:
                self._hang_up(line)
            with self._lock:
                if line is self._line:
                    running = begin(connection)
                    self._calls.add(running)
                    break
        try:
            return _result(running, deadline, abandoned)
        except (ServerFailure, TimeoutError) as failure:
            if isinstance(failure, SessionExpired) or connection.is_closed:
                self._hang_up(line)
            self._recheck.set()
            raise
        finally:
            # Only ceasing to wait would leave the tool running.
            running.cancel()
            self._calls.discard(running)

    def _keep_connected(self) -> None:
        failures = 0
        while not self._stopped.done():
            was_up_since = None
            try:
                with self._connected() as connection:
                    was_up_since = clock.now()
                    self._serve(connection)
            except Exception as failure:
                if self._stopped.done():
                    break
                if was_up_since and clock.now() - was_up_since > _STEADY_SECONDS:
                    failures = 0
                # Only a server that was up is tried again at once.
                step = failures if was_up_since else failures + 1
                delay = _BACKOFF_SECONDS[min(step, len(_BACKOFF_SECONDS) - 1)]
                if isinstance(failure, Unreachable):
                    delay = min(delay, _LONGEST_KNOCK_SECONDS)
                failures += 1
                self._report(failure)
                # Through a short outage the tools stay on offer, and calls wait for the new connection.
                if not was_up_since or delay > 2:
                    self._go_down()
                wait([self._stopped], delay)
        self._go_down()

    @contextmanager
    def _connected(self) -> Iterator["Connection"]:
        _check_entry(self.server)
        *preferred, last = _transports_for(self.server)
        connection = None
        for transport in preferred:
            with suppress(WrongTransport):
                connection = self._open(transport)
        connection = connection or self._open(last)
        try:
            yield connection
        finally:
            self._hang_up(self._line)
            # Each call's own timeout bounds this wait.
            while self._calls and not self._aborted.done():
                wait([self._aborted], 0.02)
            connection.close()

    def _open(self, transport: str) -> "Connection":
        from jan_api.tools.mcp_client import Connection

        deadline = _Deadline(self._connect_timeout)
        connection = Connection(self.server, transport, self._run_dir, self._recheck.set)
        try:
            _result(connection.opened, deadline, self._stopped)
            self._list_tools(connection, deadline)
        except TimeoutError:
            problem = f"it did not answer within {self._connect_timeout:g} s"
            self._report(ServerFailure(problem))
            self._go_down()
            connection.close()
            # The first start through npx or uvx downloads the server, which can take minutes.
            self._connect_timeout = min(self._connect_timeout * 2, _LONGEST_CONNECT_SECONDS)
            raise ServerFailure(problem) from None
        except BaseException as failure:
            connection.close()
            if isinstance(failure, ServerFailure) and (said := connection.last_words()):
                raise ServerFailure(f"it did not start: {said}") from None
            raise
        self.transport = transport
        return connection

    def _serve(self, connection: "Connection") -> None:
        """Raises when the connection is of no more use."""
        line = self._settle("up", connection)
        count = len(self.tools)
        log.info("MCP server %r is connected over %s, with %d tools", self.name, self.transport, count)
        while True:
            self._recheck.wait(_REFRESH_SECONDS)
            self._recheck.clear()
            if connection.is_closed:
                raise ServerFailure("it closed the connection")
            if line is not self._line:
                raise SessionExpired("its session expired")
            # A server that works on one thing at a time may be busy for as long as a call may take.
            timeout = max(self.timeout, _SHORTEST_LISTING_SECONDS)
            try:
                self._list_tools(connection, _Deadline(timeout))
            except TimeoutError:
                if clock.now() - self._progressed_at > timeout:
                    raise ServerFailure(f"it has not answered for {timeout:g} s") from None
            wait([self._stopped], 0.05)  # A server may announce changes without end.

    def _list_tools(self, connection: "Connection", deadline: _Deadline) -> None:
        asked = connection.list_tools()
        try:
            listing = _result(asked, deadline, self._stopped)
        finally:
            asked.cancel()
        # An unchanged list keeps its objects, and with them the work that was done on their schemas.
        if listing != self._listing:
            self._listing = listing
            tools = {
                t["name"]: McpTool(t["name"], t["description"], t["inputSchema"], entry=t) for t in listing
            }
            self.tools = tuple(tools.values())

    def _hang_up(self, line: "Future[Connection]") -> None:
        """Makes new calls wait for the next connection."""
        with self._lock:
            if line is self._line and line.done():
                self._line, self.state = Future(), "connecting"

    def _report(self, failure: Exception) -> None:
        known = isinstance(failure, ServerFailure)
        problem = _hide_secrets(str(failure) if known else f"connecting failed: {failure!r}", self.server)
        if problem != self.problem:
            log.warning("MCP server %r: %s", self.name, problem)
        self.problem = problem

    def _go_down(self) -> None:
        self._listing, self.tools = [], ()
        # The problem itself is for the operator: it may name commands and paths.
        self._settle("down", ServerFailure("it is not connected"))

    def _settle(self, state: str, outcome: "Connection | ServerFailure") -> "Future[Connection]":
        with self._lock:
            if self._line.done():
                self._line = Future()
            if isinstance(outcome, ServerFailure):
                self._line.set_exception(outcome)
            else:
                self.problem = ""
                self._line.set_result(outcome)
            self.state = state
            if not self.tried.done():
                self.tried.set_result(None)
            return self._line


def _result(future: Future[T], deadline: _Deadline, abandoned: Future[None]) -> T:
    either: list[Future[Any]] = [future, abandoned]
    while not (future.done() or abandoned.done()) and (left := deadline.seconds_left()) > 0:
        wait(either, left, FIRST_COMPLETED)
    if abandoned.done():
        raise CancelledError
    if not future.done():
        raise TimeoutError(f"timed out after {round(deadline.allowed_seconds, 2):g} seconds")
    return future.result()


def _transports_for(server: ToolServer) -> tuple[str, ...]:
    """The transports to try, the likeliest first."""
    if server.command:
        return ("stdio",)
    if server.type in ("http", "sse"):
        return (server.type,)
    return ("sse", "http") if re.search(r"/sse/?(\?|$)", server.url or "") else ("http", "sse")


def _check_entry(server: ToolServer) -> None:
    """Names the mistakes that would otherwise come back as an obscure error."""
    if server.command:
        if server.cwd and not server.cwd.is_dir():
            raise ServerFailure(f"its `cwd`, {server.cwd}, is not a folder")
        return
    if not re.fullmatch(r"https?://[^\s/]+\S*", server.url or "", re.IGNORECASE):
        raise ServerFailure('its `url` must be an http or https URL, such as "http://127.0.0.1:8000/mcp"')
    for name, value in server.headers.items():
        if not (value.isascii() and value.isprintable() and value == value.strip()):
            raise ServerFailure(f"its header {name!r} must be one line of ASCII, with no space at either end")


def _hide_secrets(problem: str, server: ToolServer) -> str:
    """One short line for the log and the status page. A server that fails may quote its own settings."""
    settings = [*server.env.values(), *server.headers.values()]
    # Arguments are mostly packages and paths, which the reader needs; these look like credentials.
    arguments = " ".join(server.args)
    settings += re.findall(r"(?:key|token|secret|password|bearer)[ =:]+(\S+)", arguments, re.IGNORECASE)
    if query := (server.url or "").partition("?")[2]:
        settings += [value for _, value in parse_qsl(query)]
    words = {word for setting in settings for word in setting.split() if len(word) >= _SHORTEST_SECRET}
    for secret in sorted(words, key=len, reverse=True):
        problem = problem.replace(secret, "***")
    problem = re.sub(r"://[^\s/@]+@", "://***@", problem)
    return "".join(char if char.isprintable() else " " for char in problem[:_LONGEST_PROBLEM])
