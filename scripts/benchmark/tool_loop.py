"""What the server-side tool loop costs, with a real MCP server on stdio."""

import json
import statistics
import sys

from tests.support.home import REPOSITORY

from . import load, prompts, replies
from .client import Request, ask_once
from .report import Finding, at_least, at_most, figure
from .rig import Contender, Rig
from .script import Script
from .upstream import SLEEP_SECONDS

_TOOLS = 100
_TURNS = 16
_LOOPS = 50

_SERVER = [str(REPOSITORY / "tests/tools/mcp_server.py"), "stdio", "--tools", str(_TOOLS)]
TABLES = f"[tools.servers.bench]\ncommand = {json.dumps(sys.executable)}\nargs = {json.dumps(_SERVER)}\n"


def request(script: Script) -> Request:
    fields = prompts.fields_of("chat", prompts.Conversation(), script)
    return Request.posting("/v1/orchestrations", {"model": prompts.MODEL, "max_turns": 20, **fields}, script)


async def measure(rig: Rig) -> list[Finding]:
    ours = await rig.start_ours(TABLES)
    await _time(ours, "echo", calls=8, turns=2)
    parallel, _ = await _time(ours, "sleep", calls=8, turns=1)
    one, many = (
        await _time(ours, "echo", calls=1, turns=1),
        await _time(ours, "echo", calls=1, turns=_TURNS + 1),
    )
    whole, net = (1000 * (longer - shorter) / _TURNS for longer, shorter in zip(many, one, strict=True))
    loops = load.Sample()
    requests = [request(Script(shape="echo", count=3, turns=3)) for _ in range(_LOOPS)]
    await load.all_at_once(ours.address, requests, 0, loops)
    return [
        at_most(f"Eight {SLEEP_SECONDS} s tool calls in one turn: the whole request", parallel, 0.6, "s"),
        at_most(f"A turn with {_TOOLS} tools on offer, less the tool's time", net, 5, "ms"),
        Finding("The same turn with the call to an echo tool", figure(whole, "ms")),
        at_least(
            f"Of {_LOOPS} loops at once, those with just their own results", len(loops.durations), _LOOPS
        ),
    ]


async def _time(ours: Contender, tool: str, calls: int, turns: int) -> tuple[float, float]:
    """The median seconds of a request: all of them, and those outside the tool calls that it lists."""
    whole, net = [], []
    for _ in range(5 if tool == "sleep" else 15):
        exchange = await ask_once(ours.address, request(Script(shape=tool, count=calls, turns=turns)))
        replies.check(exchange)
        runs = replies.check_status(exchange)["jan_tool_calls"]
        whole.append(exchange.duration)
        net.append(exchange.duration - sum(run["duration_ms"] for run in runs) / 1000)
    return statistics.median(whole), statistics.median(net)
