"""`status` and `models`, which ask a running gateway."""

import json
import re

import pytest
from click.testing import CliRunner

from jan_api.cli.main import main
from tests.support.processes import free_port
from tests.support.replies import error
from tests.support.tables import table
from tests.support.waiting import wait_until


def test_models_lists_ids_as_plain_text(start_gateway, upstream):
    upstream.models = ["[bold]m\x1b[2J"]
    toml = (
        table("server", api_key="operator")
        + upstream.provider(models=["listed"])
        + upstream.provider("raw", models=[])
    )
    gateway = start_gateway(toml + table("models.listed", context_window=32768))
    wait_until(lambda: len(json.loads(gateway.cli("models", "--json").stdout)) == 2)
    output = gateway.cli("models").stdout
    assert re.search(r"listed +remote +hosted +32,768", output)
    assert "raw/[bold]m\\x1b[2J" in output


def test_status_shows_cost_budgets_and_that_capture_is_on(start_gateway, upstream):
    price = table("models.model", price={"input": 1000.0, "output": 2000.0})
    gateway = start_gateway(table("server", capture=3) + upstream.provider(hosted=True, budget=5) + price)
    gateway.chat()
    wait_until(lambda: "18 tokens, cost $0.025\n" in gateway.cli("status").stdout)
    output = gateway.cli("status").stdout
    assert "Budget of the provider up: $0.025 of $5.00 a month" in output and "Capture is on" in output


def test_status_shows_providers_and_why_calls_failed(start_gateway, upstream):
    gateway = start_gateway(table("server", api_key="operator") + upstream.provider())
    assert gateway.chat().ok
    upstream.queue(error(500), error(500))
    gateway.chat()
    wait_until(lambda: "2 requests, 1 error" in gateway.cli("status").stdout)
    output = gateway.cli("status").stdout
    assert re.search(rf"at {gateway.url}, up \S+: Serving, with 1 problem", output)
    assert re.search(r"provider +up +\w+", output)
    assert re.search(r"ago +model +502 +up/model: had an error of its own", output)
    assert json.loads(gateway.cli("status", "--json").stdout)["workers"] == 1


@pytest.mark.parametrize("command", ["status", "models"])
def test_without_a_gateway_it_says_how_to_start_one(home, command):
    port = free_port()
    result = home.cli(command, "--port", port)
    assert result.returncode == 1
    assert f"No gateway is running at http://127.0.0.1:{port}" in result.stderr


@pytest.fixture(scope="module")
def keyed(start_module_gateway, start_module_upstream):
    """A gateway whose only key is an admin's client key, and that key as it was printed."""
    gateway = start_module_gateway(start_module_upstream().provider())
    return gateway, gateway.cli("keys", "add", "ops", "--admin").stdout


@pytest.mark.parametrize("command", ["status", "models"])
def test_with_client_keys_alone_the_key_comes_from_the_environment(keyed, command):
    gateway, key = keyed
    wait_until(lambda: "Export a key as JAN_API_KEY" in gateway.cli(command).stderr)
    assert gateway.cli(command, env={"JAN_API_KEY": key}).returncode == 0
    assert "characters that no key has" in gateway.cli(command, env={"JAN_API_KEY": f"“{key}”"}).stderr


@pytest.mark.parametrize("agent", ["claude", "codex", "pi"])
def test_launch_does_not_take_that_key(keyed, agent):
    gateway, key = keyed
    wait_until(lambda: gateway.cli("models").returncode)
    result = gateway.cli("launch", agent, "--print", env={"JAN_API_KEY": key.strip()})
    assert (result.returncode, result.stdout) == (1, "")
    assert "JAN_API_CLIENT_KEY" in result.stderr


def test_no_proxy_sees_the_key_even_if_the_gateway_has_a_public_address(start_gateway, upstream, monkeypatch):
    gateway = start_gateway(table("server", api_key="operator"))
    monkeypatch.setattr("jan_api.http_client.is_private_host", lambda _host: False)
    env = {"http_proxy": f"http://127.0.0.1:{upstream.port}", "no_proxy": None, "NO_PROXY": None}
    result = CliRunner().invoke(main, ["models", "--config", gateway.config_path], env=env)
    assert (result.exit_code, upstream.probes) == (0, [])


def test_another_server_on_the_port_is_not_taken_for_the_gateway(home, upstream):
    result = home.cli("models", "--port", upstream.port)
    assert (result.returncode, "other than jan-api" in result.stderr) == (1, True)
