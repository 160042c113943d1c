"""Gives `serve` its local models: those it was told of, else those it finds, else a small one to start."""

import dataclasses
import importlib
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import click
from msgspec.structs import replace

from jan_api.cli.discovery import find_running_servers
from jan_api.config.schema import Config, Engines, LlamaCppEngine, MlxEngine, Provider
from jan_api.config.source import ConfigSource
from jan_api.engines.hub import HubName, is_repo, read_hub_name
from jan_api.engines.inventory import Inventory, add_gguf_models, find_jan_folder, take_inventory
from jan_api.engines.mlx_models import cached_weights
from jan_api.engines.programs import llama_program, mlx_program, python_module
from jan_api.errors import ConfigError
from jan_api.telemetry.text import printable

STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_STARTER_NOTICE = f"""\
There is no config, and no model here is ready to run, so this serves {STARTER_MODEL}.
It is tiny: enough to see the gateway work, too weak for real tasks. To choose a better model:
  scripts/run --model mlx-community/Qwen3-4B-4bit    for MLX, which is fast on Apple silicon
  scripts/run --model unsloth/Qwen3-4B-GGUF          for llama.cpp, which has to be installed
"""
_CHOICES = "name a GGUF file or a folder of them, a safetensors folder, or a Hugging Face repo as OWNER/NAME"


@dataclasses.dataclass
class NamedModels:
    """What `serve --model` names, by the engine that runs it."""

    gguf: list[Path] = dataclasses.field(default_factory=list)
    mlx: list[str] = dataclasses.field(default_factory=list)
    # As they were typed. Which engine they are for may take a question to Hugging Face.
    hub: dict[str, HubName] = dataclasses.field(default_factory=dict)

    def add_to(self, config: Config) -> Config:
        llama, mlx = config.engines.llamacpp, config.engines.mlx
        if self.gguf:
            llama = llama or LlamaCppEngine()
            llama = replace(llama, models=[*self.gguf, *llama.models])
        if self.mlx:
            mlx = mlx or MlxEngine()
            mlx = replace(mlx, models=[*self.mlx, *mlx.models])
        return replace(config, engines=Engines(llamacpp=llama, mlx=mlx))


def with_local_models(source: ConfigSource, names: Sequence[str], checkout: Path | None) -> ConfigSource:
    """With a `checkout`, MLX is installed from it when it is needed."""
    named, config = read_model_options(names), source.load()
    for text, name in named.hub.items():
        if _is_for_mlx(text, name, config):
            named.mlx.append(name.repo)
        else:
            _pull(text, name, source, config)
    running, starter = dict[str, Provider](), NamedModels()
    if not names and is_unconfigured(source):
        running = find_running_servers()
        may_use_starter = not running and (checkout or has_starter())
        if may_use_starter and not has_usable_model(config, checkout):
            click.echo(_STARTER_NOTICE, err=True)
            starter = NamedModels(mlx=[STARTER_MODEL])

    def adjust(config: Config) -> Config:
        config = named.add_to(source.adjust(config))
        # A config that is written later takes over from what was found.
        return replace(starter.add_to(config), providers=running) if is_unconfigured(source) else config

    if checkout and (named.mlx or starter.mlx or config.engines.mlx):
        _install_mlx(checkout)
    if names or checkout:
        _prepare(named if names else starter, config)
    return dataclasses.replace(source, adjust=adjust)


def is_unconfigured(source: ConfigSource) -> bool:
    return not source.required and not source.path.exists()


def has_starter() -> bool:
    """Whether an earlier run has left the starter model here, ready to run."""
    return bool(cached_weights(STARTER_MODEL)) and not mlx_program(MlxEngine()).missing


def has_usable_model(config: Config, checkout: Path | None = None) -> bool:
    """Whether a chat model here can run. With a `checkout`, MLX is installed for one that needs it."""
    inventory = take_inventory(config)
    if inventory.models_of("mlx"):
        if checkout:
            _install_mlx(checkout)
        return True
    # Jan fetches an embedding model of its own accord, and nobody can chat with that.
    chat_models = [model for model in inventory.models.values() if not model.embedding]
    return bool(chat_models) and not inventory.programs["llama.cpp"].missing


def _install_mlx(checkout: Path) -> None:
    if not mlx_program(MlxEngine()).missing:
        return
    click.echo("Installing MLX, which runs the model. This takes a minute, once.", err=True)
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--editable", ".[mlx]"]
    if subprocess.run(command, cwd=checkout, stdout=sys.stderr).returncode:
        raise click.ClickException(
            "MLX could not be installed; it needs Linux or Apple silicon. "
            "Install llama.cpp instead, and pass --model a GGUF file."
        )
    importlib.invalidate_caches()


def _prepare(named: NamedModels, config: Config) -> None:
    """A model that was asked for by name and cannot run ends the command, rather than its first request."""
    if not (named.gguf or named.mlx):
        return
    programs = take_inventory(named.add_to(config)).programs
    if named.gguf and (missing := programs["llama.cpp"].missing):
        raise ConfigError(missing)
    if named.mlx and (missing := programs["mlx"].missing):
        raise ConfigError(missing)
    for repo in filter(is_repo, named.mlx):
        if not cached_weights(repo):
            _run_apart("jan_api.cli.download", "fetch", repo)


def _is_for_mlx(text: str, name: HubName, config: Config) -> bool:
    if cached_weights(name.repo) and not name.tag:
        return True
    return not _downloaded_gguf(name, config) and _run_apart("jan_api.cli.download", "kind", text) == "mlx"


def _downloaded_gguf(name: HubName, config: Config) -> str | None:
    config = replace(config, engines=Engines(llamacpp=config.engines.llamacpp or LlamaCppEngine()))
    models = take_inventory(config).models_of("llama.cpp")
    return next((model.id for model in models if name.matches(model.id, model.location)), None)


def _pull(text: str, name: HubName, source: ConfigSource, config: Config) -> None:
    """A model that is here already needs no network."""
    engine = config.engines.llamacpp or LlamaCppEngine()
    if missing := llama_program(engine, find_jan_folder(config.server.jan_data_dir)).missing:
        raise ConfigError(missing)
    if not _downloaded_gguf(name, config):
        _run_apart("jan_api", "pull", text, *(["--config", str(source.path)] if source.required else []))
    if model_id := _downloaded_gguf(name, config):
        click.echo(f"Serving {text} as {printable(model_id)}", err=True)


def _run_apart(module: str, *args: str) -> str:
    """In a process of its own, or every worker would be forked with the download's libraries and threads."""
    program = python_module(module, *args)
    result = subprocess.run(
        program.command, env=os.environ | program.environment, stdout=subprocess.PIPE, text=True
    )
    if result.returncode:
        raise click.exceptions.Exit(2)
    return result.stdout.strip()


def read_model_options(names: Sequence[str]) -> NamedModels:
    named = NamedModels()
    for name in names:
        path = Path(os.path.abspath(os.path.expanduser(name)))
        if not name or not os.path.exists(path):
            hub_name = read_hub_name(name)
            if hub_name is None or hub_name.repo.lower().endswith((".gguf", ".safetensors")):
                raise ConfigError(f"--model {name}: no such file or folder; {_CHOICES}")
            named.hub[name] = hub_name
        elif folder := _safetensors_folder(path):
            named.mlx.append(str(folder))
        elif holds_gguf_models(path):
            named.gguf.append(path)
        elif path.suffix == ".safetensors" or any(path.glob("*.safetensors")):
            raise ConfigError(f"--model {name}: the weights need their config.json and tokenizer beside them")
        else:
            raise ConfigError(f"--model {name}: there is no model in it; {_CHOICES}")
    return named


def holds_gguf_models(path: Path) -> bool:
    inventory = Inventory()
    add_gguf_models(inventory, path)
    # Ollama and Hugging Face store GGUF files under names with no ending.
    return bool(inventory.models) and (
        path.is_dir() or path.suffix.lower() == ".gguf" or _starts_as_gguf(path)
    )


def _starts_as_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def _safetensors_folder(path: Path) -> Path | None:
    folder = path.parent if path.suffix == ".safetensors" else path
    return folder if any(folder.glob("*.safetensors")) and (folder / "config.json").exists() else None
