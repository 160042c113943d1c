"""Mixed requests against failing upstreams, after which the gateway must be as it was."""

import asyncio
import time
from dataclasses import dataclass

from ..client import Request, ask_once
from ..report import Finding, at_least, at_most, figure
from ..rig import Contender, Rig
from . import crowd, traffic
from .limits import FULL_HOUSE_BYTES, start_capped
from .verdicts import PATIENCE_SECONDS, is_right, slots_in_use, tracebacks

# For bounded caches, and for gaps in the heap.
_SPARE_MEGABYTES = 30
_FEWEST_FAILOVERS = 40


@dataclass(frozen=True)
class State:
    threads: int
    open_files: int
    megabytes: float
    upstream_calls: int


async def run(rig: Rig, requests: int, seed: int = 1) -> list[Finding]:
    ours = await start_capped(rig, traffic.tables(rig), memory=FULL_HOUSE_BYTES)
    clients = traffic.Traffic(ours.address, seed)
    before = await _observe(rig, ours)
    await clients.send(requests)
    after = await _wait_for_rest(rig, ours, before)
    faults = (await rig.tell_upstream("/state"))["faults"]
    async with crowd.full_house(rig, ours, tokens=2) as streams:
        pass
    outcomes = clients.outcomes
    return [
        at_least("Requests", outcomes.total(), requests),
        at_least(f"Faults acted out, of {len(faults)} kinds", sum(faults.values()), requests // 10),
        at_least(
            "Faults that a group failed over from", await _count(ours, "failovers_total"), _FEWEST_FAILOVERS
        ),
        at_least("Calls that waited for a slot", await _count(ours, "queue_wait_seconds_count"), 1),
        at_least("Right answers", outcomes["right"], requests // 2),
        Finding("Well-formed errors where no upstream could answer", figure(outcomes["error"])),
        Finding("Clients that left", figure(outcomes["left"])),
        at_most("Errors although a healthy upstream could answer", outcomes["avoidable"], 0),
        at_most("Wrong, cut or malformed replies", outcomes["wrong"], 0),
        at_most("Upstream calls still open afterwards", after.upstream_calls, 0),
        await slots_in_use(ours),
        at_least("Streams that could be open at once afterwards", sum(map(is_right, streams)), crowd.STREAMS),
        at_most("Threads afterwards", after.threads, before.threads),
        at_most("Sockets and files afterwards", after.open_files, before.open_files),
        at_most("Growth of memory (RSS)", after.megabytes - before.megabytes, _SPARE_MEGABYTES, "MB"),
        tracebacks(ours),
    ]


async def _count(ours: Contender, metric: str) -> int:
    metrics = (await ask_once(ours.address, Request("/metrics"))).body.decode().splitlines()
    return round(sum(float(line.split()[-1]) for line in metrics if line.startswith(f"jan_api_{metric}")))


async def _observe(rig: Rig, ours: Contender) -> State:
    await asyncio.sleep(1)
    calls = (await rig.tell_upstream("/state"))["busy"]
    return State(ours.meter.threads(), ours.meter.open_files(), ours.meter.resident_megabytes(), calls)


async def _wait_for_rest(rig: Rig, ours: Contender, before: State) -> State:
    """Idle threads and connections are kept for some seconds."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        now = await _observe(rig, ours)
        is_back = now.threads <= before.threads and now.open_files <= before.open_files
        if (is_back and not now.upstream_calls) or time.monotonic() > deadline:
            return now
