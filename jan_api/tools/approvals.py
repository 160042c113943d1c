"""Tool calls that wait for an operator's decision."""

import logging
import secrets
import threading
import time
from collections import deque
from concurrent.futures import Future
from typing import Literal

from jan_api.conversation import Json
from jan_api.errors import GatewayError
from jan_api.tools.policy import Origin

log = logging.getLogger("jan_api")

APPROVAL_SECONDS = 120.0
_SETTLED_KEPT = 100
_USED_KEPT = 10_000
_LONGEST_ID = 64

Verdict = Literal["allowed", "denied", "timed_out", "withdrawn"]


class Approval:
    """One call that waits for its `decision`."""

    def __init__(self, key_name: str, origin: Origin, arguments: Json, timeout: float) -> None:
        self.id = secrets.token_hex(5)
        self.key_name = key_name
        self.origin = origin
        self.arguments = arguments
        self.waiting_since = time.time()
        self.deadline = time.monotonic() + timeout
        self.decision: Future[Verdict] = Future()


class Approvals:
    """The calls that wait in this worker. Their threads add them; an operator's request settles them."""

    def __init__(self) -> None:
        self.timeout = APPROVAL_SECONDS
        self._waiting: dict[str, Approval] = {}
        self._settled: deque[Json] = deque(maxlen=_SETTLED_KEPT)
        self._used: deque[str] = deque(maxlen=_USED_KEPT)
        self._lock = threading.Lock()

    def request(self, key_name: str, origin: Origin, arguments: Json) -> Approval:
        approval = Approval(key_name, origin, arguments, self.timeout)
        with self._lock:
            self._waiting[approval.id] = approval
        command = f"jan-api approvals allow {approval.id}"
        log.info("Tool %r of %r waits for approval: %s", origin.tool, origin.server, command)
        return approval

    def withdraw(self, approval: Approval) -> None:
        """Does nothing if it has been decided."""
        with self._lock:
            if approval.id in self._waiting:
                self._decide(approval, "timed_out" if time.monotonic() >= approval.deadline else "withdrawn")

    def pending(self) -> list[Json]:
        """Oldest first. `waiting_since` is Unix time."""
        with self._lock:
            waiting = list(self._waiting.values())
        return [
            {
                "id": approval.id,
                "key_name": approval.key_name,
                "server": approval.origin.server,
                "tool": approval.origin.tool,
                "arguments": approval.arguments,
                "waiting_since": approval.waiting_since,
            }
            for approval in waiting
            if time.monotonic() < approval.deadline
        ]

    def settled(self) -> list[Json]:
        """What became of the last calls that waited, so that a page which shows one can say so."""
        with self._lock:
            return list(self._settled)

    def settle(self, id: str, allow: bool, approver: str | None) -> bool:
        """False if no such call waits here. `approver` is a key's name, or None for the operator's key."""
        with self._lock:
            approval = self._waiting.get(id)
            if approval is None or time.monotonic() >= approval.deadline:
                return False
            if approver == approval.key_name:
                raise GatewayError(
                    403, "A key cannot settle its own tool call. Use the operator's key or another admin key."
                )
            self._decide(approval, "allowed" if allow else "denied", approver or "the operator")
        log.info("Approval %s was %s by %s", id, "given" if allow else "refused", approver or "the operator")
        return True

    def note_used(self, id: str) -> None:
        """A client's own approval of a call, which comes again whenever that client repeats its request."""
        with self._lock:
            self._used.append(id[:_LONGEST_ID])

    def used_approvals(self, ids: list[str]) -> list[str]:
        """Those of them under which this worker has run a call."""
        with self._lock:
            return list(set(ids).intersection(self._used))

    def _decide(self, approval: Approval, verdict: Verdict, by: str = "") -> None:
        del self._waiting[approval.id]
        self._settled.append({"id": approval.id, "verdict": verdict, "by": by})
        approval.decision.set_result(verdict)
