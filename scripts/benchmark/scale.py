"""The `scale` part: large inputs, each at a tenth of its size and in full, on a new gateway each time."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from . import prompts, replies, stores, tool_loop
from .client import Address, Connection, Exchange, Request
from .prompts import MODEL, Author, Conversation
from .report import figure, print_table, progress
from .rig import ANTHROPIC_MODEL, Rig, with_key
from .script import ARGUMENT_PIECE, Script

# Linear growth is 10. Memory caches make a large input somewhat dearer per byte.
_MOST_GROWTH = 15
_SECONDS = 0.4
_ROUTES = {
    "chat relayed": ("chat", MODEL),
    "chat to Anthropic": ("chat", ANTHROPIC_MODEL),
    "messages relayed": ("messages", ANTHROPIC_MODEL),
    "messages to chat": ("messages", MODEL),
    "responses to chat": ("responses", MODEL),
    "responses to Anthropic": ("responses", ANTHROPIC_MODEL),
}


@dataclass(frozen=True)
class Case:
    """`size` is the full size. The callables are given either that or a tenth of it."""

    title: str
    size: int
    request: Callable[[int], Request]
    check: Callable[[Exchange, int], object] = lambda exchange, _: replies.check(exchange)
    tables: Callable[[int], str] = lambda _: ""
    with_keys: bool = False
    warm_up: Request | None = None


@dataclass(frozen=True)
class Cost:
    cpu_ms: float
    megabytes: float


async def run(rig: Rig, only: str) -> bool:
    return await compare(rig, "Large inputs", ("a tenth", "full size"), _cases(rig), only)


async def compare(rig: Rig, title: str, sizes: tuple[str, str], cases: Iterable[Case], only: str) -> bool:
    """Prints a table of the cases with `only` in their titles, and says whether all grew linearly."""
    rows, is_linear = [], True
    for case in (case for case in cases if only.lower() in case.title.lower()):
        progress(case.title)
        tenth, full = await _measure(rig, case, case.size // 10), await _measure(rig, case, case.size)
        growth = full.cpu_ms / tenth.cpu_ms
        is_linear &= growth <= _MOST_GROWTH
        times = figure(growth) if growth <= _MOST_GROWTH else f"**{figure(growth)}**"
        memory = f"{tenth.megabytes:.0f} / {full.megabytes:.0f} MB"
        rows.append([case.title, figure(tenth.cpu_ms, "ms"), figure(full.cpu_ms, "ms"), times, memory])
    header = ["Input", *(f"CPU at {size}" for size in sizes), "Times", "Peak extra memory at each"]
    print_table(title, header, rows)
    return is_linear


async def _measure(rig: Rig, case: Case, size: int) -> Cost:
    home = rig.new_home()
    key = stores.add_keys(home, size)[-1] if case.with_keys else ""
    ours = await rig.start_ours(case.tables(size), home=home)
    with Connection(Address(ours.address.port, with_key(key)) if key else ours.address) as connection:
        if case.warm_up:
            replies.check(await connection.ask(case.warm_up))
        request = case.request(size)
        async with ours.meter.watching_growth() as growth:
            exchange = await connection.ask(request)
        case.check(exchange, size)
        costs: list[float] = []
        clock, deadline = ours.meter.cpu_clock(), time.perf_counter() + _SECONDS
        while len(costs) < 3 or time.perf_counter() < deadline:
            request, before = case.request(size), clock()
            case.check(await connection.ask(request), size)
            costs.append(1000 * (clock() - before))
    ours.stop()
    return Cost(statistics.median(costs), growth.megabytes)


def _cases(rig: Rig) -> Iterator[Case]:
    author = Author(seed=2)
    inputs: list[tuple[str, int, Callable[[int], tuple[Conversation, Script]]]] = [
        ("2,000 messages", 2000, lambda n: (author.agent(messages=n), Script())),
        ("300 new tools", 300, lambda n: (Conversation(tools=author.tools(n)), Script())),
        ("20 MB image", 20_000_000, lambda n: (author.picture(n), Script())),
        ("100,000-chunk stream", 100_000, lambda n: (Conversation(), Script(count=n))),
        ("1 MB tool argument in 4-byte pieces", 1_000_000, _long_argument),
    ]
    for title, size, make in inputs:
        for route, (dialect, model) in _ROUTES.items():
            yield Case(f"{title}, {route}", size, _streamed(dialect, model, make))
    yield Case("count_tokens, 2,000 messages", 2000, lambda n: _count_tokens(author, n), _check_count)
    yield Case("2,048 embeddings", 2048, lambda n: _embeddings(author, n))
    yield Case(
        "Tool loop with its MCP server, 20 turns",
        20,
        _loop,
        tables=lambda _: tool_loop.TABLES,
        warm_up=_loop(1),
    )
    yield Case("1,000 keys", 1000, lambda _: _hello(MODEL), with_keys=True)
    listed = Case("", 1000, _hello_listed, tables=lambda n: rig.provider("many", "", path=f"/listing/{n}"))
    yield replace(listed, title="1,000 models, a chat")
    yield replace(
        listed, title="1,000 models, the list", request=lambda _: Request("/v1/models"), check=_check_list
    )
    yield replace(listed, title="1,000 models, an unknown one", request=_hello_unknown, check=_check_unknown)


def _streamed(
    dialect: str, model: str, make: Callable[[int], tuple[Conversation, Script]]
) -> Callable[[int], Request]:
    return lambda size: prompts.request(dialect, *make(size), stream=True, model=model)


def _long_argument(size: int) -> tuple[Conversation, Script]:
    tool = prompts.Tool(
        "write", "Writes a file.", {"type": "object", "properties": {"text": {"type": "string"}}}
    )
    return Conversation(tools=[tool]), Script(shape="argument", count=size // len(ARGUMENT_PIECE))


def _count_tokens(author: Author, messages: int) -> Request:
    request = prompts.request("messages", author.agent(messages), Script(), stream=False)
    return replace(request, path="/v1/messages/count_tokens")


def _check_count(exchange: Exchange, _: int) -> None:
    tokens, size = replies.check_status(exchange)["input_tokens"], len(exchange.request.body)
    if not size / 8 < tokens < size / 2:
        raise replies.WrongReply(f"{tokens} tokens were counted in {size} bytes")


def _embeddings(author: Author, count: int) -> Request:
    script = Script(shape="vectors", count=count)
    texts = [str(script), *(author.prose(500) for _ in range(count - 1))]
    return Request.posting("/v1/embeddings", {"model": MODEL, "input": texts}, script)


def _loop(turns: int) -> Request:
    """The last of the 20 turns that a loop may take has to be the answer."""
    return tool_loop.request(Script(shape="echo", count=1, turns=min(turns, 19)))


def _hello(model: str) -> Request:
    return prompts.request("chat", Conversation(), Script(), stream=False, model=model)


def _hello_listed(models: int) -> Request:
    return _hello(f"many/listed-{models - 1}")


def _hello_unknown(_: int) -> Request:
    return _hello(f"many-listed-{Script().tag}")


def _check_list(exchange: Exchange, models: int) -> None:
    if len(replies.check_status(exchange)["data"]) < models:
        raise replies.WrongReply("The list of models is incomplete.")


def _check_unknown(exchange: Exchange, _: int) -> None:
    replies.check_status(exchange, 404)
