import json
import sys

import psutil
from msgspec.structs import replace

from jan_api.config.schema import Tools
from tests.support.processes import is_running
from tests.support.waiting import wait_until
from tests.tools.rig import Run, offered, turn, use, whoami


def test_without_servers_the_sdk_is_not_imported_and_no_thread_starts(home):
    script = """
import sys, threading, pathlib
import jan_api.tools.loop
from jan_api.config.schema import Tools
from jan_api.tools.toolbox import Toolbox
Toolbox(Tools(enabled=True), pathlib.Path()).offer()
print(sorted({"mcp", "anyio", "asyncio"} & set(sys.modules)), threading.active_count())
"""
    assert home.run([sys.executable, "-c", script]).stdout == "[] 1\n"


def test_reconfiguring_keeps_unchanged_sessions_and_running_calls(start_mcp, open_toolbox):
    kept, changed = start_mcp(), start_mcp()
    toolbox = open_toolbox({"kept": kept.entry(), "changed": changed.entry()})
    kept_pid = whoami(toolbox, "kept__whoami")["pid"]
    old = psutil.Process(whoami(toolbox, "changed__whoami")["pid"])
    finished = Run(toolbox, turn(use("changed__sleep", seconds=2))).in_background()
    wait_until(lambda: changed.journal)

    servers = {"kept": kept.entry(timeout=99), "changed": changed.entry(env={"NEW": "1"})}
    toolbox.reconfigure(Tools(servers=servers, timeout=50))
    assert whoami(toolbox, "changed__whoami")["env"]["NEW"] == "1"
    assert whoami(toolbox, "kept__whoami")["pid"] == kept_pid
    assert finished.result(30).texts == ["slept"]
    wait_until(lambda: not is_running(old))

    toolbox.reconfigure(replace(toolbox.policy, servers={"kept": kept.entry()}))
    assert whoami(toolbox)["pid"] == kept_pid


def test_edits_to_the_servers_file_apply_and_a_broken_one_changes_nothing(start_mcp, open_toolbox, tmp_path):
    path, entry = tmp_path / "mcp_config.json", start_mcp().settings
    toolbox = open_toolbox(mcp_config=path)
    assert "No such file" in toolbox.status()[0]["problem"]

    path.write_text(json.dumps({"mcpServers": {"test": entry, "bad": {}}}))
    wait_until(lambda: "echo" in offered(toolbox), timeout=60)
    assert {row["name"]: row["state"] for row in toolbox.status()}["bad"] == "down"
    child = psutil.Process(whoami(toolbox)["pid"])

    path.write_text('{"mcpServers": {')
    wait_until(lambda: "not valid JSON" in toolbox.status()[-1]["problem"])
    assert whoami(toolbox)["pid"] == child.pid

    path.write_text(json.dumps({"mcpServers": {"test": entry | {"active": False}}}))
    wait_until(lambda: not toolbox.status() and not is_running(child))
    assert offered(toolbox) == []
