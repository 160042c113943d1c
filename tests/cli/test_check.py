import re
import sys

import pytest

from tests.engines import scripted_llama
from tests.engines.files import write_gguf, write_jan_model
from tests.support.processes import free_port
from tests.support.replies import error, raw
from tests.support.tables import table


@pytest.fixture
def check(home):
    """The exit code, and each row's state and details by its kind and name."""

    def run(toml):
        (home.path / "config.toml").write_text(toml)
        result = home.cli("check", "--config", "config.toml")
        text = re.sub(r"\n +", " ", result.stdout)
        rows = re.findall(r"(?m)^(\S+(?: server)?) +(\S+) +(ok|warning|down) *(.*)", text)
        assert "sk-" not in result.stdout + result.stderr
        return result.returncode, {
            f"{kind} {name}": f"{state}: {details}" for kind, name, state, details in rows
        }

    return run


def demand_key(upstream, route, reply):
    def answer(request):
        return (
            reply if request.headers["Authorization"] == "Bearer sk-right" else error(401, "Bad key sk-wrong")
        )

    upstream.on(route, answer)


def test_a_healthy_config_passes_and_sends_no_prompt(check, upstream):
    groups = table("groups.all", members=["model", "up/model"]) + table("aliases", fast="group/all")
    code, rows = check(upstream.provider() + groups)
    assert code == 0
    assert [row.split(":")[0] for row in rows.values()] == ["ok"] * 3
    assert list(rows) == ["provider up", "group all", "alias fast"]
    assert all(request.json == {} for request in upstream.requests)


@pytest.mark.parametrize("guarded", ["/models", "/chat/completions"])
def test_a_wrong_key_is_found_even_where_the_model_list_is_public(check, upstream, guarded):
    demand_key(upstream, guarded, {"data": [{"id": "model"}]})
    code, rows = check(upstream.provider(api_keys=["sk-right", "sk-wrong"]) + upstream.provider("keyless"))
    assert code == 1
    assert "refused key 2 of 2" in rows["provider up"]
    assert "set `api_key`" in rows["provider keyless"]


@pytest.mark.parametrize("path", ["", "/v1/chat/completions", "/v2", "/v1/v1"])
@pytest.mark.parametrize("wrong", [error(404), raw("<html>", content_type="text/html")])
def test_a_wrong_base_url_gets_the_right_one(check, upstream, path, wrong):
    upstream.on("/models", lambda request: {"data": []} if request.path == "/v1/models" else wrong)
    code, rows = check(upstream.provider(base_url=upstream.url.removesuffix("/v1") + path))
    assert code == 1
    assert f'write base_url = "{upstream.url}"' in rows["provider up"]


def test_a_server_that_only_transcribes_is_not_taken_for_a_wrong_base_url(check, upstream):
    upstream.on("/models", error(404))
    config = upstream.provider()
    upstream.on("/chat/completions", error(404))
    assert "there is no API" in check(config)[1]["provider up"]
    upstream.on("/audio/transcriptions", error(400))
    assert check(config)[1]["provider up"].startswith("ok")


def test_dead_providers_and_mistyped_names(check, upstream):
    toml = upstream.provider(models=["model", "modle"])
    toml += table("providers.dead", base_url=f"http://127.0.0.1:{free_port()}/v1")
    toml += table("groups.some", members=["dead/x", "model"]) + table("groups.none", members=["dead/x"])
    code, rows = check(toml + table("groups.typo", members=["moddel"]))
    assert code == 1
    assert "did you mean `model`" in rows["provider up"]
    assert "start the server" in rows["provider dead"]
    assert rows["group some"].startswith("warning: `dead/x`")
    assert rows["group none"].startswith("down")
    assert re.match("down: .*moddel.*`model`", rows["group typo"])


@pytest.mark.parametrize("kind", ["generic", "llama.cpp"])
def test_a_mistyped_id_behind_a_providers_name_is_a_warning(check, upstream, kind):
    upstream.on("/models", {"data": [{"id": "qwen3", "status": {"value": "unloaded"}}]})
    names = table("groups.g", members=["up/qwen3", "up/qwn3"]) + table("aliases", a="up/qwn3")
    code, rows = check(upstream.provider(kind=kind, models=[]) + names)
    assert code == 0
    assert rows["group g"] == rows["alias a"] == "warning: up does not list `qwn3`; did you mean `qwen3`?"


def test_a_llama_server_with_one_model_answers_to_the_names_in_its_config(check, upstream):
    aliases = table("aliases", a="up/mine", b="up/other")
    _, rows = check(upstream.provider(kind="llama.cpp", models=["mine"]) + aliases)
    assert [row.partition(":")[0] for row in rows.values()] == ["ok", "ok", "down"]


def test_it_says_what_is_local_and_which_id_a_local_model_takes(check, upstream, start_upstream):
    box = start_upstream().provider("box", kind="llama.cpp", models=[])
    _, rows = check(upstream.provider("cloud", hosted=True) + box + table("aliases", a="cloud/model"))
    assert [rows[f"provider {name}"].split("; ")[-1] for name in ("cloud", "box")] == ["hosted", "local"]
    assert "an id of box, which wins" in rows["model model"]
    assert rows["alias a"].endswith("reaches a hosted model")


def test_a_private_providers_key_does_not_go_to_the_proxy(home, upstream, start_upstream):
    proxy, config = start_upstream(), home.path / "config.toml"
    config.write_text(upstream.provider(api_key="lan-secret"))
    env = dict.fromkeys(("HTTP_PROXY", "ALL_PROXY"), f"http://127.0.0.1:{proxy.port}")
    assert home.cli("check", "--config", config, env=env).returncode == 0
    assert (proxy.probes, proxy.requests) == ([], [])


def test_a_host_that_cannot_be_a_name(check):
    code, rows = check(table("providers.up", base_url="http://127.0..1/v1"))
    assert (code, "no valid host name" in rows["provider up"]) == (1, True)


def test_a_running_llama_server_is_judged_for_agents(check, upstream):
    props = {"default_generation_settings": {"n_ctx": 4096}, "chat_template_caps": {"supports_tools": False}}
    upstream.on("/props", props)
    code, rows = check(upstream.provider(kind="llama.cpp"))
    assert code == 0
    assert re.match("warning: .*no tool support.*4,096 tokens is too small", rows["model model"])


def test_local_models_are_judged_by_their_files(check, tmp_path):
    write_gguf(tmp_path / "models/agent.gguf", context=65536, template="{{ tools }}")
    write_gguf(tmp_path / "models/embed.gguf", context=512, pooling="MEAN")
    (tmp_path / "models/page.gguf").write_text("<html>")
    write_jan_model(tmp_path, "tight", "ctx_size: 2048", weights=tmp_path / "models/agent.gguf")
    write_jan_model(tmp_path, "broken", "ctx_size: [")
    engine = table(
        "engines.llamacpp", models_dir=tmp_path / "models", command=scripted_llama.install(tmp_path)
    )
    code, rows = check(table("server", jan_data_dir=tmp_path) + engine)
    assert code == 1
    assert "broken/model.yml: is not valid YAML" in rows["engine llama.cpp"]
    assert (rows["model agent"], rows["model embed"]) == ("ok: context of 65,536 tokens", "ok: embeddings")
    assert "not a GGUF file" in rows["model page"]
    assert '"--ctx-size", "32768"' in rows["model tight"]

    _, rows = check(engine + 'args = ["--bad-flag"]')
    assert "invalid argument: --bad-flag" in rows["engine llama.cpp"]
    assert rows["model agent"].startswith("down")

    _, rows = check(engine + table("models.agent", args=["--bad-flag"]))
    assert re.match("down: .*invalid argument: --bad-flag", rows["model agent"])
    assert rows["model embed"].startswith("ok")


def test_mcp_servers_are_started_and_asked_for_their_tools(check):
    script = "from mcp.server import MCPServer; s = MCPServer('s'); s.tool('one')(lambda: 1); s.run()"
    servers = table("tools.servers.good", command=sys.executable, args=["-c", script])
    servers += table("tools.servers.gone", command="no-such-program") + table("tools", ask=["god/one"])
    code, rows = check(table("server", api_key="sk-operator") + servers)
    assert (code, rows["MCP server good"]) == (1, "ok: 1 tool")
    assert re.match("down: .*no-such-program", rows["MCP server gone"])
    assert re.match("warning: .*'god/one' in tools.ask.*good/one wait for approval", rows["rule tools"])


@pytest.mark.parametrize("toml", ["[server]\nprot = 1", '[server]\nhost = "0.0.0.0"'])
def test_what_serve_would_refuse_exits_with_2(check, toml):
    assert check(toml) == (2, {})


def test_a_config_without_any_model_fails(check):
    assert check("")[0] == 1
