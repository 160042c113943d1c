"""How each peer is set up and started: in production mode, with its request log off."""

import json
from pathlib import Path
from typing import Any

from tests.support.tables import table

from .install import find_node, folder_of
from .prompts import MODEL
from .rig import KEY, Launch

_NODE_ENV = {"NODE_ENV": "production"}
# TensorZero's package has the whole Rust gateway, but no command for it.
_TENSORZERO_MAIN = """
import signal
from tensorzero.tensorzero import _start_http_gateway

gateway = _start_http_gateway(
    config_file="tensorzero.toml", clickhouse_url=None, postgres_url=None, valkey_url=None, async_setup=False
)
signal.pause()
"""


def _portkey(home: Path, port: int, upstream_url: str) -> Launch:
    program = folder_of("Portkey") / "node_modules/@portkey-ai/gateway/build/start-server.js"
    headers = {"x-portkey-provider": "openai", "x-portkey-custom-host": f"{upstream_url}/v1"}
    return Launch([find_node(), program, f"--port={port}", "--headless"], ("chat",), _NODE_ENV, headers)


def _claude_code_router(home: Path, port: int, upstream_url: str) -> Launch:
    url = f"{upstream_url}/v1/chat/completions"
    config = {
        "HOST": "127.0.0.1",
        "PORT": port,
        "APIKEY": KEY,
        "LOG": False,
        "NON_INTERACTIVE_MODE": True,
        "Providers": [{"name": "chat", "api_base_url": url, "api_key": "upstream", "models": [MODEL]}],
        "Router": {"default": f"chat,{MODEL}"},
    }
    (home / ".claude-code-router").mkdir()
    (home / ".claude-code-router/config.json").write_text(json.dumps(config))
    program = folder_of("claude-code-router") / "node_modules/@musistudio/claude-code-router/dist/cli.js"
    # It keeps a process id in the temporary folder, which must not be that of a copy in real use.
    return Launch([find_node(), program, "start"], ("messages",), {**_NODE_ENV, "TMPDIR": str(home)})


def _litellm(home: Path, port: int, upstream_url: str) -> Launch:
    return litellm(home, port, MODEL, [f"{upstream_url}/v1"], {})


def litellm(home: Path, port: int, name: str, urls: list[str], router_settings: dict[str, Any]) -> Launch:
    """It serves the model at all these `urls` under one `name`."""
    targets = [{"model": f"openai/{MODEL}", "api_base": url, "api_key": "upstream"} for url in urls]
    config = {
        "model_list": [{"model_name": name, "litellm_params": target} for target in targets],
        "router_settings": router_settings,
        "general_settings": {"master_key": KEY},
    }
    (home / "litellm.yaml").write_text(json.dumps(config))
    env = {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_RUST": "1",
        "LITELLM_LOG": "ERROR",
        "LITELLM_MODE": "PRODUCTION",
        "LITELLM_USE_CHAT_COMPLETIONS_URL_FOR_ANTHROPIC_MESSAGES": "true",
    }
    options = ["--config", "litellm.yaml", "--host", "127.0.0.1", "--port", str(port)]
    return Launch([folder_of("LiteLLM") / "bin/litellm", *options], ("chat", "messages"), env)


def _tensorzero(home: Path, port: int, upstream_url: str) -> Launch:
    target = {"type": "openai", "model_name": MODEL, "api_base": f"{upstream_url}/v1"}
    (home / "tensorzero.toml").write_text(
        table("gateway", disable_pseudonymous_usage_analytics=True, observability={"enabled": False})
        + table(f"models.{MODEL}", routing=["chat"])
        + table(f"models.{MODEL}.providers.chat", **target, api_key_location="none")
    )
    return Launch(
        [folder_of("TensorZero") / "bin/python", "-c", _TENSORZERO_MAIN],
        ("chat",),
        {"RUST_LOG": "error"},
        prefix="/openai",
        model=f"tensorzero::model_name::{MODEL}",
        picks_port=True,
    )


PEERS = {
    "Portkey": _portkey,
    "claude-code-router": _claude_code_router,
    "LiteLLM": _litellm,
    "TensorZero": _tensorzero,
}
