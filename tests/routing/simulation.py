"""Boxes and callers around the scheduler, on a clock that only jumps."""

import heapq
import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from jan_api.events import Usage
from jan_api.routing.scheduler import Capacity, Option, Scheduler, Ticket
from jan_api.routing.scheduler import Served as Answered

POLL_SECONDS = 0.02


@dataclass
class Box:
    """It checks that it is never given more than it can do."""

    capacity: Capacity
    tokens_per_second: float = 20_000
    cache: dict = field(default_factory=dict)
    running: dict = field(default_factory=dict)


@dataclass
class Served:
    key: str
    box: str
    turn: int
    arrived: float
    started: float
    first_token: float
    ended: float

    @property
    def wait(self):
        return self.first_token - self.arrived


class Simulation:
    def __init__(self, **boxes):
        self.boxes, self.scheduler = boxes, Scheduler()
        self.now, self.streams = 0.0, True
        self.served = defaultdict(list)
        self._events, self._serials, self._calls = [], itertools.count(), {}

    def later(self, seconds, action):
        heapq.heappush(self._events, (self.now + seconds, next(self._serials), action))

    def call(self, key, prompt, *, seconds=0.2, on=None, then=None, turn=0, **fields):
        """`prompt` lists messages as (name, tokens). `on` maps boxes to the wait after which they serve."""
        on = on or dict.fromkeys(self.boxes, 0)
        options = [Option(name, self.boxes[name].capacity, after) for name, after in on.items()]
        prefixes = [hash(tuple(prompt[: at + 1])) for at in range(len(prompt))]
        tokens = sum(size for _, size in prompt)
        ticket = Ticket(key, next(iter(on)), self.now, tokens, prefixes=prefixes, **fields)
        self._calls[ticket] = seconds, then, turn
        self.scheduler.recall(ticket)
        self.scheduler.submit(ticket, options, self.now)
        if ticket.member:
            self._start(ticket)
        return ticket

    def converse(self, key, turns, *, tokens=12_000, pause=0.05, opening=None, **options):
        def take(turn, prompt):
            grown = [*prompt, ((key, next(self._serials)), 400)]
            then = (lambda: self.later(pause, lambda: take(turn + 1, grown))) if turn + 1 < turns else None
            self.call(key, prompt, then=then, turn=turn, **options)

        take(0, opening or [((key, next(self._serials)), tokens)])

    def batch(self, key, calls, at_once, *, tokens=100, shots=1500, **options):
        numbers = iter(range(calls))

        def send():
            if (number := next(numbers, None)) is not None:
                self.call(key, [("shots", shots), ((key, number), tokens)], then=send, **options)

        for _ in range(at_once):
            send()

    def run(self, check=lambda: None):
        while True:
            for ticket in self.scheduler.advance(self.now):
                self._start(ticket)
            check()
            if not (self._events or self.scheduler.waiting):
                return self
            assert self.now < 10_000, "Some call never got a slot."
            due = self._events[0][0] if self._events else float("inf")
            self.now = min(due, self.now + POLL_SECONDS) if self.scheduler.waiting else due
            if due <= self.now:
                heapq.heappop(self._events)[2]()

    def waits(self, prefix, first_turn=0):
        calls = (it for key, served in self.served.items() if key.startswith(prefix) for it in served)
        return [it.wait for it in calls if it.turn >= first_turn]

    def _start(self, ticket):
        name, box = ticket.member, self.boxes[ticket.member]
        seconds, then, turn = self._calls.pop(ticket)
        box.running[ticket] = ticket.prompt_tokens
        assert len(box.running) <= (box.capacity.slots or len(box.running))
        assert len(box.running) == 1 or sum(box.running.values()) <= (box.capacity.context or float("inf"))
        cached = max((box.cache.get(it, 0) for it in ticket.prefixes), default=0)
        reading = (ticket.prompt_tokens - cached) / box.tokens_per_second
        first_token = self.now + reading
        record = Served(ticket.key, name, turn, ticket.arrived, self.now, first_token, first_token + seconds)

        def end():
            del box.running[ticket]
            box.cache[ticket.prefixes[-1]] = ticket.prompt_tokens
            usage = Usage(ticket.prompt_tokens, 20, cached)
            answered = Answered(usage, reading + seconds, reading if self.streams else None)
            self.scheduler.finish(ticket, self.now, answered)
            self.served[ticket.key].append(record)
            if then:
                then()

        self.later(record.ended - self.now, end)
