"""What calls cost, through the real gateway."""

import csv
import json

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.access.clients import BODIES, add_key, ask
from tests.money.stage import PRICE, budget_of, config, trace_of
from tests.support.answers import Answer, Use, chunk, response_events
from tests.support.gateway import HI
from tests.support.replies import CUT, DONE, STALL, error, raw, sse
from tests.support.tables import table
from tests.support.waiting import wait_until

SPEECH = {"model": "paid", "input": "Hello", "voice": "alloy"}


@pytest.fixture(scope="module")
def _stage(start_module_gateway, start_module_upstream, start_module_mcp):
    cloud, box = start_module_upstream("all"), start_module_upstream()
    listed = {"id": "vendor/listed", "pricing": {"prompt": "0.000002", "completion": "0.00001"}}
    router = start_module_upstream(models=[listed])
    toml = config(cloud, box) + router.provider("router", kind="openrouter", models=[])
    toml += cloud.provider("openai", kind="openai", dialect="openai", models=["gpt-5", "gpt-unheard-of"])
    toml += cloud.provider("responses", dialect="responses", models=["gpt"]) + table(
        "models.gpt", price=PRICE
    )
    toml += cloud.provider("vendor", kind="openai", dialect="responses", models=["gpt-5-mini", "gpt-5-nano"])
    toml += cloud.provider("slow", dialect="openai", models=["pro"], first_token_timeout=0.3)
    toml += table("models.gpt-5-nano", price=PRICE) + table("models.pro", price=PRICE)
    toml += box.provider("metered", dialect="openai", models=["own"], hosted=False)
    toml += table("models.own", price=PRICE) + table("tools.servers.test", **start_module_mcp().settings)
    return start_module_gateway(toml), cloud, box


@pytest.fixture
def stage(_stage):
    for upstream in _stage[1:]:
        upstream.reset()
    return _stage


def cost_of(gateway, reply):
    assert reply.ok, reply.text
    reply.content  # noqa: B018
    attempt = trace_of(gateway, reply)["call"]["attempt_list"][-1]
    return attempt["cost_nanos"], attempt["priced_by"]


def with_usage(answer, **usage):
    return answer | {"usage": answer["usage"] | usage}


def metric(gateway, name, key):
    families = text_string_to_metric_families(gateway.get("/metrics").text)
    samples = [it for family in families for it in family.samples if it.name == name]
    return sum(it.value for it in samples if key in it.labels.values())


def test_a_known_mix_gives_the_sum_worked_out_by_hand_everywhere(stage):
    gateway, cloud, box = stage
    key = add_key(gateway, "team", "--tools", "--budget", "1")
    # Cached: 200 x 3 + 800 x 0.3 + 100 x 15 = 2,340 millionths of a dollar.
    cloud.queue(Answer("Hi", input_tokens=1000, cached_tokens=800, output_tokens=100))
    assert gateway.chat("paid", key=key, stream=True).ok
    # Written to the cache: 50 x 3 + 2,000 x 3.75 + 10 x 15 = 7,800.
    written = Answer("Hi", input_tokens=50, output_tokens=10).message()
    cloud.queue(with_usage(written, cache_creation_input_tokens=2000))
    assert ask(gateway, "/v1/messages", "claude", key=key).ok
    # Failed over from a paid member that broke off, 300 x 3 + 4 x 15 = 960, to a free one.
    cloud.queue(sse([chunk("Hi", usage={"prompt_tokens": 300, "completion_tokens": 4}), CUT]))
    assert gateway.chat("group/paid-first", key=key).headers["x-jan-model"] == "box/free"
    # Failed over the other way: 100 x 3 + 20 x 15 = 600.
    box.queue(error(401))
    cloud.queue(Answer("Hi", input_tokens=100, output_tokens=20))
    assert gateway.chat("group/free-first", key=key).headers["x-jan-model"] == "cloud/paid"
    # Abandoned after three words: 400 x 3 + 3 x 15 = 1,245.
    cloud.queue(sse([*Answer("One two END", input_tokens=400).message_events()[:5], STALL]))
    with ask(gateway, "/v1/messages", "claude", key=key, stream=True) as reply:
        assert any(b"END" in line for line in reply.iter_lines(None))
    assert trace_of(gateway, reply)["call"]["status"] == 499
    # A tool loop: 500 x 3 + 30 x 15, and 100 x 3 + 500 x 0.3 + 10 x 15 = 2,550.
    adding = Answer(calls=[Use("add", {"a": 2, "b": 3})], input_tokens=500, output_tokens=30)
    cloud.queue(adding, Answer("5", input_tokens=600, cached_tokens=500, output_tokens=10))
    assert gateway.post("/orchestrations", {"model": "paid", "messages": HI}, key=key).ok
    # The provider's own figure: 12,345.
    cloud.queue(with_usage(Answer("Hi").chat(), cost=0.012345))
    assert gateway.chat("paid", key=key).ok
    total = 0.02784

    def usage(*options):
        return gateway.cli("usage", "--by", "key,model", *options).stdout

    def on_page():
        keys = gateway.get("/status/data").json()["usage"]["keys"]
        return next((it for it in keys if (it["name"], it["requests"]) == ("team", 7)), None)

    assert wait_until(on_page)["cost_usd"] == total
    by_model = {"cloud/paid": 0.018795, "anthropic/claude": 0.009045, "box/free": 0}
    rows = [it for it in json.loads(usage("--json"))["rows"] if it["key"] == "team"]
    assert {it["model"]: it["cost_usd"] for it in rows} == by_model
    rows = [it for it in csv.DictReader(usage("--csv").splitlines()) if it["key"] == "team"]
    assert {it["model"]: float(it["cost_usd"]) for it in rows} == by_model
    by_key = json.loads(gateway.cli("usage", "--json").stdout)["rows"]
    assert [it["cost_usd"] for it in by_key if it["key"] == "team"] == [total]
    assert metric(gateway, "jan_api_cost_usd_total", "team") == pytest.approx(total, abs=1e-12)
    assert metric(gateway, "jan_api_budget_spent_usd", "team") == total
    assert (budget_of(gateway, key)["spent_usd"], budget_of(gateway, key)["left_usd"]) == (total, 0.97216)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model", ["paid", "claude", "gpt"])
@pytest.mark.parametrize("route", BODIES)
def test_the_cost_is_the_same_between_any_two_dialects(stage, route, model, stream):
    gateway, cloud, _ = stage
    cloud.queue(Answer("Hi", input_tokens=1000, cached_tokens=800, output_tokens=100))
    assert cost_of(gateway, ask(gateway, route, model, stream=stream)) == (2_340_000, "config")


@pytest.mark.parametrize(
    ("model", "fields", "cost"),
    [
        ("free", {}, (0, "")),
        ("own", {}, (11 * 3000 + 7 * 15_000, "config")),
        ("unpriced", {}, (None, "")),
        ("router/vendor/listed", {}, (11 * 2000 + 7 * 10_000, "public")),
        ("gpt-5", {}, (11 * 1250 + 7 * 10_000, "public")),
        ("gpt-5", {"service_tier": "priority"}, (11 * 2500 + 7 * 20_000, "public")),
        ("gpt-unheard-of", {}, (None, "")),
    ],
)
def test_a_price_comes_from_the_config_or_else_from_public_lists(stage, model, fields, cost):
    gateway = stage[0]
    assert cost_of(gateway, gateway.chat(model, **fields)) == cost


@pytest.mark.parametrize(
    ("reported", "cost"),
    [
        ({"cost": 0.5}, 500_000_000),
        ({"cost": 0}, 0),
        ({"cost": {"total_cost": 0.25}}, 250_000_000),
        ({"cost_in_usd_ticks": 1230}, 123),
        ({"cost": 0.05, "is_byok": True, "cost_details": {"upstream_inference_cost": 1}}, 1_050_000_000),
        *(({"cost": odd}, None) for odd in (-1, "0.5", 1e300, True, [])),
    ],
)
def test_a_reported_cost_counts_if_it_is_one(stage, reported, cost):
    gateway, cloud, _ = stage
    cloud.queue(with_usage(Answer("Hi").chat(), **reported))
    assert cost_of(gateway, gateway.chat("unpriced"))[0] == cost


@pytest.mark.parametrize("stream", [False, True])
def test_a_compaction_within_an_answer_is_paid_for_once(stage, stream):
    gateway, cloud, _ = stage
    answer = Answer("Hi", input_tokens=100, output_tokens=10)
    runs = [("compaction", 50_000, 2000), ("message", 100, 10)]
    iterations = [{"type": it, "input_tokens": read, "output_tokens": out} for it, read, out in runs]
    *events, delta, stop = answer.message_events()
    delta = with_usage(delta, iterations=iterations)
    cloud.queue(
        sse([*events, delta, delta, stop]) if stream else with_usage(answer.message(), iterations=iterations)
    )
    reply = ask(gateway, "/v1/messages", "claude", stream=stream)
    assert cost_of(gateway, reply)[0] == 50_100 * 3000 + 2010 * 15_000


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages"])
@pytest.mark.parametrize(("model", "tokens"), [("gpt-5-mini", 16_750), ("gpt-5-nano", 138_000)])
def test_openais_searches_cost_a_cent_each_under_any_price(stage, model, tokens, route, stream):
    gateway, cloud, _ = stage
    answer = Answer("Hi").response()
    *events, last = response_events(answer)
    calls = [{"type": "web_search_call", "action": {"type": it}} for it in ("search", "open_page", "search")]
    answer = answer | {"output": answer["output"] + calls}
    cloud.queue(sse([*events, last | {"response": answer}]) if stream else answer)
    assert cost_of(gateway, ask(gateway, route, model, stream=stream))[0] == tokens + 20_000_000


def test_an_hour_long_cache_write_costs_twice_the_configs_input(stage):
    gateway, cloud, _ = stage
    written = {"cache_creation_input_tokens": 1000, "cache_creation": {"ephemeral_1h_input_tokens": 400}}
    cloud.queue(with_usage(Answer("Hi").message(), **written))
    assert cost_of(gateway, ask(gateway, "/v1/messages", "claude"))[0] == 138_000 + 600 * 3750 + 400 * 6000


def test_an_empty_answer_is_paid_for_beside_the_one_that_replaces_it(stage):
    gateway, cloud, _ = stage
    cloud.queue(sse([{"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 500}}, DONE]))
    attempts = trace_of(gateway, gateway.chat("paid", stream=True))["call"]["attempt_list"]
    assert [it["cost_nanos"] for it in attempts] == [7_530_000, 138_000]


def test_leaving_before_the_first_word_costs_the_prompt_as_it_was_reported(stage):
    gateway, cloud, _ = stage
    start = Answer("Hi", input_tokens=100_000, cached_tokens=99_000).message_events()[0]
    cloud.queue(sse([start, STALL]))
    key = add_key(gateway, "impatient", "--budget", "1")
    body = {"model": "claude", "messages": HI, "max_tokens": 9, "stream": True}
    with pytest.raises(requests.Timeout):
        gateway.post("/messages", body, key=key, timeout=1)
    assert wait_until(lambda: budget_of(gateway, key)["spent_usd"]) == pytest.approx(0.0327, abs=0.00002)


def test_a_prompt_that_the_gateway_gave_up_on_is_paid_for(stage):
    gateway, cloud, _ = stage
    cloud.queue(STALL)
    call = trace_of(gateway, gateway.chat("pro", stream=True))["call"]
    assert "timed out" in call["failure"] and call["cost_nanos"] == call["input_tokens"] * 3000 > 0


@pytest.mark.parametrize("model", ["paid", "claude"])
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages"])
def test_long_pieces_of_an_abandoned_stream_count_by_their_length(stage, route, model):
    gateway, cloud, _ = stage
    answer = Answer(" ".join(["x" * 379] * 10) + " END")
    events = answer.chat_chunks() if model == "paid" else answer.message_events()
    end = next(at for at, event in enumerate(events) if "END" in str(event))
    cloud.queue(sse([*events[: end + 1], STALL]))
    with ask(gateway, route, model, stream=True) as reply:
        assert any(b"END" in line for line in reply.iter_lines(None))
    [attempt] = trace_of(gateway, reply)["call"]["attempt_list"]
    assert attempt["output_tokens"] > 900 and attempt["is_estimate"]


@pytest.mark.parametrize(("model", "cost"), [("paid", None), ("unpriced", None), ("free", 0)])
def test_hosted_speech_without_usage_has_an_unknown_cost(stage, model, cost):
    gateway, cloud, box = stage
    for upstream in (cloud, box):
        upstream.on("/audio/speech", raw(b"RIFF", content_type="audio/wav"))
        upstream.on("/audio/transcriptions", raw("Hello"))
    spoken = gateway.post("/audio/speech", SPEECH | {"model": model})
    heard = gateway.post("/audio/transcriptions", data={"model": model}, files={"file": ("a.wav", b"RIFF")})
    assert [trace_of(gateway, reply)["call"]["cost_nanos"] for reply in (spoken, heard)] == [cost, cost]


def test_an_image_with_usage_is_priced_by_it(stage):
    gateway, cloud, _ = stage
    cloud.queue({"data": [], "usage": {"input_tokens": 10, "output_tokens": 1000}})
    reply = gateway.post("/images/generations", {"model": "paid", "prompt": "A lighthouse"})
    assert cost_of(gateway, reply) == (15_030_000, "config")


def test_a_refusal_costs_nothing_whatever_the_price(stage):
    gateway, cloud, _ = stage
    cloud.queue(error(400))
    assert trace_of(gateway, gateway.chat("unpriced"))["call"]["cost_nanos"] == 0
