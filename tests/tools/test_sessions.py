import logging
import os
import signal
import sys
import threading
import time
from functools import cache

import psutil
import pytest

from jan_api.config.schema import Tools, ToolServer
from jan_api.errors import GatewayError
from jan_api.tools import session
from tests.support.processes import is_running
from tests.support.waiting import wait_until
from tests.tools.rig import TRANSPORTS, Run, offered, run_tools, turn, use, whoami

# Each start of a server costs most of a second, so the oldest transport's faults are left to --real.
SSE = pytest.param("sse", marks=pytest.mark.real)
each_transport = pytest.mark.parametrize("transport", TRANSPORTS)
each_protocol = pytest.mark.parametrize("mode", ["stdio", "http", "http --old-protocol", SSE])


@pytest.fixture(scope="module")
def _connections(start_module_mcp, open_module_toolbox):
    @cache
    def connect(mode):
        server = start_module_mcp(*mode.split())
        return server, open_module_toolbox({"test": server.entry()})

    return connect


@pytest.fixture
def connected(_connections, mode):
    """A server and a toolbox that is connected to it, shared by the tests of one mode."""
    server, toolbox = _connections(mode)
    toolbox.reconfigure(Tools(servers={"test": server.entry()}))
    wait_until(lambda: verdict(toolbox)["state"] == "up", timeout=60)
    server.forget()
    return server, toolbox


def verdict(toolbox):
    toolbox.wait_for_servers()
    return toolbox.status()[0]


@each_transport
def test_an_early_request_gets_every_page_of_tools_and_large_results(start_mcp, open_toolbox, transport):
    toolbox = open_toolbox({"test": start_mcp(transport, "--tools", "23").entry()})
    run = run_tools(toolbox, use("add", a=2, b=3), use("picture", padding=2_000_000))
    assert len(run.prompts[0].tools) == 23
    assert run.texts == ["5", "A pixel."]
    assert len(run.results[1].content[1].data) > 2_000_000
    assert (verdict(toolbox)["transport"], verdict(toolbox)["state"]) == (transport, "up")


@each_protocol
def test_a_timeout_and_a_client_that_leaves_cancel_the_tool(connected):
    server, toolbox = connected
    pid = whoami(toolbox)["pid"]
    toolbox.reconfigure(Tools(servers={"test": server.entry(timeout=1)}))
    run = run_tools(toolbox, use("sleep", seconds=60, text="slow"))
    assert (run.texts, run.outcomes) == (["ERROR: Tool call 'sleep' timed out after 1 seconds"], ["timeout"])
    wait_until(lambda: "cancelled slow" in server.journal)

    toolbox.sessions["test"].timeout = 60
    run = Run(toolbox, turn(use("sleep", seconds=60, text="left")))
    finished = run.in_background()
    wait_until(lambda: "sleep left" in server.journal)
    run.call.cancel(GatewayError(499, "The client left."))
    assert finished.exception(10).status == 499
    wait_until(lambda: "cancelled left" in server.journal)
    assert run.outcomes == ["cancelled"]
    assert whoami(toolbox)["pid"] == pid


@each_protocol
def test_progress_puts_the_timeout_off_up_to_the_ceiling(connected, monkeypatch):
    server, toolbox = connected
    toolbox.reconfigure(Tools(servers={"test": server.entry(timeout=0.7)}))
    monkeypatch.setattr(session, "LONGEST_CALL_SECONDS", 60)
    assert run_tools(toolbox, use("work", steps=18, pause=0.05)).texts == ["worked"]

    monkeypatch.setattr(session, "LONGEST_CALL_SECONDS", 0.8)
    endless = run_tools(toolbox, use("work", steps=10_000, pause=0.05))
    assert endless.texts == ["ERROR: Tool call 'work' timed out after 0.8 seconds"]
    toolbox.sessions["test"].timeout = 60


@each_protocol
def test_a_server_killed_mid_call_comes_back_and_the_call_is_not_repeated(connected, monkeypatch):
    server, toolbox = connected
    hang_up = session.Session._hang_up

    def hang_up_as_on_a_busy_machine(self, line):
        time.sleep(0.2 if threading.current_thread() is self.thread else 0)
        hang_up(self, line)

    monkeypatch.setattr(session.Session, "_hang_up", hang_up_as_on_a_busy_machine)
    run = run_tools(toolbox, use("crash"))
    assert run.texts == ["ERROR: Tool call 'crash' failed at MCP server 'test': it closed the connection"]
    assert run.reply.blocks[0].text == "Done."
    # Its port may outlast its connections by a moment, and would pass for that of the new server.
    server.kill()
    server.start()
    wait_until(lambda: verdict(toolbox)["state"] == "up", timeout=60)
    assert run_tools(toolbox, use("add", a=1, b=1)).texts == ["2"]
    assert server.journal == ["crash"]


@pytest.mark.parametrize("transport", [pytest.param("stdio", marks=pytest.mark.real), "http", SSE])
def test_a_server_that_hangs_is_given_up(start_mcp, open_toolbox, monkeypatch, transport):
    monkeypatch.setattr(session, "_SHORTEST_LISTING_SECONDS", 0.5)
    toolbox = open_toolbox({"test": start_mcp(transport).entry(timeout=0.5)})
    toolbox.wait_for_servers()
    assert run_tools(toolbox, use("freeze")).outcomes == ["timeout"]
    wait_until(lambda: "has not answered" in toolbox.status()[0]["problem"], timeout=30)
    if transport == "stdio":
        wait_until(lambda: run_tools(toolbox, use("add", a=1, b=1)).texts == ["2"], timeout=60)


@each_protocol
def test_the_tool_list_follows_the_servers_announcements(connected):
    _, toolbox = connected
    run_tools(toolbox, use("add", a=1, b=1))
    before = toolbox.policy().offer
    assert toolbox.policy().offer is before
    run_tools(toolbox, use("learn", name="fresh"))
    wait_until(lambda: "fresh" in offered(toolbox))
    assert run_tools(toolbox, use("fresh", text="hi")).texts == ["hi"]


def test_a_child_that_dies_idle_is_started_again(start_mcp, open_toolbox):
    toolbox = open_toolbox({"test": start_mcp().entry()})
    first = toolbox.sessions["test"]
    pid = whoami(toolbox)["pid"]
    tools = first.tools
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: toolbox.status()[0]["state"] == "connecting")
    assert whoami(toolbox)["pid"] != pid
    assert first.tools is tools


@pytest.mark.parametrize("mode", ["http --old-protocol", "http --old-protocol --unknown-session-400"])
def test_a_call_on_an_expired_session_runs_once_on_a_new_one(connected):
    server, toolbox = connected
    assert verdict(toolbox)["state"] == "up"
    server.kill()
    server.start()
    assert run_tools(toolbox, use("echo", text="once")).texts == ["once"]
    assert server.journal == ["echo once"]


@pytest.mark.parametrize("transport", ["http", SSE])
def test_a_dead_server_is_named_until_it_appears(start_mcp, open_toolbox, transport):
    server = start_mcp(transport, started=False)
    toolbox = open_toolbox({"late": server.entry()})
    with pytest.raises(GatewayError, match="`late` is down"):
        Run(toolbox).finish()
    assert "cannot be reached" in verdict(toolbox)["problem"]
    server.start()
    wait_until(lambda: "echo" in offered(toolbox), timeout=60)
    assert verdict(toolbox)["problem"] == ""


def test_a_silent_server_holds_early_requests_only_until_the_connect_timeout(open_toolbox):
    mute = ToolServer(command="sh", args=["-c", "while read line; do :; done"])
    toolbox = open_toolbox({"mute": mute}, connect_timeout=0.5)
    with pytest.raises(GatewayError, match="`mute` is down"):
        Run(toolbox).finish()
    assert verdict(toolbox)["problem"] == "it did not answer within 0.5 s"
    assert toolbox.first_attempts() == []


@pytest.mark.parametrize(("transport", "path"), [("sse", "/events"), ("http", "/sse")])
def test_the_transport_is_found_whatever_the_path(start_mcp, open_toolbox, transport, path):
    server = start_mcp(transport, "--path", path)
    toolbox = open_toolbox({"test": server.entry(url=f"http://127.0.0.1:{server.port}{path}")})
    assert (verdict(toolbox)["state"], verdict(toolbox)["transport"]) == ("up", transport)


@pytest.mark.parametrize("transport", ["http", SSE])
def test_headers_are_sent_and_a_refusal_names_its_cause(start_mcp, open_toolbox, transport):
    server = start_mcp(transport, "--token", "right")
    toolbox = open_toolbox(
        {
            "good": server.entry(headers={"Authorization": "Bearer right"}),
            "wrong": server.entry(headers={"Authorization": "Bearer wrong"}),
            "lost": server.entry(headers={"Authorization": "Bearer right"}, url=server.settings["url"] + "x"),
        }
    )
    toolbox.wait_for_servers()
    good, wrong, lost = (row["problem"] for row in toolbox.status())
    assert good == ""
    assert "HTTP 401; check the credentials" in wrong
    assert "HTTP 404; check `url`" in lost


def test_a_private_servers_headers_never_go_to_a_proxy(start_upstream, open_toolbox, monkeypatch):
    proxy, server = start_upstream(), start_upstream()
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.port}")
    # The one address that is private but not loopback, and yet reaches a server on 127.0.0.1.
    verdict(
        open_toolbox({"lan": ToolServer(url=f"http://0.0.0.0:{server.port}/mcp", headers={"X-Key": "k"})})
    )
    assert (proxy.requests, server.last.headers["X-Key"]) == ([], "k")


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"command": "no-such-program"}, "cannot run `no-such-program`: No such file or directory"),
        (
            {"command": sys.executable, "args": ["-c", "import nothing_here"]},
            "No module named 'nothing_here'",
        ),
        (
            {"command": "sh", "args": ["-c", 'echo "bad $KEY" >&2'], "env": {"KEY": "sk-very-secret"}},
            "it did not start: bad ***",
        ),
        ({"url": "localhost:8000/mcp"}, "must be an http or https URL"),
        ({"url": "http://127.0.0.1:1", "headers": {"X-Key": "sk-very-secret\n"}}, "'X-Key' must be one line"),
    ],
)
def test_a_bad_entry_is_reported_by_name_without_its_secrets(open_toolbox, caplog, settings, problem):
    with caplog.at_level(logging.WARNING, "jan_api"):
        row = verdict(open_toolbox({"odd": ToolServer(**settings)}))
    assert (row["name"], row["state"]) == ("odd", "down")
    assert problem in row["problem"]
    assert "'odd'" in caplog.text
    assert "sk-very-secret" not in caplog.text


def test_a_server_that_keeps_failing_is_started_ever_less_often(open_toolbox, tmp_path):
    note = f"import time; print(time.monotonic(), file=open({str(tmp_path / 'starts')!r}, 'a'))"
    (tmp_path / "starts").touch()
    open_toolbox({"bad": ToolServer(command=sys.executable, args=["-c", note])})
    wait_until(lambda: len((tmp_path / "starts").read_text().split()) >= 3, timeout=30)
    first, second, third = map(float, (tmp_path / "starts").read_text().split()[:3])
    assert second - first >= 0.5
    assert third - second >= 1


def test_a_child_gets_its_own_settings_and_nothing_of_the_gateways(
    start_mcp, open_toolbox, monkeypatch, tmp_path
):
    monkeypatch.setenv("JAN_API_KEY", "secret")
    env = {"odd.name": "a b=c", "LC_ALL": "C.UTF-8"}
    about = whoami(open_toolbox({"test": start_mcp().entry(env=env, cwd=tmp_path)}))
    assert about["env"].items() >= env.items()
    # macOS adds the last one to every process.
    defaults = {"HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER", "__CF_USER_TEXT_ENCODING"}
    assert set(about["env"]) - defaults == set(env)
    assert about["cwd"] == str(tmp_path.resolve())


@pytest.mark.real
def test_closing_ends_a_stubborn_child_and_its_running_call(start_mcp, open_toolbox):
    server = start_mcp("stdio", "--stubborn")
    toolbox = open_toolbox({"test": server.entry()})
    child = psutil.Process(whoami(toolbox)["pid"])
    finished = Run(toolbox, turn(use("sleep", seconds=600))).in_background()
    wait_until(lambda: server.journal)
    toolbox.close()
    assert finished.result(10).outcomes == ["error"]
    wait_until(lambda: not is_running(child))
