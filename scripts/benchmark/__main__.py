"""The command line of scripts/bench."""

import asyncio
import importlib.metadata
import platform
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import click

from jan_api import __version__

from . import features, install, machine, peers, routes, scale
from .endurance import bulk, crowd, idlers, mishaps, sharing, storm
from .endurance.limits import run_apart
from .replies import WrongReply
from .report import print_findings, progress
from .rig import Rig
from .team import comparison
from .team.shapes import SHAPES, Shape
from .workloads import WORKLOADS

_SCENARIOS = ("crowd", "idlers", "storm", "bulk", "mishaps", "sharing")
_PARTS = ("peers", "team", "routes", "features", "scale", "endurance")


@dataclass(frozen=True)
class Options:
    alone: bool
    against: Path | None
    peers: tuple[str, ...]
    workloads: tuple[str, ...]
    seconds: float
    shapes: list[Shape]
    strategies: tuple[str, ...]
    case: str
    requests: int
    seed: int


async def _run_part(part: str, rig: Rig, options: Options) -> bool:
    if part == "peers":
        workloads = [WORKLOADS[name] for name in options.workloads or WORKLOADS]
        if options.against:
            return await peers.run_against(rig, workloads, options.seconds, options.against)
        return await peers.run(rig, workloads, options.seconds, _peers_for([part], options))
    if part == "team":
        return await comparison.run(rig, options.shapes, options.strategies, options.alone, options.against)
    if part == "features":
        return await features.run(rig)
    if part == "routes":
        return await routes.run(rig, options.case)
    if part == "scale":
        return await scale.run(rig, options.case)
    progress(f"Endurance: {part}")
    if part == "bulk":
        return print_findings("Large requests", await run_apart(bulk.SCENARIOS))
    if part == "mishaps":
        return print_findings("Mishaps", await run_apart(mishaps.SCENARIOS))
    if part == "sharing":
        return print_findings("Slots and models that are shared", await run_apart(sharing.SCENARIOS))
    if part == "crowd":
        return print_findings("A full house of streams", await crowd.run(rig, seconds=15))
    if part == "idlers":
        return print_findings("Clients that do nothing", await idlers.run_each_kind(rig))
    return print_findings("A storm of faults", await storm.run(rig, options.requests, options.seed))


async def _run(parts: list[str], options: Options, cores: machine.Cores) -> bool:
    all_met = True
    for part in parts:
        async with Rig(cores) as rig:
            all_met &= await _run_part(part, rig, options)
    return all_met


def _peers_for(parts: list[str], options: Options) -> list[str]:
    if options.alone or options.against:
        return []
    wanted = {"peers": options.peers, "team": ["LiteLLM"]}
    return list(dict.fromkeys(name for part in parts for name in wanted.get(part, ())))


def _print_setup(others: list[str], cores: machine.Cores) -> None:
    versions = {"jan-api": __version__, "Python": platform.python_version()}
    versions |= {
        name: importlib.metadata.version(name) for name in ("Flask", "gunicorn", "urllib3", "msgspec")
    }
    versions |= {name: install.VERSIONS[name] for name in others}
    if "Portkey" in others:
        versions["Node.js"] = install.node_version()
    pinning = (
        "Each gateway ran on one core." if cores.are_pinned else "The gateways were not pinned to a core."
    )
    print(f"Hardware: {machine.describe_hardware()}. {pinning}\n")
    print(f"Versions: {', '.join(f'{name} {version}' for name, version in versions.items())}.\n", flush=True)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.argument("parts", nargs=-1, type=click.Choice([*_PARTS, *_SCENARIOS, "all"]), metavar="[PART]...")
@click.option("--alone", is_flag=True, help="peers, team: measure only jan-api.")
@click.option(
    "--against",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="peers, team: compare only with this other install's `jan-api` command, such as the last release's.",
)
@click.option(
    "--peer",
    "peers",
    multiple=True,
    default=list(install.VERSIONS),
    type=click.Choice(list(install.VERSIONS), case_sensitive=False),
    help="peers: only this one.",
)
@click.option(
    "-w",
    "--workload",
    "workloads",
    multiple=True,
    type=click.Choice(list(WORKLOADS)),
    help="peers: only this one.",
)
@click.option("--seconds", default=4.0, type=click.FloatRange(0.1), help="peers: per gateway and workload.")
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    default=["usual"],
    type=click.Choice([*SHAPES, "all"]),
    callback=lambda _, __, names: [SHAPES[name] for name in (SHAPES if "all" in names else names)],
    help="team: the boxes and the work.",
)
@click.option(
    "--strategy",
    "strategies",
    multiple=True,
    default=comparison.STRATEGIES,
    type=click.Choice(comparison.STRATEGIES),
    help="team: of jan-api's group.",
)
@click.option("--case", default="", help="routes, scale: only the inputs with this in their title.")
@click.option("--requests", default=100_000, type=click.IntRange(1000), help="storm: how many to send.")
@click.option("--seed", default=1, help="storm: chooses the requests and the faults.")
def main(parts: tuple[str, ...], **given: object) -> None:
    """Measure jan-api and print Markdown tables. Exits with 1 if a target is missed or a reply is wrong.

    PART is peers (the default), team, routes, features, scale, endurance or all. Endurance is crowd, idlers,
    storm, bulk, mishaps and sharing, which can also be named singly.
    """
    options = Options(**given)  # type: ignore[arg-type]
    named = _PARTS if "all" in parts else parts or ("peers",)
    chosen = [each for part in named for each in (_SCENARIOS if part == "endurance" else (part,))]
    others = _peers_for(chosen, options)
    for peer in others:
        install.install(peer)
    if "team" in chosen:
        comparison.install(options.shapes)
    if "sharing" in chosen:
        sharing.install()
    if others:
        machine.leave_the_network()
    # The servers have sessions of their own, so they end only if this process gets to clean up.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    cores = machine.Cores()
    _print_setup(others, cores)
    try:
        sys.exit(0 if asyncio.run(_run(chosen, options, cores)) else 1)
    except WrongReply as problem:
        raise click.ClickException(f"A reply was wrong. {problem}") from None


main(prog_name="scripts/bench")
