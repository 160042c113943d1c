"""How `jan-api check` probes a provider: its keys, its URL and its models."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from jan_api.cli.findings import AGENT_CONTEXT, LARGER_MODEL, Finding, judge_chat_model
from jan_api.cli.tables import count
from jan_api.config.schema import Model
from jan_api.config.tables import suggest
from jan_api.errors import Cause, UpstreamError
from jan_api.gateway.endpoints import ENDPOINTS
from jan_api.http_client import HttpClient
from jan_api.routing.servers import Server
from jan_api.upstream.discovery import survey
from jan_api.upstream.profiles import deployment_of
from jan_api.upstream.provider import Upstream
from jan_api.upstream.refusals import classify

_TIMEOUT_SECONDS = 10
_ROUTE_ENDINGS = ("/chat/completions", "/completions", "/messages", "/responses", "/models")
_OLLAMA_CUTS = (
    "Ollama is called on /v1, where it cuts a long prompt without a word; "
    "remove `dialect`, and let any proxy in front of it pass /api"
)
# The engines that tell the window that a model runs with, and how it is changed.
_LARGER_WINDOWS = {
    "llama.cpp": f"start llama-server with --ctx-size {AGENT_CONTEXT}, if the model allows it",
    "ollama": LARGER_MODEL,
    "vllm": f"start vLLM with --max-model-len {AGENT_CONTEXT}, if the model allows it",
    "sglang": f"start SGLang with --context-length {AGENT_CONTEXT}, if the model allows it",
    "lmstudio": f"load it in LM Studio with a context length of {AGENT_CONTEXT}, if the model allows it",
}


class _Answer(NamedTuple):
    status: int
    body: Any
    # Why it refused, if it did.
    cause: Cause | None = None

    @property
    def model_ids(self) -> list[str] | None:
        entries = self.body.get("data") if isinstance(self.body, dict) else self.body
        if self.status != 200 or not isinstance(entries, list):
            return None
        return [str(entry.get("id")) for entry in entries if isinstance(entry, dict)]

    @property
    def refuses_key(self) -> bool:
        return self.cause == "key"


class ProviderCheck:
    """Probes one provider without spending anything: no request here holds a prompt.

    `Discovery` only asks whether it is up; this tries each key, and looks for the right URL. It runs once,
    on a thread of the pool.
    """

    def __init__(self, upstream: Upstream, settings: Mapping[str, Model]) -> None:
        self._settings = settings
        self._upstream = upstream
        self._name, self._models = upstream.name, upstream.provider.models
        self._kind, self._keys = upstream.kind, upstream.keys
        # A query, such as Azure's api-version, may hold a key, so it is not shown.
        self._base, _, self._query = upstream.base_url.partition("?")
        # Stays None for a provider that has no list, or that answers to any name.
        self._ids: list[str] | None = None

    def run(self) -> list[Finding]:
        """The provider's own finding comes first."""
        try:
            return self._probe()
        except UpstreamError as failure:
            return [self._down(f"{self._base} {failure.message}")]

    def doubt(self, model: str) -> str | None:
        """After `run`. It is no more than a doubt, as providers also serve names that they do not list."""
        if (ids := self._ids) is None:
            return None
        if model in ids or model in [it.removesuffix(":latest").removeprefix("models/") for it in ids]:
            return None
        hint = suggest(model, ids)[:200] if ids else "it lists nothing"
        return f"{self._name} does not list `{model}`; {hint}"

    def _probe(self) -> list[Finding]:
        answers = [self._try_key(key) for key in self._keys]
        if refused := [number for number, answer in enumerate(answers, 1) if answer.refuses_key]:
            return [self._down(self._key_advice(refused, answers[refused[0] - 1].status))]
        if all(answer.cause == "quota" for answer in answers):
            return [self._down("it is out of credit or quota; add some, or replace the key")]
        ids = answers[0].model_ids
        if self._kind == "azure" and (ids is not None or deployment_of(self._upstream.provider)):
            return [self._check_azure()]
        if ids is None:
            return [self._without_list(answers[0].status)]
        server = Server(self._upstream, survey(self._upstream), ())
        ignores_ids = server.kind == "mlx" or (server.kind == "llama.cpp" and server.info.ignores_ids)
        if not ignores_ids:
            self._ids = ids
        unlisted = list(filter(None, map(self.doubt, self._models)))
        if unlisted or not (ids or self._models):
            finding = Finding("provider", self._name, "warning", "\n".join(unlisted) or "it lists no models")
        else:
            served = count(len(self._models or ids), "model")
            finding = Finding("provider", self._name, "ok", f"{served} at {self._base}")
        return [finding, *self._judge_models(server)]

    def _check_azure(self) -> Finding:
        """Its list is a catalogue of what could be deployed, so no name can be compared with it."""
        deployment = deployment_of(self._upstream.provider)
        if deployment and "api-version=" not in self._query:
            return self._down("this form of base_url needs ?api-version=...; or end it in /openai/v1 instead")
        if deployment and self._knock(self._keys[0]).status == 404:
            return self._down(f"it has no deployment `{deployment}` under that api-version; correct base_url")
        if not (deployment or self._models):
            advice = "it does not list its deployments; name them in `models`, for clients to see them"
            return Finding("provider", self._name, "warning", advice)
        return Finding(
            "provider", self._name, "ok", f"{count(len(self._models) or 1, 'model')} at {self._base}"
        )

    def _try_key(self, key: str | None) -> _Answer:
        """The model list, unless the key is refused. Where the list is public, it says nothing of the key."""
        listing = self._ask("/models", key)
        if listing.refuses_key or self._kind == "mlx":
            return listing
        if key and self._ask("/models").refuses_key:
            # The list needs a key, so it has proved this one.
            return listing
        attempt = self._knock(key)
        return attempt if attempt.cause in ("key", "quota") else listing

    def _knock(self, key: str | None) -> _Answer:
        return self._ask(self._upstream.dialect.path, key, b"{}")

    def _key_advice(self, refused: list[int], status: int) -> str:
        if not self._upstream.provider.api_keys:
            return f"it answered {status} and so needs a key; set `api_key`"
        which = "the key"
        if len(self._keys) > 1:
            which = f"key {' and '.join(map(str, refused))} of {len(self._keys)}"
        return f"it refused {which} ({status}), which is wrong, expired or for another service; replace it"

    def _without_list(self, status: int) -> Finding:
        base, key = self._base, self._keys[0]
        if status == 429 or status >= 500:
            why = "it is loading, overloaded or out of quota"
            return self._down(f"it answered {status}; {why}, so try later")
        if 300 <= status < 400:
            return self._down(f"it redirects ({status}); set base_url to where it leads, often https")
        stem = next((base.removesuffix(end) for end in _ROUTE_ENDINGS if base.endswith(end)), base)
        parent = stem.rpartition("/")[0].removesuffix("/v1")
        for better in dict.fromkeys((stem, f"{stem}/v1", f"{stem}/api/v1", f"{parent}/v1")):
            has_path = better.count("/") > 2
            if better != base and has_path and self._lists_models(better, key):
                fault = "lacks /v1" if better == f"{base}/v1" else "has the wrong path"
                return self._down(f'base_url {fault}; write base_url = "{better}"')
        # A server for speech or images may have no other route.
        media = (it.path for it in ENDPOINTS.values() if it.does == "pass" and not it.guesses_model)
        knocks = (self._ask(path, key, b"{}") for path in (self._upstream.dialect.path, *media))
        if self._kind != "mlx" and all(answer.status in (404, 405) for answer in knocks):
            return self._down(f"there is no API at {base}; correct base_url, which usually ends in /v1")
        if self._models:
            return Finding("provider", self._name, "ok", "it answers, but has no model list to compare with")
        return self._down(f"{base}/models gives no model list ({status}); name its models in `models`")

    def _lists_models(self, base: str, key: str | None) -> bool:
        answer = self._ask("/models", key, base=base)
        return answer.refuses_key or answer.model_ids is not None

    def _judge_models(self, server: Server) -> Iterator[Finding]:
        """By what an engine says of them: their windows, and whether they take tools."""
        if server.kind == "ollama" and (
            server.info.lacks_own_api or self._upstream.provider.dialect != "auto"
        ):
            yield Finding("engine", self._name, "warning", _OLLAMA_CUTS)
            return
        if not (advice := _LARGER_WINDOWS.get(server.kind)):
            return
        for model, listed in server.info.models.items():
            own_names = self._models if server.info.ignores_ids and len(server.info.models) == 1 else []
            name = next(iter(own_names), f"{self._name}/{model}")
            spellings = (model, *listed.aliases)
            ids = (name, *spellings, *(f"{self._name}/{it}" for it in spellings))
            # Ollama loads a model with as much as the config allows; other servers have their own window.
            tables = (self._settings[it] for it in ids if it in self._settings and server.kind == "ollama")
            facts = server.facts_of(model, listed, next(tables, Model()))
            is_served = own_names or not self._models or {*spellings} & {*self._models}
            if is_served and facts.context_window and not facts.is_embedding:
                enlarge = "raise its `context_window`" if facts.settings.context_window else advice
                yield judge_chat_model(name, facts.context_window, facts.profile.tools, enlarge)

    def _down(self, details: str) -> Finding:
        return Finding("provider", self._name, "down", details)

    def _ask(self, path: str, key: str | None = None, body: bytes = b"", base: str = "") -> _Answer:
        """`base` is another URL to try than the configured one."""
        client = HttpClient(f"{base}?{self._query}") if base else self._upstream.client
        method, headers = "POST" if body else "GET", self._upstream.headers(key)
        reply = client.fetch(method, path, headers, body, timeout=_TIMEOUT_SECONDS)
        cause = None if reply.status == 200 else classify(reply.status, reply.body).cause
        try:
            return _Answer(reply.status, msgspec.json.decode(reply.body), cause)
        except (ValueError, RecursionError):
            return _Answer(reply.status, None, cause)
