"""The servers that a team shares: simulated ones, and real llama-servers."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator

from msgspec.json import decode, encode

from tests.support import kit
from tests.support.llama import LlamaServer
from tests.support.processes import free_port

from .. import answers, wire
from ..prompts import MODEL
from ..rig import Rig
from ..script import Script
from ..upstream import Connection, Upstream
from .shapes import CHARACTERS_PER_TOKEN, Hardware, Shape

_WINDOW = 65_536
_SERVER = b"Server: llama.cpp\r\n"
_STREAM_HEAD = wire.STREAM_HEAD.replace(b"\r\n", b"\r\n" + _SERVER, 1)


class Box(Upstream):
    """Streams chat like a llama-server: first come, first served, and silent until the prompt is read.

    It runs on the load's event loop. It remembers every run of messages that began a prompt, until it dies.
    """

    def __init__(self, hardware: Hardware) -> None:
        super().__init__()
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.most_waiting = 0
        self._hardware = hardware
        self._slots = asyncio.Semaphore(hardware.slots)
        self._cache: set[int] = set()
        self._writers: set[asyncio.StreamWriter] = set()

    async def start(self) -> None:
        connect = functools.partial(Connection, self)
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(connect, "127.0.0.1", self.port, backlog=2048)

    def kill(self) -> None:
        self._server.close()
        self._cache.clear()
        while self._writers:
            self._writers.pop().transport.abort()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writers.add(writer)
        await super().serve(reader, writer)

    def _look_up(self, path: str, body: bytes) -> bytes:
        model = {"id": MODEL, "object": "model", "owned_by": "llamacpp", "meta": {"n_ctx": _WINDOW}}
        slots = range(self._hardware.slots)
        pages = {
            "/health": {"status": "ok"},
            "/v1/models": {"object": "list", "data": [model]},
            "/props": {"default_generation_settings": {"n_ctx": _WINDOW}, "total_slots": len(slots)},
            "/slots": [{"id": slot, "n_ctx": _WINDOW, "is_processing": slot < self.busy} for slot in slots],
        }
        if path in pages:
            return wire.response(200, encode(pages[path]), _SERVER)
        return wire.response(404, encode(answers.error("File Not Found")), _SERVER)

    async def _generate(self, path: str, body: bytes, writer: asyncio.StreamWriter) -> None:
        self.busy += 1
        self.most_waiting = max(self.most_waiting, self.busy - self._hardware.slots)
        try:
            async with self._slots:
                await self._answer(body, writer)
        finally:
            self.busy -= 1

    async def _answer(self, body: bytes, writer: asyncio.StreamWriter) -> None:
        request, script = decode(body), Script.find_in(body) or Script()
        prefixes = _prefixes(request["messages"])
        tokens = max(prefixes.values())
        cached = max((size for prefix, size in prefixes.items() if prefix in self._cache), default=0)
        reading = (tokens - cached) / self._hardware.prompt_tokens_per_second
        loop = asyncio.get_running_loop()
        due = loop.time() + reading
        await asyncio.sleep(reading)
        self._cache.update(prefixes)
        frames = answers.frames("chat", False, script.count)
        writer.write(_STREAM_HEAD + wire.chunked(frames.start))
        for piece in (script.opening(len(body)), *script.pieces()):
            writer.write(wire.chunked([frames.carrying(piece)]))
            due += self._hardware.seconds_per_token
            await asyncio.sleep(due - loop.time())
        timings = {
            "cache_n": cached,
            "prompt_n": tokens - cached,
            "prompt_ms": 1000 * reading,
            "prompt_per_second": self._hardware.prompt_tokens_per_second,
            "predicted_n": script.count,
            "predicted_ms": 1000 * script.count * self._hardware.seconds_per_token,
            "predicted_per_second": 1 / self._hardware.seconds_per_token,
        }
        with_usage = request.get("stream_options", {}).get("include_usage", False)
        end = answers.llama_end(tokens, cached, script.count, timings, with_usage)
        writer.write(wire.chunked(end) + wire.LAST_CHUNK)


def _prefixes(messages: list[dict[str, str]]) -> dict[int, int]:
    """For each run of messages from the first one, its hash and its tokens."""
    prefixes, prefix, tokens = {}, 0, 0
    for message in messages:
        prefix = hash((prefix, message["role"], message["content"]))
        tokens += len(message["content"]) // CHARACTERS_PER_TOKEN
        prefixes[prefix] = tokens
    return prefixes


@contextlib.asynccontextmanager
async def running(rig: Rig, shape: Shape) -> AsyncIterator[list[Box | LlamaServer]]:
    """New boxes, with nothing in their caches."""
    with contextlib.ExitStack() as cleanup:
        boxes = []
        for hardware in shape.boxes:
            if shape.is_real:
                # Each has one thread, and the second one gets the gateway's core.
                with rig.for_gateway() if boxes else contextlib.nullcontext():
                    options = ("--parallel", hardware.slots, "--ctx-size", 4096 * hardware.slots)
                    box = LlamaServer(rig.new_home(), kit.gguf("smol"), *options, name=MODEL)
                cleanup.callback(box.kill)
                box.wait_until(box.is_ready, "the model to load")
            else:
                box = Box(hardware)
                await box.start()
                cleanup.callback(box.kill)
            boxes.append(box)
        yield boxes
