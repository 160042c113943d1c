"""Finds the engines' programs, and decides what they see of the gateway's environment."""

import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace

from jan_api.config.schema import LlamaCppEngine, MlxEngine
from jan_api.engines.protocol import Program

_FOR_EVERY_ENGINE = re.compile(
    r"PATH|HOME|USER|LANG|TMPDIR|TZ|(LC|XDG|LD|DYLD|GGML|MLX|MTL|OMP|KMP|MKL|OPENBLAS)_.*"
    r"|(CUDA|HIP|HSA|ROCM|ROCR|VK|OCL|SYCL|ONEAPI|ZES)_.*|NVIDIA_(VISIBLE_DEVICES|DRIVER_CAPABILITIES)"
)
_FOR_DOWNLOADS = re.compile(
    r"HF_.*|HUGGINGFACE_HUB_CACHE|SSL_CERT_.*|.*_CA_BUNDLE|(?i:(https?|all|no)_proxy)"
)
_USUAL_ROOM = "4"
_INSTALL_LLAMA = "install it with `brew install llama.cpp` or `conda install -c conda-forge llama.cpp`"


def engine_environment() -> dict[str, str]:
    """Only what is known to be needed, since any other variable may hold one of the gateway's keys."""
    return {name: value for name, value in os.environ.items() if _FOR_EVERY_ENGINE.fullmatch(name)}


def download_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _FOR_DOWNLOADS.fullmatch(name)}


def last_value(args: Sequence[str], *flags: str) -> str | None:
    """What a command line says for an option, by any of its names. The engines let the last one win."""
    pairs = pairwise(part for arg in args for part in (arg.split("=", 1) if arg.startswith("--") else [arg]))
    values = [value for flag, value in pairs if flag and flag.replace("_", "-") in flags]
    return values[-1] if values else None


def number_in(text: str | None) -> int:
    """0 for anything but a count, which the engine itself will then refuse or take as "automatic"."""
    return int(text) if text and text.isdecimal() and len(text) < 10 else 0


def python_module(module: str, *args: str) -> Program:
    """One of our own modules, imported from where this process found it, and able to download models."""
    environment = download_environment() | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return Program([sys.executable, "-P", "-u", "-m", module, *args], environment)


def mlx_program(engine: MlxEngine) -> Program:
    if importlib.util.find_spec("mlx_lm") is None:
        fix = "install jan-api with its `mlx` extra, as in `uv tool install '.[mlx]'` in its source folder"
        return Program([], missing=f"MLX is not installed; {fix}")
    program = python_module("jan_api.engines.mlx_server", *engine.args)
    return replace(program, unload_after=engine.unload_after or None)


def llama_program(engine: LlamaCppEngine, jan_folder: Path | None) -> Program:
    # We apply this flag ourselves. llama-server accepts it, and ignores it when it is given one model.
    room = number_in(last_value(engine.args, "--models-max") or _USUAL_ROOM)
    return replace(
        _find_llama(engine, jan_folder), room=room or None, unload_after=engine.unload_after or None
    )


def _find_llama(engine: LlamaCppEngine, jan_folder: Path | None) -> Program:
    name = engine.command or "llama-server"
    if found := shutil.which(os.path.expanduser(name)):
        return Program([os.path.abspath(found), *engine.args])
    if name == "llama-server" and jan_folder and (bundled := _bundled_server(jan_folder)):
        # Jan's builds keep their libraries beside the program, and CUDA's in a folder of their own.
        folders = [str(bundled.parent), str(jan_folder / "llamacpp/lib"), os.environ.get("LD_LIBRARY_PATH")]
        libraries = os.pathsep.join(filter(None, folders))
        return Program([str(bundled), *engine.args], {"LD_LIBRARY_PATH": libraries})
    return Program([], missing=f"{name} was not found; {_INSTALL_LLAMA}, or set engines.llamacpp.command")


def _bundled_server(jan_folder: Path) -> Path | None:
    """The newest build, and of that the backend that was installed last."""
    backends = jan_folder / "llamacpp/backends"

    def age(path: Path) -> tuple[list[int], float]:
        version, backend = path.relative_to(backends).parts[:2]
        installed = (backends / version / backend).stat().st_mtime
        return [int(digits) for digits in re.findall(r"\d+", version)], installed

    found = [*backends.glob("*/*/build/bin/llama-server"), *backends.glob("*/*/llama-server")]
    return max(filter(shutil.which, found), key=age, default=None)
