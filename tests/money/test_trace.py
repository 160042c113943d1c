"""`jan-api trace`, captured bodies, and the ids that go upstream."""

import json
import threading

import pytest

from jan_api.config.schema import Config, Server
from jan_api.runtime import capture
from jan_api.runtime.capture import Capture
from tests.access.clients import OPERATOR_KEY, ask, held
from tests.money.stage import config, new_key, trace_of
from tests.support.answers import Answer
from tests.support.gateway import HI
from tests.support.replies import error, raw, sse

PROVIDER_KEY = "provider-secret"
TRACEPARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
PRIVATE = [{"role": "user", "content": "A private thought"}]


@pytest.fixture(scope="module")
def _stage(start_module_gateway, start_module_upstream):
    cloud, box = start_module_upstream("both"), start_module_upstream()
    toml = config(cloud, box, "capture = 3\n", api_keys=[PROVIDER_KEY])
    return start_module_gateway(toml, args=["--workers", "2"]), cloud, box


@pytest.fixture
def stage(_stage):
    for upstream in _stage[1:]:
        upstream.reset()
    return _stage


def test_a_trace_shows_each_attempt_and_no_prompt_and_outlives_the_gateway(start_gateway, stage):
    _, cloud, box = stage
    gateway = start_gateway(config(cloud, box))
    assert "No model call has ended yet" in gateway.cli("trace").stderr
    box.queue(error(401, "Not for A private thought"))
    cloud.queue(Answer("A private answer", input_tokens=1000, cached_tokens=800, output_tokens=100))
    reply = gateway.post("/messages", {"model": "group/free-first", "messages": PRIVATE, "max_tokens": 9})
    assert trace_of(gateway, reply)["bodies"] == []
    shown = gateway.cli("trace").stdout
    print(shown)
    assert shown.startswith(reply.headers["x-request-id"]) and "private" not in shown
    _, first, second = shown.split("\n\n")
    assert "box/free" in first and "401" in first
    assert "1,000 in (800 cached), 100 out\n" in second and "$0.00234, at the config's price" in second
    gateway.stop()
    assert gateway.cli("trace", reply.headers["x-request-id"]).stdout == shown
    for unknown, cause in (("req_0", "No model call"), ("../data", "x-request-id")):
        result = gateway.cli("trace", unknown)
        assert result.returncode and cause in result.stderr


@pytest.mark.parametrize("stream", [False, True])
def test_capture_shows_the_four_bodies_without_keys_to_admins_from_any_worker(stage, stream):
    gateway, cloud, _ = stage
    key = new_key(gateway)
    secrets = [key, OPERATOR_KEY, PROVIDER_KEY]
    cloud.queue(Answer("Noted\x1b[2J"))
    messages = [{"role": "user", "content": f"Remember {' and '.join(secrets)}"}]
    body = {"model": "paid", "messages": messages, "max_tokens": 9, "stream": stream}
    reply = gateway.post("/messages", body, key=key)
    call_id = reply.headers["x-request-id"]
    for _ in range(6):
        bodies = {it["kind"]: it for it in trace_of(gateway, reply)["bodies"]}
        assert list(bodies) == ["client_request", "upstream_request", "upstream_answer", "client_answer"]
    assert bodies["client_answer"]["text"] == reply.content.decode()
    assert bodies["upstream_request"]["size"] == len(cloud.last.body)
    assert "chatcmpl-upstream" in bodies["upstream_answer"]["text"]
    shown = gateway.cli("trace", call_id).stdout
    assert shown.count("Remember [key] and [key] and [key]") == 2
    assert not any(it in shown for it in [*secrets, "\x1b"])
    assert gateway.get(f"/status/trace/{call_id}", key=key).status_code == 403
    assert not any(b"Remember" in path.read_bytes() for path in gateway.data_dir.glob("*.*"))
    assert "Remember" not in gateway.log


def test_an_upstreams_refusal_is_captured(stage):
    gateway, cloud, _ = stage
    cloud.queue(error(400, f"Bad input for {PROVIDER_KEY}"))
    bodies = {it["kind"]: it["text"] for it in trace_of(gateway, gateway.chat("paid"))["bodies"]}
    assert "Bad input for [key]" in bodies["upstream_answer"]


def test_credentials_in_a_body_and_control_characters_stay_off_the_terminal(stage):
    gateway, cloud, _ = stage
    cloud.queue(
        raw('{"choices": [{"message": {"content": "\x9b2J\u202e"}}]}', content_type="application/json")
    )
    headers = dict.fromkeys(("X-Auth-Token", "X-Goog-Api-Key", "CF-Access-Client-Secret", "Cookie"), "hush")
    reply = gateway.chat("paid", mcp={"headers": headers})
    trace_of(gateway, reply)
    shown = gateway.cli("trace", reply.headers["x-request-id"], "--json").stdout
    assert shown.isascii() and "hush" not in shown
    assert "\x9b2J\u202e" in json.loads(shown)["bodies"][2]["text"]


def test_tokens_that_the_upstream_did_not_count_are_marked(stage):
    gateway, cloud, _ = stage
    cloud.queue(Answer("Hi").chat() | {"usage": None})
    call_id = trace_of(gateway, gateway.chat("paid"))["call"]["id"]
    assert "1 out, estimated" in gateway.cli("trace", call_id).stdout


def test_a_call_in_flight_can_be_traced(stage):
    gateway, cloud, _ = stage
    cloud.queue(sse(held(Answer("One two").chat_chunks(), gate := threading.Event())))
    with ask(gateway, "/v1/chat/completions", "paid", stream=True) as reply:
        trace = json.loads(gateway.cli("trace", reply.headers["x-request-id"], "--json").stdout)
        gate.set()
    assert trace["in_flight"] and "One" in trace["bodies"][-1]["text"]


def test_capture_is_bounded_in_calls_and_in_bytes_and_ends_with_its_setting(monkeypatch):
    kept = Capture(Config(server=Server(capture=3)))
    for name in "abcd":
        kept.begin(name, b"start " + b"x " * capture.END_BYTES * 2 + b" end")
    assert [name in kept for name in "abcd"] == [False, True, True, True]
    [body] = kept.show("d")
    assert body.is_cut and body.text.startswith("start") and body.text.endswith("end")
    monkeypatch.setattr(capture, "MOST_BYTES", 3 * capture.END_BYTES)
    kept.begin("e", b"{}")
    assert [name in kept for name in "bcde"] == [False, False, True, True]
    kept.reconfigure(Config())
    assert kept.show("e") == []


@pytest.mark.parametrize(
    ("sent", "passed"), [(TRACEPARENT, TRACEPARENT), (f"{TRACEPARENT} and more", None), ("", None)]
)
def test_our_request_id_and_a_well_formed_traceparent_go_upstream(stage, sent, passed):
    gateway, cloud, _ = stage
    headers = {"traceparent": sent, "x-request-id": "the-clients"}
    reply = gateway.post("/chat/completions", {"model": "claude", "messages": HI}, headers=headers)
    assert cloud.last.headers["x-request-id"] == reply.headers["x-request-id"] != "the-clients"
    assert cloud.last.headers["traceparent"] == passed
