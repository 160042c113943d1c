"""A local engine that is alive is waited for, and a dead one is not."""

import pytest

from jan_api import http_client
from jan_api.call import Call
from jan_api.config.schema import Provider
from jan_api.http_client import HttpExchange, HttpFailure
from jan_api.upstream import discovery
from jan_api.upstream.provider import Upstream
from tests.support.answers import Answer
from tests.support.gateway import HI
from tests.support.replies import STALL, error, sse

STREAM = {"messages": HI, "stream": True}


@pytest.mark.parametrize(
    ("settings", "is_engine", "seconds"),
    [({}, True, 1800), ({"hosted": False}, False, 1800), ({}, False, 120), ({"idle_timeout": 30}, True, 30)],
)
def test_an_engine_may_be_silent_for_long_unless_the_config_says_otherwise(settings, is_engine, seconds):
    box = Upstream("box", Provider(base_url="http://127.0.0.1:1/v1", **settings))
    assert box.idle_timeout(is_engine=is_engine) == seconds


def test_the_wait_ends_once_probes_go_unanswered(upstream, monkeypatch):
    monkeypatch.setattr(discovery, "_PRIVATE_SECONDS", (0, 0.2))
    monkeypatch.setattr(http_client, "TICK_SECONDS", 0.01)
    for module in (discovery, http_client):
        monkeypatch.setattr(module, "DEAD_SECONDS", 0.1)
    box = Upstream("box", Provider(base_url=upstream.url, kind="lmstudio"))
    probes = discovery.Discovery(box, lambda: None)
    probes.refresh(0)
    probes.wait()
    upstream.queue(sse([b"first", STALL]))

    def wait(ticks):
        for _ in range(ticks):
            probes.poll(is_suspect=False)
            exchange.read()

    with HttpExchange(box.client, Call("POST", ""), 1800) as exchange:
        list(exchange.send("POST", "/v1/chat/completions", {}, b"{}"))
        exchange.allow(1800, each_read=True)
        upstream.on("/models", error(503))
        wait(30)
        upstream.on("/models", STALL)
        with pytest.raises(HttpFailure, match="timed out"):
            wait(1000)


@pytest.mark.real
def test_two_minutes_of_silence_within_an_answer_are_waited_out(start_upstream, start_gateway):
    alive, dead = start_upstream(), start_upstream()
    gateway = start_gateway(alive.provider("alive", kind="lmstudio") + dead.provider("dead", kind="lmstudio"))
    *start, finish, done = Answer("It takes a while.").chat_chunks(usage=False)
    alive.queue(sse([*start, 125, finish, done]))
    dead.queue(sse([*start, STALL]))
    waiting = gateway.post("/chat/completions", {"model": "alive/model", **STREAM}, stream=True, timeout=200)
    cut = gateway.post("/chat/completions", {"model": "dead/model", **STREAM}, stream=True, timeout=200)
    dead.on("/models", STALL)
    assert "timed out after 60 s" in cut.text
    assert waiting.text.endswith("data: [DONE]\n\n")
