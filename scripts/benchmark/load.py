"""Ways to put load on a gateway. Every reply is checked."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field

from . import replies
from .client import Address, Connection, Exchange, Request, ask_once
from .meters import Meter

# Longer than any gateway puts off its work, such as writing the usage log.
_SETTLE_SECONDS = 1.0


@dataclass
class Sample:
    durations: list[float] = field(default_factory=list)
    first_tokens: list[float] = field(default_factory=list)

    def add(self, exchange: Exchange) -> None:
        replies.check(exchange)
        self.durations.append(exchange.duration)
        self.first_tokens.append(exchange.first_token)


def percentile(values: Sequence[float], percent: float) -> float:
    return sorted(values)[min(int(len(values) * percent / 100), len(values) - 1)]


async def one_at_a_time(address: Address, make: Callable[[], Request], seconds: float, into: Sample) -> None:
    deadline = time.perf_counter() + seconds
    with Connection(address) as connection:
        while time.perf_counter() < deadline:
            into.add(await connection.ask(make()))


async def requests_per_second(address: Address, requests: Sequence[Request], clients: int) -> float:
    """The replies are checked after the clock has stopped, so that the load is not the bottleneck."""
    waiting, exchanges = iter(requests), []

    async def work() -> None:
        with Connection(address) as connection:
            exchanges.extend([await connection.ask(request) for request in waiting])

    began = time.perf_counter()
    await asyncio.gather(*(work() for _ in range(clients)))
    elapsed = time.perf_counter() - began
    for exchange in exchanges:
        replies.check(exchange)
    return len(requests) / elapsed


async def all_at_once(address: Address, requests: Sequence[Request], over: float, into: Sample) -> None:
    """Each on a connection of its own, with their starts spread evenly `over` some seconds."""

    async def ask(position: int, request: Request) -> Exchange:
        await asyncio.sleep(over * position / len(requests))
        return await ask_once(address, request)

    for exchange in await asyncio.gather(*(ask(*numbered) for numbered in enumerate(requests))):
        into.add(exchange)


@contextlib.asynccontextmanager
async def charging(meters: Sequence[Meter]) -> AsyncIterator[list[float]]:
    """Afterwards the list holds each one's CPU seconds, with the work that it put off until later."""
    await asyncio.sleep(_SETTLE_SECONDS)
    clocks = [meter.cpu_clock() for meter in meters]
    before = [clock() for clock in clocks]
    spent: list[float] = []
    yield spent
    await asyncio.sleep(_SETTLE_SECONDS)
    spent += [clock() - start for clock, start in zip(clocks, before, strict=True)]


@contextlib.asynccontextmanager
async def probing_health(address: Address) -> AsyncIterator[list[float]]:
    """Asks /health again and again, each time on a new connection. A failure counts as an endless wait."""
    waits: list[float] = []
    is_over = False

    async def probe() -> None:
        while not is_over:
            began = time.perf_counter()
            exchange = await ask_once(address, Request("/health"))
            waits.append(time.perf_counter() - began if exchange.status == 200 else float("inf"))
            await asyncio.sleep(0.05)

    prober = asyncio.create_task(probe())
    try:
        yield waits
    finally:
        is_over = True
        await prober
