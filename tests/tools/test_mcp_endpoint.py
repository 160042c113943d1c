"""POST /mcp: a real gateway in front of real MCP servers, called by the official SDK and by hand."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from mcp.shared.exceptions import MCPError

from tests.access.clients import add_key
from tests.support.answers import Answer, Use
from tests.support.gateway import HI
from tests.support.replies import read_events
from tests.support.tables import table
from tests.support.waiting import wait_until
from tests.tools.mcp_server import PIXEL
from tests.tools.rig import with_mcp_client
from tests.tools.test_mending import SCRIPT

BOTH = {"Accept": "application/json, text/event-stream"}
MODERN = "2026-07-28"
DESCRIBED = {
    "name": "described",
    "title": "Described",
    "description": "Has every field.",
    "inputSchema": {"type": "object", "properties": {"zone": {"type": "string", "x-mcp-header": "Zone"}}},
    "outputSchema": {"type": "object", "properties": {"sum": {"type": "integer"}}},
    "annotations": {"readOnlyHint": True},
    "icons": [{"src": "https://example.org/icon.png"}],
    "_meta": {"example.org/rank": 1},
}
WHOLE = {
    "content": [
        {"type": "text", "text": "x" * 50_000, "annotations": {"audience": ["user"]}, "_meta": {"a": None}},
        {"type": "image", "data": PIXEL, "mimeType": "image/png"},
        {"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"},
        {"type": "resource", "resource": {"uri": "file:///a.bin", "blob": "AAEC", "mimeType": "a/b"}},
        {"type": "resource_link", "uri": "file:///b.txt", "name": "b"},
    ],
    "structuredContent": {"sum": 10**20, "none": None},
    "isError": True,
    "_meta": {"example.org/trace": "7"},
}
each_era = pytest.mark.parametrize("mode", ["legacy", "auto"])


@pytest.fixture(scope="module")
def _stage(start_module_gateway, start_module_upstream, start_module_mcp):
    server, upstream = start_module_mcp(), start_module_upstream()
    toml = (
        table("server", api_key="operator")
        + table("tools", ask=["echo"], deny=["crash"])
        + table("tools.servers.test", **server.settings)
        + table("tools.servers.odd", command=sys.executable, args=[SCRIPT, json.dumps(DESCRIBED)])
        + upstream.provider(dialect="openai")
    )
    return start_module_gateway(toml), server, upstream


@pytest.fixture
def gateway(_stage):
    return _stage[0]


@pytest.fixture
def server(_stage):
    _stage[1].forget()
    return _stage[1]


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


def send(gateway, method, params=None, *, id=1, headers=None, **options):
    body = {"jsonrpc": "2.0", "method": method, "params": params or {}} | ({"id": id} if id else {})
    return gateway.post("/mcp", body, headers=BOTH | (headers or {}), **options)


def call(gateway, name, arguments=None, *, token=None, **options):
    meta = {"_meta": {"progressToken": token}} if token else {}
    return send(gateway, "tools/call", {"name": name, "arguments": arguments} | meta, **options)


def send_modern(gateway, method, headers=None, version=MODERN, **params):
    meta = {"protocolVersion": version, "clientCapabilities": {}}
    routing = {"MCP-Protocol-Version": version, "Mcp-Method": method, "Mcp-Name": params.get("name")}
    params["_meta"] = {f"io.modelcontextprotocol/{name}": value for name, value in meta.items()}
    return send(gateway, method, params, headers=routing | (headers or {}))


def response_in(reply):
    return read_events(reply.content)[-1] if "stream" in reply.headers["Content-Type"] else reply.json()


def text_of(reply):
    return response_in(reply)["result"]["content"][0]["text"]


def waiting(gateway):
    return gateway.get("/approvals").json()["approvals"]


def listed(gateway, key=None):
    return [tool["name"] for tool in send(gateway, "tools/list", key=key).json()["result"]["tools"]]


@each_era
def test_the_sdk_lists_and_calls_the_tools_of_every_server(gateway, mode):
    reports = []

    async def note(*report):
        reports.append(report)

    async def work(client):
        names = {tool.name for tool in (await client.list_tools()).tools}
        assert {"add", "say"} <= names and "crash" not in names
        assert (await client.call_tool("add", {"a": 2, "b": 3})).structured_content == {"result": 5}
        await client.call_tool("work", {"steps": 3, "pause": 0.01}, progress_callback=note)
        with pytest.raises(MCPError, match="no tool of that name"):
            await client.call_tool("absent")
        return client.protocol_version

    assert with_mcp_client(gateway, work, mode=mode) == ("2025-11-25" if mode == "legacy" else MODERN)
    assert reports == [(step, 3, f"Step {step}") for step in range(3)]


def test_a_tool_and_its_result_pass_on_whole(gateway):
    assert DESCRIBED in send(gateway, "tools/list").json()["result"]["tools"]
    assert DESCRIBED in send_modern(gateway, "tools/list").json()["result"]["tools"]
    arguments = {"result": json.dumps(WHOLE)}
    assert response_in(call(gateway, "say", arguments))["result"] == WHOLE

    result = response_in(send_modern(gateway, "tools/call", name="say", arguments=arguments))["result"]
    assert result["_meta"].pop("io.modelcontextprotocol/serverInfo")["name"] == "jan-api"
    assert result == WHOLE | {"resultType": "complete"}


@pytest.mark.parametrize(
    ("asked", "agreed"), [("2024-11-05",) * 2, ("2025-06-18",) * 2, ("2031-01-01", "2025-11-25")]
)
def test_the_handshake_agrees_on_a_version_and_makes_no_session(gateway, asked, agreed):
    hello = {"protocolVersion": asked, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    reply = send(gateway, "initialize", hello, headers={"MCP-Protocol-Version": asked})
    assert reply.json()["result"]["protocolVersion"] == agreed
    assert "Mcp-Session-Id" not in reply.headers
    noted = send(gateway, "notifications/initialized", id=None)
    assert (noted.status_code, noted.content) == (202, b"")
    assert send(gateway, "ping", id="a").json() == {"jsonrpc": "2.0", "id": "a", "result": {}}
    for method in ("GET", "DELETE"):
        refused = gateway.request(method, "/mcp", headers=BOTH)
        assert (refused.status_code, refused.headers["Allow"]) == (405, "OPTIONS, POST")


def test_what_breaks_the_protocol_gets_its_code_and_status(gateway):
    zoned = {"name": "described", "arguments": {"zone": "a"}}
    cases = [
        (gateway.request("POST", "/mcp", data="{"), 400, -32700),
        (gateway.post("/mcp", {"jsonrpc": "2.0", "id": [], "method": "ping"}), 400, -32600),
        (gateway.post("/mcp", [{"jsonrpc": "2.0", "id": 1, "method": "ping"}]), 400, -32600),
        (send(gateway, "resources/list"), 200, -32601),
        (send(gateway, "tools/call", {"name": 7}), 200, -32602),
        (call(gateway, "add", "{}"), 200, -32602),
        (send_modern(gateway, "ping"), 404, -32601),
        (send_modern(gateway, "tools/list", version="2031-01-01"), 400, -32022),
        (send_modern(gateway, "tools/call", {"Mcp-Name": "add"}, name="echo"), 400, -32020),
        (send_modern(gateway, "tools/call", {"Mcp-Param-Zone": "b"}, **zoned), 400, -32020),
    ]
    assert [(it.status_code, it.json()["error"]["code"]) for it, *_ in cases] == [it[1:] for it in cases]


def test_it_is_behind_the_guards_and_for_keys_with_tools(gateway):
    plain = add_key(gateway, "plain")
    refusals = [
        (send(gateway, "tools/list", key=""), 401, "needs an API key"),
        (send(gateway, "tools/list", key=plain), 403, "may not run tools"),
        (send(gateway, "tools/list", headers={"Origin": "https://elsewhere.example"}), 403, "trusted_hosts"),
    ]
    for reply, status, words in refusals:
        assert (reply.status_code, reply.json()["jsonrpc"]) == (status, "2.0")
        assert words in reply.json()["error"]["message"]


def test_a_denied_tool_is_not_run(gateway, server):
    assert text_of(call(gateway, "crash")) == "Tool 'crash' is not allowed"
    assert server.journal == []


def test_a_key_has_only_the_tools_that_it_was_granted(_stage, gateway, server):
    key, upstream = add_key(gateway, "narrow", "--tool", "test/ad*", "--tool", "ODD/say"), _stage[2]
    assert listed(gateway, key) == ["add", "say"]
    assert text_of(call(gateway, "add", {"a": 1, "b": 1}, key=key)) == "2"
    assert text_of(call(gateway, "sleep", {"seconds": 0}, key=key)) == "Tool 'sleep' is not allowed"

    upstream.queue(Answer(calls=[Use("sleep", {"seconds": 0})]), Answer("Done."))
    reply = gateway.post("/orchestrations", {"model": "model", "messages": HI}, key=key).json()
    assert [tool["function"]["name"] for tool in upstream.last.json["tools"]] == ["add", "say"]
    assert ([run["outcome"] for run in reply["jan_tool_calls"]], server.journal) == (["denied"], [])


def test_calls_are_held_to_the_keys_limits_and_recorded(gateway):
    key = add_key(gateway, "slow", "--tools", "--rpm", "1")
    assert listed(gateway, key) and text_of(call(gateway, "add", {"a": 1, "b": 1}, key=key)) == "2"
    refused = call(gateway, "add", {"a": 1, "b": 1}, key=key, id=5)
    assert (refused.status_code, refused.json()["id"], "Retry-After" in refused.headers) == (429, 5, True)

    def rows():
        found = [row for row in gateway.get("/status/data").json()["recent"] if row["key_name"] == "slow"]
        return len(found) == 2 and {(row["route"], row["status"], row["tool_calls"]) for row in found}

    assert wait_until(rows) == {("/mcp", 200, 1), ("/mcp", 429, 0)}
    assert 'jan_api_tool_calls_total{outcome="ok",server="test"}' in gateway.get("/metrics").text
    wait_until(lambda: "TOOL server=test tool=add outcome=ok" in gateway.log)


@pytest.mark.parametrize(("allow", "said"), [(True, "hush"), (False, "an operator denied it")])
def test_a_call_waits_for_approval_and_says_so(gateway, server, allow, said):
    with call(gateway, "echo", {"text": "hush"}, token="t", stream=True) as reply:
        (approval,) = waiting(gateway)
        assert "jan_api_approvals_waiting 1.0" in gateway.get("/metrics").text
        gateway.post(f"/approvals/{approval['id']}", {"allow": allow})
        assert approval["id"] in read_events(reply.content)[0]["params"]["message"]
        assert said in text_of(reply)
    assert server.journal == ["echo hush"] * allow
    assert "jan_api_approvals_waiting 0.0" in gateway.get("/metrics").text


def test_a_client_that_leaves_cancels_its_call(gateway, server):
    with call(gateway, "echo", {"text": "left"}, token="t", stream=True):
        assert waiting(gateway)
    wait_until(lambda: not waiting(gateway))

    with pytest.raises(OSError, match="timed out"):
        call(gateway, "sleep", {"seconds": 60, "text": "left"}, timeout=0.5)
    wait_until(lambda: "cancelled left" in server.journal)


def test_a_notification_cancels_only_its_senders_call(gateway, server, background):
    other = add_key(gateway, "other", "--tools")
    running = background(call, gateway, "sleep", {"seconds": 60, "text": "mine"}, id=41)
    wait_until(lambda: "sleep mine" in server.journal)
    send(gateway, "notifications/cancelled", {"requestId": 41}, id=None, key=other)
    send(gateway, "notifications/cancelled", {"requestId": 42}, id=None)
    assert gateway.get("/status/data").json()["in_flight"] == 1

    send(gateway, "notifications/cancelled", {"requestId": 41}, id=None)
    assert "error" in response_in(running.result(10))
    wait_until(lambda: "cancelled mine" in server.journal)


@pytest.mark.parametrize("route", ["/mcp", "/orchestrations"])
def test_a_key_that_loses_a_tool_loses_its_calls(_stage, gateway, server, background, route):
    name = route[1:]
    key = add_key(gateway, name, "--tool", "test/*")
    if route == "/mcp":
        asking = background(call, gateway, "echo", {"text": "late"}, key=key)
    else:
        _stage[2].queue(Answer(calls=[Use("echo", {"text": "late"})]))
        asking = background(gateway.post, route, {"model": "model", "messages": HI}, key=key)
    wait_until(lambda: waiting(gateway))
    assert gateway.cli("keys", "edit", name, "--tool", "test/add").returncode == 0

    assert "may no longer run `test/echo`" in response_in(asking.result(10))["error"]["message"]
    assert (waiting(gateway), server.journal) == ([], [])


def test_a_server_that_is_down_is_named(start_gateway):
    gateway = start_gateway(
        table("server", api_key="operator") + table("tools.servers.gone", command="false")
    )
    for reply in (send(gateway, "tools/list"), call(gateway, "add")):
        assert "the MCP server `gone` is down" in response_in(reply)["error"]["message"]


@pytest.mark.real
def test_a_long_silence_is_filled_with_comments(gateway):
    reply = call(gateway, "sleep", {"seconds": 11})
    assert reply.content.count(b": keep-alive\n\n") >= 2
    assert text_of(reply) == "slept"
