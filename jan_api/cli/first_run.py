"""Gives `serve` its local models: those it was told of, else those it finds, else a small one to start."""

import dataclasses
import importlib
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import click
from msgspec.structs import replace

from jan_api.cli.discovery import find_running_servers
from jan_api.cli.model_option import NamedModels, read_model_options
from jan_api.config.schema import Config, MlxEngine, Provider
from jan_api.config.source import ConfigSource
from jan_api.engines.inventory import take_inventory
from jan_api.engines.mlx_models import files_of, has_weights, is_repo
from jan_api.engines.programs import mlx_program, python_module
from jan_api.errors import ConfigError

STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_STARTER_NOTICE = f"""\
There is no config, and no model here is ready to run, so this serves {STARTER_MODEL}.
It is tiny: enough to see the gateway work, too weak for real tasks. To choose a better model:
  scripts/run --model mlx-community/Qwen3-4B-4bit    a Hugging Face repo; fast on Apple silicon
  scripts/run --model ~/models/your-model.gguf       a GGUF file; needs llama-server
"""


def with_local_models(source: ConfigSource, names: Sequence[str], checkout: Path | None) -> ConfigSource:
    """With a `checkout`, MLX is installed from it when it is needed."""
    named, config = read_model_options(names), source.load()
    running, starter = dict[str, Provider](), NamedModels()
    if not names and is_unconfigured(source):
        running = find_running_servers()
        if not running and (checkout or has_starter()) and not has_usable_model(config, checkout):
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
    folder = files_of(STARTER_MODEL)
    return bool(folder and has_weights(folder)) and not mlx_program(MlxEngine()).missing


def has_usable_model(config: Config, checkout: Path | None = None) -> bool:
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
    if missing := (named.gguf and programs["llama.cpp"].missing) or (named.mlx and programs["mlx"].missing):
        raise ConfigError(missing)
    for repo in filter(is_repo, named.mlx):
        _download(repo)


def _download(repo: str) -> None:
    """In a process of its own, or every worker would be forked with the download's libraries and threads."""
    if subprocess.run(python_module("jan_api.cli.download", repo).command).returncode:
        raise click.exceptions.Exit(2)
