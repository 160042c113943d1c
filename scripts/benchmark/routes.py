"""The `routes` part: each route and kind of server, at its usual size and at ten times that."""

import functools
import random
from collections.abc import Callable, Iterator
from dataclasses import replace

import urllib3

from . import prompts, replies, scale, tool_loop
from .client import Exchange, Request
from .prompts import MODEL, Author, Conversation
from .rig import Rig
from .scale import Case
from .script import Script

_LLAMA, _TLS, _RESPONSES = "bench-llama", "bench-tls", "bench-responses"
_AGENT_ROUTES = {
    "chat relayed": ("chat", MODEL),
    "chat over TLS": ("chat", _TLS),
    "chat to llama-server": ("chat", _LLAMA),
    "messages to llama-server": ("messages", _LLAMA),
    "responses to llama-server": ("responses", _LLAMA),
    "responses relayed": ("responses", _RESPONSES),
    "`/api/chat` to llama-server": ("ollama", _LLAMA),
}


async def run(rig: Rig, only: str) -> bool:
    tls_url, certificate = rig.start_tls_upstream()
    rig.env["REQUESTS_CA_BUNDLE"] = str(certificate)
    tables = rig.provider("tls", _TLS).replace(rig.upstream_url, tls_url)
    tables += rig.provider("responses", _RESPONSES, "responses")
    tables += rig.provider("llama", _LLAMA, "") + 'kind = "llama.cpp"\nslots = 4\n'
    cases = [*(replace(case, tables=lambda _: tables) for case in _model_cases()), _tool_case()]
    return await scale.compare(rig, "Routes", ("the usual size", "ten times that"), cases, only)


def _model_cases() -> Iterator[Case]:
    author = Author(seed=3)

    def hello(model: str, tokens: int) -> Request:
        return prompts.request("chat", Conversation(), Script(count=tokens), stream=False, model=model)

    def agent(dialect: str, model: str, messages: int) -> Request:
        script = Script(count=4 * messages)
        return prompts.request(dialect, author.agent(messages), script, stream=True, model=model)

    for route, model in {"relayed": MODEL, "over TLS": _TLS, "to llama-server": _LLAMA}.items():
        yield Case(f"Small chat, 20 tokens, {route}", 200, functools.partial(hello, model))
    for route, (dialect, model) in _AGENT_ROUTES.items():
        yield Case(f"Agent's turn, {route}", 500, functools.partial(agent, dialect, model))

    def infill(size: int) -> Request:
        script = Script(count=100)
        body = {"model": _LLAMA, "input_prefix": author.prose(size), "input_suffix": str(script)}
        return Request.posting("/infill", body, script)

    yield Case("`/infill`, 10 KB of code", 100_000, infill, _check_passed)
    yield Case("Transcription of 1 MB", 10_000_000, _transcription, _check_passed)
    yield Case("Speech of 500 KB", 5_000_000, _asking("/audio/speech", "input"), _check_passed)
    yield Case("An image of 2 MB", 20_000_000, _asking("/images/generations", "prompt"), _check_passed)


def _asking(path: str, field: str) -> Callable[[int], Request]:
    def request(answer_bytes: int) -> Request:
        script = Script(count=answer_bytes)
        return Request.posting(path, {"model": MODEL, field: f"A lighthouse. {script}"}, script)

    return request


def _transcription(size: int) -> Request:
    script = Script(count=1000)
    form = {"model": MODEL, "file": ("talk.wav", _noise(size), "audio/wav"), "prompt": str(script)}
    body, content_type = urllib3.encode_multipart_formdata(form)
    return Request("/v1/audio/transcriptions", body, script, size, content_type=content_type)


@functools.cache
def _noise(size: int) -> bytes:
    return random.Random(0).randbytes(size)


def _check_passed(exchange: Exchange, _: int) -> None:
    replies.check_status(exchange)
    request, body = exchange.request, exchange.body
    size = body.partition(f"{request.script.tag}:".encode())[2].partition(b":")[0]
    if int(size or -1) < max(request.payload, 0) or len(body) < request.script.count:
        raise replies.WrongReply(f"{request.path}: not the whole answer to the whole request: {body[:100]!r}")


def _tool_case() -> Case:
    def call(size: int) -> Request:
        script = Script()
        params = {"name": "echo", "arguments": {"text": script.tag.ljust(size, ".")}}
        return Request.posting(
            "/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}, script
        )

    def check(exchange: Exchange, size: int) -> None:
        content = replies.check_status(exchange).get("result", {}).get("content")
        if content != [{"type": "text", "text": exchange.request.script.tag.ljust(size, ".")}]:
            raise replies.WrongReply(f"/mcp: {exchange.body[:200]!r}")

    return Case(
        "`/mcp` with its server, a call of 5 KB",
        50_000,
        call,
        check,
        lambda _: tool_loop.TABLES,
        warm_up=tool_loop.request(Script(shape="echo", count=1)),
    )
