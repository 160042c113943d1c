"""Writes the preset file from which llama-server's router learns its models."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from jan_api.engines.plan import ModelSpec

# The format has no escapes: these end a value, and space around one is dropped.
_UNWRITABLE = re.compile(r"[#;\r\n]|\s$")


def router_name(model_id: str) -> str:
    """The id itself, unless the router would split it, change its case or take it for shared settings."""
    name = re.sub(r"[\]%,:*\r\n]|^\s|\s$", lambda match: quote(match[0]), model_id)
    return "%64efault" if name == "default" else name


def write_preset(folder: Path, models: Iterable[ModelSpec]) -> Path:
    lines = []
    for model in models:
        lines.append(f"[{router_name(model.id)}]")
        for name, value in {"model": model.location, **model.options}.items():
            if name in ("model", "mmproj"):
                value = _writable_path(folder, Path(value))
            elif name == "chat-template" and "{" in value:
                template = folder / f"{_digest(value)}.jinja"
                template.write_text(value, encoding="utf-8")
                name, value = "chat-template-file", str(template)
            lines.append(f"{name} = {' '.join(value.splitlines())}")
    path = folder / "models.ini"
    path.write_text("\n".join([*lines, ""]), encoding="utf-8")
    return path


def _writable_path(folder: Path, path: Path) -> str:
    if not _UNWRITABLE.search(str(path)):
        return str(path)
    # A link to the folder keeps the shards of a model side by side.
    target = path if _UNWRITABLE.search(path.name) else path.parent
    link = folder / _digest(str(target))
    if not link.is_symlink():
        link.symlink_to(target)
    return str(link / path.relative_to(target))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
