"""`jan-api launch`, with programs in the agents' places that report what they were given."""

import json
import sys
import tomllib

import pytest

from tests.support.gateway import HI
from tests.support.processes import free_port
from tests.support.tables import table

AGENTS = ["claude", "codex", "opencode", "pi"]
SECRETS = {
    "OPERATOR": "the-key-of-the-operator",
    "PROVIDER": "the-key-of-the-provider",
    "SIGNATURE": "the-secret-in-a-header",
    "TRACKER": "the-token-of-an-mcp-server",
    "SEARCH": "the-key-in-an-mcp-variable",
}
ODD_NAME = 'org/it\'s a "model" $(true):q4 é'
REPORTER = f"""#!{sys.executable}
import json, os, sys
print(json.dumps({{"args": sys.argv[1:], "env": dict(os.environ)}}))
sys.exit(int(os.environ.get("EXIT_CODE", 0)))
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    for name in AGENTS:
        (folder / name).write_text(REPORTER)
        (folder / name).chmod(0o755)
    return {"PATH": str(folder)}


@pytest.fixture(scope="module")
def gateway(start_module_upstream, start_module_gateway):
    upstream = start_module_upstream(models=["big", "small", "unmeasured", ODD_NAME])
    return start_module_gateway(
        table("server", api_key="${OPERATOR}", prefix="/api")
        + upstream.provider(api_key="${PROVIDER}", headers={"x-signature": "v1 ${SIGNATURE}"})
        + table("models.big", context_window=1_000_000, max_output_tokens=64_000)
        + table("models.small", context_window=32_768)
        + table("groups.mixed", members=["small", "unmeasured", "big"])
        + table("groups.hollow", members=["gone"])
        + table("aliases", quick="small", vain="group/hollow")
        + table("tools.servers.a", url=upstream.url, headers={"Authorization": "Bearer ${TRACKER}"})
        + table("tools.servers.b", command="false", env={"API_KEY": "${SEARCH}", "PATH": "${PATH}"}),
        env=SECRETS,
    )


@pytest.fixture
def launch(gateway, installed):
    def run(*args, **env):
        result = gateway.cli("launch", *args, env=installed | env)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


def key_of(given):
    return given["env"].get("ANTHROPIC_AUTH_TOKEN") or given["env"]["JAN_API_CLIENT_KEY"]


def test_claude_gets_the_url_tiers_and_window(gateway, launch):
    given = launch("claude", "--model", "quick", "--opus", "big", "--", "--print", "--model=x")

    assert given["args"] == ["--disallowedTools=WebSearch", "--print", "--model=x"]
    assert (
        given["env"].items()
        >= {
            "ANTHROPIC_BASE_URL": gateway.root,
            "ANTHROPIC_MODEL": "quick",
            "ANTHROPIC_DEFAULT_OPUS_MODEL": "big",
            "ANTHROPIC_DEFAULT_SONNET_MODEL": "quick",
            "ANTHROPIC_DEFAULT_HAIKU_MODEL": "quick",
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "32768",
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "4096",
        }.items()
    )


def test_a_group_has_the_largest_window_that_failover_can_reach(launch):
    assert launch("claude", "--model", "group/mixed")["env"]["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "1000000"


def test_opencode_gets_a_provider_and_no_name_that_it_would_expand(gateway, launch):
    settings = json.loads(launch("opencode", "--model", "small")["env"]["OPENCODE_CONFIG_CONTENT"])
    provider = settings["provider"]["jan-api"]
    assert (settings["model"], provider["options"]["baseURL"]) == ("jan-api/small", gateway.url)
    assert provider["models"]["small"]["limit"] == {"context": 32_768, "output": 4096}

    text = launch("opencode", "--model", "up/{file:notes}")["env"]["OPENCODE_CONFIG_CONTENT"]
    assert ("{file:" in text, json.loads(text)["model"]) == (False, "jan-api/up/{file:notes}")


def test_codex_gets_a_provider_as_toml(gateway, launch):
    args = launch("codex", "--model", ODD_NAME, "--", "exec")["args"]

    settings = tomllib.loads("\n".join(args[1:-1:2]))
    assert settings["model"] == ODD_NAME
    assert settings["model_providers"][settings["model_provider"]]["base_url"] == gateway.url
    assert "model_context_window" not in settings
    assert args[-1] == "exec"


def test_pi_gets_a_provider_with_the_window(gateway, launch):
    provider = json.loads(launch("pi", "--model", "big")["env"]["JAN_API_PI_PROVIDER"])

    assert provider["baseUrl"] == gateway.url
    assert [(it["contextWindow"], it["maxTokens"]) for it in provider["models"]] == [(1_000_000, 32_000)]


@pytest.mark.parametrize("agent", AGENTS)
def test_the_agent_gets_a_key_for_models_alone_and_no_other(agent, gateway, launch):
    copies = {"HEADER": f"Bearer {SECRETS['OPERATOR']}", "JAN_API_KEY": "of-another-gateway"}
    given = launch(agent, EDITOR="vi", **copies)

    assert not [secret for secret in [*SECRETS.values(), *copies.values()] if secret in json.dumps(given)]
    assert given["env"]["EDITOR"] == "vi"
    key = key_of(given)
    assert key not in json.dumps(given["args"])
    assert gateway.chat("big", key=key).ok
    assert gateway.get("/approvals", key=key).status_code == 403
    assert gateway.post("/orchestrations", {"model": "big", "messages": HI}, key=key).status_code == 403


@pytest.mark.parametrize("agent", AGENTS)
def test_what_is_printed_starts_the_same_agent_in_a_shell(agent, gateway, installed, launch):
    args = [agent, "--model", ODD_NAME, "--", "a prompt; true"]
    script = gateway.cli("launch", "--print", *args).stdout
    from_shell = json.loads(gateway.home.run(["/bin/sh", "-c", script], env=gateway.env | installed).stdout)

    launched = launch(*args)
    assert from_shell["args"] == launched["args"]
    assert from_shell["env"].items() >= launched["env"].items()
    assert not [secret for secret in SECRETS.values() if secret in script + json.dumps(from_shell)]


def test_a_hosted_model_is_no_default_while_the_local_server_is_down(start_gateway, upstream):
    box = table("providers.box", base_url=f"http://127.0.0.1:{free_port()}/v1", kind="llama.cpp")
    gateway = start_gateway(box + upstream.provider(hosted=True))

    refused = gateway.cli("launch", "pi", "--print")

    assert (refused.returncode, "name it: --model model" in refused.stderr) == (1, True)
    assert gateway.cli("launch", "pi", "--print", "--model", "model").returncode == 0


def test_a_client_key_is_passed_on_but_not_printed(gateway, launch):
    key = gateway.cli("keys", "add", "laptop", "--models", "small").stdout.strip()

    given = launch("claude", JAN_API_CLIENT_KEY=key + "\r\n")

    assert (key_of(given), given["env"]["ANTHROPIC_MODEL"]) == (key, "small")
    assert key not in gateway.cli("launch", "claude", "--print", env={"JAN_API_CLIENT_KEY": key}).stdout


@pytest.mark.parametrize("right", ["tools", "admin", "operator"])
def test_a_key_with_more_rights_is_refused(right, gateway, installed):
    key = gateway.key if right == "operator" else gateway.cli("keys", "add", right, f"--{right}").stdout

    result = gateway.cli("launch", "pi", env=installed | {"JAN_API_CLIENT_KEY": key})

    assert (result.returncode, result.stdout) == (1, "")
    assert "may run or approve server-side tools" in result.stderr


def test_without_a_config_it_asks_for_a_client_key(gateway, home, installed):
    result = home.cli("launch", "pi", "--port", gateway.port, env=installed)
    assert result.returncode == 1
    assert "JAN_API_CLIENT_KEY" in result.stderr


def test_claudes_own_credentials_and_providers_are_left_behind(launch):
    theirs = {"ANTHROPIC_API_KEY": "sk-own", "CLAUDE_CODE_USE_BEDROCK": "1"}
    env = launch("claude", **theirs, ANTHROPIC_AUTH_TOKEN="own", API_TIMEOUT_MS="5")["env"]

    assert not theirs.keys() & env.keys()
    assert env["ANTHROPIC_AUTH_TOKEN"] != "own"
    assert env["API_TIMEOUT_MS"] == "5"


def test_the_gateway_is_not_reached_through_a_proxy(launch):
    env = launch("codex", HTTP_PROXY=f"http://127.0.0.1:{free_port()}", NO_PROXY="example.com")["env"]
    assert env["NO_PROXY"] == env["no_proxy"] == "example.com,127.0.0.1"


def test_the_exit_code_is_the_agents(gateway, installed):
    assert gateway.cli("launch", "pi", env=installed | {"EXIT_CODE": "7"}).returncode == 7


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        (["claude"], 0, "Using big."),
        (["claude", "--model", "unmeasured"], 0, "Set `context_window`"),
        (["claude", "--model", "unmeasured"], 0, "for the model that answers"),
        (["claude", "--model", "group/hollow"], 1, "No member of `group/hollow`"),
        (["claude", "--haiku", "vain"], 1, "No member of `vain`"),
        (["claude", "--model", "smal"], 1, "Nearest: small"),
        (["claude", "--haiku", "smal"], 1, "Nearest: small"),
        (["codex", "--opus", "big"], 2, "are for claude"),
        (["cursor"], 2, "'claude', 'codex', 'opencode', 'pi'"),
    ],
)
def test_it_says_what_to_do(args, code, message, gateway, installed):
    result = gateway.cli("launch", *args, env=installed)
    assert result.returncode == code
    assert message in result.stderr


def test_a_missing_agent_gets_its_install_command(gateway, tmp_path):
    result = gateway.cli("launch", "codex", env={"PATH": str(tmp_path)})
    assert result.returncode == 1
    assert "npm install -g @openai/codex" in result.stderr


def test_without_a_gateway_it_says_how_to_start_one(home, installed):
    result = home.cli("launch", "claude", "--port", free_port(), env=installed)
    assert result.returncode == 1
    assert "jan-api serve" in result.stderr
