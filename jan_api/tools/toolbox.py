"""The configured MCP servers and their tools."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path

from msgspec.structs import replace

from jan_api.config.schema import Tools
from jan_api.config.source import FollowedFile
from jan_api.conversation import Json, Tool
from jan_api.tools.approvals import Approvals
from jan_api.tools.json_file import AbsentFile, UnreadableFile
from jan_api.tools.mcp_config import McpConfig, read_mcp_config
from jan_api.tools.policy import Origin, Policy
from jan_api.tools.session import CONNECT_SECONDS, Session

log = logging.getLogger("jan_api")

_CLOSE_SECONDS = 5.0


class Toolbox:
    """One worker's MCP sessions, their policy and its approvals, from the worker's start to its exit.

    The watcher's thread reconfigures it, and request threads read it. With no server configured it starts
    no thread, and never imports the MCP SDK.
    """

    def __init__(self, tools: Tools, run_dir: Path, connect_timeout: float = CONNECT_SECONDS) -> None:
        self.settings = Tools()
        self.approvals = Approvals()
        # Replaced whole, so that requests read it without the lock.
        self.sessions: dict[str, Session] = {}
        self._run_dir = run_dir
        self._connect_timeout = connect_timeout
        self._retired: list[Session] = []
        self._file = McpConfig()
        # Why the file as a whole cannot be read, under its name.
        self._file_problem: dict[str, str] = {}
        self._followed: FollowedFile | None = None
        self._policy = Policy(self.settings, (), {})
        self._policy_made_of: tuple[object, ...] = ()
        self._is_closed = False
        self._lock = threading.Lock()
        self.reconfigure(tools)

    def reconfigure(self, tools: Tools) -> None:
        """Unchanged servers stay connected, and calls that are running finish."""
        with self._lock:
            if tools.mcp_config != self.settings.mcp_config:
                self._file, self._file_problem = McpConfig(), {}
                self._followed = FollowedFile(tools.mcp_config) if tools.mcp_config else None
                if tools.mcp_config:
                    self._read_file(tools.mcp_config)
            self.settings = tools
            self._update_sessions()

    def poll(self) -> None:
        """Follows the mcpServers file."""
        with self._lock:
            if self._followed and self._followed.has_changed():
                self._read_file(self._followed.path)
                self._update_sessions()

    def first_attempts(self, is_needed: Callable[[str], bool] = lambda server: True) -> list[Future[None]]:
        """One future for each server that has not yet either connected or failed to."""
        return [it.tried for name, it in self.sessions.items() if not it.tried.done() and is_needed(name)]

    def wait_for_servers(self) -> None:
        """After this, `status` has a verdict on every server."""
        wait(self.first_attempts())

    def policy(self) -> Policy:
        """The same object until the rules or a server's tools change."""
        # With the lock, no request sees a new server without the lists that narrow it.
        with self._lock:
            settings, file = self.settings, self._file
            listings: dict[str, tuple[Tool, ...] | None] = dict.fromkeys(file.problems)
            listings |= {name: session.listed() for name, session in self.sessions.items()}
            if self._policy_made_of == (settings, file, listings):
                return self._policy
            tool_lists = [it for it in file.tool_lists if it.server not in settings.servers]
            before, policy = self._policy, Policy(settings, tool_lists, listings, file.switched_off)
            self._policy, self._policy_made_of = policy, (settings, file, listings)
        for problem in policy.problems:
            if problem not in before.problems:
                log.warning("%s", problem)
        return policy

    def missing_servers(self) -> list[str]:
        """Those whose tools cannot be offered now. A file of servers that gave none stands for them."""
        down = [name for name, session in self.sessions.items() if session.listed() is None]
        unusable = self._file.problems | ({} if self._file.servers else self._file_problem)
        return down + [name for name in unusable if name not in self.sessions]

    def problems(self) -> list[str]:
        """Where the rules in force are not those that the operator wrote."""
        stale = self._file_problem.values() if self._file.servers else ()
        notice = "The file of MCP servers was not applied, so the last good one serves."
        return [f"{notice} {why}" for why in stale] + self.policy().problems

    def status(self) -> list[Json]:
        """`state` is connecting, up or down. `tools` leaves out those that the policy denies."""
        policy = self.policy()
        rows = [
            {
                "name": name,
                "transport": session.transport,
                "state": session.state,
                "problem": session.problem,
                "tools": [t.name for t in session.tools if policy.judge(Origin(name, t.name)) != "deny"],
            }
            for name, session in self.sessions.items()
        ]
        return rows + [
            {"name": name, "transport": "", "state": "down", "problem": problem, "tools": []}
            for name, problem in (self._file.problems | self._file_problem).items()
            if name not in self.sessions
        ]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            sessions = [*self.sessions.values(), *self._retired]
            self.sessions, self._retired = {}, []
        for session in sessions:
            session.abort()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for session in sessions:
            session.thread.join(max(0, deadline - time.monotonic()))

    def _read_file(self, path: Path) -> None:
        """While the file is broken, its last good version stays in force."""
        try:
            self._file, self._file_problem = read_mcp_config(path), {}
        except UnreadableFile as error:
            self._file_problem = {path.name: f"{path} {error}"}
            if isinstance(error, AbsentFile):
                self._file = McpConfig()
        for name, problem in (self._file_problem or self._file.problems).items():
            log.warning("MCP server %r: %s", name, problem)

    def _update_sessions(self) -> None:
        if self._is_closed:
            return
        settings, before, sessions = self.settings, self.sessions, {}
        # Jan's limit is for its own servers, and gives way to one that the operator chose.
        jans_timeout = self._file.timeout if settings.timeout == Tools().timeout else None
        for name, entry in (self._file.servers | settings.servers).items():
            inherited = None if name in settings.servers else jans_timeout
            server, timeout = replace(entry, timeout=None), entry.timeout or inherited or settings.timeout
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
