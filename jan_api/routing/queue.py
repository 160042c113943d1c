"""Where calls wait for a slot: the scheduler's rules, with a clock, threads and the other gateways."""

import threading
import time
from collections.abc import Callable, Generator, Sequence
from typing import Protocol

from jan_api.call import Call
from jan_api.clock import clock
from jan_api.errors import GatewayError
from jan_api.events import TICK_SECONDS
from jan_api.routing.scheduler import Load, Option, Scheduler, Served, Ticket

# Some rules turn on time alone, and another gateway's slot comes free unannounced.
_POLL_SECONDS = 0.02
# How often a waiting call looks again at which members are well.
_REVIEW_SECONDS = 1.0
_RETRY_AFTER_SECONDS = 5

FindOptions = Callable[[Ticket], Sequence[Option]]


class SharedSlots(Protocol):
    def take_slot(self, server: str, slots: int, share: float) -> Callable[[], None] | None:
        """How to give the slot back; or None if other gateways hold them all, or have a better claim."""


class Queue:
    """One worker's queue, for all models. It outlives a reload, and any thread may use it.

    A call joins, waits if it has no member yet, and leaves, however it ends.
    """

    def __init__(self, shared: SharedSlots | None = None) -> None:
        self._scheduler = Scheduler()
        self._shared = shared
        self._lock = threading.Lock()
        self._wakes: dict[Ticket, threading.Event] = {}
        self._leases: dict[Ticket, Callable[[], None]] = {}
        self._is_polling = False

    def join(self, ticket: Ticket, find_options: FindOptions) -> bool:
        """Whether it has a slot at once."""
        with self._lock:
            if ticket.prefixes:
                self._scheduler.recall(ticket)
            # Under the lock, so that calls which come together see one another's load.
            self._scheduler.submit(ticket, find_options(ticket), time.monotonic())
            self._advance()
        return self._has_slot(ticket)

    def wait(
        self, ticket: Ticket, find_options: FindOptions, call: Call, timeout: float
    ) -> Generator[None, None, None]:
        """Yields ticks until the ticket has a slot."""
        wake, began = self._watch(ticket), clock.now()
        next_tick = began + TICK_SECONDS
        call.queued_since = since = call.elapsed()
        try:
            call.on_cancel(wake.set)
            while not self._has_slot(ticket):
                if (left := began + timeout - clock.now()) <= 0:
                    raise _waited_too_long(ticket, timeout)
                if not wake.wait(min(_REVIEW_SECONDS, TICK_SECONDS, left)):
                    self._review(ticket, find_options)
                wake.clear()
                call.raise_if_cancelled()
                if clock.now() >= next_tick:
                    next_tick += TICK_SECONDS
                    yield None
        finally:
            call.on_cancel(None)
            call.queued_since = None
            call.queued_seconds += call.elapsed() - since
            self._wakes.pop(ticket)

    def leave(self, ticket: Ticket, served: Served | None = None) -> None:
        """Gives up the ticket's place or slot."""
        if self._leases and (release := self._leases.pop(ticket, None)):
            release()
        with self._lock:
            self._scheduler.finish(ticket, time.monotonic(), served)
            self._advance()

    def note_crowding(self, member: str) -> None:
        with self._lock:
            self._scheduler.note_crowding(member)

    def running_on(self, member: str) -> int:
        """For `find_options`, which is called under the lock."""
        return self._scheduler.running_on(member)

    def loads(self) -> dict[str, Load]:
        with self._lock:
            return self._scheduler.loads()

    def _advance(self) -> None:
        if self._scheduler.waiting:
            for ticket in self._scheduler.advance(time.monotonic()):
                if wake := self._wakes.get(ticket):
                    wake.set()

    def _has_slot(self, ticket: Ticket) -> bool:
        """A slot that it has been given is taken among the other gateways too, or else given back."""
        if not ticket.member or self._shared is None:
            return bool(ticket.member)
        with self._lock:
            capacity = next(option.capacity for option in ticket.options if option.member == ticket.member)
            share = self._scheduler.share_of(ticket, time.monotonic())
        if capacity.slots is None:
            return True
        if release := self._shared.take_slot(capacity.server, capacity.slots, share):
            self._leases[ticket] = release
            return True
        with self._lock:
            self._scheduler.put_back(ticket, until=time.monotonic() + _POLL_SECONDS)
            self._advance()
        return False

    def _review(self, ticket: Ticket, find_options: FindOptions) -> None:
        with self._lock:
            if not ticket.member:
                self._scheduler.offer(ticket, find_options(ticket))

    def _watch(self, ticket: Ticket) -> threading.Event:
        with self._lock:
            if not self._is_polling:
                threading.Thread(target=self._poll, name="queue", daemon=True).start()
                self._is_polling = True
            wake = self._wakes[ticket] = threading.Event()
        return wake

    def _poll(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            with self._lock:
                self._advance()
                if not self._wakes:
                    self._is_polling = False
                    return


def _waited_too_long(ticket: Ticket, timeout: float) -> GatewayError:
    member = ticket.options[0].member
    return GatewayError(
        503,
        f"The model `{member}` is busy: the call has waited {timeout:g} seconds for a free slot. Try again.",
        code="queue_timeout",
        reason=f"no free slot on {member} within {timeout:g} s",
        retry_after=_RETRY_AFTER_SECONDS,
        should_retry=True,
    )
