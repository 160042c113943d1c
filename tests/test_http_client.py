import contextlib
import errno
import gzip
import json
import socket
import ssl
import threading
import time

import pytest

from jan_api import http_client
from jan_api.call import Call
from jan_api.errors import GatewayError, UpstreamError
from jan_api.http_client import HttpClient, HttpExchange
from tests.support.answers import Answer
from tests.support.certificates import make_certificate
from tests.support.replies import CUT, RESET, STALL, Reply, raw, sse


def fetch(client, call=None, timeout=10, body=b"{}"):
    """The status, the body, and how many ticks passed."""
    with HttpExchange(client, call or Call("POST", ""), timeout) as exchange:
        ticks = len(list(exchange.send("POST", client.target("/chat/completions"), {}, body)))
        pieces = list(iter(exchange.read, b""))
    return exchange.status, b"".join(filter(None, pieces)), ticks + pieces.count(None)


@pytest.fixture
def client(upstream):
    client = HttpClient(upstream.url)
    yield client
    client.close_idle(0)


@pytest.mark.parametrize("framing", ["chunked", "close"])
def test_each_piece_is_delivered_while_the_upstream_still_holds_the_rest(upstream, client, framing):
    go_on = threading.Event()
    upstream.queue(sse([b"first", go_on, b"second"], framing=framing))
    with HttpExchange(client, Call("POST", ""), 10) as exchange:
        list(exchange.send("POST", client.target("/chat/completions"), {}, b"{}"))
        assert exchange.read() == b"first"
        go_on.set()
        assert list(iter(exchange.read, b"")) == [b"second"]


def test_a_connection_is_reused_and_keeps_no_cookie(upstream, client):
    upstream.queue(raw("one", headers={"Set-Cookie": "session=1"}), sse([b"two"]), raw("three"))
    assert [fetch(client)[1] for _ in range(3)] == [b"one", b"two", b"three"]
    assert len({request.client_port for request in upstream.requests}) == 1
    assert "Cookie" not in upstream.last.headers


def test_a_reused_connection_that_was_just_closed_gets_one_more_try(upstream, client):
    upstream.queue(raw("warm"), CUT, raw("retried"))
    assert [fetch(client)[1] for _ in range(2)] == [b"warm", b"retried"]


def test_a_reused_connection_that_closes_after_some_work_gets_none(upstream, client):
    upstream.queue(raw("warm"), lambda _: time.sleep(0.5) or CUT)
    fetch(client)
    with pytest.raises(UpstreamError, match="closed the connection"):
        fetch(client)
    assert len(upstream.requests) == 2


def test_a_fresh_connection_that_is_closed_gets_none(upstream, client):
    upstream.queue(CUT)
    with pytest.raises(UpstreamError, match="closed the connection"):
        fetch(client)
    assert len(upstream.requests) == 1


def test_a_redirect_is_not_followed(upstream, start_upstream, client):
    elsewhere = start_upstream()
    upstream.queue(raw("", 307, headers={"Location": f"{elsewhere.url}/chat/completions"}))
    assert fetch(client)[0] == 307
    assert not elsewhere.requests


def test_a_compressed_answer_is_inflated(upstream, client):
    upstream.queue(raw(gzip.compress(b"plain"), headers={"Content-Encoding": "gzip"}))
    assert fetch(client)[1] == b"plain"


@pytest.mark.parametrize(
    "reply",
    [
        sse([b"some", CUT]),
        sse([b"some", RESET]),
        Reply([b"some", CUT], 200, {"Content-Length": "99"}, "length"),
    ],
)
def test_a_cut_body_is_an_error(upstream, client, reply):
    upstream.queue(reply)
    with pytest.raises(UpstreamError, match="closed the connection"):
        fetch(client)


@pytest.mark.parametrize("reply", [STALL, sse([STALL])])
def test_silence_gives_ticks_and_then_a_timeout(upstream, client, reply, monkeypatch):
    monkeypatch.setattr(http_client, "TICK_SECONDS", 0.02)
    upstream.queue(sse([0.2, b"late"], delay=0.2), reply)
    _, body, ticks = fetch(client)
    assert body == b"late"
    assert ticks >= 2
    with pytest.raises(UpstreamError, match=r"timed out after 0\.1 s"):
        fetch(client, timeout=0.1)


@pytest.mark.parametrize("reply", [STALL, sse([b"some", STALL]), sse([b"some", STALL], framing="close")])
def test_cancelling_wakes_the_reader_and_hangs_up(upstream, client, reply):
    upstream.queue(reply)
    call, cause = Call("POST", ""), GatewayError(499, "left")
    threading.Thread(target=lambda: (upstream.wait_for_request(), call.cancel(cause))).start()
    with pytest.raises(GatewayError) as raised:
        fetch(client, call, timeout=60)
    assert raised.value is cause
    assert upstream.last.left.wait(5)


def test_a_late_cancel_cannot_reach_the_connections_next_user(upstream, client):
    upstream.queue(raw("one"), raw("two"))
    first = Call("POST", "")
    fetch(client, first)
    first.cancel(GatewayError(499, "left"))
    assert fetch(client)[1] == b"two"
    assert len({request.client_port for request in upstream.requests}) == 1


def test_a_proxy_is_used_for_a_remote_host_but_not_for_a_local_one(upstream, start_upstream, monkeypatch):
    proxy = start_upstream()
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://user:pass@127.0.0.1:{proxy.port}")
    for url in ("http://models.invalid/v1", upstream.url):
        client = HttpClient(url)
        fetch(client)
        client.close_idle(0)
    assert [request.path for request in proxy.requests] == ["http://models.invalid/v1/chat/completions"]
    assert proxy.last.headers["Proxy-Authorization"] == "Basic dXNlcjpwYXNz"
    assert len(upstream.requests) == 1


@pytest.mark.parametrize(
    "host", ["192.168.1.5", "100.101.2.3", "studio.local", "host.docker.internal", "gpu"]
)
def test_a_nearby_host_is_never_addressed_through_a_proxy(host, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    assert HttpClient(f"http://{host}/v1").target("/models") == "/v1/models"
    assert HttpClient("http://far.invalid/v1").target("/models") == "http://far.invalid/v1/models"


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """A server's TLS context, and its certificate."""
    certificate, key = make_certificate(tmp_path_factory.mktemp("tls"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context, certificate


@pytest.fixture
def tls_upstream(upstream, tls):
    """The scripted upstream behind TLS: its URL, and its certificate."""
    context, certificate = tls
    accept = upstream._server.get_request

    def accept_with_tls():
        connection, address = accept()
        return context.wrap_socket(connection, server_side=True), address

    upstream._server.get_request = accept_with_tls
    return upstream.url.replace("http:", "https:"), certificate


def test_tls_is_verified(tls_upstream):
    with pytest.raises(UpstreamError, match="certificate that is not trusted"):
        fetch(HttpClient(tls_upstream[0]))


def test_over_tls_answers_stream_tick_and_reuse_the_connection(upstream, tls_upstream, monkeypatch):
    url, certificate = tls_upstream
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    monkeypatch.setattr(http_client, "TICK_SECONDS", 0.02)
    large = b"x" * 300_000
    upstream.queue(sse([b"a", 0.1, large], delay=0.2), Answer("again"))
    client = HttpClient(url)
    _, body, ticks = fetch(client)
    assert body == b"a" + large
    assert ticks >= 2
    assert json.loads(fetch(client)[1])["choices"][0]["message"]["content"] == "again"
    assert len({request.client_port for request in upstream.requests}) == 1
    client.close_idle(0)


@contextlib.contextmanager
def serving(play, scheme="http"):
    """A client of a server that hands its one connection to `play`."""
    done = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as server:

        def serve():
            with contextlib.suppress(OSError), server.accept()[0] as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                kept = play(connection)
                done.wait(30)
                del kept

        threading.Thread(target=serve, daemon=True).start()
        client = HttpClient(f"{scheme}://127.0.0.1:{server.getsockname()[1]}")
        try:
            yield client
        finally:
            done.set()
            client.close_idle(0)


def answering(*pieces):
    def play(connection):
        connection.recv(4096)
        for piece in pieces:
            connection.sendall(piece)
            time.sleep(0.001)

    return play


OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize(
    "wire",
    [
        b"SSH-2.0-OpenSSH\r\n\r\n",
        OK + b"Content-Length: 2\r\nContent-Length: 3\r\n\r\nok",
        OK + b"Content-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\nok",
        CHUNKED + b"2\r\nokXX0\r\n\r\n",
        CHUNKED + b"zz\r\n",
        CHUNKED + b"-5\r\n",
        CHUNKED + b"1" * 5000,
        OK + b"X: " + b"x" * 400_000,
    ],
    ids=range(8),
)
def test_what_is_not_http_is_an_error(wire):
    with serving(answering(wire)) as client, pytest.raises(UpstreamError, match="not valid HTTP"):
        fetch(client)


@pytest.mark.parametrize(
    "wire",
    [
        b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK + b"Content-Length: 2\r\n\r\nok",
        b"HTTP/1.0 200\r\ncontent-length:2\r\n\r\nok and more",
        b"HTTP/1.1 200 OK\nContent-Length: 2\n\nok",
        CHUNKED + b"1;name=value\r\no\r\n1\r\nk\r\n0\r\nExpires: never\r\n\r\n",
    ],
    ids=range(4),
)
def test_a_response_reads_the_same_wherever_it_is_split(wire):
    for cut in range(len(wire)):
        with serving(answering(wire[:cut], wire[cut:])) as client:
            assert fetch(client)[:2] == (200, b"ok")


def test_data_is_handed_over_before_its_chunk_ends():
    play = answering(CHUNKED + b"ff\r\ndata: 1\n\n")
    with serving(play) as client, HttpExchange(client, Call("POST", ""), 10) as exchange:
        list(exchange.send("POST", "/", {}, b"{}"))
        assert exchange.read() == b"data: 1\n\n"


def test_tls_records_may_be_split_at_any_byte_and_across_ticks(tls, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tls[1]))
    monkeypatch.setattr(http_client, "TICK_SECONDS", 0.002)

    def play(connection):
        incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        session = tls[0].wrap_bio(incoming, outgoing, server_side=True)
        while True:
            incoming.write(connection.recv(65_536))
            with contextlib.suppress(ssl.SSLWantReadError):
                if session.read():
                    break
            connection.sendall(outgoing.read())
        connection.sendall(outgoing.read())
        session.write(OK + b"Content-Length: 2\r\n\r\nok")
        for byte in outgoing.read():
            connection.sendall(bytes([byte]))
            time.sleep(0.004)

    with serving(play, "https") as client:
        assert fetch(client)[:2] == (200, b"ok")


def test_tls_goes_through_a_proxys_tunnel_and_a_refusal_names_the_proxy(tls, monkeypatch):
    asked = []

    def tunnel(connection):
        asked.append(connection.recv(4096))
        connection.sendall(OK + b"\r\n")
        inner = tls[0].wrap_socket(connection, server_side=True)
        answering(OK + b"Content-Length: 2\r\n\r\nok")(inner)
        inner.close()

    def through(play):
        with serving(play) as proxy:
            monkeypatch.setenv("https_proxy", f"http://user:pass@{proxy.fixed_headers['host']}")
            return fetch(HttpClient("https://models.invalid/v1"))[:2]

    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tls[1]))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert through(tunnel) == (200, b"ok")
    assert asked[0].startswith(b"CONNECT models.invalid:443 ")
    assert b"Basic dXNlcjpwYXNz" in asked[0]
    with pytest.raises(UpstreamError, match="through the proxy"):
        through(answering(b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n"))


def test_a_proxy_that_refuses_a_plain_request_is_named_as_the_cause(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with serving(answering(b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n")) as proxy:
        monkeypatch.setenv("http_proxy", f"http://{proxy.fixed_headers['host']}")
        with pytest.raises(UpstreamError, match="through the proxy"):
            fetch(HttpClient("http://models.invalid/v1"))


def test_a_want_of_files_is_not_blamed_on_the_server(monkeypatch):
    def no_socket(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr("urllib3.util.connection.create_connection", no_socket)
    with serving(lambda _: None) as client, pytest.raises(GatewayError, match="open files") as failure:
        fetch(client)
    assert failure.value.status == 503


def test_an_upload_that_nobody_reads_gives_ticks_and_can_be_cancelled(monkeypatch):
    monkeypatch.setattr(http_client, "TICK_SECONDS", 0.02)
    call = Call("POST", "")
    with serving(lambda _: None) as client, HttpExchange(client, call, 60) as exchange:
        sending = exchange.send("POST", "/", {}, b"x" * 30_000_000)
        assert [next(sending) for _ in range(3)] == [None] * 3
        call.cancel(GatewayError(499, "left"))
        with pytest.raises(GatewayError, match="left"):
            list(sending)


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("hangs_up", [True, False])
def test_an_answer_that_comes_before_the_upload_is_read_is_heard(tls, monkeypatch, scheme, hangs_up):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tls[1]))

    def play(connection):
        if scheme == "https":
            connection = tls[0].wrap_socket(connection, server_side=True)
        answering(b"HTTP/1.1 413 Too large\r\nContent-Length: 2\r\n\r\nno")(connection)
        return connection.close() if hangs_up else connection

    with serving(play, scheme) as client:
        assert fetch(client, body=b"x" * 30_000_000)[:2] == (413, b"no")


def test_an_upload_goes_on_after_an_early_200():
    def play(connection):
        connection.sendall(CHUNKED)
        while not connection.recv(2**20).endswith(b"!"):
            pass
        connection.sendall(b"2\r\nok\r\n0\r\n\r\n")

    with serving(play) as client:
        assert fetch(client, body=b"x" * 30_000_000 + b"!")[:2] == (200, b"ok")


def test_an_error_whose_body_is_cut_off_keeps_its_status(upstream, client):
    upstream.queue(Reply([b"Too la", RESET], 413))
    with HttpExchange(client, Call("POST", ""), 10) as exchange:
        list(exchange.send("POST", client.target("/chat/completions"), {}, b"{}"))
        assert (exchange.status, b"Too la".startswith(exchange.read_error())) == (413, True)
