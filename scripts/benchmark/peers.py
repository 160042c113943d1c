"""The `peers` part: jan-api beside other gateways, on the same workloads and the same upstream."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import load
from .client import Request
from .launches import PEERS
from .load import Sample, percentile
from .prompts import Author
from .report import Finding, at_least, at_most, figure, print_findings, print_table, progress
from .rig import OTHER, OURS, Contender, Rig
from .workloads import PACED_STREAMS, Workload

# Many short turns, because the speed of a shared machine changes within seconds.
_ROUNDS = 16
_CLIENTS = 16
# Requests. Node's compiler takes over 4,000 to settle, and by then it has halved Portkey's cost.
_FIRST_WARM_UP = 6000
_WORKLOAD_WARM_UP = 1000
# Or the gateway that ran last would still have its threads.
_REST_SECONDS = 11
# It is compiled, and has a target of its own.
_RUST_PEER = "TensorZero"


@dataclass
class Result:
    sample: Sample = field(default_factory=Sample)
    # The same workload without a gateway.
    direct: Sample = field(default_factory=Sample)
    cpu_seconds: float = 0.0
    requests_per_second: float = 0.0

    def added_ms(self, percent: float) -> float:
        return 1000 * (
            percentile(self.sample.durations, percent) - percentile(self.direct.durations, percent)
        )

    def added_first_token_ms(self) -> float:
        return 1000 * (percentile(self.sample.first_tokens, 50) - percentile(self.direct.first_tokens, 50))


Results = dict[Workload, dict[str, Result]]


async def run(rig: Rig, workloads: Sequence[Workload], seconds: float, others: Sequence[str]) -> bool:
    # The first start compiles and caches files, which a user pays for only once.
    contenders = []
    for name in [OURS, *others]:
        start = rig.start_ours if name == OURS else functools.partial(rig.start_peer, name, PEERS[name])
        (await start()).stop()
        contenders.append(await start())
    progress(f"jan-api's worker is process {contenders[0].meter.processes()[-1].pid}")
    for contender in contenders if others else []:
        progress(f"Warming up {contender.name}")
        hello = Workload("", contender.dialects[0])
        await _warm_up(contender, functools.partial(hello.request, Author()), _FIRST_WARM_UP, cpu_seconds=15)
    results: Results = {}
    for workload in workloads:
        progress(workload.title)
        able = [contender for contender in contenders if workload.dialect in contender.dialects]
        results[workload] = await _compare(rig, able, workload, seconds)
    memory = await _memory_at_rest(contenders)
    _print_tables(contenders, results, memory)
    return print_findings("Targets", _findings(contenders[0], results, memory))


async def run_against(rig: Rig, workloads: Sequence[Workload], seconds: float, program: Path) -> bool:
    """No workload may cost over a tenth more than in the other install."""
    contenders = [await rig.start_ours(), await rig.start_ours(program=program)]
    results = {workload: await _compare(rig, contenders, workload, seconds) for workload in workloads}
    _print_tables(contenders, results, await _memory_at_rest(contenders))
    ratios = {
        workload.title: row[OURS].cpu_seconds / row[OTHER].cpu_seconds for workload, row in results.items()
    }
    findings = [at_most(f"{title}: {OURS} ÷ {OTHER}", ratio, 1.1) for title, ratio in ratios.items()]
    return print_findings("Targets", findings)


async def _memory_at_rest(contenders: Sequence[Contender]) -> dict[str, float]:
    await asyncio.sleep(_REST_SECONDS if len(contenders) > 1 else 0)
    return {contender.name: contender.meter.megabytes() for contender in contenders}


async def _warm_up(
    contender: Contender, make: Callable[[], Request], requests: int, cpu_seconds: float
) -> None:
    """Ends at whichever limit comes first."""
    clock = contender.meter.cpu_clock()
    limit = clock() + cpu_seconds
    while requests > 0 and clock() < limit:
        await load.requests_per_second(contender.address, [make() for _ in range(_CLIENTS)], clients=4)
        requests -= _CLIENTS


async def _compare(
    rig: Rig, contenders: Sequence[Contender], workload: Workload, seconds: float
) -> dict[str, Result]:
    """The gateways take turns, so that a slow spell of the machine falls on all of them."""
    make = functools.partial(workload.request, Author())

    async def turn(contender: Contender, length: float, into: Sample) -> None:
        if workload.pace:
            await load.all_at_once(contender.address, [make() for _ in range(PACED_STREAMS)], length, into)
        else:
            await load.one_at_a_time(contender.address, make, length, into)

    # Paced streams have a length of their own; they start within half a second of each other.
    rounds, length = (max(1, round(seconds / 2)), 0.5) if workload.pace else (_ROUNDS, seconds / _ROUNDS)
    direct = Sample()
    results = {contender.name: Result(direct=direct) for contender in contenders}
    for contender in contenders:
        if workload.pace:
            await turn(contender, length, Sample())
        else:
            await _warm_up(contender, make, _WORKLOAD_WARM_UP, cpu_seconds=min(seconds, 4))
    async with load.charging([contender.meter for contender in contenders]) as spent:
        for number in range(rounds):
            await turn(rig.upstream, length if workload.pace else 0.05, direct)
            # Whoever goes first finds its core asleep.
            for contender in reversed(contenders) if number % 2 else contenders:
                await turn(contender, length, results[contender.name].sample)
    for contender, cpu_seconds in zip(contenders, spent, strict=True):
        result = results[contender.name]
        units = len(result.sample.durations) * (workload.tokens if workload.pace else 1)
        result.cpu_seconds = cpu_seconds / units
        if not workload.pace:
            requests = [make() for _ in range(max(_CLIENTS, int(1 / result.cpu_seconds)))]
            result.requests_per_second = await load.requests_per_second(contender.address, requests, _CLIENTS)
    return results


def _print_tables(contenders: Sequence[Contender], results: Results, memory: dict[str, float]) -> None:
    names = [contender.name for contender in contenders]

    def table(title: str, cell: Callable[[Workload, Result], str]) -> None:
        rows = [
            [workload.title, *(cell(workload, row[name]) if name in row else "no route" for name in names)]
            for workload, row in results.items()
        ]
        if rows := [row for row in rows if row[1]]:
            print_table(title, ["Workload", *names], rows)

    def cpu(workload: Workload, result: Result) -> str:
        scale, unit = (1e6, "µs") if workload.pace else (1e3, "ms")
        return figure(result.cpu_seconds * scale, unit)

    def latency(_: Workload, result: Result) -> str:
        p50, p99 = (figure(result.added_ms(percent)) for percent in (50, 99))
        return f"{p50} / {p99} ({len(result.sample.durations):,})"

    table("CPU per request", cpu)
    table("Added latency in ms: p50 / p99 (requests)", latency)
    table("Added time to first token in ms, p50", lambda w, r: figure(r.added_first_token_ms()) * w.stream)
    table(f"Requests a second, {_CLIENTS} clients", lambda w, r: figure(r.requests_per_second) * (not w.pace))
    footprint = [
        ["Memory after the run", *(figure(memory[name], "MB") for name in names)],
        ["Start to first answer", *(figure(each.seconds_to_first_answer, "s") for each in contenders)],
    ]
    print_table("Footprint", ["", *names], footprint)


def _findings(ours: Contender, results: Results, memory: dict[str, float]) -> list[Finding]:
    findings = []

    def compare(what: str, costs: dict[str, float], target: float) -> None:
        if peers := {name: cost for name, cost in costs.items() if name not in (OURS, _RUST_PEER)}:
            best = min(peers, key=peers.__getitem__)
            findings.append(at_least(f"{what}: {best} ÷ {OURS}", peers[best] / costs[OURS], target))

    for workload, row in results.items():
        costs = {name: result.cpu_seconds for name, result in row.items()}
        compare(workload.title, costs, 4 if workload.is_agent else 2)
        if _RUST_PEER in costs:
            what, ratio = f"{workload.title}: {_RUST_PEER} ÷ {OURS}", costs[_RUST_PEER] / costs[OURS]
            findings.append(at_least(what, ratio, 2.5) if workload.is_agent else Finding(what, figure(ratio)))
    compare("Memory after the run", memory, 2.5)
    for workload, row in results.items():
        if not workload.pace:
            findings.append(at_most(f"{workload.title}: added p99", row[OURS].added_ms(99), 3, "ms"))
    findings.append(at_most("Memory after the run", memory[OURS], 80, "MB"))
    findings.append(at_most("Start to first answer", ours.seconds_to_first_answer, 1, "s"))
    return findings
