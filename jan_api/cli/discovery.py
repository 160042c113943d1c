"""Finds model servers that already run on this machine."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgspec

from jan_api.config.schema import Kind, Provider


class UsualServer(NamedTuple):
    port: int
    kind: Kind
    # A route that only this program has, and a field of its answer. Anything else on the port, such as a
    # proxy to a paid provider, is left alone.
    route: str
    field: str


USUAL_SERVERS: Mapping[str, UsualServer] = {
    "llama-server": UsualServer(8080, "llama.cpp", "/props", "default_generation_settings"),
    "ollama": UsualServer(11434, "ollama", "/api/tags", "models"),
    "lmstudio": UsualServer(1234, "generic", "/api/v0/models", "data"),
}


def find_running_servers(servers: Mapping[str, UsualServer] = USUAL_SERVERS) -> dict[str, Provider]:
    """Those that need no key and have a model, by the name that each gets as a provider."""
    with ThreadPoolExecutor() as pool:
        found = dict(zip(servers, pool.map(_probe, servers.values()), strict=True))
    return {name: provider for name, provider in found.items() if provider}


def _probe(server: UsualServer) -> Provider | None:
    root = f"http://127.0.0.1:{server.port}"
    if server.field in _get(root + server.route) and _get(f"{root}/v1/models").get("data"):
        return Provider(base_url=f"{root}/v1", kind=server.kind)
    return None


def _get(url: str) -> dict[str, object]:
    # Imported here, so that a gateway with a config does not carry it in memory.
    import requests

    with requests.Session() as session:
        session.trust_env = False
        try:
            with session.get(url, timeout=(0.3, 1), allow_redirects=False, stream=True) as reply:
                if reply.status_code != 200 or "json" not in reply.headers.get("Content-Type", ""):
                    return {}
                return msgspec.json.decode(reply.content, type=dict[str, object])
        except (requests.RequestException, ValueError):
            return {}
