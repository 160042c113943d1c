"""Runs each gateway by itself in front of new boxes, and compares what the team waited."""

import asyncio
import contextlib
import functools
import statistics
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from tests.access.redis_server import RedisServer
from tests.support import kit
from tests.support.tables import table

from .. import launches, load, stores
from ..client import Request
from ..load import percentile
from ..prompts import MODEL
from ..report import Finding, at_least, at_most, figure, print_findings, print_table, progress
from ..rig import KEY, OTHER, OURS, Contender, Rig
from ..script import Script
from . import boxes, callers
from .callers import GROUP, Outcome, Team
from .shapes import USUAL, Shape

STRATEGIES = ("order", "round_robin", "least_busy")
_PEER = "LiteLLM"
# Of its strategies, the first finishes soonest, and the second has the shortest mean wait.
_LITELLM_STRATEGIES = ("least-busy", "usage-based-routing-v2")
_WARM_UP_CALLS = 4
# Starts a gateway for the boxes at these URLs, with this Redis or none, and gives it and its callers' keys.
Start = Callable[[Rig, Shape, list[str], str], Awaitable[tuple[Contender, list[str]]]]


def install(shapes: Sequence[Shape]) -> None:
    """Fetches what they need, while there is still a network."""
    for shape in shapes:
        if shape.is_real:
            kit.llama_server()
            kit.gguf("smol")
        if shape.gateways > 1:
            kit.program("redis-server")


async def run(
    rig: Rig, shapes: Sequence[Shape], strategies: Sequence[str], alone: bool, against: Path | None
) -> bool:
    starts: dict[str, Start] = {}
    peers = {} if alone or against else {f"{_PEER}, `{it}`": it for it in _LITELLM_STRATEGIES}
    # The name of each of our rows, and of the rows that it is compared with.
    rivals: dict[str, list[str]] = {}
    for strategy in strategies:
        ours, other = f"{OURS}, `{strategy}`", f"{OTHER}, `{strategy}`"
        starts[ours] = functools.partial(_start_ours, strategy, None)
        rivals[ours] = [other] if against else list(peers)
        if against:
            starts[other] = functools.partial(_start_ours, strategy, against)
    starts |= {name: functools.partial(_start_litellm, strategy) for name, strategy in peers.items()}
    all_met = True
    for shape in shapes:
        outcomes = {}
        for name, start in starts.items():
            progress(f"{shape.title}: {name}")
            outcomes[name] = await _measure(rig, shape, start)
        _print_table(shape, outcomes)
        findings = []
        for ours, others in rivals.items():
            findings += _findings(shape, ours, outcomes[ours])
            findings += _ratios(outcomes, ours, others, are_judged=shape is USUAL and not against)
        all_met &= print_findings(f"{shape.title}: targets", findings)
    return all_met


def _hello(shape: Shape) -> Request:
    return callers.request([{"role": "user", "content": "Hello."}], Script(count=2), shape.is_real)


async def _start_ours(
    strategy: str, program: Path | None, rig: Rig, shape: Shape, urls: list[str], redis_url: str
) -> tuple[Contender, list[str]]:
    home, providers = rig.new_home(), {f"box{number}": url for number, url in enumerate(urls)}
    keys = stores.add_keys(home, shape.agents + 2)
    config = f'redis_url = "{redis_url}"\n' if redis_url else ""
    config += "".join(table(f"providers.{name}", base_url=url) for name, url in providers.items())
    config += table("groups.team", members=[f"{name}/{MODEL}" for name in providers], strategy=strategy)
    gateway = await rig.start_configured(config, home, program, _hello(shape))
    return gateway, keys[:1] * len(keys) if shape.has_one_key else keys


async def _start_litellm(
    strategy: str, rig: Rig, shape: Shape, urls: list[str], redis_url: str
) -> tuple[Contender, list[str]]:
    """Without a database it has only one key."""
    settings = {"routing_strategy": strategy, "optional_pre_call_checks": ["session_affinity"]}
    settings |= {"redis_url": redis_url} if redis_url else {}
    gateway = await rig.start_peer(
        _PEER, lambda home, port, _: launches.litellm(home, port, GROUP, urls, settings), _hello(shape)
    )
    return gateway, [KEY] * (shape.agents + 2)


async def _measure(rig: Rig, shape: Shape, start: Start) -> Outcome:
    async with boxes.running(rig, shape) as servers, contextlib.AsyncExitStack() as cleanup:
        redis_url, ports = "", []
        if shape.gateways > 1:
            redis = RedisServer(rig.new_home().path)
            cleanup.callback(redis.kill)
            redis_url = redis.url
        for _ in range(shape.gateways):
            gateway, keys = await start(rig, shape, [server.url for server in servers], redis_url)
            cleanup.callback(gateway.stop)
            for _ in range(_WARM_UP_CALLS):
                await load.all_at_once(gateway.address, [_hello(shape), _hello(shape)], 0, load.Sample())
            ports.append(gateway.address.port)
        team = Team(shape, ports, keys)
        if shape.outage:
            cleanup.callback(asyncio.create_task(_die_and_return(servers[0], *shape.outage)).cancel)
        outcome = await team.work()
        if not shape.is_real:
            outcome.most_waiting_in_a_box = max(server.most_waiting for server in servers)
        return outcome


async def _die_and_return(box: boxes.Box, dies: float, returns: float) -> None:
    await asyncio.sleep(dies)
    box.kill()
    await asyncio.sleep(returns - dies)
    await box.start()


def _mean_wait(outcome: Outcome) -> float:
    return statistics.mean(turn.first_token for turn in outcome.later_turns)


def _print_table(shape: Shape, outcomes: dict[str, Outcome]) -> None:
    def cells(outcome: Outcome) -> dict[str, str]:
        turns = outcome.later_turns
        person = {"A person's short call": figure(outcome.person.duration, "s")} if outcome.person else {}
        return {
            "A later turn's wait, mean": figure(_mean_wait(outcome), "s"),
            "p95": figure(percentile([turn.first_token for turn in turns], 95), "s"),
            "Tokens read for it, mean": figure(sum(turn.tokens_read for turn in turns) // len(turns)),
            **person,
            "Slowest call of the batch": figure(max(call.duration for call in outcome.batch), "s"),
            "All work done": figure(outcome.seconds, "s"),
            "Errors": figure(outcome.errors),
        }

    rows = {name: cells(outcome) for name, outcome in outcomes.items()}
    header = ["", *next(iter(rows.values()))]
    print_table(shape.title, header, [[name, *row.values()] for name, row in rows.items()])


def _findings(shape: Shape, ours: str, outcome: Outcome) -> list[Finding]:
    # Only an answer that has begun on the box that dies cannot be saved.
    findings = [at_most(f"{ours}: errors", outcome.errors, shape.boxes[0].slots if shape.outage else 0)]
    if outcome.most_waiting_in_a_box is not None:
        findings.append(at_most(f"{ours}: most calls waiting inside a box", outcome.most_waiting_in_a_box, 0))
    return findings


def _ratios(outcomes: dict[str, Outcome], ours: str, others: list[str], *, are_judged: bool) -> list[Finding]:
    """Each figure is compared with the row that is best at it."""

    def compare(what: str, seconds: Callable[[Outcome], float], target: float) -> Finding:
        best = min(others, key=lambda name: seconds(outcomes[name]))
        title, ratio = f"{what}: {best} ÷ {ours}", seconds(outcomes[best]) / seconds(outcomes[ours])
        return at_least(title, ratio, target) if are_judged else Finding(title, figure(ratio))

    if not others:
        return []
    return [compare("Mean wait", _mean_wait, 4), compare("All work done", lambda it: it.seconds, 1.1)]
