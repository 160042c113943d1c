"""More calls than there are slots, and more models than there is room for."""

import asyncio
import collections

from tests.engines.processes import running
from tests.support import kit
from tests.support.answers import Answer
from tests.support.tables import table

from .. import prompts, replies
from ..client import Exchange, Request, ask_once
from ..report import Finding, at_least
from ..rig import Contender, Rig
from ..script import Script
from ..team import callers
from .limits import start_capped
from .verdicts import is_right, slots_in_use, tracebacks

_BATCH = 200
_MODELS = "abcdef"
_CLIENTS, _TURNS = 12, 10
_TEXT = " ".join(f"Line {number} of the answer." for number in range(10))


def install() -> None:
    """Fetches what they need, while there is still a network."""
    kit.llama_server()
    kit.puppet(Answer(_TEXT))


async def batch(rig: Rig) -> list[Finding]:
    """A few-shot batch comes all at once, after one call has got 503 from both local members."""
    local = "hosted = false\nslots = 2\n"
    tables = "".join(rig.provider(name, "shared", path="/faulty") + local for name in ("desk", "rack"))
    tables += table("groups.team", members=["desk/shared", "rack/shared", prompts.MODEL])
    ours = await start_capped(rig, tables)

    async def ask(script: Script) -> Exchange:
        examples = [{"role": role, "content": "An example."} for role in ("user", "assistant")]
        messages = [*examples, {"role": "user", "content": "A question."}]
        return await ask_once(ours.address, callers.request(messages, script, is_real=False))

    first = await ask(Script(fault="overloaded"))
    async with asyncio.timeout(20):
        while (await ask(Script())).headers["x-jan-model"] == first.headers["x-jan-model"]:
            await asyncio.sleep(0.2)
    await asyncio.sleep(2)
    calls = await asyncio.gather(*(ask(Script(pace=0.002)) for _ in range(_BATCH)))
    served = collections.Counter(call.headers.get("x-jan-model") for call in calls if is_right(call))
    shares = [served["desk/shared"], served["rack/shared"]]
    return [
        at_least("A few-shot batch: right answers from local members", sum(shares), _BATCH),
        at_least("A few-shot batch: calls of the member that had fewest", min(shares), _BATCH // 4),
        await slots_in_use(ours),
        tracebacks(ours),
    ]


async def swapped_models(rig: Rig) -> list[Finding]:
    """Six real llama-servers take turns in room for four, and one of them is frozen on the way."""
    ours = await _start_engines(rig, "--ctx-size", "2048")

    async def client(number: int) -> int:
        models = (_MODELS[(number + turn * (number // 6)) % 6] for turn in range(_TURNS))
        return sum([await _answers(ours, model, "Hello.", stream=False) for model in models])

    await _answers(ours, _MODELS[0], "Hello.", stream=False)
    (frozen,) = running(ours.service, f"--alias {_MODELS[0]}")
    frozen.suspend()
    right = sum(await asyncio.gather(*map(client, range(_CLIENTS))))
    return [
        at_least("Six models in room for four, one frozen: right answers", right, _CLIENTS * _TURNS),
        await slots_in_use(ours),
        tracebacks(ours),
    ]


async def shared_context(rig: Rig) -> list[Finding]:
    ours = await _start_engines(rig, "--ctx-size", "8192")
    texts = ["Hello.", *(word * 5000 for word in (" cat", " dog", " cow"))]
    right = await asyncio.gather(*(_answers(ours, _MODELS[0], text, stream=True) for text in texts))
    return [
        at_least("Prompts of 5,000 tokens that share 8,192: right answers", sum(right), len(texts)),
        await slots_in_use(ours),
        tracebacks(ours),
    ]


async def _start_engines(rig: Rig, *args: str) -> Contender:
    folder = rig.new_home().path
    for name in _MODELS:
        (folder / f"{name}.gguf").symlink_to(kit.puppet(Answer(_TEXT)))
    engine = table("engines.llamacpp", models_dir=folder, command=kit.llama_server(), args=[*args, "-t", "1"])
    return await start_capped(rig, engine)


async def _answers(ours: Contender, model: str, text: str, *, stream: bool) -> bool:
    body = {"model": model, "messages": [{"role": "user", "content": text}], "stream": stream}
    exchange = await ask_once(ours.address, Request.posting(prompts.PATHS["chat"], body, Script()))
    return replies.read(exchange) == (_TEXT, "")


SCENARIOS = (batch, swapped_models, shared_context)
