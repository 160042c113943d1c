"""Clients that take a connection and then do nothing useful with it."""

import asyncio
import contextlib
import itertools
import socket
import time
from collections.abc import Sequence

from .. import load, prompts
from ..client import Address, Request, ask_once
from ..report import Finding, at_most
from ..rig import Contender, Rig
from ..script import Script
from .verdicts import PATIENCE_SECONDS, is_right, tracebacks

CLIENTS = 700
KINDS = ("silent", "half a head", "dripping head", "half a body", "not reading", "lingering")
_OPENED_PER_SECOND = 500


def _chat(script: Script, *, stream: bool) -> Request:
    return prompts.request("chat", prompts.Conversation(), script, stream=stream)


def _first_bytes(kind: str, address: Address) -> bytes:
    if kind == "not reading":
        return address.bytes_of(_chat(Script(shape="endless"), stream=True), "Connection: close")
    whole = address.bytes_of(_chat(Script(), stream=False), "Connection: close")
    return {
        "silent": b"",
        "half a head": whole[:15],
        "dripping head": whole.partition(b"\r\n\r\n")[0] + b"\r\nX-Slow: ",
        "half a body": whole[:-40],
        "lingering": whole,
    }[kind]


async def _connect(client: socket.socket, kind: str, address: Address) -> None:
    # With loopback's usual buffers, a client could stop reading for megabytes before the gateway saw it.
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
    client.setblocking(False)
    await asyncio.get_running_loop().sock_connect(client, ("127.0.0.1", address.port))
    client.send(_first_bytes(kind, address))


async def _wait_until_shed(ours: Contender, clients: dict[socket.socket, str]) -> list[str]:
    """The kinds of those that are never shed."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    ports = {client.getsockname()[1]: kind for client, kind in clients.items()}
    # Once this is answered, the gateway has accepted every connection that came before it.
    await ask_once(ours.address, Request("/health"))
    while True:
        held = [ports[port] for port in await asyncio.to_thread(ours.meter.remote_ports) if port in ports]
        if not held or time.monotonic() > deadline:
            return held
        for client in (client for client, kind in clients.items() if kind == "dripping head"):
            with contextlib.suppress(OSError):
                client.send(b"x")
        await asyncio.sleep(0.25)


async def run(rig: Rig, kinds: Sequence[str] = KINDS) -> list[Finding]:
    ours = await rig.start_ours()
    with contextlib.ExitStack() as sockets:
        clients = {sockets.enter_context(socket.socket()): kind for kind in _deal(kinds)}
        async with load.probing_health(ours.address) as health:
            for client, kind in clients.items():
                await _connect(client, kind, ours.address)
                await asyncio.sleep(1 / _OPENED_PER_SECOND)
            began = time.monotonic()
            held = await _wait_until_shed(ours, clients)
            seconds = time.monotonic() - began
        afterwards = await ask_once(ours.address, _chat(Script(), stream=True))
    label = kinds[0].capitalize() if len(kinds) == 1 else "All kinds"
    findings = [
        at_most(f"{label}: never shed {', '.join(sorted(set(held)))}".rstrip(), len(held), 0),
        at_most(f"{label}: all {CLIENTS} shed, from when the last one came", seconds, 10, "s"),
        at_most(f"{label}: slowest `/health` meanwhile", 1000 * max(health), 1000, "ms"),
        at_most(f"{label}: failed calls", health.count(float("inf")) + (not is_right(afterwards)), 0),
        tracebacks(ours),
    ]
    ours.stop()
    return findings


def _deal(kinds: Sequence[str]) -> list[str]:
    return list(itertools.islice(itertools.cycle(kinds), CLIENTS))


async def run_each_kind(rig: Rig) -> list[Finding]:
    """The mixture in full; of each kind by itself, the times and whatever went wrong."""
    findings = await run(rig)
    for kind in KINDS:
        findings += [found for found in await run(rig, [kind]) if found.is_timing or not found.is_met]
    return findings
