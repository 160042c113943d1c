"""The storm's requests: every dialect, to healthy and faulty upstreams, from clients that may leave."""

import asyncio
import collections
import random
from dataclasses import dataclass

from .. import faults, prompts, replies
from ..client import Address, Connection, Request
from ..report import progress
from ..rig import ANTHROPIC_MODEL, Rig
from ..script import Script

CLIENTS = 32
# A member that has failed is passed over for a while, so it takes many to keep faults coming in groups.
_FAULTY_PROVIDERS = 60
# It has so few slots that calls wait for them, and leave or time out while they do.
_NARROW = "faulty-narrow"
_HEALTHY = (prompts.MODEL, ANTHROPIC_MODEL)
_FAULTS = (*faults.BEFORE_OUTPUT, *faults.AFTER_OUTPUT)
# These take a second, or tens of megabytes, each.
_WEIGHTS = [0.1 if fault in (*faults.STALLS, "flood") else 1 for fault in _FAULTS]
_EXAMPLES = 5


def tables(rig: Rig) -> str:
    """Each faulty provider can be called by itself, or in a group in front of a healthy one."""
    timeouts = "first_token_timeout = 1\nidle_timeout = 1\n"
    narrow = rig.provider("narrow", _NARROW, path="/faulty") + f"{timeouts}slots = 2\n"
    return narrow + "".join(
        rig.provider(f"faulty{number}", f"faulty-{number}", ("openai", "anthropic")[number % 2], "/faulty")
        + timeouts
        + f'[groups.g{number}]\nmembers = ["faulty-{number}", "{_HEALTHY[number // 2 % 2]}"]\n'
        for number in range(_FAULTY_PROVIDERS)
    )


@dataclass(frozen=True)
class Plan:
    request: Request
    model: str
    leaves: bool

    @property
    def may_fail(self) -> bool:
        is_late = self.request.script.fault in faults.AFTER_OUTPUT
        return self.model.startswith("faulty") or (self.model.startswith("group/") and is_late)


class Traffic:
    def __init__(self, address: Address, seed: int) -> None:
        self._address = address
        self._random = random.Random(seed)
        self._author = prompts.Author(seed)
        self.outcomes: collections.Counter[str] = collections.Counter()

    async def send(self, count: int) -> None:
        plans = (self._plan() for _ in range(count))

        async def work() -> None:
            with Connection(self._address) as connection:
                for plan in plans:
                    outcome = await (self._leave if plan.leaves else self._stay)(connection, plan)
                    self.outcomes[outcome] += 1

        await asyncio.gather(*(work() for _ in range(CLIENTS)))

    def _plan(self) -> Plan:
        chance, number = self._random, self._random.randrange(_FAULTY_PROVIDERS)
        model = chance.choice([chance.choice(_HEALTHY), f"faulty-{number}", f"group/g{number}"])
        if chance.random() < 0.05:
            model = _NARROW
        stream, leaves = chance.random() < 0.6, chance.random() < 0.1
        fault = chance.choices(_FAULTS, _WEIGHTS)[0] if chance.random() < 0.6 else "none"
        if leaves and chance.random() < 0.3:
            fault = chance.choice(faults.STALLS)
        # The gateway waits ten minutes for an answer that is not streamed, and no client here does.
        leaves |= fault in faults.STALLS and not stream
        pace = 0.002 if leaves or chance.random() < 0.05 else 0
        script = Script(count=chance.randrange(5, 40), pace=pace, fault=fault)
        conversation = self._author.agent(messages=10) if chance.random() < 0.05 else prompts.Conversation()
        dialect = chance.choice(prompts.DIALECTS)
        return Plan(prompts.request(dialect, conversation, script, stream=stream, model=model), model, leaves)

    async def _stay(self, connection: Connection, plan: Plan) -> str:
        try:
            replies.check(await connection.ask(plan.request))
        except replies.WrongReply as problem:
            is_error = isinstance(problem, replies.ErrorReply)
            if is_error and plan.may_fail:
                return "error"
            outcome = "avoidable" if is_error else "wrong"
            if self.outcomes[outcome] < _EXAMPLES:
                progress(f"{outcome}: {plan.model} with fault {plan.request.script.fault}: {problem}")
            return outcome
        return "right"

    async def _leave(self, connection: Connection, plan: Plan) -> str:
        """In the middle of the request, or at any time after it; with a reset or an orderly close."""
        up_to = self._random.randrange(1, 300) if self._random.random() < 0.2 else None
        await connection.send(plan.request, up_to=up_to)
        await asyncio.sleep(self._random.choice([0, self._random.uniform(0, 0.1)]))
        if connection.transport and not connection.transport.is_closing() and self._random.random() < 0.5:
            faults.reset_on_close(connection.transport.get_extra_info("socket"))
        connection.close()
        return "left"
