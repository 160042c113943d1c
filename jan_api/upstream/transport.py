"""One HTTP exchange with an upstream, which can be cancelled at any stage and yields None while it waits."""

import contextlib
import http.client
import socket
import ssl
import time
import zlib
from collections.abc import Generator

import urllib3.exceptions
from urllib3.connection import HTTPConnection

from jan_api.call import Call
from jan_api.errors import GatewayError, UpstreamError
from jan_api.events import TICK_SECONDS
from jan_api.upstream.body import Inbox, Unchunker
from jan_api.upstream.pool import Pool

_FAULTS = (OSError, http.client.HTTPException, urllib3.exceptions.HTTPError, zlib.error, ValueError)
_DRAIN_SECONDS = 0.02
_MAX_INFLATED_BYTES = 64 * 2**20


class Transfer:
    """Use as a context manager."""

    def __init__(self, pool: Pool, call: Call, timeout: float) -> None:
        self.status = 0
        self.headers = http.client.HTTPMessage()
        self._pool = pool
        self._call = call
        self._connection: HTTPConnection | None = None
        self._inbox: Inbox | None = None
        self._unchunker: Unchunker | None = None
        self._inflater: zlib._Decompress | None = None
        self._left: int | None = None
        self._is_reusable = self._has_ended = False
        self.allow(timeout)

    def __enter__(self) -> "Transfer":
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    def allow(self, seconds: float) -> None:
        """Gives the upstream this long, from now."""
        self._allowed = seconds
        self._deadline = time.monotonic() + seconds

    def send(
        self, method: str, path: str, headers: dict[str, str], body: bytes | None
    ) -> Generator[None, None, None]:
        """Returns once the response's status and headers are known."""
        try:
            if idle := self._pool.take_idle():
                # The server may close an idle connection just as we use it.
                with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
                    return (yield from self._send_on(idle, method, path, headers, body))
                self._release()
            self._call.raise_if_cancelled()
            yield from self._send_on(self._pool.connect(), method, path, headers, body)
        except _FAULTS as fault:
            raise self._explain(fault) from None

    def read(self) -> bytes | None:
        """Whatever has arrived; b"" at the end, and None if nothing came for a while."""
        inbox = self._inbox
        assert inbox
        try:
            while not self._has_ended:
                if not inbox.data and not inbox.has_ended and not self._wait(inbox):
                    return None
                if data := self._unwrap(inbox):
                    return data
        except _FAULTS as fault:
            raise self._explain(fault) from None
        return b""

    def read_all(self, limit: int) -> Generator[None, None, bytes]:
        pieces, size = [], 0
        while (data := self.read()) != b"":
            if data is None:
                yield None
                continue
            pieces.append(data)
            if (size := size + len(data)) > limit:
                raise UpstreamError("down", f"sent an answer of over {limit >> 20} MB")
        return b"".join(pieces)

    def drain(self) -> None:
        """The end of the HTTP body may trail the last event; only after it can the connection be reused."""
        if self._is_reusable and not self._has_ended:
            self.allow(_DRAIN_SECONDS)
            with contextlib.suppress(GatewayError):
                self.read()

    def _send_on(
        self, connection: HTTPConnection, method: str, path: str, headers: dict[str, str], body: bytes | None
    ) -> Generator[None, None, None]:
        self._connection, sock = connection, connection.sock
        assert sock
        self._sock = sock
        inbox = self._inbox = Inbox(sock)
        self._call.on_cancel(lambda: _shut_down(sock))
        connection.timeout = max(self._deadline - time.monotonic(), 0.001)
        # A server that refuses a large upload may answer and hang up before it has read it all.
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            connection.request(method, self._pool.target(path), body, self._pool.headers | headers)
        while not self._wait(inbox) or not inbox.skip_interim_heads():
            yield None
        connection.response_class = lambda _sock, method: http.client.HTTPResponse(inbox, method=method)  # type: ignore[assignment,arg-type]
        response = http.client.HTTPConnection.getresponse(connection)
        response.close()
        self.status, self.headers = response.status, response.headers
        self._left, self._is_reusable = response.length, not response.will_close
        self._has_ended = response.length == 0
        self._unchunker = Unchunker() if response.chunked else None
        if self.headers.get("content-encoding", "").lower() in ("gzip", "deflate"):
            self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)

    def _wait(self, inbox: Inbox) -> bool:
        seconds = min(self._deadline - time.monotonic(), TICK_SECONDS)
        if seconds <= 0:
            raise TimeoutError
        if self._sock.gettimeout() != seconds:
            self._sock.settimeout(seconds)
        has_arrived = inbox.receive()
        self._call.raise_if_cancelled()
        if not has_arrived and time.monotonic() >= self._deadline:
            raise TimeoutError
        return has_arrived

    def _unwrap(self, inbox: Inbox) -> bytes:
        data = inbox.take()
        if self._unchunker:
            data = self._unchunker.feed(data)
            self._has_ended = self._unchunker.has_ended
        elif self._left is not None:
            self._is_reusable &= len(data) <= self._left
            data = data[: self._left]
            self._left -= len(data)
            self._has_ended = self._left == 0
        else:
            self._has_ended = inbox.has_ended
        if inbox.has_ended and not self._has_ended and not data:
            raise ConnectionResetError
        if self._inflater:
            data = self._inflater.decompress(data, _MAX_INFLATED_BYTES)
            if self._inflater.unconsumed_tail:
                raise zlib.error
        return data

    def _release(self) -> None:
        # First, so that a late cancel cannot reach the connection's next user.
        self._call.on_cancel(None)
        connection, self._connection = self._connection, None
        if self._inbox:
            self._inbox.release()
        if connection and self._is_reusable and self._has_ended and not self._call.cancelled:
            self._pool.put(connection)
        elif connection:
            connection.close()

    def _explain(self, fault: Exception) -> GatewayError:
        """The fault's own text is never shown, as it can quote a header, and so a key."""
        if self._call.cancelled:
            return self._call.cancelled
        if isinstance(fault, ssl.SSLCertVerificationError):
            problem = (
                "has a TLS certificate that is not trusted (REQUESTS_CA_BUNDLE names further authorities)"
            )
        elif isinstance(fault, urllib3.exceptions.NameResolutionError):
            problem = "has a host name that does not resolve"
        elif self._connection is None:
            problem = "cannot be connected to; check that it is running, and its base_url"
        elif isinstance(fault, TimeoutError):
            problem = f"timed out after {self._allowed:g} s"
        elif isinstance(fault, OSError):
            problem = "closed the connection before the answer was complete"
        else:
            problem = "sent something that is not valid HTTP"
        return UpstreamError("down", problem)


def _shut_down(sock: socket.socket) -> None:
    """Wakes a blocked reader at once, which closing would not. TLS state is left to the reader's thread."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)
