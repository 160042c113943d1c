"""The queue, through a real gateway. An upstream holds each answer until the test lets it go."""

import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from jan_api import http_client
from jan_api.config.source import ConfigSource
from jan_api.gateway import delivery
from jan_api.routing import queue
from jan_api.web.app import create_app
from tests.access.redis_server import RedisServer
from tests.support.answers import Answer, chunk
from tests.support.gateway import HI
from tests.support.replies import CUT, STALL, error, sse
from tests.support.tables import table
from tests.support.waiting import wait_until

CROWDED = error(500, "Context size has been exceeded.")
MODELS = [f"m{number}" for number in range(40)]


class World:
    """Two local boxes with one slot for each model, and a hosted provider."""

    def __init__(self, start_upstream, start_gateway):
        self.a, self.b, self.hosted = (start_upstream(models=MODELS) for _ in range(3))
        self.config = self.a.provider("a", hosted=False, slots=1) + self.b.provider(
            "b", hosted=False, slots=1
        )
        self.config += self.a.provider(
            "brief", hosted=False, slots=1, models=["brief"], first_token_timeout=0.3
        )
        self.config += self.hosted.provider("hosted", hosted=True)
        for it in MODELS:
            self.config += table(f"groups.order-{it}", members=[f"a/{it}", f"hosted/{it}", f"b/{it}"])
            self.config += table(f"groups.spill-{it}", members=[f"a/{it}", f"hosted/{it}"], spill_after=0.2)
            self.config += table(f"groups.turns-{it}", members=[f"a/{it}", f"b/{it}"], strategy="round_robin")
        self.gateway = start_gateway(table("server", api_key="admin-key") + self.config)
        self.unused = iter(MODELS)

    def send(self, name, text="Hi", **fields):
        return self.pool.submit(
            self.gateway.chat, name, messages=[{"role": "user", "content": text}], **fields
        )

    def hold(self, upstream, name, **fields):
        """A call that keeps its slot until the event is set."""
        gate, before = threading.Event(), len(upstream.requests)
        self.gates.append(gate)
        upstream.queue(lambda request: gate.wait(30) and Answer("Held"))
        self.send(name, **fields)
        upstream.wait_for_request(before + 1)
        return gate

    def queue(self):
        return self.gateway.get("/status/data").json()["queue"]

    def wait_for_waiting(self, count):
        wait_until(lambda: sum(row["waiting"] for row in self.queue()) == count, f"{count} calls to wait")


@pytest.fixture(scope="module")
def _world(start_module_upstream, start_module_gateway):
    return World(start_module_upstream, start_module_gateway)


@pytest.fixture
def world(_world):
    for upstream in (_world.a, _world.b, _world.hosted):
        upstream.reset()
    _world.model, _world.gates = next(_world.unused), []
    with ThreadPoolExecutor(30) as _world.pool:
        yield _world
        for gate in _world.gates:
            gate.set()
    wait_until(lambda: not _world.queue(), "every slot to be free")


def texts(upstream):
    return [request.json["messages"][-1]["content"] for request in upstream.requests]


def member(reply):
    return reply.headers["x-jan-model"].partition("/")[0]


def test_a_call_waits_for_a_slot_and_is_seen_to(world):
    name = f"a/{world.model}"
    gate, second = world.hold(world.a, name), world.send(name)
    world.wait_for_waiting(1)
    assert world.queue() == [{"model": name, "slots": 1, "running": 1, "waiting": 1}]
    assert "jan_api_requests_queued 1.0" in world.gateway.get("/metrics").text
    assert len(world.a.requests) == 1
    assert f"Queued for {name}: 1 call, behind 1" in world.gateway.cli("status").stdout
    gate.set()
    line = re.compile(second.result().headers["x-request-id"] + r".* 200 .* queued=\d+ms ")
    wait_until(lambda: line.search(world.gateway.log), "the wait to be logged")
    assert f'jan_api_queue_wait_seconds_count{{model="{name}"}} 1.0' in world.gateway.get("/metrics").text


def test_a_free_slot_goes_to_the_key_that_has_had_least(world):
    name, key = f"a/{world.model}", world.gateway.cli("keys", "add", "person").stdout.split()[0]
    gate, calls = world.hold(world.a, name), [world.send(name, "batch") for _ in range(5)]
    world.wait_for_waiting(5)
    calls.append(world.send(name, "person", key=key))
    world.wait_for_waiting(6)
    gate.set()
    assert all(call.result().ok for call in calls)
    assert texts(world.a)[1:] == ["person", *["batch"] * 5]


def test_a_batch_that_fills_the_gateway_makes_room_for_another_key(start_upstream, start_gateway):
    upstream, gate = start_upstream(), threading.Event()
    upstream.queue(lambda request: gate.wait(30) and Answer("Held"))
    gateway = start_gateway(table("server", api_key="admin-key", max_requests=4) + upstream.provider(slots=1))
    key = gateway.cli("keys", "add", "person").stdout.split()[0]
    wait_until(lambda: gateway.get("/models", key=key).ok, "the new key")
    with ThreadPoolExecutor(5) as pool:
        batch = [pool.submit(gateway.chat) for _ in range(4)]
        wait_until(lambda: "requests_queued 3.0" in gateway.get("/metrics").text, "a full house")
        assert gateway.chat().status_code == 503
        person = pool.submit(gateway.chat, key=key)
        wait_until(lambda: any(call.done() for call in batch), "a call of the batch to make room")
        gate.set()
    assert person.result().ok
    assert sorted(call.result().status_code for call in batch) == [200, 200, 200, 503]


def test_a_busy_member_hands_over_to_its_local_twin_but_not_to_a_hosted_one(world):
    name = f"group/order-{world.model}"
    world.hold(world.a, name)
    gate, third = world.hold(world.b, name), world.send(name)
    world.wait_for_waiting(1)
    gate.set()
    assert (member(third.result()), world.hosted.requests) == ("b", [])


def test_after_spill_after_a_later_member_serves(world):
    name = f"group/spill-{world.model}"
    world.hold(world.a, name)
    assert member(world.send(name).result()) == "hosted"


def test_calls_that_wait_for_a_member_that_fails_go_on_to_the_next(world):
    name, gate = f"group/order-{world.model}", threading.Event()
    world.b.on("/chat/completions", error(503))
    world.a.on("/chat/completions", lambda _: gate.wait(30) and error(503))
    calls = [world.send(name) for _ in range(4)]
    world.a.wait_for_request()
    gate.set()
    assert [member(call.result()) for call in calls] == ["hosted"] * 4


def test_a_wait_ends_in_an_error_that_may_be_retried(world):
    world.hold(world.a, "brief/brief")
    reply = world.send("brief/brief", stream=True).result()
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "queue_timeout")
    assert (reply.headers["Retry-After"], reply.headers["x-should-retry"]) == ("5", "true")


def test_a_client_that_leaves_gives_up_its_place(world):
    name = f"a/{world.model}"
    gate = world.hold(world.a, name)
    with pytest.raises(requests.Timeout):
        world.gateway.post("/chat/completions", {"model": name, "messages": HI}, timeout=0.2)
    world.wait_for_waiting(0)
    gate.set()
    assert world.send(name, "last").result().ok
    assert texts(world.a) == ["Hi", "last"]


@pytest.mark.parametrize("fault", [error(400), error(401), CUT, sse([chunk({"content": "Hel"}), CUT])])
def test_no_failure_keeps_a_slot(world, fault):
    world.a.on("/chat/completions", fault)
    calls = [world.send(f"a/{world.model}", stream=True) for _ in range(3)]
    assert all('"error"' in call.result().text for call in calls)


def test_a_client_that_leaves_in_mid_stream_frees_its_slot(world):
    body = {"model": f"a/{world.model}", "messages": HI, "stream": True}
    world.a.queue(sse([chunk({"content": "Hel"}), STALL]))
    with world.gateway.post("/chat/completions", body, stream=True):
        second = world.send(body["model"])
        world.wait_for_waiting(1)
    assert second.result().ok


def test_slots_stay_counted_through_a_reload(world):
    name = f"a/{world.model}"
    gate = world.hold(world.a, name)
    world.gateway.write_config(
        table("server", api_key="admin-key") + world.config + table("aliases", new=name)
    )
    wait_until(lambda: world.gateway.get("/models/new").ok, "the reload")
    second = world.send("new")
    world.wait_for_waiting(1)
    gate.set()
    assert second.result().ok


def test_counting_tokens_takes_no_slot(world):
    name = f"a/{world.model}"
    world.hold(world.a, name)
    assert world.gateway.post("/messages/count_tokens", {"model": name, "messages": HI}).ok


def test_check_says_that_each_worker_counts_alone(world):
    assert "each worker counts them alone" in world.gateway.cli("check").stdout


def shots(question):
    return [*HI, {"role": "assistant", "content": "An example"}, {"role": "user", "content": question}]


def test_a_few_shot_batch_is_spread_and_a_conversation_is_not(world):
    name = f"group/turns-{world.model}"
    batch = [member(world.gateway.chat(name, messages=shots(str(number)))) for number in range(6)]
    assert batch == ["a", "b"] * 3
    messages, turns = shots("1"), []
    for _ in range(3):
        messages = [*messages, {"role": "assistant", "content": "An answer"}, *HI]
        turns.append(member(world.gateway.chat(name, messages=messages)))
    assert turns == ["b"] * 3


def test_a_call_that_others_crowded_out_is_sent_again_and_is_never_called_too_long(world):
    name = f"group/spill-{world.model}"
    world.a.queue(CROWDED)
    assert member(world.send(name).result()) == "a"
    world.a.queue(CROWDED, CROWDED)
    reply = world.send(f"a/{world.model}").result()
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "overloaded")


def test_a_stream_is_kept_alive_in_the_queue_and_can_still_fail_over(upstream, tmp_path, monkeypatch):
    for module in (http_client, delivery, queue):
        monkeypatch.setattr(module, "TICK_SECONDS", 0.02)
    monkeypatch.setattr(delivery, "HOLD_SECONDS", 0.1)
    monkeypatch.delenv("SERVER_SOFTWARE", raising=False)
    config = table("server", data_dir=tmp_path, jan_data_dir=tmp_path) + upstream.provider(slots=1)
    (tmp_path / "config.toml").write_text(config + table("groups.g", members=["up/first", "up/second"]))
    app = create_app(ConfigSource(tmp_path / "config.toml"))
    upstream.queue(sse([chunk({"content": "Hel"}), STALL]), error(503))
    body = {"model": "group/g", "messages": HI, "stream": True}
    first = app.test_client().post("/chat/completions", json=body)
    with app.test_client().post("/chat/completions", json=body) as reply:
        assert (reply.status_code, reply.headers.get("x-jan-model")) == (200, None)
        pieces = iter(reply.response)
        assert all(b"keep-alive" in piece for piece in itertools.islice(pieces, 3))
        first.close()
        assert b"".join(pieces).endswith(b"[DONE]\n\n")
    assert [request.json["model"] for request in upstream.requests] == ["first", "first", "second"]
    app.extensions["jan_api"].close()


@pytest.mark.real
def test_gateways_that_share_redis_share_the_slots(upstream, start_gateway, tmp_path):
    running, most = [], []

    def answer(request):
        running.append(request)
        most.append(len(running))
        threading.Event().wait(0.03)
        running.remove(request)
        return Answer("Hello")

    upstream.on("/chat/completions", answer)
    redis = RedisServer(tmp_path)
    try:
        config = table("server", redis_url=redis.url) + upstream.provider(hosted=False, slots=2)
        gateways = [start_gateway(config), start_gateway(config, args=["--workers", "2"])]
        with ThreadPoolExecutor(16) as pool:
            assert all(pool.map(lambda number: gateways[number % 2].chat().ok, range(80)))
        assert max(most) == 2
        redis.kill()
        assert gateways[0].chat().ok
    finally:
        redis.kill()
