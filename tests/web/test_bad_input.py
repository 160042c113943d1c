import gzip
import http.client
import json
import socket

import pytest

from tests.support.gateway import HI

ROUTES = [
    "/chat/completions",
    "/messages",
    "/messages/count_tokens",
    "/responses",
    "/embeddings",
    "/orchestrations",
]
GOOD = json.dumps({"model": "model", "messages": HI}).encode()


@pytest.fixture(scope="module")
def world(start_module_upstream, start_module_gateway):
    upstream = start_module_upstream()
    return start_module_gateway('[server]\nmax_body_mb = 1\napi_key = "k"\n' + upstream.provider()), upstream


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"model": ', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b"[1]", "must be a JSON object"),
        (b'{"model": "caf\xe9"}', "not UTF-8"),
        (b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deeply"),
        (b'{"model": 5}', "`model` must be a string"),
        (b'{"model": "' + b"m" * 600 + b'"}', "`model` is over"),
        (b'{"model": "model", "stream": "yes"}', "`stream` must be true or false"),
        (b'{"model": "model", "messages": 5, "input": 5}', "must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "body",
)
def test_a_bad_body_is_a_400_that_names_the_cause(world, route, body, cause):
    reply = world[0].post(route, data=body)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]
    assert ("type" in reply.json()) == route.startswith("/messages")


def test_a_missing_model_is_named(world):
    reply = world[0].post("/chat/completions", {"messages": HI})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "model")


@pytest.mark.parametrize("depth", range(880, 1000, 8))
def test_nesting_near_the_parsers_limit_is_served_or_refused_but_never_a_crash(world, depth):
    nested = "[" * depth + "]" * depth
    use = f'{{"type": "tool_use", "id": "a", "name": "f", "input": {{"a": {nested}}}}}'
    call = f'{{"role": "assistant", "content": [{use}]}}'
    body = f'{{"model": "model", "stream": true, "messages": [{{"role": "user", "content": "Hi"}}, {call}]}}'
    world[1].on("/chat/completions", {"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}]})
    assert world[0].post("/messages", data=body).status_code in (200, 400)
    world[1].reset()


def test_a_bom_gzip_and_half_an_emoji_are_all_served(world):
    gateway, upstream = world
    assert gateway.post("/chat/completions", data=b"\xef\xbb\xbf" + GOOD).ok
    assert gateway.post(
        "/chat/completions", data=gzip.compress(GOOD), headers={"Content-Encoding": "gzip"}
    ).ok
    assert gateway.chat(messages=[{"role": "user", "content": "😀 \\ud83d cut \ud83d"}]).ok
    assert upstream.last.json["messages"][0]["content"] == "😀 \\ud83d cut \ufffd"


def test_an_encoding_that_we_cannot_read_is_415(world):
    assert (
        world[0].post("/responses", data=b"\x28\xb5", headers={"Content-Encoding": "zstd"}).status_code == 415
    )


@pytest.mark.parametrize(
    "options",
    [
        {"data": GOOD + b" " * 20_000_000},
        {"data": iter([GOOD, b" " * 3_000_000])},
        {"data": gzip.compress(GOOD + b" " * 3_000_000), "headers": {"Content-Encoding": "gzip"}},
    ],
    ids=["declared", "chunked", "compressed"],
)
def test_a_body_over_the_limit_is_413_and_not_cut_short(world, options):
    reply = world[0].post("/messages", **options)
    assert (reply.status_code, reply.json()["error"]["type"]) == (413, "request_too_large")


def test_an_early_refusal_reaches_a_client_that_is_still_uploading(world):
    connection = http.client.HTTPConnection("127.0.0.1", world[0].port)
    connection.request("POST", "/chat/completions", b" " * 20_000_000)
    assert connection.getresponse().status == 401
    connection.close()


@pytest.mark.parametrize(
    "rest",
    [b"Content-Length: 500\r\n\r\n" + GOOD, b"Transfer-Encoding: chunked\r\n\r\nzz\r\n"],
    ids=["short", "garbled"],
)
def test_a_body_that_does_not_arrive_whole_is_refused(world, rest):
    with socket.create_connection(("127.0.0.1", world[0].port)) as client:
        client.sendall(b"POST /chat/completions HTTP/1.1\r\nHost: localhost\r\nx-api-key: k\r\n" + rest)
        client.shutdown(socket.SHUT_WR)
        assert client.makefile("rb").readline().split()[1] == b"400"


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("field", [b"tools", b"novel"])
def test_text_that_is_not_utf8_is_refused_even_in_a_field_that_is_only_passed_on(world, route, field):
    reply = world[0].post(route, data=GOOD[:-1] + b', "input": "a", "%b": [{"name": "caf\xe9"}]}' % field)
    assert (reply.status_code, reply.json()["error"]["message"]) == (
        400,
        f"`{field.decode()}` is not UTF-8 text.",
    )
