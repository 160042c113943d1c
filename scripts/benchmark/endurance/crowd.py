"""As many streams at once as one worker admits, and then some more calls."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from .. import load, prompts, replies
from ..client import Connection, Exchange, ask_once
from ..report import Finding, at_least, at_most
from ..rig import Contender, Rig
from ..script import Script
from .verdicts import PATIENCE_SECONDS, is_right, refused, tracebacks

# The default of server.max_requests.
STREAMS = 512
_OPENED_PER_SECOND = 250
_FURTHER_CALLS = 100
_PACE = 0.1


@contextlib.asynccontextmanager
async def full_house(rig: Rig, ours: Contender, tokens: int) -> AsyncIterator[list[Exchange]]:
    """Inside, every stream has begun and none has ended. Afterwards all have ended."""
    with contextlib.ExitStack() as connections:
        streams = []
        for number in range(STREAMS):
            script = Script(shape="held", count=tokens, pace=_PACE)
            request = prompts.request(
                prompts.DIALECTS[number % 3], prompts.Conversation(), script, stream=True
            )
            streams.append(await connections.enter_context(Connection(ours.address)).send(request))
            await asyncio.sleep(1 / _OPENED_PER_SECOND)
        async with asyncio.timeout(PATIENCE_SECONDS + tokens * _PACE):
            await asyncio.gather(*(stream.begun.wait() for stream in streams))
            yield streams
            await rig.tell_upstream("/release")
            await asyncio.gather(*(stream.ended.wait() for stream in streams))


async def run(rig: Rig, seconds: float) -> list[Finding]:
    ours = await rig.start_ours()
    async with (
        load.probing_health(ours.address) as health,
        full_house(rig, ours, tokens=int(seconds / _PACE)) as streams,
    ):
        further = [await _one_more(ours) for _ in range(_FURTHER_CALLS)]
        await asyncio.sleep(seconds / 2)
        megabytes = await asyncio.to_thread(ours.meter.megabytes)
    return [
        at_least("Streams open at once that ended complete and right", sum(map(is_right, streams)), STREAMS),
        at_most("Memory with all of them open", megabytes, 150, "MB"),
        at_least("Further calls that got 503 with Retry-After", sum(map(refused, further)), _FURTHER_CALLS),
        at_most("Slowest of those", 1000 * max(call.duration for call in further), 50, "ms"),
        at_most("Failed calls to `/health`", health.count(float("inf")), 0),
        at_most(f"Slowest of {len(health)} calls to `/health`", 1000 * max(health), 50, "ms"),
        tracebacks(ours),
    ]


async def _one_more(ours: Contender) -> Exchange:
    exchange = await ask_once(
        ours.address, prompts.request("chat", prompts.Conversation(), Script(), stream=True)
    )
    with contextlib.suppress(replies.ErrorReply):
        replies.check(exchange)
    return exchange
