"""What `jan-api check` looks at: providers, engines and MCP servers, and the names that lead to them."""

import difflib
import logging
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from jan_api.cli.findings import AGENT_CONTEXT, LARGER_MODEL, Finding, judge_chat_model
from jan_api.cli.provider_check import ProviderCheck
from jan_api.cli.tables import count
from jan_api.config.rules import GROUP_PREFIX
from jan_api.config.schema import Config
from jan_api.config.tables import join_key
from jan_api.engines.gguf import read_header
from jan_api.engines.inventory import Inventory, take_inventory
from jan_api.engines.llama import try_llama
from jan_api.engines.local import LocalModel
from jan_api.engines.mlx_models import WEIGHTS, files_of, has_weights, read_chat_template
from jan_api.engines.mlx_server import KEY_VARIABLE
from jan_api.engines.programs import engine_environment
from jan_api.engines.protocol import EngineKind, ModelSpec, Program
from jan_api.errors import GatewayError
from jan_api.routing.catalog import Catalog
from jan_api.routing.facts import Target
from jan_api.routing.kept_ids import KeptIds
from jan_api.tools.toolbox import Toolbox
from jan_api.upstream.templates import NO_TOOLS, read_template

_NO_MODELS = "there are none; add a provider or an engine, or start `jan-api serve` with --model"


def check_config(config: Config) -> list[Finding]:
    """Probes all the parts side by side, then the groups and aliases that lead to them."""
    inventory = take_inventory(config)
    # From here on, whatever would be logged is in the findings.
    logging.getLogger("jan_api").addHandler(logging.NullHandler())
    models = {name: LocalModel.of(spec, spec.traits) for name, spec in inventory.models.items()}
    catalog = Catalog(config, lambda: models, kept_ids=KeptIds(config.server.data_dir, saves=False))
    providers = {name: ProviderCheck(upstream, config.models) for name, upstream in catalog.upstreams.items()}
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
                yield _check_safetensors(model) if kind == "mlx" else _check_gguf(model, program)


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


def _check_gguf(model: ModelSpec, program: Program) -> Finding:
    if model.args and (problem := try_llama(program, model.args)):
        return Finding("model", model.id, "down", f"llama-server does not start: {problem}; check its `args`")
    try:
        header = read_header(Path(model.location), whole=True)
    except OSError as error:
        return Finding("model", model.id, "down", f"{model.location} cannot be read: {error.strerror}")
    except ValueError as error:
        return Finding("model", model.id, "down", f"{model.location}: {error}; download it again")
    if model.embedding:
        return Finding("model", model.id, "ok", "reranking" if "reranking" in model.options else "embeddings")
    enlarge = LARGER_MODEL
    if (header.context_length or 0) >= AGENT_CONTEXT:
        enlarge = f'set args = ["--ctx-size", "{AGENT_CONTEXT}"] in {join_key("models", model.id)}'
    return judge_chat_model(model.id, model.context_window, _takes_tools(model.traits.chat_template), enlarge)


def _check_safetensors(model: ModelSpec) -> Finding:
    folder = files_of(model.location)
    if folder is None:
        return Finding("model", model.id, "warning", "not downloaded yet, so its first request will wait")
    if not has_weights(folder):
        return Finding("model", model.id, "down", f"{folder} has no {WEIGHTS}; download it again")
    takes_tools = _takes_tools(read_chat_template(folder))
    return judge_chat_model(model.id, model.context_window, takes_tools, LARGER_MODEL)


def _takes_tools(template: str | None) -> bool:
    return bool(template) and NO_TOOLS[0] not in read_template(template)


class _NameCheck:
    """Checks that each group and alias leads to a model that is up, given the findings about the rest."""

    def __init__(
        self, catalog: Catalog, providers: Mapping[str, ProviderCheck], findings: Sequence[Finding]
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
