"""One tool call: checked, approved if need be, run on its server's pool, and answered."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future

import msgspec

from jan_api.conversation import Json, ServedCall, ToolCall, ToolResult
from jan_api.tools.approvals import Approval
from jan_api.tools.failures import ServerFailure
from jan_api.tools.policy import Origin, Verdict
from jan_api.tools.results import read_result
from jan_api.tools.toolbox import Toolbox
from jan_api.wire import parse_embedded

# Far deeper arguments would break the SDK's writer, and the session that other calls share with it.
_MAX_DEPTH = 100
_MOST_REPORTS = 64


class Job:
    """One tool call, from the request for it to its result.

    It belongs to the request's thread, which calls `advance` each time that `wake` is called. Only `_run`
    is on a thread of the pool. `judge` is asked when the call starts, and again just before it is sent.
    """

    def __init__(
        self,
        request: ToolCall,
        origin: Origin | None,
        toolbox: Toolbox,
        judge: Callable[[Origin], Verdict],
        wake: Callable[[], None],
    ) -> None:
        self.request = request
        self.origin = origin
        self.approval: Approval | None = None
        # What became of its approval, if it needed one.
        self.verdict = ""
        self.outcome = ""
        # As MCP has it: the server's own, or an error in our words.
        self.reply: Json = {}
        # The server's latest reports, until someone takes them.
        self.progress: deque[Json] = deque(maxlen=_MOST_REPORTS)
        # Set once the call is on its way to the server.
        self.started_at: float | None = None
        self.seconds = 0.0
        self._toolbox = toolbox
        self._judge = judge
        self._wake = wake
        self._arguments: Json = {}
        self._running: Future[tuple[str, Json]] | None = None
        self._abandoned: Future[None] = Future()

    def start(self, key_name: str, cut_off: bool) -> None:
        if self.outcome:
            return None
        name, arguments = self.request.name, read_arguments(self.request.arguments)
        if self.origin is None:
            return self.refuse("unknown", f"There is no tool named '{name}'")
        verdict = self._judge(self.origin)
        if verdict == "deny":
            return self.refuse("denied", f"Tool '{name}' is not allowed")
        if cut_off:
            return self.refuse("invalid", f"Tool call '{name}' was cut off by the token limit, and not run")
        if arguments is None:
            why = "its arguments are not a JSON object"
            return self.refuse("invalid", f"Tool call '{name}' was not run: {why}")
        self._arguments = arguments
        if verdict == "allow":
            return self._submit()
        self.approval = self._toolbox.approvals.request(key_name, self.origin, arguments)
        self.approval.decision.add_done_callback(lambda _: self._wake())
        return None

    def advance(self) -> None:
        if self.approval and time.monotonic() >= self.approval.deadline:
            self._toolbox.approvals.withdraw(self.approval)
        if self.approval and self.approval.decision.done():
            self.verdict, self.approval = self.approval.decision.result(), None
            if self.verdict == "allowed":
                self._submit()
            else:
                why = (
                    "an operator denied it" if self.verdict == "denied" else "no operator approved it in time"
                )
                self.refuse("denied", f"Tool call '{self.request.name}' was not run: {why}")
        if self._running and self._running.done():
            running, self._running = self._running, None
            self.outcome, self.reply = ("cancelled", {}) if running.cancelled() else running.result()

    def abandon(self) -> None:
        """Stops whatever is still under way."""
        if self.outcome:
            return
        self.outcome = "cancelled"
        self._abandoned.set_result(None)
        if self.approval:
            self._toolbox.approvals.withdraw(self.approval)
            self.verdict = self.approval.decision.result()
        if self._running and not self._running.cancel():
            self.started_at = self.started_at or time.monotonic()
            self.seconds = self.seconds or time.monotonic() - self.started_at

    def result(self) -> ToolResult:
        return ToolResult(self.request.id, [*read_result(self.reply)], is_error=self.outcome != "ok")

    def refuse(self, outcome: str, why: str) -> None:
        self.outcome, self.reply = outcome, _error(why)

    def _submit(self) -> None:
        assert self.origin
        if (session := self._toolbox.sessions.get(self.origin.server)) is None:
            self.outcome, self.reply = self._withdrawn()
            return
        self._running = session.pool.submit(self._run)
        self._running.add_done_callback(lambda _: self._wake())

    def _withdrawn(self) -> tuple[str, Json]:
        return "denied", _error(f"Tool '{self.request.name}' is no longer available")

    def _run(self) -> tuple[str, Json]:
        assert self.origin
        name, server = self.request.name, self.origin.server
        # The config may have changed while the call waited for approval or for a thread.
        session = self._toolbox.sessions.get(server)
        if session is None or self._judge(self.origin) == "deny":
            return self._withdrawn()
        if isinstance(self.request, ServedCall) and self.request.is_approved:
            self._toolbox.approvals.note_used(self.request.item_id)
        self.started_at = started_at = time.monotonic()
        try:
            result = session.call(self.origin.tool, self._arguments, self._abandoned, self._hear)
        except TimeoutError as timeout:
            return "timeout", _error(f"Tool call '{name}' {timeout}")
        except (ServerFailure, CancelledError) as failure:
            why = str(failure) or "it was disconnected"
            return "error", _error(f"Tool call '{name}' failed at MCP server '{server}': {why}")
        finally:
            self.seconds = time.monotonic() - started_at
        return "error" if result.get("isError") else "ok", result

    def _hear(self, progress: Json) -> None:
        self.progress.append(progress)
        self._wake()


def _error(why: str) -> Json:
    return {"isError": True, "content": [{"type": "text", "text": why}]}


def read_arguments(text: str) -> Json | None:
    try:
        # Some models write nothing at all for a tool that takes no arguments.
        arguments = parse_embedded(text.strip() or "{}", Json)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None
    level: list[object] = [arguments]
    for _ in range(_MAX_DEPTH):
        nested = [it.values() if isinstance(it, dict) else it for it in level if isinstance(it, dict | list)]
        level = [child for children in nested for child in children]
        if not level:
            return arguments
    return None
