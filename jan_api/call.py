"""The record of one request: who asked, each attempt and tool run, and how it ended."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec import Struct

from jan_api.errors import GatewayError
from jan_api.events import Usage
from jan_api.wire import new_id


class ToolRun(Struct, omit_defaults=True):
    """A tool call that the loop handled. It never holds arguments or results."""

    server: str
    tool: str
    duration_ms: float
    outcome: str
    # If it waited for an operator: allowed, denied, timed_out or withdrawn.
    approval: str = ""


class Attempt(Struct):
    """One try at one member: a request to its server, or what kept that from being sent.

    The log, the usage log and the metrics all derive from these. Times are seconds since the call began.
    """

    # As in x-jan-model. The client may have chosen a part of it; `label` comes from the config alone.
    member: str
    label: str
    began: float = 0.0
    # Later than that if a managed model had to be loaded.
    sent: float = 0.0
    first_output: float | None = None
    ended: float | None = None
    # Empty if nothing was sent.
    dialect: str = ""
    # Names of request fields and tools that the upstream was not given.
    dropped: list[str] = []
    # The kind of each repair that was made to the request or to the answer.
    repairs: list[str] = []
    usage: Usage = Usage()
    # The upstream gave no final count, so some of that usage is our own guess.
    is_estimate: bool = False
    # In billionths of a dollar; None if it used tokens whose price is unknown.
    cost: int | None = 0
    # Whose figure that is: "provider", "config" or "public". Empty if it is free or unknown.
    priced_by: str = ""
    # Why it failed, in words that hold no prompt; empty if it did not.
    failure: str = ""
    # It made its key or member cool down; the call went on to another member.
    cooled: bool = False
    failed_over: bool = False


class Call:
    """One HTTP request to the gateway, from its arrival until it is recorded.

    The request's own thread writes it. Other threads may read it, and may `cancel` it.
    """

    def __init__(self, method: str, route: str) -> None:
        self.id = new_id("req_")
        self.method = method
        # The route's rule, such as /chat/completions; or a path that matches none, made safe.
        self.route = route
        self.started_at = time.time()
        self.clock = time.monotonic()
        self.key_name = ""
        # A call of a tool on /mcp counts as one too: it is held to the same limits, and recorded alike.
        self.is_model_call = False
        # What an MCP client cancels it by.
        self.known_as = ""
        self.stream = False
        self.model_asked = ""
        # The client's header, as it was sent. Only a well-formed one goes upstream.
        self.traceparent = ""
        # Names of request fields and tools that no attempt is given.
        self.withheld: list[str] = []
        self.attempts: list[Attempt] = []
        # When it began to wait for a slot, if it does; and the length of all such waits that are over.
        self.queued_since: float | None = None
        self.queued_seconds = 0.0
        self.tool_runs: list[ToolRun] = []
        # The outcome: a stream that breaks has its error's status here, and a client that left has 499.
        self.status = 200
        self.failure = ""
        self.duration_seconds = 0.0
        # Headers went out before any output did, so the member named in them has to answer.
        self.overdue = False
        self.cancelled: GatewayError | None = None
        self._interrupt: Callable[[], object] | None = None
        self._lock = threading.Lock()

    @property
    def model_used(self) -> str:
        """The member that answered, or was tried last."""
        return self.attempts[-1].member if self.attempts else ""

    @property
    def is_queued(self) -> bool:
        return self.queued_since is not None

    @property
    def usage(self) -> Usage:
        if len(self.attempts) == 1:
            return self.attempts[0].usage
        return sum((attempt.usage for attempt in self.attempts), Usage())

    @contextmanager
    def attempt(
        self, member: str, label: str, at_end: Callable[[Attempt], None] | None = None
    ) -> Iterator[Attempt]:
        attempt = Attempt(member, label, self.elapsed())
        self.attempts.append(attempt)
        try:
            yield attempt
        except GatewayError as error:
            attempt.failure = attempt.failure or error.reason
            raise
        finally:
            attempt.ended = self.elapsed()
            if at_end:
                at_end(attempt)

    def elapsed(self) -> float:
        return time.monotonic() - self.clock

    def all_dropped(self) -> list[str]:
        """For `x-jan-dropped` and the log."""
        counted = [it for it in self.attempts if not it.failure or it is self.attempts[-1]]
        return list(dict.fromkeys(self.withheld + [name for it in counted for name in it.dropped]))

    def fail(self, error: GatewayError) -> None:
        self.status, self.failure = error.status, error.reason

    def cancel(self, cause: GatewayError) -> None:
        with self._lock:
            if self.cancelled is None:
                self.cancelled = cause
                if self._interrupt:
                    self._interrupt()

    def on_cancel(self, interrupt: Callable[[], object] | None) -> None:
        """Says how to wake the request's thread from its current wait; None once that wait is over.

        `interrupt` must not block. After None has been set, the earlier one is sure not to run.
        """
        with self._lock:
            self._interrupt = interrupt
        if interrupt:
            self.raise_if_cancelled()

    def pause(self, seconds: float) -> None:
        """Sleeps, unless the call is cancelled meanwhile."""
        woken = threading.Event()
        try:
            self.on_cancel(woken.set)
            woken.wait(seconds)
        finally:
            self.on_cancel(None)
        self.raise_if_cancelled()

    def raise_if_cancelled(self) -> None:
        if self.cancelled:
            raise self.cancelled
