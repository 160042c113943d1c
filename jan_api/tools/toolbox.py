"""The configured MCP servers, their tools, and the pool of threads on which calls run."""

import logging
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from msgspec.structs import replace

from jan_api.config.schema import Tools, ToolServer
from jan_api.config.stamps import Stamp, stamp_of
from jan_api.conversation import Json, Tool
from jan_api.tools.approvals import Approvals
from jan_api.tools.json_file import UnreadableFile
from jan_api.tools.mcp_config import read_mcp_config
from jan_api.tools.offer import Offer, Origin, judge, make_offer
from jan_api.tools.session import CONNECT_SECONDS, Session

log = logging.getLogger("jan_api")

POOL_SIZE = 128
_WATCH_SECONDS = 0.5
_CLOSE_SECONDS = 5.0


class Toolbox:
    """With no server configured it starts no thread, and never imports the MCP SDK."""

    def __init__(self, tools: Tools, run_dir: Path, connect_timeout: float = CONNECT_SECONDS) -> None:
        self.policy = tools
        self.approvals = Approvals()
        self.pool = ThreadPoolExecutor(POOL_SIZE, thread_name_prefix="tool")
        # Replaced whole, so that requests read it without the lock.
        self.sessions: dict[str, Session] = {}
        self._run_dir = run_dir
        self._connect_timeout = connect_timeout
        self._retired: list[Session] = []
        self._file_servers: dict[str, ToolServer] = {}
        self._file_problems: dict[str, str] = {}
        # Empty until the file has been looked for.
        self._file_stamp: Stamp = ()
        self._offer: tuple[Tools, dict[str, tuple[Tool, ...]], Offer] = (tools, {}, Offer())
        self._watcher: threading.Thread | None = None
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self.reconfigure(tools)

    def reconfigure(self, tools: Tools) -> None:
        """Unchanged servers stay connected, and calls that are running finish."""
        with self._lock:
            if tools.mcp_config != self.policy.mcp_config:
                self._file_servers, self._file_problems, self._file_stamp = {}, {}, ()
            self.policy = tools
            self._read_file()
            self._update_sessions()
            if tools.mcp_config and not self._watcher:
                self._watcher = threading.Thread(target=self._watch_file, name="mcp-config", daemon=True)
                self._watcher.start()

    def first_attempts(self) -> list[Future[None]]:
        """One future for each server that has not yet either connected or failed to."""
        return [session.tried for session in self.sessions.values() if not session.tried.done()]

    def wait_for_servers(self) -> None:
        """After this, `status` has a verdict on every server."""
        wait(self.first_attempts())

    def offer(self) -> Offer:
        """The same object until the policy or a server's list changes."""
        current = (self.policy, {name: session.tools for name, session in self.sessions.items()})
        known = self._offer
        if known[:2] != current:
            known = self._offer = (*current, make_offer(*current))
        return known[2]

    def status(self) -> list[Json]:
        """`state` is connecting, up or down. `tools` leaves out those that the policy denies."""
        rows = [
            {
                "name": name,
                "transport": session.transport,
                "state": session.state,
                "problem": session.problem,
                "tools": [
                    t.name for t in session.tools if judge(self.policy, Origin(name, t.name)) != "deny"
                ],
            }
            for name, session in self.sessions.items()
        ]
        return rows + [
            {"name": name, "transport": "", "state": "down", "problem": problem, "tools": []}
            for name, problem in self._file_problems.items()
            if name not in self.sessions
        ]

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            sessions = [*self.sessions.values(), *self._retired]
            self.sessions, self._retired = {}, []
        for session in sessions:
            session.abort()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for session in sessions:
            session.thread.join(max(0, deadline - time.monotonic()))
        self.pool.shutdown(wait=False, cancel_futures=True)

    def _watch_file(self) -> None:
        while not self._closed.wait(_WATCH_SECONDS):
            with self._lock:
                if self._read_file():
                    self._update_sessions()

    def _read_file(self) -> bool:
        """Whether it changed. While it cannot be read, its last good version stays in force."""
        path = self.policy.mcp_config
        if path is None or (stamp := stamp_of(path)) == self._file_stamp:
            return False
        self._file_stamp = stamp
        try:
            self._file_servers, self._file_problems = read_mcp_config(path)
        except UnreadableFile as error:
            self._file_problems = {path.name: f"{path} {error}"}
        for name, problem in self._file_problems.items():
            log.warning("MCP server %r: %s", name, problem)
        return True

    def _update_sessions(self) -> None:
        if self._closed.is_set():
            return
        before, sessions = self.sessions, {}
        for name, entry in (self._file_servers | self.policy.servers).items():
            server, timeout = replace(entry, timeout=None), entry.timeout or self.policy.timeout
            if name in before and before[name].server == server:
                sessions[name] = before[name]
                sessions[name].timeout = timeout
            else:
                sessions[name] = Session(name, server, timeout, self._run_dir, self._connect_timeout)
        self.sessions = sessions
        self._retired = [session for session in self._retired if session.thread.is_alive()]
        for name, session in before.items():
            if sessions.get(name) is not session:
                session.retire()
                self._retired.append(session)
