"""What `jan-api check` looks at: providers, engines and MCP servers, and the names that lead to them."""

import difflib
import logging
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from jan_api.cli.tables import count
from jan_api.config.rules import GROUP_PREFIX
from jan_api.config.schema import Config, Model
from jan_api.config.tables import suggest
from jan_api.engines.gguf import read_header
from jan_api.engines.inventory import Inventory, take_inventory
from jan_api.engines.llama import try_llama
from jan_api.engines.local import LocalModel
from jan_api.engines.mlx_models import files_of, has_weights, read_chat_template
from jan_api.engines.mlx_server import KEY_VARIABLE
from jan_api.engines.programs import engine_environment
from jan_api.engines.protocol import EngineKind, ModelSpec
from jan_api.errors import Cause, GatewayError, UpstreamError
from jan_api.gateway.endpoints import ENDPOINTS
from jan_api.http_client import HttpClient
from jan_api.routing.catalog import Catalog
from jan_api.routing.facts import Target
from jan_api.routing.kept_ids import KeptIds
from jan_api.routing.names import Server
from jan_api.tools.toolbox import Toolbox
from jan_api.upstream.discovery import survey
from jan_api.upstream.profiles import deployment_of
from jan_api.upstream.provider import Upstream
from jan_api.upstream.refusals import classify
from jan_api.upstream.templates import NO_TOOLS, read_template

# Coding agents fill half of this with their instructions and tools before the first question.
_AGENT_CONTEXT = 32_768
_NO_MODELS = "there are none; add a provider or an engine, or start `jan-api serve` with --model"
_TIMEOUT_SECONDS = 10
_ROUTE_ENDINGS = ("/chat/completions", "/completions", "/messages", "/responses", "/models")
_NO_TOOLS = "its chat template has no tool support, so requests with tools are refused; use another model"
_LARGER_MODEL = f"use a model with {_AGENT_CONTEXT:,} or more"
_OLLAMA_CUTS = (
    "Ollama is called on /v1, where it cuts a long prompt without a word; "
    "remove `dialect`, and let any proxy in front of it pass /api"
)
# The engines that tell the window that a model runs with, and how it is changed.
_LARGER_WINDOWS = {
    "llama.cpp": f"start llama-server with --ctx-size {_AGENT_CONTEXT}, if the model allows it",
    "ollama": _LARGER_MODEL,
    "vllm": f"start vLLM with --max-model-len {_AGENT_CONTEXT}, if the model allows it",
    "sglang": f"start SGLang with --context-length {_AGENT_CONTEXT}, if the model allows it",
    "lmstudio": f"load it in LM Studio with a context length of {_AGENT_CONTEXT}, if the model allows it",
}


class Finding(NamedTuple):
    """What there is to say about one part of a config: one row of the table."""

    kind: str
    name: str
    # A warning is about something that works, but not for every client.
    state: Literal["ok", "warning", "down"]
    details: str


def check_config(config: Config) -> list[Finding]:
    """Probes all the parts side by side, then the groups and aliases that lead to them."""
    inventory = take_inventory(config)
    # From here on, whatever would be logged is in the findings.
    logging.getLogger("jan_api").addHandler(logging.NullHandler())
    models = {name: LocalModel.of(spec, spec.traits) for name, spec in inventory.models.items()}
    catalog = Catalog(config, lambda: models, kept_ids=KeptIds(config.server.data_dir, saves=False))
    providers = {
        name: _ProviderCheck(upstream, config.models) for name, upstream in catalog.upstreams.items()
    }
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(Toolbox(config.tools, Path(scratch))) as toolbox,
        ThreadPoolExecutor(16) as pool,
    ):
        probes = [pool.submit(provider.run) for provider in providers.values()]
        engines = list(_check_engines(inventory, Path(scratch)))
        findings = [*(finding for probe in probes for finding in probe.result()), *engines]
        findings = _NameCheck(catalog, providers, findings).run(config)
        findings += _check_tool_servers(toolbox)
    if not (config.providers or inventory.models):
        findings.append(Finding("models", "-", "down", _NO_MODELS))
    folder = config.server.jan_data_dir
    if folder and not folder.is_dir():
        details = f"{folder} does not exist; correct server.jan_data_dir"
        findings.append(Finding("folder", "Jan", "down", details))
    return findings


def _check_tool_servers(toolbox: Toolbox) -> Iterator[Finding]:
    toolbox.wait_for_servers()
    for server in toolbox.status():
        if server["state"] == "up":
            yield Finding("MCP server", server["name"], "ok", count(len(server["tools"]), "tool"))
        else:
            yield Finding("MCP server", server["name"], "down", server["problem"])
    for problem in toolbox.problems():
        yield Finding("rule", "tools", "warning", problem)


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
    def is_of_router(self) -> bool:
        entries = self.body.get("data", []) if isinstance(self.body, dict) else []
        return any(isinstance(entry, dict) and "status" in entry for entry in entries)

    @property
    def refuses_key(self) -> bool:
        return self.cause == "key"


class _ProviderCheck:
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
        ignores_ids = server.kind in ("llama.cpp", "mlx") and not answers[0].is_of_router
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
                yield _judge_chat_model(name, facts.context_window, facts.profile.tools, enlarge)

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


def _check_engines(inventory: Inventory, scratch: Path) -> Iterator[Finding]:
    """Models are judged by their files: loading each could take all the memory."""
    for kind, program in inventory.programs.items():
        models, problems = inventory.models_of(kind), inventory.problems_of(kind)
        failure = program.missing or _try_program(kind, inventory, scratch)
        if failure and not program.missing:
            problems.insert(0, failure)
        if problems:
            yield Finding("engine", kind, "down", "\n".join(problems))
        elif models:
            yield Finding("engine", kind, "ok", count(len(models), "model"))
        else:
            yield Finding("engine", kind, "warning", "it has no models; set `models` or `models_dir` for it")
        for model in models:
            if failure:
                yield Finding("model", model.id, "down", "its engine cannot run")
            else:
                yield _check_safetensors(model) if kind == "mlx" else _check_gguf(model)


def _try_program(kind: EngineKind, inventory: Inventory, scratch: Path) -> str | None:
    program = inventory.programs[kind]
    if kind == "mlx":
        # --help imports the whole library, which is what fails on a machine that it does not fit.
        command = [*program.command, "--model", str(scratch), "--help"]
        environment = engine_environment() | program.environment | {KEY_VARIABLE: "unused"}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
        reason = result.stderr.strip().rpartition("\n")[2]
        return f"MLX does not start: {reason}; reinstall the `mlx` extra" if result.returncode else None
    if problem := try_llama(program):
        return f"llama-server does not start: {problem}; check `command` and `args` in engines.llamacpp"
    return None


def _check_gguf(model: ModelSpec) -> Finding:
    try:
        header = read_header(Path(model.location), whole=True)
    except OSError as error:
        return Finding("model", model.id, "down", f"{model.location} cannot be read: {error.strerror}")
    except ValueError as error:
        return Finding("model", model.id, "down", f"{model.location}: {error}; download it again")
    if model.embedding:
        return Finding("model", model.id, "ok", "reranking" if "reranking" in model.options else "embeddings")
    enlarge = _LARGER_MODEL
    if (header.context_length or 0) >= _AGENT_CONTEXT:
        enlarge = f'set args = ["--ctx-size", "{_AGENT_CONTEXT}"] in engines.llamacpp'
    return _judge_chat_model(
        model.id, model.context_window, _takes_tools(model.traits.chat_template), enlarge
    )


def _check_safetensors(model: ModelSpec) -> Finding:
    folder = files_of(model.location)
    if folder is None:
        return Finding("model", model.id, "warning", "not downloaded yet, so its first request will wait")
    if not has_weights(folder):
        return Finding("model", model.id, "down", f"{folder} has no model*.safetensors; download it again")
    takes_tools = _takes_tools(read_chat_template(folder))
    return _judge_chat_model(model.id, model.context_window, takes_tools, _LARGER_MODEL)


def _takes_tools(template: str | None) -> bool:
    return bool(template) and NO_TOOLS[0] not in read_template(template)


def _judge_chat_model(name: str, window: int | None, takes_tools: bool, enlarge: str) -> Finding:
    """`enlarge` says how this model could get a larger context."""
    warnings = []
    if not takes_tools:
        warnings.append(_NO_TOOLS)
    if window and window < _AGENT_CONTEXT:
        warnings.append(f"a context of {window:,} tokens is too small for an agent; {enlarge}")
    if warnings:
        return Finding("model", name, "warning", "\n".join(warnings))
    return Finding("model", name, "ok", f"context of {window:,} tokens" if window else "")


class _NameCheck:
    """Checks that each group and alias leads to a model that is up, given the findings about the rest."""

    def __init__(
        self, catalog: Catalog, providers: Mapping[str, _ProviderCheck], findings: Sequence[Finding]
    ) -> None:
        self._providers = providers
        self._catalog = catalog
        self._findings = findings
        self._ids = [model.id for model in catalog.listing(fresh=True)]
        self._down = {(finding.kind, finding.name) for finding in findings if finding.state == "down"}

    def run(self, config: Config) -> list[Finding]:
        """The findings so far, with where each provider's models run, and then those about names."""
        groups = [self._check_group(name, group.members) for name, group in config.groups.items()]
        aliases = [self._judge("alias", name, [config.follow(name)]) for name in config.aliases]
        return [
            *map(self._place, self._findings),
            *self._check_ids(),
            *self._check_slots(config),
            *groups,
            *aliases,
        ]

    def _place(self, finding: Finding) -> Finding:
        if finding.kind != "provider" or finding.state == "down":
            return finding
        server = self._catalog.names().servers[finding.name]
        place = "local" if server.is_local else "hosted"
        if server.is_local and (cloud := [it for it in server.info.models if not server.runs_locally(it)]):
            place += f", but for {', '.join(cloud)}"
        elif server.is_private and not server.is_local:
            place += ", as it is no known engine (set `hosted = false` if it runs its models itself)"
        kind = "" if server.kind == "generic" else f" ({server.kind})"
        return finding._replace(details=f"{finding.details}{kind}; {place}")

    def _check_slots(self, config: Config) -> Iterator[Finding]:
        targets = (target for _, found in self._catalog.names().listing for target in found.targets)
        if any(target.facts.slots for target in targets):
            details = "each worker counts them alone; set server.redis_url if you run several"
            if config.server.redis_url:
                details = "all workers and hosts count them together, through Redis"
            yield Finding("queue", "slots", "ok", details)

    def _check_ids(self) -> Iterator[Finding]:
        for provider, model, kept in self._catalog.names().displaced():
            home = kept.server or "a managed engine"
            details = f"it is an id of {home}, which wins; ask for {provider}/{model} to reach {provider}"
            yield Finding("model", model, "warning", details)
        for problem in self._catalog.kept_ids.problems():
            yield Finding("file", "local ids", "down", problem)

    def _check_group(self, name: str, members: list[str]) -> Finding:
        # Asked for by itself, a missing member might fall to a glob alias. In a group it does not.
        return self._judge("group", name, members, self._catalog.resolve(GROUP_PREFIX + name).absent)

    def _judge(self, kind: str, name: str, members: list[str], absent: Sequence[str] = ()) -> Finding:
        troubles = {it: self._unknown(it) if it in absent else self._trouble(it) for it in members}
        problems: list[str] = []
        for member, trouble in troubles.items():
            problems += [trouble] if trouble else self._doubts(member)
        if not problems:
            is_hosted = any(self._catalog.resolve(member).is_hosted for member in members)
            place = "reaches a hosted model" if is_hosted else "local"
            return Finding(kind, name, "ok", f"{', '.join(members)}; {place}")
        return Finding(kind, name, "down" if all(troubles.values()) else "warning", "\n".join(problems))

    def _doubts(self, name: str) -> Iterator[str]:
        for target in self._catalog.resolve(name).targets:
            if target.upstream and (doubt := self._providers[target.upstream.name].doubt(target.facts.id)):
                yield doubt

    def _trouble(self, name: str) -> str | None:
        try:
            targets = self._catalog.resolve(name).targets
        except GatewayError:
            return self._unknown(name)
        return None if any(map(self._is_up, targets)) else f"`{name}` is down; see its own row"

    def _is_up(self, target: Target) -> bool:
        row = ("provider", target.upstream.name) if target.upstream else ("model", target.name)
        return row not in self._down

    def _unknown(self, name: str) -> str:
        if kept := self._catalog.names().kept(name):
            home = kept.server or "a managed engine"
            return f"`{name}` is an id of {home}, which does not serve it just now"
        nearest = difflib.get_close_matches(name, self._ids, n=1)
        fix = f"did you mean `{nearest[0]}`?" if nearest else "write PROVIDER/ID, or a local model's id"
        return f"`{name}` names no model; {fix}"
