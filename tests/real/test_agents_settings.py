"""`jan-api launch` beside the settings that users of the real agents already have."""

import json

import pytest

from tests.support.agents import run_agent, shell_call
from tests.support.answers import Answer
from tests.support.tables import table
from tests.support.upstream import GREETING

AGENTS = ["claude", "codex", "pi"]
SECRETS = {"JAN_API_KEY": "the-key-of-the-operator", "PROVIDER_KEY": "the-key-of-the-provider"}
# A slash and a colon both mean something to pi.
MODEL = "org/coder:high"


@pytest.fixture
def gateway(upstream, start_gateway):
    provider = upstream.provider(models=["other", MODEL], api_key="${PROVIDER_KEY}")
    return start_gateway(table("server", api_key="${JAN_API_KEY}") + provider, env=SECRETS)


def own_settings(agent, elsewhere):
    if agent == "claude":
        env = {"ANTHROPIC_BASE_URL": elsewhere, "ANTHROPIC_AUTH_TOKEN": "own", "ANTHROPIC_MODEL": "own"}
        return ".claude/settings.json", json.dumps({"model": "opus", "env": env})
    if agent == "codex":
        provider = table("model_providers.own", name="own", base_url=elsewhere)
        return ".codex/config.toml", f'model = "own"\nmodel_provider = "own"\n{provider}'
    provider = {"baseUrl": elsewhere, "api": "openai-completions", "apiKey": "own", "models": [{"id": MODEL}]}
    return ".pi/agent/models.json", json.dumps({"providers": {"own": provider}})


@pytest.mark.parametrize("agent", AGENTS)
def test_its_own_settings_neither_win_nor_change(agent, gateway, upstream, start_upstream):
    elsewhere = start_upstream()
    name, text = own_settings(agent, elsewhere.url)
    path = gateway.home.path / name
    path.parent.mkdir(parents=True)
    path.write_text(text)
    proxy = {"HTTP_PROXY": f"http://127.0.0.1:{elsewhere.port}"}
    args = ["--config", "hide_agent_reasoning=true"] if agent == "codex" else []

    assert GREETING in run_agent(gateway, agent, "Hi", *args, options=["--model", MODEL], env=proxy)

    assert upstream.last.json["model"] == MODEL
    assert path.read_text().startswith(text)


@pytest.mark.parametrize("agent", AGENTS)
def test_its_shell_sees_no_key_of_the_gateways(agent, gateway, upstream):
    upstream.queue(Answer(calls=[shell_call(agent, 'echo "<$JAN_API_KEY$PROVIDER_KEY$COLOUR>"')]))

    run_agent(gateway, agent, "Show the variables.", env={"COLOUR": "teal"})

    assert "<teal>" in upstream.last.json["messages"][-1]["content"]
