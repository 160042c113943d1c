"""Reads the models in Jan's data folder, under the ids that Jan gives them."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from jan_api.engines.gguf_models import gguf_model
from jan_api.engines.mlx_models import add_mlx_model
from jan_api.engines.plan import EngineKind
from jan_api.engines.survey import Survey


class _ModelFile(msgspec.Struct):
    model_path: str
    mmproj_path: str | None = None
    chat_template: str | None = None
    ctx_size: int | None = None
    n_gpu_layers: int | None = None
    # YAML reads a bare `on` or `off` as a boolean.
    flash_attn: bool | str | None = None
    cache_type_k: str | None = None
    cache_type_v: str | None = None
    parallel: int | None = None
    cont_batching: bool | None = None
    embedding: bool | None = None
    pooling: Literal["", "none", "mean", "cls", "last", "rank"] | None = None
    ubatch_size: int | None = None
    batch_size: int | None = None


def add_jan_models(survey: Survey, jan_folder: Path, llama_args: Sequence[str]) -> None:
    shelves: dict[EngineKind, str] = {"llama.cpp": "llamacpp/models", "mlx": "mlx/models"}
    for kind, shelf in shelves.items():
        for model_id, path in _model_files(survey, jan_folder / shelf, kind):
            try:
                settings = _read(path)
                weights = _existing(survey, jan_folder, settings.model_path)
                if kind == "mlx":
                    add_mlx_model(survey, str(weights if weights.is_dir() else weights.parent), model_id)
                    continue
                options = _options(settings)
                if settings.mmproj_path:
                    options["mmproj"] = str(_existing(survey, jan_folder, settings.mmproj_path))
                survey.add(gguf_model(survey, model_id, weights, options, llama_args))
            except ValueError as error:
                survey.problems.append((kind, f"{path}: {error}; `{model_id}` is left out until it is fixed"))


def _model_files(survey: Survey, shelf: Path, kind: EngineKind) -> Iterator[tuple[str, Path]]:
    if not survey.watch(shelf):
        return
    for folder, subfolders, files in survey.walk(shelf, kind):
        if "model.yml" in files and folder != shelf:
            subfolders.clear()
            survey.watch(folder / "model.yml")
            yield os.path.relpath(folder, shelf), folder / "model.yml"


def _read(path: Path) -> _ModelFile:
    import yaml

    try:
        return msgspec.convert(yaml.safe_load(path.read_bytes()), _ModelFile, strict=False)
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"is not valid YAML{where}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"is not valid YAML: {' '.join(str(error).split())}") from None


def _existing(survey: Survey, jan_folder: Path, name: str) -> Path:
    path = jan_folder / os.path.expanduser(name)
    if not name or not survey.watch(path):
        raise ValueError(f"names the file `{name}`, which does not exist")
    return path


def _options(settings: _ModelFile) -> dict[str, str]:
    """Jan writes 0, -1 or an empty string for a setting that is left to llama-server."""
    attention = settings.flash_attn
    numbers = {"ctx-size": settings.ctx_size, "parallel": settings.parallel}
    options = {
        "chat-template": settings.chat_template,
        "flash-attn": ("on" if attention else "off") if isinstance(attention, bool) else attention,
        "cache-type-k": settings.cache_type_k,
        "cache-type-v": settings.cache_type_v,
    }
    if settings.cont_batching is not None:
        options["cont-batching"] = str(settings.cont_batching).lower()
    if settings.n_gpu_layers is not None and settings.n_gpu_layers >= 0:
        options["n-gpu-layers"] = str(settings.n_gpu_layers)
    if settings.embedding:
        options |= {"embeddings": "true", "pooling": settings.pooling or "mean"}
        numbers |= {"ubatch-size": settings.ubatch_size, "batch-size": settings.batch_size}
    options |= {name: str(number) for name, number in numbers.items() if number and number > 0}
    return {name: text for name, text in options.items() if text and text.strip()}
