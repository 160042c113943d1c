"""Budgets of keys and providers, through the real gateway."""

import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.access.clients import BODIES, add_key, ask, message
from tests.money.stage import budget_of, config, new_key, trace_of
from tests.support.answers import Answer, Use, chunk
from tests.support.gateway import HI
from tests.support.replies import STALL, error, raw, sse
from tests.support.tables import table
from tests.support.waiting import wait_until

# At the price of `paid`, this is $0.015003.
DEAR = Answer("One two", input_tokens=1, output_tokens=1000)
LOOP = {"model": "paid", "messages": HI, "max_tokens": 1000}
each_store = pytest.mark.parametrize("store", ["memory", pytest.param("redis", marks=pytest.mark.real)])


@pytest.fixture(scope="module")
def _stage(start_module_gateway, start_module_upstream, start_module_mcp):
    cloud, box = start_module_upstream("both"), start_module_upstream()
    tools = table("tools.servers.test", **start_module_mcp().settings)
    return start_module_gateway(config(cloud, box) + tools), cloud, box


@pytest.fixture
def stage(_stage):
    for upstream in _stage[1:]:
        upstream.reset()
    return _stage


def redis_line(request):
    return f'redis_url = "{request.getfixturevalue("redis_server").url}"\n'


def calls_with_a_member(gateway):
    return sum(bool(it["attempt_list"]) for it in gateway.get("/status/data").json()["live"])


def test_past_its_budget_a_key_gets_insufficient_quota_and_free_models_still_serve(stage):
    gateway, cloud, _ = stage
    key = new_key(gateway, "--budget", "0.02", "--per", "day")
    cloud.queue(DEAR, DEAR)
    assert [gateway.chat("group/paid-first", key=key).headers["x-jan-model"] for _ in range(3)] == [
        *["cloud/paid"] * 2,
        "box/free",
    ]
    with pytest.raises(openai.RateLimitError, match=r"budget of \$0.02 for today") as refusal:
        gateway.openai(key, max_retries=2).responses.create(model="paid", input="Hi", stream=True)
    assert (refusal.value.code, refusal.value.response.headers["x-should-retry"]) == (
        "insufficient_quota",
        "false",
    )
    with pytest.raises(anthropic.RateLimitError):
        gateway.anthropic(key).messages.create(model="claude", messages=HI, max_tokens=8)
    for route, body in {"/embeddings": {"input": "Hi"}, "/fim/completions": {"prompt": "Hi"}}.items():
        assert gateway.post(route, {"model": "paid", **body}, key=key).status_code == 429
    assert len(cloud.requests) == 2
    assert all(ask(gateway, route, "free", key=key).ok for route in BODIES)
    assert gateway.chat("paid").ok
    budget = budget_of(gateway, key)
    assert (budget["per"], budget["limit_usd"], budget["spent_usd"], budget["left_usd"]) == (
        "day",
        0.02,
        0.030006,
        0,
    )


def test_a_free_hosted_model_still_serves_unless_the_request_names_a_fallback(stage):
    gateway = stage[0]
    key = new_key(gateway, "--budget", "0")
    assert gateway.chat("gratis", key=key).ok
    assert gateway.chat("gratis", key=key, models=["paid"]).status_code == 429


def test_a_trace_says_why_a_member_was_passed_over(stage):
    gateway = stage[0]
    reply = gateway.chat("group/paid-first", key=new_key(gateway, "--budget", "0"))
    passed, served = trace_of(gateway, reply)["call"]["attempt_list"]
    assert (passed["dialect"], served["member"]) == ("", "box/free")
    assert passed["failure"].startswith("passed over") and "budget" in passed["failure"]


def test_the_failure_of_a_free_member_is_not_hidden_by_a_spent_budget(start_gateway, stage):
    _, cloud, box = stage
    gateway = start_gateway(config(cloud, box, budget=0))
    box.queue(
        error(400, "This model's maximum context length is 8 tokens. However, you requested 99 tokens.")
    )
    assert gateway.chat("group/free-first").json()["error"]["code"] == "context_length_exceeded"
    box.on("/chat/completions", error(500))
    reply = gateway.chat("group/free-first")
    assert (reply.status_code, reply.json()["error"]["code"]) == (429, "insufficient_quota")
    assert "The provider `cloud`" in message(reply) and "box/free" in message(reply)
    assert "x-should-retry" not in reply.headers
    assert not cloud.requests


def test_a_budget_refuses_an_unknown_price_and_says_how_to_set_one(stage):
    gateway, cloud, _ = stage
    reply = gateway.chat("unpriced", key=new_key(gateway, "--budget", "5"))
    assert (reply.status_code, cloud.requests) == (403, [])
    assert '[models."cloud/unpriced"]' in message(reply) and "price = {" in message(reply)


@pytest.mark.parametrize("model", ["paid", "unpriced", "free"])
def test_sound_and_images_are_no_way_around_a_budget(stage, model):
    gateway, cloud, box = stage
    key = new_key(gateway, "--budget", "5")
    box.queue(*[raw(b"RIFF", content_type="audio/wav")] * 3)
    replies = [
        gateway.post("/audio/speech", {"model": model, "input": "Hello"}, key=key),
        gateway.post("/images/generations", {"model": model, "prompt": "A lighthouse"}, key=key),
        gateway.post(
            "/audio/transcriptions", data={"model": model}, files={"file": ("a.wav", b"RIFF")}, key=key
        ),
    ]
    assert [reply.status_code for reply in replies] == [200 if model == "free" else 403] * 3
    assert not cloud.requests


@pytest.mark.parametrize("route", ["/chat/completions", "/fim/completions"])
def test_hanging_up_does_not_make_a_stream_free(stage, route):
    gateway, cloud, _ = stage
    key = new_key(gateway, "--budget", "0.001")
    cloud.queue(sse([*[chunk("word ")] * 200, chunk("END"), STALL]))
    body = {"model": "paid", "stream": True} | ({"prompt": "Hi"} if "fim" in route else {"messages": HI})
    with gateway.post(route, body, key=key, stream=True) as reply:
        assert any(b"END" in line for line in reply.iter_lines(None))
    wait_until(lambda: budget_of(gateway, key)["left_usd"] == 0, "the call to be paid for")


def test_what_a_failed_call_set_aside_comes_back(stage):
    gateway, cloud, _ = stage
    key = new_key(gateway, "--budget", "0.001")
    cloud.queue(error(400))
    assert [gateway.chat("paid", key=key).status_code for _ in range(2)] == [400, 200]


def test_each_turn_of_a_tool_loop_is_held_to_the_budget(stage):
    gateway, cloud, _ = stage
    key = new_key(gateway, "--budget", "0.02", "--tools")
    cloud.on("/chat/completions", Answer(calls=[Use("add", {"a": 2, "b": 3})], output_tokens=1000))
    reply = gateway.post("/orchestrations", LOOP, key=key)
    assert (reply.status_code, reply.json()["error"]["code"], len(cloud.requests)) == (
        429,
        "insufficient_quota",
        2,
    )


def test_a_turn_waits_for_what_another_call_has_set_aside(stage):
    gateway, cloud, _ = stage
    key, gate = new_key(gateway, "--budget", "0.01", "--tools"), threading.Event()
    cloud.queue(sse([gate, *Answer("Hi").chat_chunks()]))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(gateway.chat, "paid", key=key, stream=True)
        cloud.wait_for_request()
        loop = pool.submit(gateway.post, "/orchestrations", LOOP, key=key)
        wait_until(lambda: calls_with_a_member(gateway) == 2)
        assert len(cloud.requests) == 1
        gate.set()
    assert first.result().ok and loop.result().ok


def test_parallel_subagents_wait_for_room_while_most_of_the_budget_is_left(stage):
    gateway, cloud, _ = stage
    key, gate = new_key(gateway, "--budget", "1"), threading.Event()
    cloud.on("/messages", sse([gate, *Answer("Hi").message_events()]))
    body = {"model": "claude", "messages": HI, "max_tokens": 32_000, "stream": True}
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(gateway.post, "/messages", body, key=key) for _ in range(8)]
        wait_until(lambda: calls_with_a_member(gateway) == 8 and len(cloud.requests) == 3)
        # With a free member next, there is no need to wait.
        assert gateway.chat("group/paid-first", key=key).headers["x-jan-model"] == "box/free"
        gate.set()
    assert [call.result().status_code for call in calls] == [200] * 8


@pytest.mark.real
def test_a_wait_for_room_ends_in_a_refusal_that_invites_a_retry(stage):
    gateway, cloud, _ = stage
    key = new_key(gateway, "--budget", "0.01")
    cloud.queue(sse([chunk("Hi"), STALL]))
    with gateway.post("/chat/completions", LOOP | {"stream": True}, key=key, stream=True):
        reply = gateway.chat("paid", key=key)
    assert (reply.status_code, reply.headers["retry-after"], len(cloud.requests)) == (429, "1", 1)


def test_a_budget_that_is_set_or_raised_later_counts_what_was_spent_before(stage):
    gateway, cloud, _ = stage
    key = add_key(gateway, "late")
    cloud.queue(DEAR)
    trace_of(gateway, gateway.chat("paid", key=key))
    assert budget_of(gateway, key) is None
    for limit, status in ((0.01, 429), (1, 200)):
        gateway.cli("keys", "edit", "late", "--budget", str(limit))
        wait_until(lambda limit=limit: (budget_of(gateway, key) or {}).get("limit_usd") == limit)
        assert gateway.chat("paid", key=key).status_code == status


@each_store
@pytest.mark.parametrize("holder", ["key", "provider"])
def test_forty_calls_at_once_overshoot_by_one_call_at_most(request, start_gateway, stage, store, holder):
    _, cloud, box = stage
    server, args = (redis_line(request), ["--workers", "2"]) if store == "redis" else ("", [])
    toml = config(cloud, box, server, **({"budget": 0.05} if holder == "provider" else {}))
    gateway, gate = start_gateway(toml, args=args), threading.Event()
    key = new_key(gateway, *(["--budget", "0.05"] if holder == "key" else []))
    cloud.on("/chat/completions", sse([gate, *DEAR.chat_chunks()]))
    with ThreadPoolExecutor(40) as pool:
        calls = [pool.submit(gateway.chat, "paid", key=key, stream=True, max_tokens=1000) for _ in range(40)]
        wait_until(lambda: calls_with_a_member(gateway) == 40)
        cloud.wait_for_request(4)
        gate.set()
    assert sorted(call.result().status_code for call in calls) == [200] * 4 + [429] * 36
    assert gateway.chat("paid", key=key).json()["error"]["code"] == "insufficient_quota"
    gateway.stop()
    restarted = start_gateway(toml, args=args, home=gateway.home)
    assert restarted.chat("paid", key=key).json()["error"]["code"] == "insufficient_quota"
    assert restarted.chat("claude").ok


def test_several_workers_without_redis_pass_over_a_provider_with_a_budget(start_gateway, stage):
    _, cloud, box = stage
    gateway = start_gateway(config(cloud, box, budget=5), args=["--workers", "2"])
    reply = gateway.chat("paid")
    assert (reply.status_code, "redis_url" in message(reply)) == (503, True)
    assert "(cloud)" in gateway.get("/status/data").json()["problems"][0]
    assert gateway.chat("group/paid-first").headers["x-jan-model"] == "box/free"


@pytest.mark.real
def test_two_hosts_share_a_providers_budget_and_redis_may_lose_it(
    request, start_gateway, stage, redis_server, tmp_path
):
    _, cloud, box = stage
    toml = config(cloud, box, redis_line(request), budget=0.02)
    hosts = [
        start_gateway(toml.replace("[server]", f"[server]\ndata_dir = '{tmp_path / it}'")) for it in "ab"
    ]
    cloud.on("/chat/completions", DEAR)
    assert [host.chat("paid").status_code for host in hosts * 2] == [200, 200, 429, 429]
    redis_server.kill()
    assert hosts[0].chat("paid").status_code == 503
    assert hosts[0].chat("group/paid-first").headers["x-jan-model"] == "box/free"
    redis_server.restart_empty()
    wait_until(
        lambda: [host.chat("paid").status_code for host in hosts] == [429, 429], "the count to come back"
    )
    assert len(cloud.requests) <= 3


def test_spending_outlasts_a_new_price_a_rotation_and_a_kill(start_gateway, stage):
    _, cloud, box = stage
    toml = config(cloud, box)
    gateway = start_gateway(toml)
    key = add_key(gateway, "monthly", "--budget", "0.04")
    cloud.on("/chat/completions", DEAR)
    assert gateway.chat("paid", key=key).ok
    gateway.write_config(toml := toml.replace("15.0", "30.0"))
    wait_until(lambda: trace_of(gateway, gateway.chat("paid"))["call"]["cost_nanos"] == 30_003_000)
    key = gateway.cli("keys", "rotate", "monthly").stdout.strip()
    wait_until(lambda: gateway.chat("paid", key=key).ok)
    wait_until(lambda: '"cost_usd": 0.045006' in gateway.cli("usage", "--json").stdout)
    gateway.kill()
    restarted = start_gateway(toml, home=gateway.home)
    assert budget_of(restarted, key)["spent_usd"] == 0.045006
    assert restarted.chat("paid", key=key).json()["error"]["code"] == "insufficient_quota"
