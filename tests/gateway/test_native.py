"""With dialect "auto", /messages is tried as it is before it is translated."""

import pytest

from tests.support.answers import Answer
from tests.support.gateway import HI
from tests.support.replies import error, json_reply, raw


def ask(gateway, **options):
    return gateway.post("/messages", {"model": "model", "messages": HI, "max_tokens": 9}, **options)


def routes(upstream):
    return [request.route for request in upstream.requests]


@pytest.mark.parametrize("missing", [error(404), raw("Method Not Allowed", 405), error(501)])
def test_a_missing_route_costs_one_extra_trip_once(upstream, start_gateway, missing):
    upstream.on("/messages", missing)
    gateway = start_gateway(upstream.provider())
    assert [ask(gateway).json()["type"] for _ in range(2)] == ["message"] * 2
    assert routes(upstream) == ["/messages", "/chat/completions", "/chat/completions"]


def test_the_native_route_is_given_up_only_for_the_request_that_it_refused(start_upstream, start_gateway):
    upstream = start_upstream("both")
    gateway = start_gateway(upstream.provider())
    overflow = error(400, "prompt is too long: 9 tokens > 8 maximum")
    upstream.queue(error(429), overflow, error(400, "Cannot read this."))
    assert [ask(gateway).status_code for _ in range(4)] == [429, 400, 200, 200]
    assert routes(upstream) == ["/messages"] * 3 + ["/chat/completions", "/messages"]
    upstream.reset()
    upstream.queue(error(400, "Now it is the client's fault."))
    assert ask(gateway).json()["error"]["message"] == "Now it is the client's fault."
    assert routes(upstream) == ["/messages"]


def test_only_the_anthropic_headers_of_the_caller_go_upstream(start_upstream, start_gateway):
    upstream = start_upstream("anthropic")
    provider = upstream.provider(kind="anthropic", api_key="upstream-key", headers={"X-Team": "a"})
    gateway = start_gateway('[server]\napi_key = "gateway-key"\n' + provider)
    passed = {"anthropic-version": "2026-10-21", "anthropic-beta": "one,two"}
    private = {"x-api-key": "gateway-key", "Cookie": "a=b", "Origin": "http://localhost:3000"}
    assert ask(gateway, headers=passed | private).ok
    sent = {name.lower(): value for name, value in upstream.last.headers.items()}
    assert sent.items() >= (passed | {"x-api-key": "upstream-key", "x-team": "a"}).items()
    assert sent.keys().isdisjoint({"authorization", "cookie", "origin"})


def test_what_llama_server_would_ignore_there_is_translated(start_upstream, start_gateway):
    upstream = start_upstream("both")
    upstream.on("/messages", json_reply(Answer("Native").message(), headers={"Server": "llama.cpp"}))
    gateway = start_gateway(upstream.provider())
    as_json = {"output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}}}
    for fields in (as_json, {}, as_json):
        assert gateway.post("/messages", {"model": "model", "messages": HI, "max_tokens": 9} | fields).ok
    assert routes(upstream) == ["/messages", "/chat/completions"] * 2
