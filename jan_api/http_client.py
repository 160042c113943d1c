"""The one HTTP client: requests opens the connections, and httptools frames the responses.

requests' own `send` would not do for a model's answer. It cannot be cancelled before the headers arrive,
cannot read on after a timeout, and hands over one chunk at a time. So an exchange borrows the socket.
"""

import contextlib
import errno
import http.client
import io
import os
import select
import socket
import ssl
import struct
import time
import zlib
from collections import deque
from collections.abc import Generator, Mapping
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

import httptools
import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.utils import DEFAULT_CA_BUNDLE_PATH, get_environ_proxies, select_proxy

from jan_api.call import Call
from jan_api.clock import clock
from jan_api.config.address import is_private_host
from jan_api.errors import GatewayError, UpstreamError
from jan_api.events import TICK_SECONDS, run_to_end

# A server that has answered no probe for this long is not waited for any longer than that either.
DEAD_SECONDS = 60.0
_CONNECT_SECONDS = 5.0
_IDLE_SECONDS = 30.0
_IDLE_CONNECTIONS = 128
_DRAIN_SECONDS = 0.02
_CROSSING_SECONDS = 0.1
_READ_BYTES = 64 * 1024
# Enough for one event, and far cheaper to allocate.
_TOKEN_BYTES = 960
_WRITE_BYTES = 256 * 1024
_MAX_HEAD_BYTES = 256 * 1024
_MAX_INFLATED_BYTES = 64 * 2**20
_MAX_ERROR_BYTES = 2**20
_MAX_FETCHED_BYTES = 32 * 2**20
_NOT_HTTP = (httptools.HttpParserError, httptools.HttpParserUpgrade, http.client.HTTPException, zlib.error)
_FAULTS = (OSError, ValueError, urllib3.exceptions.HTTPError, *_NOT_HTTP)

Fault = Literal["url", "dns", "proxy", "connect", "certificate", "tls", "timeout", "closed", "protocol"]
_PROBLEMS: dict[Fault, str] = {
    "url": "has no valid host name in its base_url",
    "dns": "has a host name that does not resolve",
    "proxy": "cannot be reached through the proxy; check HTTPS_PROXY and its password, or NO_PROXY",
    "connect": "cannot be connected to; start the server, or correct its base_url",
    "certificate": "has a TLS certificate that is not trusted (see REQUESTS_CA_BUNDLE)",
    "tls": "failed the TLS handshake; use http:// if it has no TLS",
    "timeout": "timed out after {:g} s",
    "closed": "closed the connection before the answer was complete",
    "protocol": "sent something that is not valid HTTP",
}


class HttpFailure(UpstreamError):
    """No whole response came. A library's own words are never shown, since they can quote a key."""

    def __init__(self, fault: Fault, timeout: float = 0) -> None:
        super().__init__("down", _PROBLEMS[fault].format(timeout))
        self.fault = fault


class Fetched(NamedTuple):
    status: int
    # By their names in lower case.
    headers: dict[str, str]
    body: bytes


class HttpClient(HTTPAdapter):
    """The connections to one server, shared by all threads.

    With no Session around the adapter, no cookie is kept, no netrc entry replaces a key, and no redirect
    is followed.
    """

    def __init__(self, base_url: str, *, direct: bool = False) -> None:
        super().__init__(pool_connections=1)
        # The one that was used last is at the right. Any thread may take one from either end.
        self._idle: deque[Any] = deque()
        self._url = urlsplit(base_url)
        # Keys and prompts for this machine or its network never travel through a proxy.
        is_direct = direct or is_private_host(self._url.hostname or "")
        self.proxy = None if is_direct else select_proxy(base_url, get_environ_proxies(base_url))
        # At most: the time that the latest connection took to open.
        self.round_trip = 0.0
        # Set by whoever probes the server.
        self.is_dead = False

    def fetch(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes = b"",
        *,
        timeout: float,
        from_root: bool = False,
    ) -> Fetched:
        """A small response, whole, on a connection of its own. Raises `UpstreamError`."""
        with HttpExchange(self, Call(method, path), timeout, reuse=False) as exchange:
            headers = {**headers, "connection": "close"}
            run_to_end(exchange.send(method, self.target(path, from_root=from_root), headers, body))
            return Fetched(
                exchange.status, exchange.headers, run_to_end(exchange.read_all(_MAX_FETCHED_BYTES))
            )

    def target(self, path: str, *, from_root: bool = False) -> str:
        """What to request for a path under the base URL, or with `from_root`, beside its /v1."""
        url = self._url
        base = url.path.removesuffix("/v1") if from_root else url.path
        query = f"{'&' if '?' in path else '?'}{url.query}" if url.query else ""
        origin = f"http://{url.netloc}" if self.proxy and url.scheme == "http" else ""
        return f"{origin}{base}{path}{query}"

    def close_idle(self, seconds: float = _IDLE_SECONDS) -> None:
        """A router may forget a connection that has long been quiet, and a request on it would hang."""
        with contextlib.suppress(IndexError):
            while time.monotonic() - self._idle[0].idle_since >= seconds:
                self._idle.popleft().close()

    def take_idle(self) -> Any:
        """A connection that is still open, or None."""
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            if connection.is_connected:
                return connection
            connection.close()

    def keep_idle(self, connection: Any) -> None:
        connection.idle_since = time.monotonic()
        if len(self._idle) < _IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.close()

    @cached_property
    def pool(self) -> Any:
        request = requests.Request("GET", self._url.geturl()).prepare()
        return self.get_connection_with_tls_context(
            request, True, {"all": self.proxy} if self.proxy else None
        )

    @cached_property
    def fixed_headers(self) -> dict[str, str]:
        is_forwarded = self.proxy and self._url.scheme == "http"
        return {"host": self._url.netloc} | (self.pool.proxy_headers if is_forwarded else {})

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        """Left to requests, each new connection would read all the certificate authorities again."""
        host, options = super().build_connection_pool_key_attributes(request, verify, cert)
        if self._url.scheme == "https":
            bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
            options["ssl_context"] = _tls_context(bundle or DEFAULT_CA_BUNDLE_PATH)
        return host, options

    def connect(self, connection: Any) -> None:
        began, connection.timeout = time.monotonic(), _CONNECT_SECONDS
        if self.proxy and self._url.scheme == "https":
            self.pool._prepare_proxy(connection)
        else:
            connection.connect()
        self.round_trip = time.monotonic() - began


@cache
def _tls_context(bundle: str) -> ssl.SSLContext:
    context = urllib3.util.create_urllib3_context()
    context.load_verify_locations(*((None, bundle) if os.path.isdir(bundle) else (bundle, None)))
    return context


class _Response:
    """What httptools has parsed of one response. Interim responses, such as 103, are passed over."""

    def __init__(self) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append
        self.has_ended = self.is_reusable = False
        self.parser = httptools.HttpResponseParser(self)
        # Small servers end their lines with LF alone, which leaves no doubt about the framing.
        self.parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True)

    def on_message_begin(self) -> None:
        if self.status:
            raise ValueError("a second response")
        self.headers.clear()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        if (status := self.parser.get_status_code()) >= 200:
            self.status = status

    def on_message_complete(self) -> None:
        self.has_ended, self.is_reusable = bool(self.status), self.parser.should_keep_alive()

    def on_close(self) -> None:
        is_framed = (
            "content-length" in self.headers or "chunked" in self.headers.get("transfer-encoding", "").lower()
        )
        if not self.status or is_framed:
            raise ConnectionResetError
        self.has_ended, self.is_reusable = True, False


class HttpExchange:
    """One HTTP request and its response, on a pooled connection. Use it as a context manager.

    It belongs to the thread of `call`, and cancelling that call ends it at any stage. While it waits it
    yields None every few seconds, so that whoever holds the client can send a keep-alive.
    """

    _sock: Any

    def __init__(self, client: HttpClient, call: Call, timeout: float, *, reuse: bool = True) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self._client = client
        self._call = call
        self._reuse = reuse
        self._connection: Any = None
        self._response = _Response()
        self._inflater: Any = None
        self._sent_at = 0.0
        self._read_bytes = _READ_BYTES
        self.allow(timeout)

    def __enter__(self) -> "HttpExchange":
        return self

    def __exit__(self, *_: object) -> None:
        self._release()
        # The parser and its callbacks are a cycle, which would wait for the garbage collector.
        del self._response.parser

    def allow(self, seconds: float, *, each_read: bool = False) -> None:
        """Gives the server this long from now, or this long for each silence."""
        self._allowed, self._each_read = seconds, each_read
        # None while data flows and the socket's timeout is already right.
        self._deadline: float | None = clock.now() + seconds

    def send(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> Generator[None, None, None]:
        """Returns once the response's status and headers are known."""
        try:
            lines = "".join(
                [f"{name}: {value}\r\n" for name, value in {**self._client.fixed_headers, **headers}.items()]
            )
            length = f"content-length: {len(body)}\r\n" if body or method == "POST" else ""
            head = f"{method} {target} HTTP/1.1\r\n{lines}{length}\r\n".encode("latin-1")
            is_reused = self._open(reuse=self._reuse)
            try:
                yield from self._exchange_heads(head, body)
            except (ConnectionError, ssl.SSLEOFError):
                # A close that crossed our request on the wire shows within one round trip.
                # After that the server may have begun the work, and sending again could bill twice.
                has_crossed = time.monotonic() - self._sent_at < self._client.round_trip + _CROSSING_SECONDS
                if not (is_reused and has_crossed):
                    raise
                self._release()
                self._response = _Response()
                self._open(reuse=False)
                yield from self._exchange_heads(head, body)
        except _FAULTS as error:
            raise self._explain(error) from None
        self.status, self.headers = self._response.status, self._response.headers
        if self.status == 407:
            raise HttpFailure("proxy")
        if self.headers.get("content-encoding", "").lower() in ("gzip", "deflate"):
            self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)

    def read(self) -> bytes | None:
        """Whatever has arrived of the body; b"" at its end, and None if nothing came for a while."""
        response, pieces = self._response, self._response.pieces
        try:
            while pieces or not response.has_ended:
                if not pieces and self._receive() is None:
                    return None
                data = b"".join(pieces)
                pieces.clear()
                if self._inflater:
                    data = self._inflater.decompress(data, _MAX_INFLATED_BYTES)
                    if self._inflater.unconsumed_tail:
                        raise zlib.error
                if data:
                    return data
        except _FAULTS as error:
            raise self._explain(error) from None
        return b""

    def read_all(self, limit: int) -> Generator[None, None, bytes]:
        body = io.BytesIO()
        while (data := self.read()) != b"":
            if data is None:
                yield None
                continue
            body.write(data)
            if body.tell() > limit:
                raise UpstreamError("down", f"sent an answer of over {limit >> 20} MB")
        return body.getvalue()

    def read_error(self) -> bytes:
        """As much of an error's body as comes soon. Its status counts even if the rest is cut off."""
        self.allow(TICK_SECONDS)
        body = b""
        with contextlib.suppress(UpstreamError):
            while len(body) < _MAX_ERROR_BYTES and (data := self.read()):
                body += data
        return body

    def drain(self) -> None:
        """The end of the HTTP body may trail the last event; only after it can the connection be reused."""
        if not self._response.has_ended and self._response.parser.should_keep_alive():
            self.allow(_DRAIN_SECONDS)
            with contextlib.suppress(GatewayError):
                self.read()

    def _open(self, *, reuse: bool) -> bool:
        """Says whether the connection has been used before."""
        self._call.raise_if_cancelled()
        connection = self._client.take_idle() if reuse else None
        if not (is_reused := connection is not None):
            connection = self._client.pool._new_conn()
            try:
                self._client.connect(connection)
            except BaseException:
                connection.close()
                raise
        self._connection, self._sock = connection, connection.sock
        self._call.on_cancel(self._shut_down)
        return is_reused

    def _exchange_heads(self, head: bytes, body: bytes) -> Generator[None, None, None]:
        # A server that refuses a large upload may answer and hang up before it has read it all.
        is_whole = False
        with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
            is_whole = yield from self._upload([head + body] if len(body) < _WRITE_BYTES else [head, body])
        self._reuse &= is_whole
        self._sent_at, size = time.monotonic(), 0
        while not self._response.status:
            if (received := self._receive()) is None:
                yield None
            elif (size := size + received) > _MAX_HEAD_BYTES and not self._response.status:
                raise http.client.HTTPException

    def _upload(self, parts: list[bytes]) -> Generator[None, None, bool]:
        """False if the server refused before it had read everything."""
        for part in parts:
            rest = memoryview(part)
            while rest:
                self._start_wait()
                try:
                    rest = rest[self._sock.send(rest[:_WRITE_BYTES]) :]
                except TimeoutError:
                    yield None
                if rest and self._has_refused():
                    return False
        return True

    def _has_refused(self) -> bool:
        poller = select.poll()
        poller.register(self._sock, select.POLLIN | select.POLLOUT)
        if any(events & select.POLLIN for _, events in poller.poll(min(TICK_SECONDS, 1) * 1000)):
            # With TLS, what has come may be no more than a session ticket.
            self._sock.settimeout(0)
            with contextlib.suppress(BlockingIOError, ssl.SSLWantReadError):
                self._feed(self._sock.recv(_READ_BYTES))
        return self._response.status >= 300

    def _receive(self) -> int | None:
        """Parses one read and gives its size, or None if nothing came for a while."""
        if self._deadline is not None:
            self._start_wait()
        try:
            data = self._sock.recv(self._read_bytes)
        except (TimeoutError, BlockingIOError):
            self._deadline = self._deadline or clock.now() + self._allowed - TICK_SECONDS
            if self._client.is_dead and self._allowed > DEAD_SECONDS:
                self._deadline -= self._allowed - DEAD_SECONDS
                self._allowed = DEAD_SECONDS
            if clock.now() >= self._deadline:
                raise TimeoutError from None
            return None
        if self._call.cancelled:
            raise self._call.cancelled
        if self._each_read and self._deadline is not None:
            self._deadline = None
            self._time_each_read(min(self._allowed, TICK_SECONDS))
        self._feed(data)
        self._read_bytes = _TOKEN_BYTES if len(data) < _TOKEN_BYTES and self._each_read else _READ_BYTES
        return len(data)

    def _feed(self, data: bytes) -> None:
        response = self._response
        try:
            if data:
                response.parser.feed_data(data)
            else:
                response.on_close()
        except httptools.HttpParserError:
            # Stray bytes after a whole response spoil only the connection.
            if not response.has_ended:
                raise
            response.is_reusable = False

    def _start_wait(self) -> None:
        assert self._deadline is not None
        if (seconds := self._deadline - clock.now()) <= 0:
            raise TimeoutError
        if (seconds := min(seconds, TICK_SECONDS)) != self._sock.gettimeout():
            self._sock.settimeout(seconds)

    def _time_each_read(self, seconds: float) -> None:
        """Python's own timeout polls before each read, which would add a fifth to the cost of a token."""
        if type(self._sock) is socket.socket:
            self._sock.settimeout(None)
            timeval = struct.pack("ll", *divmod(int(seconds * 1e6) or 1, 1_000_000))
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
        else:
            self._sock.settimeout(seconds)

    def _shut_down(self) -> None:
        """Wakes a blocked reader at once, which closing would not. TLS state is left to that thread."""
        with contextlib.suppress(OSError):
            # TLS through a TLS proxy has one more wrapper.
            socket.socket.shutdown(getattr(self._sock, "socket", self._sock), socket.SHUT_RDWR)

    def _release(self) -> None:
        # First, so that a late cancel cannot reach the connection's next user.
        self._call.on_cancel(None)
        connection, self._connection, response = self._connection, None, self._response
        if (
            connection
            and self._reuse
            and response.has_ended
            and response.is_reusable
            and not self._call.cancelled
        ):
            self._client.keep_idle(connection)
        elif connection:
            connection.close()

    def _explain(self, error: Exception) -> GatewayError:
        if self._call.cancelled:
            return self._call.cancelled
        if self._connection is None:
            # This is no fault of the server's, which must not cool down for it.
            if getattr(error.__cause__ or error, "errno", None) in (errno.EMFILE, errno.ENFILE):
                message = "The gateway has run out of open files; try again shortly."
                return GatewayError(503, message, code="overloaded", retry_after=1)
            return HttpFailure(_why_no_connection(error, is_proxied=bool(self._client.proxy)))
        if isinstance(error, TimeoutError):
            return HttpFailure("timeout", self._allowed)
        return HttpFailure("closed" if isinstance(error, OSError) else "protocol")


def _why_no_connection(error: Exception, *, is_proxied: bool) -> Fault:
    if isinstance(error, ssl.SSLCertVerificationError):
        return "certificate"
    if isinstance(error, ssl.SSLError):
        return "tls"
    if isinstance(error, urllib3.exceptions.LocationValueError | requests.exceptions.InvalidURL):
        return "url"
    if is_proxied:
        return "proxy"
    return "dns" if isinstance(error, urllib3.exceptions.NameResolutionError) else "connect"
