import sys

import pytest

from jan_api.access.exposure import exposure_problems
from jan_api.config.schema import Config, Server, Tools, ToolServer


def with_server(**settings):
    return Config(server=Server(**settings))


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (with_server(host="0.0.0.0"), "server.host"),
        (with_server(host="::"), "server.host"),
        (with_server(host=""), "server.host"),
        (with_server(host="192.168.1.20"), "server.host"),
        (with_server(trusted_hosts=[" * "], allow_anonymous=True), "server.trusted_hosts"),
        (Config(tools=Tools(servers={"files": ToolServer(command="npx")})), "tools.servers"),
        (Config(tools=Tools(mcp_config="mcp.json")), "tools.mcp_config"),
    ],
)
def test_what_needs_a_key(config, key):
    [problem] = exposure_problems(config, has_key=False)
    assert problem.startswith(f"{key}: ")
    assert "jan-api keys add" in problem
    assert exposure_problems(config, has_key=True) == []


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"host": "::1"},
        {"host": "localhost"},
        {"host": "0.0.0.0", "allow_anonymous": True},
        {"trusted_hosts": ["app://obsidian.md"], "redis_url": "redis://:secret@127.0.0.1:6379/2"},
    ],
)
def test_what_needs_none(settings):
    assert exposure_problems(with_server(**settings), has_key=False) == []


@pytest.mark.parametrize("entry", ["", "*.example.com", "a.example, b.example", "10.0.0.0/8", "null"])
def test_an_entry_that_could_never_match_is_named(entry):
    [problem] = exposure_problems(with_server(trusted_hosts=[entry]), has_key=True)
    assert problem.startswith(f"server.trusted_hosts: {entry!r}")


@pytest.mark.parametrize("url", ["redis://:secret/1@127.0.0.1", "redis://:secret@127.0.0.1?tiemout=1"])
def test_a_bad_redis_url_is_reported_without_its_password(url):
    [problem] = exposure_problems(with_server(redis_url=url), has_key=True)
    assert problem.startswith("server.redis_url: ")
    assert "secret" not in problem


def test_redis_needs_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    [problem] = exposure_problems(with_server(redis_url="redis://127.0.0.1"), has_key=True)
    assert "`redis` extra" in problem
