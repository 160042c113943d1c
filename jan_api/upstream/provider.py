"""One server that models are reached on: a configured provider, or a running managed engine."""

import re
from urllib.parse import urlsplit

from jan_api import __version__
from jan_api.call import Call
from jan_api.config.schema import Provider
from jan_api.dialects.dialect import Dialect
from jan_api.http_client import HttpClient
from jan_api.upstream.profiles import PROFILES, base_url_of, dialects_of, kind_of
from jan_api.upstream.windows import LoadedWindows

# A shorter one is a dummy such as "none", and would blank out ordinary words.
_SHORTEST_SECRET = 6
_USUAL_IDLE_SECONDS = Provider(base_url="").idle_timeout
# Ollama, MLX and LM Studio send nothing while a model writes a call, which may hold a whole file.
_ENGINE_IDLE_SECONDS = 1800
# W3C Trace Context. It has room for nothing but ids.
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


def tracing_headers(call: Call) -> dict[str, str]:
    """What lets an operator find a call in the upstream's own logs and traces."""
    if call.traceparent and _TRACEPARENT.fullmatch(call.traceparent):
        return {"x-request-id": call.id, "traceparent": call.traceparent}
    return {"x-request-id": call.id}


class Upstream:
    """A server's address, keys and connections. All threads share it, and it lasts until the next reload."""

    def __init__(self, name: str, provider: Provider) -> None:
        self.name = name
        self.provider = provider
        self.kind = kind_of(provider)
        self.base_url = base_url_of(provider)
        self.dialect = dialects_of(provider, self.kind).spoken[0]
        self.keys: list[str | None] = [*provider.api_keys] or [None]
        self.address = urlsplit(provider.base_url).netloc.lower()
        self.client = HttpClient(self.base_url)
        self.windows = LoadedWindows()
        self._headers: dict[tuple[str | None, Dialect | None, bool], dict[str, str]] = {}

    def headers(
        self, key: str | None, dialect: Dialect | None = None, *, keep_alive: bool = True
    ) -> dict[str, str]:
        """Built from the config alone, so that nothing of the caller's reaches an upstream."""
        if (key, dialect, keep_alive) not in self._headers:
            speaking = dialect or self.dialect
            own = {
                "content-type": "application/json",
                "accept-encoding": "identity",
                "user-agent": f"jan-api/{__version__}",
                **self._key_headers(key, speaking),
                **({} if keep_alive else {"connection": "close"}),
            }
            configured = {name.lower(): value for name, value in self.provider.headers.items()}
            self._headers[key, dialect, keep_alive] = speaking.add_headers(own, configured)
        return self._headers[key, dialect, keep_alive]

    def idle_timeout(self, *, is_engine: bool) -> float:
        """The longest silence within an answer. Probes end the wait sooner for an engine that has died."""
        runs_models = is_engine or self.provider.hosted is False
        seconds = self.provider.idle_timeout
        return _ENGINE_IDLE_SECONDS if runs_models and seconds == _USUAL_IDLE_SECONDS else seconds

    def _key_headers(self, key: str | None, dialect: Dialect) -> dict[str, str]:
        # Azure takes only an Entra token as a bearer, and that is a JWT.
        if self.kind == "azure" and key and not key.startswith("eyJ"):
            return dialect.key_headers(None, PROFILES[self.kind]) | {"api-key": key}
        return dialect.key_headers(key, PROFILES[self.kind])

    def redact(self, text: bytes) -> bytes:
        """Some servers quote the request's credentials in their errors."""
        for secret in (*self.provider.api_keys, *self.provider.headers.values()):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret.encode(), b"[hidden]")
        return text
