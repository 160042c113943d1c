"""Runs the gateway's tools for one request, whether a model calls them in the loop or a client on /mcp."""

import math
import threading
import time
from collections.abc import Callable, Generator

from msgspec import to_builtins

from jan_api.call import Call, ToolRun
from jan_api.conversation import Json, ToolCall
from jan_api.errors import GatewayError
from jan_api.events import TICK_SECONDS
from jan_api.tools.job import Job
from jan_api.tools.policy import Offer, Origin, Verdict
from jan_api.tools.toolbox import Toolbox

_RETRY_SECONDS = 5


class Runner:
    """Offers tools to one request, runs its calls and records them, under the rules and its key's rights.

    It belongs to the request's thread, which the pool's threads only wake. `is_granted` answers for the key
    as it is at that moment. Its waits are generators, which yield a tick whenever a call may have news,
    and at least every `TICK_SECONDS`.
    """

    def __init__(self, toolbox: Toolbox, call: Call, is_granted: Callable[[Origin], bool]) -> None:
        self.call = call
        self.has_run_tools = False
        # For the client: each call that has ended.
        self.report: list[Json] = []
        self._toolbox = toolbox
        self._is_granted = is_granted
        self._jobs: list[Job] = []
        self._wake = threading.Event()

    def offer(self, demanded: str | None = None) -> Generator[None, None, Offer]:
        """Raises a 503 if a server is down, and no other has the demanded tool, or any at all."""
        offer, missing = yield from self.listing(lambda server: True)
        # A model that lacks its tools makes an answer up.
        if missing and not (offer.has(demanded) or demanded in offer.origins):
            raise servers_down(missing)
        return offer

    def listing(self, is_needed: Callable[[str], bool]) -> Generator[None, None, tuple[Offer, list[str]]]:
        """What the key may run, once the needed servers have been tried; and those of them that are down."""
        if attempts := self._toolbox.first_attempts(is_needed):
            for attempt in attempts:
                attempt.add_done_callback(lambda _: self._wake.set())
            yield from self._wait(lambda: None if all(attempt.done() for attempt in attempts) else math.inf)
        offer = self._toolbox.policy().offer.only(self._is_granted)
        missing = list(filter(is_needed, self._toolbox.missing_servers()))
        self.call.withheld += [f"mcp.{name}" for name in missing]
        return offer, missing

    def job(self, request: ToolCall, origin: Origin | None) -> Job:
        return Job(request, origin, self._toolbox, self._judge, self._wake.set)

    def run(self, jobs: list[Job], *, cut_off: bool = False) -> Generator[None, None, None]:
        """All at once, to their ends. `cut_off` says that their arguments may be incomplete."""
        self.call.raise_if_cancelled()
        self._jobs = jobs
        try:
            for job in jobs:
                job.start(self.call.key_name, cut_off)
            yield from self._wait(lambda: _advance(jobs))
        finally:
            for job in jobs:
                job.abandon()
                self._record(job)

    def objection(self) -> str | None:
        """Why a key that was edited may not go on with the calls under way. Any thread may ask."""
        for job in self._jobs:
            is_under_way = not job.outcome and (job.approval or job.started_at)
            if is_under_way and job.origin and not self._is_granted(job.origin):
                return f"may no longer run `{job.origin}`"
        return None

    def _judge(self, origin: Origin) -> Verdict:
        return self._toolbox.policy().judge(origin) if self._is_granted(origin) else "deny"

    def _wait(self, advance: Callable[[], float | None]) -> Generator[None, None, None]:
        """`advance` gives the time by which it must be called again, or None when the wait is over."""
        try:
            self.call.on_cancel(self._wake.set)
            while True:
                self._wake.clear()
                self.call.raise_if_cancelled()
                if (due := advance()) is None:
                    return
                yield None
                self._wake.wait(min(due - time.monotonic(), TICK_SECONDS))
        finally:
            self.call.on_cancel(None)

    def _record(self, job: Job) -> None:
        self.has_run_tools |= job.started_at is not None
        # A name that the model made up could be part of a prompt, so only the client gets to see it.
        server, tool = (job.origin.server, job.origin.tool) if job.origin else ("", "")
        run = ToolRun(server, tool, round(job.seconds * 1000, 1), job.outcome, job.verdict)
        self.call.tool_runs.append(run)
        self.report.append(to_builtins(run) | {"tool": tool or job.request.name})


def _advance(jobs: list[Job]) -> float | None:
    for job in jobs:
        job.advance()
    deadlines = [job.approval.deadline if job.approval else math.inf for job in jobs if not job.outcome]
    return min(deadlines, default=None)


def no_search(down: list[str]) -> GatewayError:
    """`down` has the server of `tools.web_search`, if that is the cause."""
    if down:
        return servers_down(down)
    message = "Web search is set up with a tool that is missing or denied. `jan-api check` says which."
    return GatewayError(503, message, code="tools_unavailable", should_retry=False)


def servers_down(names: list[str]) -> GatewayError:
    """Why a server is down is for the operator, since that may name commands and paths."""
    listed = ", ".join(f"`{name}`" for name in names)
    subject = f"the MCP server {listed} is" if len(names) == 1 else f"the MCP servers {listed} are"
    message = (
        f"The tools for this request cannot be offered, because {subject} down. `jan-api check` says why."
    )
    return GatewayError(503, message, code="tools_unavailable", retry_after=_RETRY_SECONDS)
