"""What a machine and its users do to a gateway that runs for months."""

import asyncio
import contextlib
import resource
import shutil
import socket
import time

import psutil

from tests.support.processes import paused

from .. import load, prompts, replies, tool_loop
from ..client import Connection, Exchange, Request, ask_once
from ..report import Finding, at_least, at_most
from ..rig import Contender, Rig
from ..script import Script
from .limits import MEMORY_BYTES, start_capped
from .verdicts import PATIENCE_SECONDS, is_right, refused, tracebacks

_STREAMS = 520
_READ_PER_SECOND = 125_000
_PAUSE_SECONDS = 35
_SLEEPING_CALLS = 1500


def _chat(script: Script, *, stream: bool = True, model: str = prompts.MODEL) -> Request:
    return prompts.request("chat", prompts.Conversation(), script, stream=stream, model=model)


def _worker(ours: Contender) -> psutil.Process:
    return ours.meter.processes()[1]


async def slow_reader(rig: Rig, seconds: float = 20) -> list[Finding]:
    """It reads slowly for that long, and then takes the rest."""
    ours, loop = await start_capped(rig), asyncio.get_running_loop()
    exchange = Exchange(_chat(Script(count=1_800_000), stream=False))
    with socket.socket() as client, contextlib.suppress(ConnectionError):
        client.setblocking(False)
        await loop.sock_connect(client, ("127.0.0.1", ours.address.port))
        await loop.sock_sendall(client, ours.address.bytes_of(exchange.request))
        slow_until = time.monotonic() + seconds
        while not exchange.is_complete and (data := await loop.sock_recv(client, _READ_PER_SECOND // 10)):
            exchange.receive(data)
            await asyncio.sleep(0.1 if time.monotonic() < slow_until else 0)
    return [at_least("8 MB read at 125 KB/s: right answers", is_right(exchange), 1), tracebacks(ours)]


async def few_files(rig: Rig) -> list[Finding]:
    ours, streams = await start_capped(rig, files=1024, memory=2 * MEMORY_BYTES), []
    with contextlib.ExitStack() as connections:
        async with load.probing_health(ours.address) as health, asyncio.timeout(PATIENCE_SECONDS):
            for _ in range(_STREAMS):
                connection = connections.enter_context(Connection(ours.address))
                streams.append(await connection.send(_chat(Script(shape="held"))))
                await streams[-1].begun.wait()
            await rig.tell_upstream("/release")
            await asyncio.gather(*(it.ended.wait() for it in streams))
    right = sum(map(is_right, streams))
    return [
        at_least("A limit of 1,024 files: right answers", right, 400),
        at_least(
            "A limit of 1,024 files: right answers or 503", right + sum(map(refused, streams)), _STREAMS
        ),
        at_most("A limit of 1,024 files: failed calls to `/health`", health.count(float("inf")), 0),
        tracebacks(ours),
    ]


async def cleaned_folder(rig: Rig) -> list[Finding]:
    ours, loop = await start_capped(rig, tool_loop.TABLES), tool_loop.request(Script(shape="echo", count=1))
    replies.check(await ask_once(ours.address, loop))
    for entry in (ours.service.home.path / "tmp").iterdir():
        shutil.rmtree(entry)
    # The MCP server has to be started again, which takes the folder.
    for child in _worker(ours).children():
        child.kill()
    await asyncio.sleep(2)
    answer, metrics = await ask_once(ours.address, loop), await ask_once(ours.address, Request("/metrics"))
    return [
        at_least("A cleaned temporary folder: tool loops that work", is_right(answer), 1),
        at_least("A cleaned temporary folder: `/metrics` answers", metrics.status == 200, 1),
        tracebacks(ours),
    ]


async def pause(rig: Rig) -> list[Finding]:
    """The upstream sleeps too, so each call's timeout would have run out by the wall clock."""
    settings = "first_token_timeout = 20\nidle_timeout = 20\nslots = 10\n"
    ours = await start_capped(rig, rig.provider("impatient", "impatient") + settings)
    scripts = [Script(shape="held"), Script(count=3, pace=7.0)] * 5
    with contextlib.ExitStack() as connections:
        streams = [
            await connections.enter_context(Connection(ours.address)).send(_chat(it, model="impatient"))
            for it in scripts
        ]
        await asyncio.gather(*(it.begun.wait() for it in streams))
        # This one waits for a slot.
        waiting = connections.enter_context(Connection(ours.address))
        streams.append(await waiting.send(_chat(Script(), model="impatient")))
        await asyncio.sleep(6)
        with paused(rig.upstream.meter.processes()[0]):
            with contextlib.ExitStack() as asleep:
                # The master stops last and so wakes first, before its worker can give a sign of life.
                for process in reversed(ours.meter.processes()):
                    asleep.enter_context(paused(process))
                await asyncio.sleep(_PAUSE_SECONDS)
                ours.meter.processes()[0].resume()
                await asyncio.sleep(1.5)
            await asyncio.sleep(2)
        await rig.tell_upstream("/release")
        await asyncio.wait_for(asyncio.gather(*(it.ended.wait() for it in streams)), PATIENCE_SECONDS)
    right = sum(map(is_right, streams))
    return [at_least(f"A pause of {_PAUSE_SECONDS} s: right answers", right, len(streams)), tracebacks(ours)]


async def hung_tools(rig: Rig) -> list[Finding]:
    servers = tool_loop.TABLES + tool_loop.TABLES.replace("servers.bench", "servers.stuck")
    ours = await start_capped(rig, f'[tools]\ndeny = ["bench/sleep", "stuck/echo"]\ntimeout = 8\n{servers}')
    replies.check(await ask_once(ours.address, tool_loop.request(Script(shape="echo", count=1))))
    # More calls than one server is given at once, and each takes half a second.
    backlog = tool_loop.request(Script(shape="sleep", count=_SLEEPING_CALLS))
    with Connection(ours.address) as connection:
        stuck = await connection.send(backlog)
        await asyncio.sleep(1)
        healthy = await ask_once(ours.address, tool_loop.request(Script(shape="echo", count=1)))
        came_first = is_right(healthy) and not stuck.ended.is_set()
    return [
        at_least("A backlog on one MCP server: another's call is answered first", came_first, 1),
        at_most("A backlog on one MCP server: that call took", healthy.duration, 1, "s"),
        tracebacks(ours),
    ]


async def full_disk(rig: Rig) -> list[Finding]:
    """A limit on the size of files stands in for it: a write stops part of the way, and later ones fail."""
    ours = await start_capped(rig)
    worker, unlimited = _worker(ours), resource.RLIM_INFINITY
    worker.rlimit(psutil.RLIMIT_FSIZE, (len(ours.service.log) + 1000, unlimited))
    calls = []
    for _ in range(50):
        calls.append(await ask_once(ours.address, _chat(Script())))
        await asyncio.sleep(0.05)
    worker.rlimit(psutil.RLIMIT_FSIZE, (unlimited, unlimited))
    await asyncio.sleep(3)
    logged = sum(ours.service.log.count(f"{it.headers['x-request-id']} POST") == 1 for it in calls)
    return [
        at_least("A full disk: right answers", sum(map(is_right, calls)), len(calls)),
        at_least("A full disk: calls that are in the log exactly once afterwards", logged, len(calls)),
        tracebacks(ours),
    ]


SCENARIOS = [slow_reader, few_files, cleaned_folder, pause, hung_tools]
# Only Linux can change the limit of a running process.
if psutil.LINUX:
    SCENARIOS.append(full_disk)
