"""How each peer is set up and started: in production mode, with its request log off."""

import json
from pathlib import Path

from .install import find_node, folder_of
from .prompts import MODEL
from .rig import KEY, Launch

_NODE_ENV = {"NODE_ENV": "production"}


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
    target = {"model": f"openai/{MODEL}", "api_base": f"{upstream_url}/v1", "api_key": "upstream"}
    config = {
        "model_list": [{"model_name": MODEL, "litellm_params": target}],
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


PEERS = {"Portkey": _portkey, "claude-code-router": _claude_code_router, "LiteLLM": _litellm}
