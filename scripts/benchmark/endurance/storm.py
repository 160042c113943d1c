"""Mixed requests against failing upstreams, after which the gateway must be as it was."""

import asyncio
import time
from dataclasses import dataclass

from ..report import Finding, at_least, at_most, figure
from ..rig import Contender, Rig
from . import crowd, traffic
from .verdicts import PATIENCE_SECONDS, is_right, tracebacks

_SPARE_MEGABYTES = 20


@dataclass(frozen=True)
class Rest:
    """The gateway once its clients have gone."""

    threads: int
    open_files: int
    megabytes: float
    upstream_calls: int


async def run(rig: Rig, requests: int, seed: int = 1) -> list[Finding]:
    """The first tenth fills the pools of threads and connections, and what follows must not add to them."""
    ours = await rig.start_ours(traffic.tables(rig))
    clients = traffic.Traffic(ours.address, seed)
    cold = await _rest(rig, ours)
    await clients.send(requests // 10)
    warm = await _rest(rig, ours)
    await clients.send(requests - requests // 10)
    after = await _rest(rig, ours)
    faults = (await rig.tell_upstream("/state"))["faults"]
    async with crowd.full_house(rig, ours, tokens=2) as streams:
        pass
    outcomes = clients.outcomes
    return [
        at_least("Requests", outcomes.total(), requests),
        at_least(f"Faults acted out, of {len(faults)} kinds", sum(faults.values()), requests // 10),
        at_least("Right answers", outcomes["right"], requests // 2),
        Finding("Well-formed errors where no upstream could answer", figure(outcomes["error"])),
        Finding("Clients that left", figure(outcomes["left"])),
        at_most("Errors although a healthy upstream could answer", outcomes["avoidable"], 0),
        at_most("Wrong, cut or malformed replies", outcomes["wrong"], 0),
        at_most("Upstream calls still open afterwards", after.upstream_calls, 0),
        at_least("Slots free afterwards", sum(map(is_right, streams)), crowd.STREAMS),
        _no_leak("Threads", cold.threads, warm.threads, after.threads, traffic.CLIENTS),
        _no_leak("Sockets and files", cold.open_files, warm.open_files, after.open_files, traffic.CLIENTS),
        _no_leak("Memory in MB", cold.megabytes, warm.megabytes, after.megabytes, _SPARE_MEGABYTES),
        tracebacks(ours),
    ]


async def _rest(rig: Rig, ours: Contender) -> Rest:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (calls := (await rig.tell_upstream("/state"))["busy"]) and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    await asyncio.sleep(1)
    return Rest(ours.meter.threads(), ours.meter.open_files(), ours.meter.megabytes(), calls)


def _no_leak(what: str, cold: float, warm: float, after: float, spare: int) -> Finding:
    measured = " / ".join(map(figure, (cold, warm, after)))
    target = f"at most {spare} more than after a tenth"
    return Finding(
        f"{what}: at the start / after a tenth / at the end", measured, target, after <= warm + spare
    )
