"""Turns GGUF files, and folders of them, into models for llama-server."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from jan_api.engines.gguf import Header, read_header
from jan_api.engines.plan import ModelSpec
from jan_api.engines.survey import Survey

_ENDING = re.compile(r"(-00001-of-\d{5})?\.gguf$", re.IGNORECASE)
_LATER_SHARD = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$", re.IGNORECASE)
_QUANTISATION = re.compile(r"[-._](UD-)?(I?Q\d\w*|B?F\d\d)$", re.IGNORECASE)
# An input to an embedding model has to fit in one batch, and llama-server's holds 512 tokens.
_EMBEDDING_BATCH = 2048


def add_gguf_models(survey: Survey, path: Path, args: Sequence[str]) -> None:
    if not survey.watch(path):
        survey.problems.append(("llama.cpp", f"{path} does not exist; correct the path"))
    elif path.is_dir():
        for folder, _, files in survey.walk(path, "llama.cpp"):
            _add_folder(survey, path, folder, files, args)
    else:
        survey.add(gguf_model(survey, _ENDING.sub("", path.name), path, {}, args))


def is_gguf_model(name: str) -> bool:
    return bool(_ENDING.search(name)) and not _LATER_SHARD.search(name) and "mmproj" not in name.lower()


def _add_folder(survey: Survey, root: Path, folder: Path, files: list[str], args: Sequence[str]) -> None:
    stems = {name: _ENDING.sub("", name) for name in files if is_gguf_model(name)}
    projectors = [name for name in files if "mmproj" in name.lower() and _ENDING.search(name)]
    # A vision projector fits one model only, in any of its quantisations.
    one_model = len({_QUANTISATION.sub("", stem) for stem in stems.values()}) == 1
    options = {"mmproj": str(folder / projectors[0])} if projectors and one_model else {}
    for name, stem in stems.items():
        # As in llama-server, a model that has a subfolder to itself goes by the folder's name.
        named = folder if folder != root and len(stems) == 1 else folder / stem
        survey.add(gguf_model(survey, os.path.relpath(named, root), folder / name, options, args))


def gguf_model(
    survey: Survey, model_id: str, path: Path, options: Mapping[str, str], args: Sequence[str]
) -> ModelSpec:
    survey.watch(path)
    try:
        header = read_header(path)
    except (OSError, ValueError):
        # It stays listed, so that whoever asks for it gets llama-server's own account of the damage.
        header = Header()
    options = dict(options)
    if header.reranker or options.get("pooling") == "rank":
        options |= {"reranking": "true", "pooling": "rank"}
    embedding = header.embedding or "embeddings" in options or "reranking" in options
    if embedding:
        batch = int(options.setdefault("ubatch-size", str(_EMBEDDING_BATCH)))
        options |= {"embeddings": "true", "batch-size": str(max(batch, int(options.get("batch-size", 0))))}
    return ModelSpec(
        id=model_id,
        kind="llama.cpp",
        location=str(path),
        context_window=_context_window(header, options, args),
        embedding=embedding,
        options=options,
    )


def _context_window(header: Header, options: Mapping[str, str], args: Sequence[str]) -> int | None:
    """As llama-server works it out: its command line wins, and slots that were asked for split the total."""

    def number(short: str, name: str) -> int:
        given = [value for flag, value in pairwise(args) if flag in (short, f"--{name}")]
        text = given[-1] if given else options.get(name, "")
        return int(text) if text.isdecimal() else 0

    total = number("-c", "ctx-size") or header.context_length
    if not total:
        return None
    slots = 1 if {"-kvu", "--kv-unified"} & set(args) else number("-np", "parallel") or 1
    return min(total // slots, header.context_length or total)
