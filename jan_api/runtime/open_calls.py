"""The model calls in flight: how many may be, and which have lost their client or their key."""

import select
import socket
import threading
from collections import Counter

from jan_api.access.permit import Permit
from jan_api.call import Call
from jan_api.errors import CLIENT_LEFT, GatewayError
from jan_api.runtime.body_budget import BodyBudget
from jan_api.runtime.capacity import find_capacity

# Linux reports a closed peer even behind unread data, such as TLS's goodbye.
_GONE = select.POLLHUP | select.POLLERR | getattr(select, "POLLRDHUP", 0)


def client_left() -> GatewayError:
    return GatewayError(CLIENT_LEFT, "The client left before the answer was complete.", reason="client left")


class OpenCalls:
    """The calls that one worker is serving. Request threads add and remove them; a watcher cancels them."""

    def __init__(self) -> None:
        self.capacity = find_capacity()
        self.bodies = BodyBudget(self.capacity.body_bytes)
        self._clients: dict[Call, socket.socket | None] = {}
        self._permits: dict[Call, Permit] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._clients)

    def live(self) -> list[Call]:
        with self._lock:
            return list(self._clients)

    def admit(self, call: Call, permit: Permit, client: socket.socket | None, limit: int) -> None:
        cause = "server.max_requests"
        if self.capacity.calls < limit:
            limit, cause = self.capacity.calls, self.capacity.cause
        with self._lock:
            if len(self._clients) >= limit:
                message = f"The gateway is busy with {limit} calls ({cause}); try again shortly."
                busy = GatewayError(503, message, code="overloaded", retry_after=1)
                if (surplus := self._surplus_beside(call)) is None:
                    raise busy
                surplus.cancel(busy)
                del self._clients[surplus], self._permits[surplus]
            self._clients[call], self._permits[call] = client, permit

    def _surplus_beside(self, newcomer: Call) -> Call | None:
        """The newest waiting call of the key with most calls, so that one batch cannot keep everyone out."""
        counts = Counter(call.key_name for call in self._clients)
        # One that has been tried may have had effects, so it must not be told that nothing was done.
        waiting = [call for call in reversed(self._clients) if call.is_queued and not call.attempts]
        surplus = max(waiting, key=lambda call: counts[call.key_name], default=None)
        return surplus if surplus and counts[surplus.key_name] > counts[newcomer.key_name] + 1 else None

    def remove(self, call: Call) -> None:
        with self._lock:
            self._clients.pop(call, None)
            self._permits.pop(call, None)

    def calls_known_as(self, name: str) -> list[str]:
        return [call.id for call in self.live() if call.known_as == name]

    def cancel_call(self, call_id: str) -> None:
        for call in self.live():
            if call.id == call_id:
                call.cancel(client_left())

    def review_permits(self) -> None:
        with self._lock:
            permits = list(self._permits.values())
        for permit in permits:
            permit.review()

    def cancel_abandoned(self) -> None:
        """WSGI sees a disconnect only when it writes, which a thread that waits for the model does not do."""
        # Under the lock, no socket can be closed or move on to its next request.
        with self._lock:
            calls = {client.fileno(): (call, client) for call, client in self._clients.items() if client}
            poller = select.poll()
            for descriptor in calls:
                poller.register(descriptor, select.POLLIN | _GONE)
            for descriptor, events in poller.poll(0) if calls else ():
                call, client = calls[descriptor]
                if events & _GONE or _has_ended(client):
                    call.cancel(client_left())


def _has_ended(client: socket.socket) -> bool:
    try:
        return not socket.socket.recv(client, 1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    except OSError:
        return True
