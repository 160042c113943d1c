"""The load's HTTP client. While the clock runs it only collects bytes; they are parsed afterwards."""

import asyncio
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.json import encode

from . import wire
from .script import Script

DEADLINE_SECONDS = 120
_MODEL_FIELD = re.compile(rb'"model":"[^"]*"')


@dataclass(frozen=True)
class Request:
    path: str
    body: bytes = b""
    script: Script = field(default_factory=Script)
    # The least that the upstream must receive, in bytes.
    payload: int = 0
    # What the reply's first token looks like on the wire, if it may be less than the script's whole tag.
    first_token: bytes = b""
    content_type: str = "application/json"

    @classmethod
    def posting(cls, path: str, body: Any, script: Script) -> "Request":
        encoded = encode(body)
        # Translation changes a request's size a little, and the size of a tiny one a lot.
        return cls(path, encoded, script, int(len(encoded) * 0.8) - 200)


@dataclass(frozen=True)
class Address:
    port: int
    headers: Mapping[str, str] = field(default_factory=dict)
    # For a gateway that has its own start for every path, and its own name for the model.
    prefix: str = ""
    model: str = ""

    def bytes_of(self, request: Request, *more_headers: str) -> bytes:
        body = request.body
        if self.model:
            body = _MODEL_FIELD.sub(b'"model":%s' % encode(self.model), body, count=1)
        lines = [
            f"{'POST' if body else 'GET'} {self.prefix}{request.path} HTTP/1.1",
            f"Host: 127.0.0.1:{self.port}",
        ]
        if body:
            lines += [f"Content-Type: {request.content_type}", f"Content-Length: {len(body)}"]
        lines += [f"{name}: {value}" for name, value in self.headers.items()]
        return "\r\n".join([*lines, *more_headers, "", ""]).encode() + body


class Exchange:
    """One request and its response. Times are in seconds since the request began to go out."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.status = 0
        self.headers: dict[str, str] = {}
        self.first_token = 0.0
        self.duration = 0.0
        self.is_complete = False
        self.begun = asyncio.Event()
        self.ended = asyncio.Event()
        self._received = bytearray()
        self._tag = request.first_token or request.script.tag.encode()
        self._began_at = time.perf_counter()

    @property
    def body(self) -> bytes:
        received = bytes(self._received)
        return wire.unchunked(received) if "transfer-encoding" in self.headers else received

    def receive(self, data: bytes) -> None:
        self.duration = time.perf_counter() - self._began_at
        self._received += data
        if not self.status:
            head, found, self._received = self._received.partition(b"\r\n\r\n")
            if not found:
                self._received = head
                return
            words, self.headers = wire.read_head(bytes(head))
            self.status = int(words[1])
        if not self.first_token and self._received.find(self._tag, -len(data) - len(self._tag)) >= 0:
            self.first_token = self.duration
            self.begun.set()
        if "content-length" in self.headers:
            self.is_complete = len(self._received) == int(self.headers["content-length"])
        else:
            self.is_complete = self._received.endswith(b"\r\n" + wire.LAST_CHUNK)
        if self.is_complete:
            self.end()

    def end(self) -> None:
        self.begun.set()
        self.ended.set()


class _Receiver(asyncio.Protocol):
    def __init__(self) -> None:
        self.exchange = Exchange(Request(""))

    def data_received(self, data: bytes) -> None:
        self.exchange.receive(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.exchange.end()


class Connection:
    """Kept alive between requests, and opened again when the server has closed it."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.transport: asyncio.Transport | None = None
        self._receiver = _Receiver()

    async def send(self, request: Request, *, up_to: int | None = None) -> Exchange:
        is_spent = self._receiver.exchange.headers.get("connection", "").lower() == "close"
        if not self.transport or self.transport.is_closing() or is_spent:
            self.close()
            loop = asyncio.get_running_loop()
            self.transport, self._receiver = await loop.create_connection(
                _Receiver, "127.0.0.1", self.address.port
            )
        data = self.address.bytes_of(request)[:up_to]
        self._receiver.exchange = Exchange(request)
        self.transport.write(data)
        return self._receiver.exchange

    async def ask(self, request: Request) -> Exchange:
        """Past the deadline the exchange is returned incomplete."""
        exchange = await self.send(request)
        deadline = asyncio.get_running_loop().call_later(DEADLINE_SECONDS, self.close)
        await exchange.ended.wait()
        deadline.cancel()
        return exchange

    def close(self) -> None:
        if self.transport:
            self.transport.abort()

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


async def ask_once(address: Address, request: Request) -> Exchange:
    with Connection(address) as connection:
        return await connection.ask(request)
