"""Host, Origin, key and /configs, through the real gateway."""

import http.client

import pytest

from jan_api.access.keys import agent_key
from tests.access.clients import BODIES, KEYED, OPERATOR_KEY, add_key, ask, message
from tests.support.answers import Answer
from tests.support.gateway import HI
from tests.support.replies import json_reply
from tests.support.waiting import wait_until

CHAT = {"model": "model", "messages": HI}
PAGE = {"Origin": "http://localhost:3000"}
FOREIGN_PAGE = {"Origin": "https://foreign.example"}
FOREIGN_HOST = {"Host": "foreign.example"}


@pytest.fixture(scope="module")
def shared_upstream(start_module_upstream):
    return start_module_upstream()


@pytest.fixture(scope="module")
def shared_gateway(start_module_gateway, shared_upstream):
    trusted = 'trusted_hosts = ["ai.example.com", "app://obsidian.md"]\n'
    return start_module_gateway(KEYED + trusted + shared_upstream.provider(api_key="provider-key"))


@pytest.fixture
def gateway(shared_gateway, shared_upstream):
    shared_upstream.reset()
    return shared_gateway


def test_the_guards_run_in_order(gateway):
    def refusal(headers, key):
        reply = gateway.get("/v1/configs/providers", headers=headers, key=key)
        assert reply.headers["x-request-id"]
        return reply.status_code, message(reply)

    (status, text) = refusal(FOREIGN_HOST | FOREIGN_PAGE, "")
    assert (status, text.split()[1]) == (403, "Host")
    (status, text) = refusal(FOREIGN_PAGE, "")
    assert (status, text.split()[1]) == (403, "Origin")
    assert refusal({}, "")[0] == 401
    assert refusal({}, OPERATOR_KEY)[0] == 404


def test_a_request_without_a_host_is_400(gateway):
    connection = http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=30)
    connection.putrequest("GET", "/v1/models", skip_host=True)
    connection.endheaders()
    assert connection.getresponse().status == 400
    connection.close()


@pytest.mark.parametrize("host", ["AI.example.com:443", "192.168.1.20:1337", "[fd00::1]", "100.64.0.9"])
def test_trusted_hosts_are_served(gateway, host):
    assert gateway.post("/v1/chat/completions", CHAT, headers={"Host": host}).status_code == 200


@pytest.mark.parametrize("path", ["/", "/openapi.json", "/health", "/v1/ready"])
def test_open_routes_need_no_host_or_key(gateway, path):
    assert gateway.get(path, headers=FOREIGN_HOST, key="").status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": f"Bearer {OPERATOR_KEY}"}, 200),
        ({"Authorization": f"bearer  {OPERATOR_KEY}"}, 200),
        ({"x-api-key": OPERATOR_KEY}, 200),
        ({"Authorization": "Bearer wrong", "x-api-key": OPERATOR_KEY}, 200),
        ({"Authorization": f"Bearer {OPERATOR_KEY}", "x-api-key": "wrong"}, 200),
        ({"Authorization": OPERATOR_KEY}, 401),
        ({"Authorization": "Bearer "}, 401),
        ({"Authorization": "Bearer wröng", "x-api-key": "wrong"}, 401),
    ],
)
def test_either_header_may_carry_the_key(gateway, headers, status):
    assert gateway.get("/v1/models", key="", headers=headers).status_code == status


@pytest.mark.parametrize("route", BODIES)
def test_a_wrong_key_is_refused_in_the_routes_dialect(gateway, shared_upstream, route):
    reply = ask(gateway, route, key="not-the-key")
    assert (reply.status_code, reply.headers["x-should-retry"]) == (401, "false")
    assert (reply.json().get("type") == "error") == (route == "/v1/messages")
    assert "not-the-key" not in reply.text + gateway.log
    assert shared_upstream.requests == []


@pytest.mark.parametrize("origin", ["http://localhost:3000", "app://obsidian.md"])
def test_a_preflight_needs_no_key_and_allows_the_sdks_headers(gateway, origin):
    wanted = "authorization,anthropic-version,anthropic-dangerous-direct-browser-access,x-stainless-os"
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": wanted}
    reply = gateway.request("OPTIONS", "/v1/messages", key="", headers={"Origin": origin, **asked})
    assert reply.ok
    assert reply.headers["Access-Control-Allow-Origin"] == origin
    assert reply.headers["Access-Control-Allow-Headers"] == wanted
    assert "POST" in reply.headers["Access-Control-Allow-Methods"]


@pytest.mark.parametrize("method", ["OPTIONS", "POST"])
def test_a_foreign_page_is_refused_even_with_the_key(gateway, shared_upstream, method):
    headers = FOREIGN_PAGE | {"Access-Control-Request-Method": "POST", "Content-Type": "text/plain"}
    reply = gateway.request(method, "/v1/chat/completions", json=CHAT, headers=headers)
    assert reply.status_code == 403
    assert "Access-Control-Allow-Origin" not in reply.headers
    assert shared_upstream.requests == []


@pytest.mark.parametrize(
    ("path", "body", "key", "status"),
    [
        ("/v1/chat/completions", CHAT | {"stream": True}, None, 200),
        ("/v1/chat/completions", CHAT, "wrong", 401),
        ("/v1/messages", [], None, 400),
        ("/v1/chat/completions", CHAT | {"model": "unknown"}, None, 404),
        ("/v1/nowhere", {}, None, 404),
        ("/v1/models", {}, None, 405),
    ],
)
def test_a_trusted_page_can_read_answers_and_errors(gateway, path, body, key, status):
    reply = gateway.post(path, body, key=key, headers=PAGE)
    assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (status, PAGE["Origin"])
    assert "Origin" in reply.headers["Vary"]
    assert {"x-request-id", "retry-after"} <= set(
        reply.headers["Access-Control-Expose-Headers"].lower().replace(",", " ").split()
    )


def test_credentials_and_cors_headers_do_not_cross_the_gateway(gateway, shared_upstream):
    shared_upstream.queue(json_reply(Answer("Hi").chat(), headers={"Access-Control-Allow-Origin": "*"}))
    headers = PAGE | {"x-api-key": OPERATOR_KEY, "Cookie": "session=private"}
    reply = gateway.post("/v1/chat/completions", CHAT, headers=headers)
    assert reply.headers["Access-Control-Allow-Origin"] == PAGE["Origin"]
    sent = shared_upstream.last.headers
    assert sent["Authorization"] == "Bearer provider-key"
    assert not any(secret in str(sent) for secret in (OPERATOR_KEY, "private", PAGE["Origin"]))


def test_only_admins_see_the_operators_data(gateway):
    plain, admin = add_key(gateway, "laptop"), add_key(gateway, "monitor", "--admin")
    keys = ["", plain, agent_key(OPERATOR_KEY), admin, OPERATOR_KEY]
    for path in ("/metrics", "/status/data", "/approvals"):
        assert [gateway.get(path, key=key).status_code for key in keys] == [401, 403, 403, 200, 200]
    assert gateway.chat(key=agent_key(OPERATOR_KEY)).status_code == 200


@pytest.mark.parametrize("header", ["X-Forwarded-For", "Forwarded", "X-Real-IP"])
def test_with_no_key_a_forwarded_request_is_refused(start_gateway, upstream, header):
    gateway = start_gateway(upstream.provider())
    assert gateway.chat().status_code == 200
    reply = gateway.post("/v1/chat/completions", CHAT, headers={header: "192.168.1.20"})
    assert reply.status_code in (401, 403)
    assert "key" in message(reply)


def test_allow_anonymous_serves_forwarded_requests_and_warns(start_gateway, upstream):
    gateway = start_gateway("[server]\nallow_anonymous = true\n" + upstream.provider())
    assert gateway.post("/v1/chat/completions", CHAT, headers={"X-Forwarded-For": "192.168.1.20"}).ok
    gateway.wait_for_log("WARNING: there is no key")


def test_with_no_key_serve_refuses_to_listen_beyond_this_machine(start_gateway, upstream):
    gateway = start_gateway(upstream.provider(), args=["--host", "192.0.2.1"], wait=False)
    assert gateway.process.wait(30) == 2
    assert "jan-api keys add" in gateway.log


@pytest.mark.parametrize("workers", ["1", "2"])
def test_keys_come_and_go_without_a_restart(start_gateway, upstream, workers):
    gateway = start_gateway(upstream.provider(), args=["--workers", workers])

    def statuses(key):
        return {gateway.chat(key=key).status_code for _ in range(20)}

    assert statuses("") == {200}
    key = add_key(gateway, "laptop")
    wait_until(lambda: statuses("") == {401}, "the first key to close the gateway")
    assert statuses(key) == {200}
    assert gateway.cli("keys", "revoke", "laptop").returncode == 0
    wait_until(lambda: statuses(key) == {401}, "the key to be refused")
    assert statuses("") == {401}
    assert key not in gateway.log


def test_a_damaged_or_deleted_key_file_is_reported_and_opens_nothing(start_gateway, upstream):
    gateway = start_gateway(upstream.provider())
    key = add_key(gateway, "monitor", "--admin")
    wait_until(lambda: gateway.chat().status_code == 401, "the key to be loaded")
    path = gateway.data_dir / "keys.json"
    path.write_text("{")
    gateway.wait_for_log("is not a key file")
    assert "keys.json" in str(gateway.get("/status/data", key=key).json()["problems"])
    path.unlink()
    gateway.wait_for_log("is missing")
    assert [gateway.chat(key=each).status_code for each in (key, "")] == [401, 401]
    gateway.stop()
    assert start_gateway(upstream.provider(), home=gateway.home).chat().status_code == 401


def test_only_the_operator_and_tools_keys_reach_the_tool_loop(gateway):
    keys = [
        add_key(gateway, "viewer", "--admin"),
        agent_key(OPERATOR_KEY),
        add_key(gateway, "bot", "--tools"),
    ]
    statuses = [gateway.post("/orchestrations", CHAT, key=key).status_code for key in [*keys, OPERATOR_KEY]]
    assert statuses == [403, 403, 200, 200]
