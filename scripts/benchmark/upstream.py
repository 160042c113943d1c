"""A near-free model server that answers as each prompt's script says.

Its arguments are a port and, for TLS, a certificate and its key.

/v1/...             chat/completions, messages, responses, embeddings, models, sound and images
/infill             as llama-server has it
/faulty/v1/...      the same, but it acts out the script's fault
/strict/v1/...      the same, but it fails on a body that is not JSON
/listing/N/v1/...   the same, with N models in its list
/release            lets the held streams end
/state              how many answers are under way, and the faults acted out so far
"""

import asyncio
import collections
import contextlib
import functools
import gc
import re
import socket
import ssl
import sys
from typing import Any

from msgspec import DecodeError, Raw
from msgspec.json import decode, encode

from . import answers, faults, wire
from .script import Script

SLEEP_SECONDS = 0.5
_STREAM_FLAG = re.compile(rb'"stream": ?true')


@functools.cache
def _chunked_deltas(frames: answers.Frames, shape: str, count: int) -> tuple[bytes, ...]:
    pieces = Script(shape=shape, count=count).pieces()
    chunks = {piece: wire.chunked([frames.carrying(piece)]) for piece in set(pieces)}
    return tuple(chunks[piece] for piece in pieces)


class Upstream:
    def __init__(self) -> None:
        self.released = asyncio.Event()
        self.busy = 0
        self.faults: collections.Counter[str] = collections.Counter()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Otherwise the kernel would take megabytes of each stream that nobody reads.
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 128 * 1024)
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            while not writer.is_closing():
                (_, target, _), headers = wire.read_head(await reader.readuntil(b"\r\n\r\n"))
                if "transfer-encoding" in headers:
                    body = wire.unchunked(await reader.readuntil(b"\r\n" + wire.LAST_CHUNK))
                else:
                    body = await reader.readexactly(int(headers.get("content-length", 0)))
                path = target.partition("?")[0]
                if body and path.startswith("/strict/") and not _is_json(body):
                    writer.write(wire.response(500, encode(answers.error("The body is not JSON."))))
                elif path.endswith(("/chat/completions", "/messages", "/responses")):
                    await self._generate(path, body, writer)
                else:
                    writer.write(self._look_up(path, body))
                if headers.get("connection") == "close":
                    return

    def _look_up(self, path: str, body: bytes) -> bytes:
        if path.endswith("/embeddings"):
            script = Script.find_in(body) or Script(count=1)
            return wire.response(200, answers.embeddings(script.opening(len(body)), script.count))
        if path.endswith(("/infill", "/transcriptions", "/speech", "/generations")):
            script = Script.find_in(body) or Script()
            text = script.opening(len(body)).ljust(script.count, "A")
            if path.endswith("/speech"):
                return wire.response(200, text.encode(), content_type=b"audio/mpeg")
            return wire.response(200, encode({"text": text}))
        if path.endswith("/models"):
            count = int(path.split("/")[2]) if path.startswith("/listing/") else 1
            return wire.response(200, answers.model_list(count))
        if path == "/release":
            self.released.set()
        if path in ("/release", "/state"):
            return wire.response(200, encode({"busy": self.busy, "faults": self.faults}))
        return wire.response(404, encode(answers.error("No such route.")))

    async def _generate(self, path: str, body: bytes, writer: asyncio.StreamWriter) -> None:
        script = Script.find_in(body) or Script()
        dialect = "chat" if path.endswith("/completions") else path.rpartition("/")[2]
        is_stream = bool(_STREAM_FLAG.search(body))
        opening = script.opening(len(body))
        self.busy += 1
        try:
            if script.fault != "none" and path.startswith("/faulty/"):
                self.faults[script.fault] += 1
                await _fail(script, dialect, is_stream, opening, writer)
            elif script.shape in ("echo", "sleep"):
                writer.write(wire.STREAM_HEAD + wire.chunked(_loop_turn(script, opening, decode(body))))
                writer.write(wire.LAST_CHUNK)
            elif is_stream:
                await self._stream(script, dialect, opening, writer)
            else:
                await asyncio.sleep(script.pace * script.count)
                text = opening + "".join(script.pieces())
                writer.write(wire.response(200, answers.whole_text(dialect, text, script.count)))
        finally:
            self.busy -= 1

    async def _stream(self, script: Script, dialect: str, opening: str, writer: asyncio.StreamWriter) -> None:
        is_call = script.shape == "argument"
        frames = answers.frames(dialect, is_call, script.count)
        first = frames.carrying('{"text":"' + opening if is_call else opening)
        start = wire.STREAM_HEAD + wire.chunked([*frames.start, first])
        deltas = _chunked_deltas(frames, script.shape, script.count)
        end = wire.chunked([frames.carrying('"}')] * is_call + list(frames.end)) + wire.LAST_CHUNK
        if not script.pace and script.shape in ("text", "argument"):
            writer.write(b"".join([start, *deltas, end]))
            return
        writer.write(start)
        while script.shape == "endless":
            writer.write(wire.chunked([frames.carrying("word " * 2000)]))
            await writer.drain()
        due = asyncio.get_running_loop().time()
        for delta in deltas:
            due += script.pace
            await asyncio.sleep(due - asyncio.get_running_loop().time())
            writer.write(delta)
        if script.shape == "held":
            await self.released.wait()
        writer.write(end)


async def _fail(
    script: Script, dialect: str, is_stream: bool, opening: str, writer: asyncio.StreamWriter
) -> None:
    if is_stream:
        frames = answers.frames(dialect, False, script.count)
        preamble, output = (
            list(frames.start),
            [frames.carrying(piece) for piece in (opening, " the", " gate")],
        )
    else:
        preamble, output = [], [answers.whole_text(dialect, opening, script.count)[:-20]]
    await faults.act_out(script.fault, is_stream, preamble, output, writer)


def _is_json(body: bytes) -> bool:
    try:
        decode(body.decode(), type=Raw)
    except DecodeError:
        return False
    return True


def _loop_turn(script: Script, opening: str, request: dict[str, Any]) -> list[bytes]:
    results = [message["content"] for message in request["messages"] if message["role"] == "tool"]
    turn = len(results) // script.count
    if turn < script.turns:
        more = {"seconds": SLEEP_SECONDS} if script.shape == "sleep" else {}
        calls = {f"call_{text.replace('.', '_')}": {"text": text, **more} for text in script.echoes(turn)}
        return answers.tool_call_stream(script.shape, calls)
    frames = answers.frames("chat", False, 1)
    return [*frames.start, frames.carrying(opening + " ".join(results)), *frames.end]


class Connection(asyncio.StreamReaderProtocol):
    """Drops an answer as soon as its reader leaves, so that `busy` shows what the gateway still holds."""

    def __init__(self, upstream: Upstream) -> None:
        super().__init__(asyncio.StreamReader(limit=2**26), self._serve)
        self._upstream = upstream
        self._serving: asyncio.Task[None] | None = None

    def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._serving = asyncio.create_task(self._upstream.serve(reader, writer))

    def eof_received(self) -> bool:
        if self._serving:
            self._serving.cancel()
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        self.eof_received()
        super().connection_lost(exc)


async def _listen(port: str, *certificate_and_key: str) -> None:
    connect, loop, tls = functools.partial(Connection, Upstream()), asyncio.get_running_loop(), None
    if certificate_and_key:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(*certificate_and_key)
    server = await loop.create_server(connect, "127.0.0.1", int(port), backlog=2048, ssl=tls)
    gc.freeze()
    await server.serve_forever()


if __name__ == "__main__":
    # Any depth that a gateway passes on must be readable here.
    sys.setrecursionlimit(10_000)
    asyncio.run(_listen(*sys.argv[1:]))
