"""The bodies of the latest calls, for `server.capture`. They stay in memory, and are shown without keys."""

import re
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from functools import partial
from typing import Literal

from msgspec import Struct

from jan_api.call import Call
from jan_api.config.schema import Config
from jan_api.http_client import HttpClient, HttpExchange
from jan_api.telemetry.text import hide_keys

# What the client sent and was sent, and the same for an attempt's upstream.
Kind = Literal["client_request", "upstream_request", "upstream_answer", "client_answer"]

MOST_BYTES = 64 * 2**20
# Of a longer body, this much is kept at each end.
END_BYTES = 512 * 1024
# Counted for each body beside its bytes, so that many empty ones are bounded too.
_OVERHEAD_BYTES = 256
# A shorter one would blank out ordinary words.
_SHORTEST_SECRET = 6
_SECRET_NAME = re.compile(r"(?i)key|token|secret|password|auth")
# Clients put credentials for hosted MCP servers in the body.
_SECRET_FIELD = re.compile(
    r'(?i)((?:authorization(?:_token)?|api[_-]?key|(?:access|auth|api|refresh)[_-]?token|secret|password|cookie)"'
    r'\s*:\s*")(?:[^"\\]|\\.)++'
)
# A cut may have gone through a key, whose rest would not be recognised.
_WORD_AT_CUT = re.compile(r"[\w.~+/=-]{0,2048}")


class ShownBody(Struct):
    kind: Kind
    # The attempt's number, from 1; 0 for the client's own.
    attempt: int
    # The whole body's, of which `text` may have only the start and the end.
    size: int
    is_cut: bool
    text: str


class _Body:
    """Copies of a body's two ends, so that it holds on to nothing of the request."""

    def __init__(self) -> None:
        self.size = 0
        self._head = bytearray()
        self._tail = bytearray()

    @property
    def kept(self) -> int:
        return len(self._head) + len(self._tail)

    def add(self, data: bytes) -> None:
        view, room = memoryview(data), END_BYTES - len(self._head)
        self.size += len(view)
        self._head += view[:room]
        self._tail += view[room:][-END_BYTES:]
        del self._tail[:-END_BYTES]

    def text(self) -> str:
        if self.size == self.kept:
            return (self._head + self._tail).decode(errors="replace")
        head, tail = (end.decode(errors="replace") for end in (self._head, self._tail))
        head, tail = _WORD_AT_CUT.sub("", head[::-1], count=1)[::-1], _WORD_AT_CUT.sub("", tail, count=1)
        return f"{head}\n[about {self.size - self.kept:,} bytes left out]\n{tail}"


class Capture:
    """One worker's captured calls, from its start to its exit. Any thread may use it.

    A call counts from its start, so those in flight are within the bounds too. The oldest go first.
    """

    def __init__(self, config: Config) -> None:
        self._calls: dict[str, dict[tuple[Kind, int], _Body]] = {}
        self._bytes = 0
        # A key that a reload has replaced may still be in a body.
        self._secrets: set[str] = set()
        self._lock = threading.Lock()
        self.reconfigure(config)

    def __contains__(self, call_id: str) -> bool:
        return call_id in self._calls

    def reconfigure(self, config: Config) -> None:
        with self._lock:
            self.most_calls = config.server.capture
            self._secrets = self._secrets | {it for it in _secrets_of(config) if len(it) >= _SHORTEST_SECRET}
            self._trim()

    def begin(self, call_id: str, body: bytes) -> None:
        if self.most_calls:
            with self._lock:
                self._calls[call_id] = {}
            self.add(call_id, "client_request", body)

    def add(self, call_id: str, kind: Kind, data: bytes, attempt: int = 0) -> None:
        """Adds to a body of a call that is being captured."""
        with self._lock:
            if (bodies := self._calls.get(call_id)) is None:
                return
            if (body := bodies.get((kind, attempt))) is None:
                body = bodies[kind, attempt] = _Body()
                self._bytes += _OVERHEAD_BYTES
            self._bytes -= body.kept
            body.add(data)
            self._bytes += body.kept
            self._trim()

    def tee(self, call_id: str, answer: Iterable[bytes]) -> Iterator[bytes]:
        """The answer for the client, captured as it goes out."""
        for data in answer:
            self.add(call_id, "client_answer", data)
            yield data

    def exchange(self, client: HttpClient, call: Call, timeout: float) -> HttpExchange:
        """For the call's latest attempt. Only that of a captured call does any more work."""
        if call.id in self._calls:
            return _CapturedExchange(self, client, call, timeout)
        return HttpExchange(client, call, timeout)

    def show(self, call_id: str) -> list[ShownBody]:
        """In the order in which they began."""
        with self._lock:
            shown = [
                ShownBody(kind, attempt, body.size, body.size > body.kept, body.text())
                for (kind, attempt), body in self._calls.get(call_id, {}).items()
            ]
        for body in shown:
            for secret in sorted(self._secrets, key=len, reverse=True):
                body.text = body.text.replace(secret, "[key]")
            body.text = _SECRET_FIELD.sub(r"\1[key]", hide_keys(body.text))
        return shown

    def _trim(self) -> None:
        while len(self._calls) > self.most_calls or self._bytes > MOST_BYTES:
            oldest = self._calls.pop(next(iter(self._calls)))
            self._bytes -= sum(_OVERHEAD_BYTES + body.kept for body in oldest.values())


class _CapturedExchange(HttpExchange):
    def __init__(self, capture: Capture, client: HttpClient, call: Call, timeout: float) -> None:
        super().__init__(client, call, timeout)
        self._keep = partial(capture.add, call.id, attempt=len(call.attempts))

    def send(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> Generator[None, None, None]:
        self._keep("upstream_request", body)
        return super().send(method, target, headers, body)

    def read(self) -> bytes | None:
        if data := super().read():
            self._keep("upstream_answer", data)
        return data


def _secrets_of(config: Config) -> Iterator[str]:
    yield config.server.api_key or ""
    tables = [provider.headers for provider in config.providers.values()]
    for provider in config.providers.values():
        yield from provider.api_keys
    for server in config.tools.servers.values():
        tables += server.headers, server.env
    for name, value in (entry for table in tables for entry in table.items()):
        if _SECRET_NAME.search(name):
            # Without its scheme, such as Bearer.
            yield value.rpartition(" ")[2]
