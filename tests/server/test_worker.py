import contextlib
import http.client
import itertools
import json
import re
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from jan_api.server import thread_pool
from tests.support.answers import Answer, chunk
from tests.support.gateway import HI
from tests.support.home import JAN_API
from tests.support.replies import json_reply, sse
from tests.support.waiting import wait_until


@pytest.mark.parametrize(
    "options",
    [["-c", "conf/gunicorn.conf.py"], ["--threads", "16", "--no-control-socket"]],
    ids=["ours", "plain"],
)
def test_wsgi_app_serves_under_gunicorn(upstream, start_gateway, options):
    gateway = start_gateway(upstream.provider(), gunicorn=options)
    assert gateway.chat().json()["choices"][0]["message"]["content"] == "Hello from the upstream."
    assert gateway.chat(stream=True).text.endswith("[DONE]\n\n")
    assert not list(gateway.home.path.rglob("*.ctl"))


def test_a_bad_config_ends_gunicorn_before_it_listens(start_gateway):
    gateway = start_gateway("[server]\nprot = 1", gunicorn=["-c", "conf/gunicorn.conf.py"], wait=False)
    assert gateway.process.wait(30) == 2
    assert "server.prot: unknown key" in gateway.log


def test_past_the_limit_calls_get_503_and_health_still_answers(upstream, start_gateway):
    gateway, go_on = start_gateway("[server]\nmax_requests = 3\n" + upstream.provider()), threading.Event()
    upstream.queue(*[json_reply(Answer("held").chat(), delay=go_on)] * 3)
    with ThreadPoolExecutor(3) as pool:
        held = [pool.submit(gateway.chat) for _ in range(3)]
        upstream.wait_for_request(3)
        refused = gateway.chat()
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert gateway.get("/health").ok
        assert gateway.get("/ready").ok
        go_on.set()
        assert all(call.result().ok for call in held)
    assert gateway.chat().ok


def test_lingering_clients_do_not_stall_the_accept_loop(upstream, start_gateway):
    gateway = start_gateway(upstream.provider())
    with contextlib.ExitStack() as clients:
        for _ in range(30):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", gateway.port), timeout=1.9))
            client.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
            assert client.recv(12) == b"HTTP/1.1 200"


@pytest.mark.real
def test_clients_that_stall_are_shed_and_free_the_upstream(upstream, start_gateway):
    gateway = start_gateway("[server]\nmax_requests = 1\n" + upstream.provider())
    upstream.queue(sse(itertools.repeat(chunk("x" * 10_000))))
    body = json.dumps({"model": "model", "messages": HI, "stream": True})
    whole = f"POST /chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    with contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(socket.create_connection(("127.0.0.1", gateway.port), 20)) for _ in range(3)
        ]
        for client, text in zip(clients, (whole[:20], whole[:-5], whole), strict=True):
            client.sendall(text.encode())
        assert upstream.wait_for_request().left.wait(20)
        assert clients[0].recv(100) == b""
        assert clients[1].recv(12) == b"HTTP/1.1 400"
    assert gateway.chat().ok


def test_the_limit_on_open_files_is_raised_to_match(upstream, start_gateway):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    gateway = start_gateway(
        upstream.provider(), program=["sh", "-c", 'ulimit -Sn 64; exec "$@"', "sh", *JAN_API]
    )
    with contextlib.ExitStack() as stack:
        for _ in range(min(150, hard // 4)):
            stack.enter_context(socket.create_connection(("127.0.0.1", gateway.port)))
        assert gateway.chat().ok


def test_a_worker_does_not_outlive_a_killed_master(upstream, start_gateway):
    gateway = start_gateway(upstream.provider())
    [worker] = psutil.Process(gateway.pid).children()
    gateway.process.kill()
    wait_until(
        lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, "the worker to quit"
    )
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", gateway.port))


def test_the_pool_stays_within_its_limit_runs_every_job_and_shrinks_again(monkeypatch):
    monkeypatch.setattr(thread_pool, "_IDLE_SECONDS", 0.05)
    pool, go_on, threads = thread_pool.ElasticThreadPool(4), threading.Event(), []
    for _ in range(50):
        pool.run(lambda: (go_on.wait(), threads.append(threading.current_thread())))
    go_on.set()
    wait_until(lambda: len(threads) == 50, "all jobs to run")
    assert len(set(threads)) <= 4
    wait_until(lambda: not any(thread.is_alive() for thread in threads), "idle threads to end")


def test_a_response_without_a_body_is_sent_at_once_and_keeps_its_connection(upstream, start_gateway):
    connection = http.client.HTTPConnection("127.0.0.1", start_gateway(upstream.provider()).port, timeout=5)
    for method in ("HEAD", "OPTIONS", "GET"):
        connection.request(method, "/health")
        reply = connection.getresponse()
        assert (reply.status, bool(reply.read()), reply.will_close) == (200, method == "GET", False)
    connection.close()


def test_requests_that_come_in_one_packet_are_all_answered(upstream, start_gateway):
    """The first body is read, the second is not, and the third request asks for the end."""
    gateway = start_gateway(upstream.provider())
    head = b"%b HTTP/1.1\r\nHost: localhost\r\n%b\r\n\r\n"
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=5) as client:
        client.sendall(
            head % (b"POST /chat/completions", b"Content-Length: 2")
            + b"{}"
            + head % (b"GET /health", b"Content-Length: 2")
            + b"{}"
            + head % (b"GET /health", b"Connection: close")
        )
        assert re.findall(rb"HTTP/1.1 (\d+)", client.makefile("rb").read()) == [b"400", b"200", b"200"]
