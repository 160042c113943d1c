"""The agents, the batch job and the person of a team. Every reply is checked."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from .. import replies
from ..client import Address, Exchange, Request, ask_once
from ..prompts import PATHS, Author
from ..rig import with_key
from ..script import Script
from .shapes import CHARACTERS_PER_TOKEN, Shape

GROUP = "group/team"
Messages = list[dict[str, str]]
_TRIES = 10
_RETRY_SECONDS = 0.5
_SUBAGENT_TURNS = 2
_AGENTS_APART_SECONDS = 0.1


@dataclass(frozen=True)
class Reply:
    """Its times count from the first try."""

    text: str
    first_token: float
    duration: float
    # The tokens of its prompt that were not in the cache.
    tokens_read: int


@dataclass
class Outcome:
    later_turns: list[Reply] = field(default_factory=list)
    batch: list[Reply] = field(default_factory=list)
    person: Reply | None = None
    errors: int = 0
    seconds: float = 0.0
    # Unknown for real boxes.
    most_waiting_in_a_box: int | None = None


def request(messages: Messages, script: Script, is_real: bool) -> Request:
    """The script joins the last message. A real model cannot read it, and is held to it by a grammar."""
    body = {"model": GROUP, "messages": messages, "stream": True, "stream_options": {"include_usage": True}}
    if not is_real:
        messages[-1]["content"] += f" {script}"
        return Request.posting(PATHS["chat"], body, script)
    text = json.dumps(script.opening(0) + "".join(script.pieces()), ensure_ascii=False)
    posting = Request.posting(PATHS["chat"], body | {"grammar": f"root ::= {text}", "temperature": 0}, script)
    return replace(posting, payload=0, first_token=f'"content":"{script.tag[0]}'.encode())


class Team:
    """One run of a shape's work. Each caller draws from its own seed, so every gateway gets the same work."""

    def __init__(self, shape: Shape, ports: Sequence[int], keys: Sequence[str]) -> None:
        self._shape = shape
        # Each caller stays with one gateway, as behind our nginx config.
        addresses = map(Address, itertools.cycle(ports), map(with_key, keys))
        self._for_batch, self._for_person, *self._for_agents = addresses
        self._authors = [Author(seed) for seed in range(shape.agents + 1)]
        self._system = _message("system", self._authors[-1], shape.system)
        self._tags = itertools.count(1000)
        self._outcome = Outcome()

    async def work(self) -> Outcome:
        began = time.perf_counter()
        await asyncio.gather(*map(self._agent, range(self._shape.agents)), self._batch(), self._person())
        self._outcome.seconds = time.perf_counter() - began
        return self._outcome

    async def _agent(self, number: int) -> None:
        shape, author, address = self._shape, self._authors[number], self._for_agents[number]

        async def take_turns(session: str, messages: Messages, turns: int) -> None:
            chance = random.Random(f"{session} {len(messages)}")
            # Only LiteLLM reads this header.
            in_session = Address(address.port, {**address.headers, "x-litellm-session-id": session})
            for _ in range(turns):
                is_later = len(messages) > 1
                if is_later:
                    await asyncio.sleep(shape.pause * chance.uniform(0.5, 1.5))
                messages.append(_message("user", author, shape.step if is_later else shape.task))
                reply = await self._ask(in_session, messages, chance.choice(shape.answers))
                messages.append({"role": "assistant", "content": reply.text})
                if is_later:
                    self._outcome.later_turns.append(reply)

        await asyncio.sleep(number * _AGENTS_APART_SECONDS)
        session, messages, half = f"agent-{number}", [self._system], shape.turns // 2
        await take_turns(session, messages, half)
        forks = (f"{session}-{fork}" for fork in range(shape.subagents))
        await asyncio.gather(*(take_turns(fork, list(messages), _SUBAGENT_TURNS) for fork in forks))
        await take_turns(session, messages, shape.turns - half)

    async def _batch(self) -> None:
        shape, author, chance = self._shape, self._authors[-1], random.Random(0)
        examples = [_message(role, author, shape.examples // 8) for role in ("user", "assistant") * 4]
        calls = iter(range(shape.batch_calls))

        async def work() -> None:
            for _ in calls:
                messages = [*examples, _message("user", author, shape.question)]
                reply = await self._ask(self._for_batch, messages, chance.choice(shape.answers))
                self._outcome.batch.append(reply)

        await asyncio.sleep(shape.batch_start)
        await asyncio.gather(*(work() for _ in range(shape.batch_width)))

    async def _person(self) -> None:
        if self._shape.person_start is not None:
            await asyncio.sleep(self._shape.person_start)
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            self._outcome.person = await self._ask(self._for_person, messages, self._shape.answers[0])

    async def _ask(self, address: Address, messages: Messages, tokens: int) -> Reply:
        """Tries again after a well-formed error, as agents and SDKs do."""
        call = request(messages, Script(f"t{next(self._tags)}", count=tokens), self._shape.is_real)
        began = time.perf_counter()
        for _ in range(_TRIES):
            lost = time.perf_counter() - began
            exchange = await ask_once(address, call)
            try:
                replies.check(exchange)
            except replies.WrongReply as error:
                # LiteLLM answers 500 for a box that is down.
                if not isinstance(error, replies.ErrorReply) and exchange.status != 500:
                    raise
                self._outcome.errors += 1
                last_error = error
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                text, _ = replies.read(exchange)
                return Reply(
                    text, lost + exchange.first_token, lost + exchange.duration, _tokens_read(exchange)
                )
        raise last_error


def _message(role: str, author: Author, tokens: int) -> dict[str, str]:
    return {"role": role, "content": author.prose(tokens * CHARACTERS_PER_TOKEN)}


def _tokens_read(exchange: Exchange) -> int:
    for event in replies.events_of(exchange):
        if usage := event.get("usage"):
            return int(usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"])
    raise replies.WrongReply(f"{exchange.request.path}: the stream has no usage")
