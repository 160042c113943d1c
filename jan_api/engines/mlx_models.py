"""Turns safetensors folders and Hugging Face repos into models for MLX."""

import contextlib
import os
import re
from pathlib import Path

import msgspec

from jan_api.engines.plan import ModelSpec
from jan_api.engines.survey import Survey


class _ModelConfig(msgspec.Struct):
    max_position_embeddings: int | None = None
    text_config: "_ModelConfig | None" = None


def is_repo(location: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", location, re.ASCII))


def add_mlx_model(survey: Survey, location: str, model_id: str | None = None) -> None:
    if not is_repo(location):
        folder = Path(os.path.abspath(os.path.expanduser(location)))
        location, model_id = str(folder), model_id or folder.name
        if not survey.watch(folder / "config.json"):
            problem = f"{folder} has no config.json; name a safetensors folder, or a repo as OWNER/NAME"
            survey.problems.append(("mlx", problem))
            return
    files = files_of(location)
    window = read_context_window(files) if files else None
    survey.add(ModelSpec(id=model_id or location, kind="mlx", location=location, context_window=window))


def files_of(location: str) -> Path | None:
    """None for a repo that was never downloaded. Importing huggingface_hub would slow every start."""
    if not is_repo(location):
        return Path(location)
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = os.path.expanduser(os.environ.get("HF_HUB_CACHE") or f"{home}/hub")
    repo = Path(cache, f"models--{location.replace('/', '--')}")
    try:
        return repo / "snapshots" / (repo / "refs/main").read_text().strip()
    except OSError:
        return None


def has_weights(folder: Path) -> bool:
    return any(folder.glob("model*.safetensors"))


def read_context_window(folder: Path) -> int | None:
    try:
        config = msgspec.json.decode((folder / "config.json").read_bytes(), type=_ModelConfig)
    except (OSError, ValueError):
        return None
    return config.max_position_embeddings or (config.text_config or config).max_position_embeddings


def read_chat_template(folder: Path) -> str:
    """Empty if there is none."""
    with contextlib.suppress(OSError, ValueError):
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    with contextlib.suppress(OSError, ValueError):
        settings = msgspec.json.decode((folder / "tokenizer_config.json").read_bytes(), type=dict)
        return str(settings.get("chat_template") or "")
    return ""
