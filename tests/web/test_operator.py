"""Metrics, the status page's data, the usage log and approvals, through a real gateway."""

import contextlib
import json
import sqlite3

import pytest

from jan_api.telemetry.usage_log import usage_path
from tests.support.answers import Answer, Use
from tests.support.gateway import HI
from tests.support.replies import CUT, STALL, error, sse
from tests.support.tables import table
from tests.support.waiting import wait_until
from tests.telemetry.samples import stored
from tests.telemetry.stage import ASKING, OPERATOR, add_key, ask_to_echo, metric, status, tool_result


@pytest.fixture(scope="module")
def shared_upstream(start_module_upstream):
    return start_module_upstream()


@pytest.fixture(scope="module")
def gateway(start_module_gateway, shared_upstream):
    return start_module_gateway(OPERATOR + shared_upstream.provider(dialect="openai") + ASKING)


def row_of(gateway, reply):
    def find():
        return [row for row in stored(gateway.data_dir) if row["id"] == reply.headers["x-request-id"]]

    (row,) = wait_until(find, "the call's row")
    return row


def test_data_needs_an_admin_key(gateway):
    plain, admin = add_key(gateway, "plain"), add_key(gateway, "admin", "--admin")
    for path in ("/metrics", "/status/data", "/v1/approvals"):
        assert [gateway.get(path, key=key).status_code for key in ("", plain, admin)] == [401, 403, 200]
    assert gateway.post("/approvals/1", {"allow": True}, key=plain).status_code == 403
    assert gateway.get("/status/data").headers["Cache-Control"] == "no-store"


@pytest.mark.parametrize("path", ["/status", "/v1/status", "/status/"])
def test_the_page_needs_no_key_and_has_a_strict_policy(gateway, path):
    page = gateway.get(path, key="")
    assert page.url.endswith("/status") and "<title>jan-api status" in page.text
    policy = page.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy


@pytest.mark.parametrize("name", ["nothing.js", "..%2Foperator.py", "%00.js", "x" * 999 + ".js"], ids=len)
def test_only_the_pages_own_files_are_served(gateway, name):
    assert gateway.get(f"/status/assets/{name}").status_code == 404


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["/chat/completions", "/messages", "/responses"])
def test_a_call_gets_a_row_and_a_line(gateway, shared_upstream, route, stream):
    shared_upstream.queue(Answer("private answer", input_tokens=30, cached_tokens=20, output_tokens=5))
    prompt = [{"role": "user", "content": "private prompt"}]
    body = {"input": prompt} if route == "/responses" else {"messages": prompt, "max_tokens": 9}
    row = row_of(gateway, gateway.post(route, {"model": "model", "stream": stream, **body}))
    expected = {"route": route, "key_name": "operator", "model_asked": "model", "model_used": "up/model"}
    expected |= {"status": 200, "attempts": 1, "stream": stream}
    expected |= {"input_tokens": 30, "cached_tokens": 20, "output_tokens": 5}
    assert expected.items() <= row.items()
    assert not stream or 0 < row["first_token_ms"] <= row["duration_ms"]
    gateway.wait_for_log(f"{row['id']} POST {route} 200 key=operator model=model used=up/model")
    assert gateway.log.count(row["id"]) == 1
    seen = gateway.log + str(stored(gateway.data_dir)) + str(status(gateway)) + gateway.get("/metrics").text
    assert "private" not in seen and gateway.key not in seen


def test_an_upstreams_error_that_quotes_the_prompt_is_not_kept(gateway, shared_upstream):
    shared_upstream.queue(error(400, "Cannot parse: private prompt"))
    row = row_of(gateway, gateway.chat())
    assert row["status"] == 400 and row["failure"] and "private" not in row["failure"] + gateway.log


def test_broken_abandoned_and_refused_calls_are_recorded(gateway, shared_upstream):
    opening = list(Answer("Hello there").chat_chunks())[:2]
    shared_upstream.queue(sse([*opening, CUT]), sse([*opening, STALL]))
    broken = row_of(gateway, gateway.chat(stream=True))
    body = {"model": "model", "messages": HI, "stream": True}
    with gateway.post("/chat/completions", body, stream=True) as reply:
        assert [row["id"] for row in status(gateway)["live"]] == [reply.headers["x-request-id"]]
        assert metric(gateway, "requests_in_flight") == 1
    rows = [broken, row_of(gateway, reply), row_of(gateway, gateway.chat(key="wrong"))]
    assert [row["status"] for row in rows] == [502, 499, 401]
    failures = status(gateway)["failures"][:2]
    assert [row["status"] for row in failures] == [401, 502] and all(row["failure"] for row in failures)


def test_a_client_cannot_make_up_a_label(gateway):
    for model in ("made-up", "up/made-up"):
        row_of(gateway, gateway.chat(model))
    assert "made-up" not in gateway.get("/metrics").text


def test_metrics_count_a_failover(start_gateway, start_upstream):
    first, second = start_upstream(models=["a"]), start_upstream(models=["b"])
    first.queue(error(500))
    group = table("groups.both", members=["a", "b"])
    gateway = start_gateway(first.provider("first") + second.provider("second") + group)
    assert row_of(gateway, gateway.chat("group/both", stream=True))["attempts"] == 2
    row_of(gateway, gateway.chat("unknown"))
    assert metric(gateway, "requests_total", model="second/b", status="200") == 1
    row_of(gateway, gateway.post("/messages/count_tokens", {"model": "b", "messages": HI}))
    assert metric(gateway, "errors_total") == metric(gateway, "errors_total", status="404") == 1
    assert [metric(gateway, "tokens_total", type=kind) for kind in ("input", "output")] == [11, 7]
    assert metric(gateway, "failovers_total") == metric(gateway, "cooldowns_total") == 1
    for name in ("time_to_first_token_seconds", "request_duration_seconds"):
        assert metric(gateway, f"{name}_count") == metric(gateway, f"{name}_bucket", le="60.0") == 1
        assert 0 < metric(gateway, f"{name}_sum") < 60


def output_by_model(gateway):
    """Requests and output tokens, once the command, the page and the metrics agree on them."""
    printed = json.loads(gateway.cli("usage", "--by", "model", "--json").stdout)["rows"]
    found = {row["model"]: (row["requests"], row["output_tokens"]) for row in printed}
    shown = status(gateway)["usage"]["models"]
    assert {row["name"]: (row["requests"], row["output_tokens"]) for row in shown} == found
    for model, (requests, tokens) in found.items():
        assert metric(gateway, "requests_total", model=model) == requests
        assert metric(gateway, "tokens_total", model=model, type="output") == tokens
    return found


def test_each_member_is_booked_what_it_used(start_gateway, start_upstream):
    first, second = start_upstream(models=["a"]), start_upstream(models=["b"])
    word = list(Answer("Hello there").chat_chunks())[1]
    first.queue(sse([*[word] * 500, CUT]))
    group = table("groups.both", members=["a", "b"])
    gateway = start_gateway(first.provider("first") + second.provider("second") + group)
    row = row_of(gateway, gateway.chat("group/both"))
    assert (row["status"], row["model_used"], row["output_tokens"]) == (200, "second/b", 507)
    assert output_by_model(gateway) == {"first/a": (0, 500), "second/b": (1, 7)}
    assert [metric(gateway, f"{name}_total", model="first/a") for name in ("failovers", "cooldowns")] == [
        1,
        1,
    ]
    cut, answered = stored(gateway.data_dir, "attempts")
    assert (cut["id"], cut["number"], cut["member"], cut["output_tokens"]) == (row["id"], 1, "first/a", 500)
    assert cut["failure"] and not answered["failure"]
    assert cut["began_ms"] < cut["ended_ms"] <= answered["began_ms"] < answered["ended_ms"]


def test_a_tool_loop_that_changes_member_books_each_turn_to_its_own(start_gateway, start_upstream):
    first, second = start_upstream(models=["a"]), start_upstream(models=["b"])
    first.queue(Answer(calls=[Use("absent", {})], output_tokens=40), error(500))
    group = table("groups.both", members=["a", "b"])
    gateway = start_gateway(OPERATOR + first.provider("first") + second.provider("second") + group + ASKING)
    row = row_of(gateway, gateway.post("/orchestrations", {"model": "group/both", "messages": HI}))
    assert (row["status"], row["attempts"], row["output_tokens"]) == (200, 3, 47)
    assert output_by_model(gateway) == {"first/a": (0, 40), "second/b": (1, 7)}


@pytest.mark.real
def test_a_locked_usage_log_fails_no_request_and_shows(start_gateway, upstream):
    gateway = start_gateway(upstream.provider())
    row_of(gateway, gateway.chat())
    with contextlib.closing(sqlite3.connect(usage_path(gateway.data_dir))) as rival:
        rival.execute("BEGIN EXCLUSIVE")
        reply = gateway.chat()
        assert reply.ok and "locked" in wait_until(lambda: status(gateway)["problems"])[0]
        assert status(gateway)["recent"][0]["id"] == reply.headers["x-request-id"]
        assert (metric(gateway, "problems"), metric(gateway, "requests_total")) == (1, 2)
    assert row_of(gateway, reply)["status"] == 200


def test_a_damaged_usage_log_leaves_the_page_working(start_gateway, upstream, home):
    (home.path / "data").mkdir()
    usage_path(home.path / "data").write_text("Not a database. " * 99)
    gateway = start_gateway(upstream.provider(), home=home)
    assert gateway.chat().ok
    wait_until(lambda: status(gateway)["recent"])
    (problem,) = status(gateway)["problems"]
    assert "not a database" in problem


@pytest.mark.parametrize("allow", [True, False])
def test_an_operator_settles_a_call(gateway, shared_upstream, allow):
    reply, approval = ask_to_echo(gateway, shared_upstream, {"text": "ran"})
    assert (approval["server"], approval["tool"], approval["arguments"]) == ("test", "echo", {"text": "ran"})
    assert status(gateway)["approvals"] == [approval]
    path = f"/approvals/{approval['id']}"
    assert gateway.post(path, {"allow": allow}).json() == {"id": approval["id"], "allowed": allow}
    assert row_of(gateway, reply.result())["tool_calls"] == 1
    assert (tool_result(shared_upstream) == "ran") == allow
    assert metric(gateway, "tool_calls_total", server="test", outcome="ok" if allow else "denied") == 1
    assert gateway.post(path, {"allow": True}).status_code == 404


@pytest.mark.parametrize("body", [{}, {"allow": "false"}, {"allow": 1}, {"allow": None}, [True]])
def test_a_verdict_must_be_true_or_false(gateway, body):
    assert gateway.post("/approvals/1", body).status_code == 400


def test_an_unknown_range_is_refused(gateway):
    assert gateway.get("/status/data?range=1y").json()["error"]["param"] == "range"
