"""POST /mcp, as the agents and the protocol's own conformance suite meet it."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.access.clients import KEYED, add_key
from tests.support import kit
from tests.support.agents import run_agent, run_client
from tests.support.answers import Answer, Use
from tests.support.tables import table
from tests.support.waiting import wait_until
from tests.tools.rig import with_mcp_client

FINAL = "The tools have answered."
CONFORMANCE_SERVER = Path(__file__).parents[1] / "tools/conformance_server.py"
# The suite has no option for a key.
WITH_KEY = """
import { subscribe } from "node:diagnostics_channel";
const header = ["authorization", `Bearer ${process.env.KEY}`];
subscribe("undici:request:create", ({ request }) => request.addHeader(...header));
subscribe("http.client.request.created", ({ request }) => request.setHeader(...header));
"""
TOOL_SCENARIOS = {
    "tools-list",
    "json-schema-2020-12",
    *(f"tools-call-{it}" for it in ("simple-text", "image", "audio", "embedded-resource", "mixed-content")),
    *(f"tools-call-{it}" for it in ("error", "with-progress")),
}
# A server's logs and its questions to a client are not relayed, since all keys share its one session.
NOT_RELAYED = {"tools-call-with-logging", "tools-call-sampling", "tools-call-elicitation"}


@pytest.fixture(scope="module")
def stage(start_module_gateway, start_module_upstream):
    upstream = start_module_upstream()
    everything = {"command": str(kit.npm_program("mcp-server-everything")), "env": {"PATH": kit.node_path()}}
    gateway = start_module_gateway(
        KEYED
        + table("tools", ask=["echo"])
        # The suite calls the first tool that is listed, which must not wait for approval.
        + table("tools.servers.conformance", command=sys.executable, args=[str(CONFORMANCE_SERVER)])
        + table("tools.servers.everything", **everything)
        + upstream.provider(dialect="openai")
    )
    # An agent begins without the tools of a server that is slow to list them.
    assert gateway.post("/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}).json()["result"]["tools"]
    return gateway, upstream, add_key(gateway, "agents", "--tools")


def approving(gateway, work):
    """What `work` gives, once the one call of it that waits has been allowed."""
    with ThreadPoolExecutor() as pool:
        working = pool.submit(work)
        wait_until(lambda: working.done() or gateway.get("/approvals").json()["approvals"], timeout=120)
        assert not working.done(), working.result()
        (approval,) = gateway.get("/approvals").json()["approvals"]
        assert gateway.cli("approvals", "allow", approval["id"]).returncode == 0
        return working.result()


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_an_agent_set_up_as_the_manual_says_calls_tools_and_waits_for_approval(stage, agent):
    gateway, upstream, key = stage
    url, env = (
        f"{gateway.root}/mcp",
        {"JAN_API_TOOLS_KEY": key, "ENABLE_TOOL_SEARCH": "false", "MCP_CONNECTION_NONBLOCKING": "0"},
    )
    if agent == "claude":
        adding = [
            "--transport",
            "http",
            "team",
            url,
            "--header",
            "Authorization: Bearer ${JAN_API_TOOLS_KEY}",
        ]
        args = ["--allowedTools", "mcp__team", "--print"]
    else:
        adding = ["team", "--url", url, "--bearer-token-env-var", "JAN_API_TOOLS_KEY"]
        settings = ("required=true", 'default_tools_approval_mode="approve"')
        args = [word for it in settings for word in ("--config", f"mcp_servers.team.{it}")]
    run_client(gateway, agent, [kit.npm_program(agent), "mcp", "add", *adding], env)

    def use(tool, arguments):
        def answer(request):
            names = [it["function"]["name"] for it in request.json["tools"]]
            (name,) = [it for it in names if it.replace("_", "-").endswith(f"team--{tool}")]
            return Answer(calls=[Use(name, arguments, id=f"call_{tool}")])(request)

        return answer

    steps = [
        use("get-sum", {"a": 20, "b": 22}),
        use("get-tiny-image", {}),
        use("echo", {"message": "marzipan"}),
    ]
    upstream.queue(*steps, Answer(FINAL))
    assert FINAL in approving(gateway, lambda: run_agent(gateway, agent, "Use the tools.", *args, env=env))
    history = json.dumps(upstream.last.json["messages"])
    assert "is 42" in history and "data:image/png;base64," in history and "Echo: marzipan" in history


def test_the_sdk_gets_a_result_after_approval_and_the_progress_of_a_long_call(stage):
    gateway, _, key = stage
    reports = []

    async def note(progress, total, message):
        reports.append((progress, total))

    async def work(client):
        await client.call_tool("trigger-long-running-operation", {"duration": 1, "steps": 2}, None, note)
        weather = await client.call_tool("get-structured-content", {"location": "Chicago"})
        assert "temperature" in weather.structured_content
        return (await client.call_tool("echo", {"message": "nougat"})).content[0].text

    assert approving(gateway, lambda: with_mcp_client(gateway, work, key)) == "Echo: nougat"
    assert reports == [(1, 2), (2, 2)]


@pytest.mark.parametrize(
    ("version", "others", "failing"),
    [
        ("2025-11-25", {"server-initialize", "ping", "dns-rebinding-protection"}, NOT_RELAYED),
        ("2026-07-28", {"http-header-validation", "http-custom-header-server-validation"}, set()),
    ],
)
def test_the_conformance_suites_tool_scenarios(stage, tmp_path, version, others, failing):
    gateway, _, key = stage
    suite = [kit.npm_program("conformance"), "server", "--url", f"{gateway.root}/mcp", "--suite", "all"]
    # It fails as a whole, over resources and prompts, so its report has to say which scenarios passed.
    command = ["sh", "-c", '"$@"; true', "sh", *suite, "--spec-version", version, "--output-dir", tmp_path]
    env = {"KEY": key, "NODE_OPTIONS": f"--import=data:text/javascript,{quote(WITH_KEY)}"}
    run_client(gateway, "conformance", command, env)
    passed = {}
    for report in tmp_path.glob("*/checks.json"):
        name = report.parent.name.removeprefix("server-").rsplit("-", 6)[0]
        statuses = {check["status"] for check in json.loads(report.read_text())}
        passed[name] = "SUCCESS" in statuses and "FAILURE" not in statuses
    about_tools = {name for name in passed if name.startswith("tools-")} | TOOL_SCENARIOS
    assert {name for name in about_tools | others if not passed[name]} == failing
