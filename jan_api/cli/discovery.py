"""Finds model servers that already run on this machine."""

import os
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from typing import NamedTuple

import msgspec

from jan_api.config.schema import Kind, Provider
from jan_api.engines.programs import python_module
from jan_api.errors import UpstreamError


class UsualServer(NamedTuple):
    port: int
    kind: Kind
    # A route that only this program has, and a field of its answer; or the `owned_by` of all its models.
    # Anything else on the port, such as a proxy to a paid provider, is left alone.
    route: str = ""
    field: str = ""
    owner: str = ""

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}/v1"


USUAL_SERVERS: Mapping[str, UsualServer] = {
    "llama-server": UsualServer(8080, "llama.cpp", "/props", "default_generation_settings"),
    "ollama": UsualServer(11434, "ollama", "/api/tags", "models"),
    "lmstudio": UsualServer(1234, "lmstudio", "/api/v0/models", "data"),
    "vllm": UsualServer(8000, "vllm", owner="vllm"),
    "sglang": UsualServer(30000, "sglang", owner="sglang"),
}


def find_running_servers(servers: Mapping[str, UsualServer] = USUAL_SERVERS) -> dict[str, Provider]:
    """Those that need no key and have a model, by the name that each gets as a provider."""
    # In a process of its own, since `serve` goes on to be gunicorn's master and would keep all of requests.
    program = python_module(__name__, msgspec.json.encode(servers).decode())
    output = subprocess.check_output(program.command, env=os.environ | program.environment, text=True)
    return {name: Provider(base_url=servers[name].url, kind=servers[name].kind) for name in output.split()}


def _is_running(server: UsualServer) -> bool:
    from jan_api.http_client import HttpClient

    def get(path: str) -> dict[str, object]:
        reply = HttpClient(server.url).fetch("GET", path, {}, timeout=1, from_root=True)
        is_json = reply.status == 200 and "json" in reply.headers.get("content-type", "")
        return msgspec.json.decode(reply.body, type=dict[str, object]) if is_json else {}

    try:
        if server.route and server.field not in get(server.route):
            return False
        models = msgspec.convert(get("/v1/models").get("data"), list[dict[str, object]])
        # Another jan-api has Ollama's routes too, and may have hosted models behind them.
        if any("hosted" in it for it in models):
            return False
        return bool(models) and all(it.get("owned_by") == server.owner for it in models if server.owner)
    except (UpstreamError, ValueError, RecursionError):
        return False


if __name__ == "__main__":
    asked = msgspec.json.decode(sys.argv[1], type=dict[str, UsualServer])
    with ThreadPoolExecutor() as pool:
        print(*compress(asked, pool.map(_is_running, asked.values())))
