"""Finds and reads the files of an MLX model: a safetensors folder, or a Hugging Face repo in the cache."""

import contextlib
import os
import re
from pathlib import Path

import msgspec

from jan_api.engines.hub import folder_of, is_repo
from jan_api.engines.memory import fitting_window
from jan_api.engines.protocol import Traits

WEIGHTS = "model*.safetensors"
# mlx-lm runs other models that have a vision tower, but only on text.
_SIGHTED = ("muse_spark",)


class _ModelConfig(msgspec.Struct):
    max_position_embeddings: int | None = None
    hidden_size: int | None = None
    num_hidden_layers: int | None = None
    num_attention_heads: int | None = None
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    layer_types: list[object] | None = None
    text_config: "_ModelConfig | None" = None
    model_type: str = ""
    vision_config: object = None

    def cache_bytes(self) -> int:
        """For each token of context."""
        heads = self.num_attention_heads or 1
        layers = self.layer_types.count("full_attention") if self.layer_types else self.num_hidden_layers
        size = self.head_dim or (self.hidden_size or 0) // heads
        return 4 * (layers or 0) * (self.num_key_value_heads or heads) * size


def files_of(location: str) -> Path | None:
    """None for a repo that was never downloaded."""
    if not is_repo(location):
        return Path(location)
    try:
        return folder_of(location) / "snapshots" / (folder_of(location) / "refs/main").read_text().strip()
    except OSError:
        return None


def has_weights(folder: Path) -> bool:
    """Of weights in several parts, all have to be there."""
    names = [file.name for file in folder.glob(WEIGHTS)]
    parts = re.search(r"-of-(\d+)", " ".join(names))
    return len(names) >= (int(parts[1]) if parts else 1)


def cached_weights(repo: str) -> Path | None:
    folder = files_of(repo)
    return folder if folder and has_weights(folder) else None


def size_of_weights(folder: Path) -> int:
    return sum(os.path.getsize(file) for file in folder.glob(WEIGHTS) if file.exists())


def read_traits(folder: Path, wanted_window: int | None) -> Traits:
    """The window is as large as memory allows, or as `wanted_window` if that is more."""
    try:
        config = msgspec.json.decode((folder / "config.json").read_bytes(), type=_ModelConfig)
    except (OSError, ValueError, RecursionError):
        return Traits()
    text = config.text_config or config
    window = config.max_position_embeddings or text.max_position_embeddings
    if window:
        window = fitting_window(window, size_of_weights(folder), text.cache_bytes(), is_reserved=False)
    return Traits(
        context_window=max(window or 0, wanted_window or 0) or None,
        vision=bool(config.vision_config) and config.model_type in _SIGHTED,
        chat_template=read_chat_template(folder) or None,
    )


def read_chat_template(folder: Path) -> str:
    """Empty if there is none."""
    with contextlib.suppress(OSError, ValueError):
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    with contextlib.suppress(OSError, ValueError):
        settings = msgspec.json.decode((folder / "tokenizer_config.json").read_bytes(), type=dict)
        template = settings.get("chat_template") or ""
        named = template if isinstance(template, list) else [{"template": template}]
        return "\n".join(str(it.get("template", "")) for it in named if isinstance(it, dict))
    return ""
