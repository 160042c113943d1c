import json

import pytest

from jan_api.config.schema import ToolServer
from jan_api.tools.json_file import UnreadableFile
from jan_api.tools.mcp_config import read_mcp_config

URL = "http://127.0.0.1:8000/mcp"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "t0")
    monkeypatch.delenv("UNSET", raising=False)

    def read(entries):
        path = tmp_path / "mcp_config.json"
        path.write_text(json.dumps({"mcpServers": entries, "mcpSettings": {}}), encoding="utf-8-sig")
        return read_mcp_config(path)

    return read


@pytest.mark.parametrize(
    ("entry", "server"),
    [
        (
            {"command": "npx", "args": ["-y", "x"], "env": {}, "active": True, "official": True},
            {"command": "npx", "args": ["-y", "x"]},
        ),
        (
            {"command": "", "args": [], "type": "http", "url": URL, "timeout": 9},
            {"url": URL, "type": "http", "timeout": 9},
        ),
        ({"command": "old", "type": "SSE", "url": URL, "timeout": None}, {"url": URL, "type": "sse"}),
        ({"type": "streamable-http", "url": URL}, {"url": URL, "type": "http"}),
        (
            {"command": "npx -y x '/My Files'", "args": []},
            {"command": "npx", "args": ["-y", "x", "/My Files"]},
        ),
        (
            {"command": "/My Tools/x", "args": ["a"], "disabledTools": []},
            {"command": "/My Tools/x", "args": ["a"]},
        ),
        ({"serverUrl": f" {URL} "}, {"url": URL}),
        (
            {"url": URL, "headers": {"Authorization": "Bearer ${env:TOKEN}", "A": "${UNSET:-b}"}},
            {"url": URL, "headers": {"Authorization": "Bearer t0", "A": "b"}},
        ),
        (
            {"command": "x", "args": ["--port", 80], "env": {"DEBUG": True, "NONE": None}},
            {"command": "x", "args": ["--port", "80"], "env": {"DEBUG": "true"}},
        ),
        (
            {"command": "x", "args": ["Auth:${AUTH}"], "env": {"AUTH": "${TOKEN}"}},
            {"command": "x", "args": ["Auth:${AUTH}"], "env": {"AUTH": "t0"}},
        ),
    ],
)
def test_entries_are_read_as_the_apps_write_them(read, entry, server):
    assert read({"one": entry}) == ({"one": ToolServer(**server)}, {})


def test_a_programs_own_path_may_have_spaces(read, tmp_path):
    (program := tmp_path / "my server").touch()
    assert read({"one": {"command": str(program)}}) == ({"one": ToolServer(command=str(program))}, {})


def test_a_file_whose_servers_are_gone_has_none_and_is_not_broken(read):
    servers, problems = read(None)
    assert (servers, "names no servers" in problems["mcp_config.json"]) == ({}, True)


def test_cwd_is_taken_from_the_files_folder(read, tmp_path):
    assert read({"one": {"command": "x", "cwd": "work"}})[0]["one"].cwd == tmp_path / "work"


@pytest.mark.parametrize(
    "switch",
    [
        {"active": False},
        {"Active": "false"},
        {"active": 0},
        {"disabled": True},
        {"enabled": False},
        {"isActive": False},
    ],
)
def test_an_inactive_entry_is_left_alone(read, switch):
    assert read({"one": {"command": "${UNSET}", **switch}}) == ({}, {})


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ("npx", "write an object"),
        ({}, '"command" (for stdio) or "url"'),
        ({"command": "x", "url": URL}, "give either"),
        ({"command": "x", "args": "-y x"}, "`args`"),
        ({"command": "x", "cwd": ["a"]}, "`cwd`"),
        ({"command": "x", "active": "maybe"}, "true or false"),
        ({"command": "x", "envFile": ".env"}, "envFile"),
        ({"command": "x 'y"}, "never closed"),
        ({"command": "x", "disabledTools": ["delete"]}, "tools.deny"),
        ({"url": URL, "type": "websocket"}, '"type" must be'),
        ({"command": "x", "env": {"KEY": "${env:UNSET}"}}, "UNSET is unset"),
    ],
)
def test_a_bad_entry_costs_only_itself(read, entry, problem):
    servers, problems = read({"bad": entry, "good": {"command": "x"}})
    assert (list(servers), list(problems)) == (["good"], ["bad"])
    assert problem in problems["bad"]


def test_a_file_of_another_shape_says_what_it_needs(read):
    with pytest.raises(UnreadableFile, match="mcpServers"):
        read([])
