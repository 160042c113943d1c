import re
import shlex

from jan_api.config.source import ConfigSource
from tests.money.stage import budget_of
from tests.support.answers import Answer
from tests.support.home import REPOSITORY
from tests.support.replies import error

PAGE = (REPOSITORY / "docs/litellm.md").read_text()
[TOML] = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)
ENV = {"GATEWAY_KEY": "operator-secret", "ANTHROPIC_API_KEY": "provider-secret"}


def test_our_config_loads_as_it_is_printed(tmp_path, monkeypatch):
    for name, value in ENV.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "config.toml").write_text(TOML)
    assert ConfigSource(tmp_path / "config.toml").load().providers["anthropic"].budget == 200


def test_our_config_and_key_do_what_the_page_says(start_upstream, start_gateway):
    boxes = [start_upstream(models=["qwen3-coder"]) for _ in range(2)]
    claude = start_upstream("anthropic", models=["claude-sonnet-4-5"])
    urls = iter(upstream.url for upstream in (*boxes, claude))
    gateway = start_gateway(re.sub(r'https?://[^"]+', lambda _: next(urls), TOML), env=ENV)
    key = gateway.cli(*shlex.split(re.search(r"`jan-api (keys add .*?)`", PAGE)[1])).stdout.strip()
    assert gateway.chat("coder", key=key).headers["x-jan-model"] == "box1/qwen3-coder"
    assert budget_of(gateway, key)["spent_usd"] == 0
    for box in boxes:
        box.on("/chat/completions", error(500))
    claude.queue(Answer("Hi", input_tokens=1000, output_tokens=100))
    assert gateway.chat("coder", key=key).headers["x-jan-model"] == "anthropic/claude-sonnet-4-5"
    assert budget_of(gateway, key)["spent_usd"] == 0.00405
