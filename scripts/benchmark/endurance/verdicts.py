"""Checks that the scenarios share."""

from .. import replies
from ..client import Exchange, Request, ask_once
from ..report import Finding, at_most, progress
from ..rig import Contender

# How long a scenario waits for something that should take seconds, before it calls that a failure.
PATIENCE_SECONDS = 40


def is_right(exchange: Exchange) -> bool:
    try:
        replies.check(exchange)
    except replies.WrongReply:
        return False
    return True


def refused(exchange: Exchange) -> bool:
    return exchange.is_complete and exchange.status == 503 and "retry-after" in exchange.headers


async def slots_in_use(ours: Contender) -> Finding:
    """For a gateway that has no call left."""
    loads = replies.check_status(await ask_once(ours.address, Request("/status/data")))["queue"]
    return at_most("Calls left in the queue", sum(it["running"] + it["waiting"] for it in loads), 0)


def tracebacks(ours: Contender) -> Finding:
    _, *found = ours.service.log.split("Traceback (most recent call last)")
    if found:
        progress(f"The first traceback in the gateway's log{found[0][:3000]}")
    return at_most("Tracebacks in the log", len(found), 0)
