"""Reads the header of a GGUF file. The `gguf` package needs numpy, and seconds for each vocabulary."""

import os
import struct
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from msgspec import Struct

from jan_api.config.source import Stamp

_STRING, _ARRAY = 8, 9
# struct's codes for GGUF's value types 0 to 12.
_SCALARS = "BbHhIif?  Qqd"
_POOLINGS = {1: "mean", 2: "cls", 3: "last", 4: "rank"}
_MOST_LAYERS = 1024
_LONGEST_HEADER = 1 << 26
_VOCABULARY = "tokenizer.ggml.tokens"
_TEMPLATES = ("tokenizer.chat_template", "tokenizer.chat_template.tool_use")
# One layer in this many remembers the whole context. The others keep only a short window of it.
_FULL_LAYER_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4}


class Projection(Struct, frozen=True):
    """What a projector's header says of the model that it feeds."""

    kind: str
    # The model's embedding length is one of these.
    widths: frozenset[int]
    has_vision: bool


class Header(Struct, frozen=True):
    architecture: str = ""
    name: str = ""
    context_length: int | None = None
    embedding_length: int = 0
    # The memory that each token of context takes, at llama-server's default precision.
    cache_bytes: int = 0
    has_vocabulary: bool = False
    embedding: bool = False
    # Empty if it names none.
    pooling: str = ""
    is_causal: bool = True
    chat_template: str | None = None
    projection: Projection | None = None


def read_header(path: Path, *, whole: bool = False) -> Header:
    """With `whole`, also makes sure that the file is not cut short. Raises OSError or ValueError."""
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ValueError("it is not a GGUF file")
        reader = _Reader(file)
        _version, tensors, count = reader.number("I"), reader.number("Q"), reader.number("Q")
        fields = _Fields(reader.fields(count, whole))
        is_projector = fields.architecture == "clip"
        shapes = reader.shapes(tensors) if whole or is_projector else {}
    is_causal = fields.own("attention.causal") is not False
    pooling = _POOLINGS.get(fields.count("pooling_type"), "")
    # Many rerankers were converted before the header could say so.
    if not (is_causal or pooling) and "rerank" in str(path).lower():
        pooling = "rank"
    return Header(
        architecture=fields.architecture,
        name=fields.text("general.name"),
        context_length=fields.count("context_length") or None,
        embedding_length=fields.count("embedding_length"),
        cache_bytes=_cache_bytes(fields) if is_causal else 0,
        has_vocabulary=_VOCABULARY in fields.values,
        embedding=bool(pooling) or not is_causal,
        pooling=pooling,
        is_causal=is_causal,
        chat_template="\n".join(filter(None, map(fields.text, _TEMPLATES))) or None,
        projection=_projection(fields, shapes) if is_projector else None,
    )


@lru_cache(maxsize=2048)
def known_header(path: Path, _stamp: Stamp) -> Header:
    """Read once for each state of the file. One that cannot be read has an empty header."""
    try:
        return read_header(path)
    except (OSError, ValueError):
        return Header()


class _Fields:
    """A header's values, any of which may be missing or of the wrong type."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        self.architecture = self.text("general.architecture")

    def text(self, key: str) -> str:
        value = self.values.get(key)
        return value if isinstance(value, str) else ""

    def own(self, key: str) -> Any:
        return self.values.get(f"{self.architecture}.{key}")

    def count(self, key: str) -> int:
        value = self.own(key)
        return max(value, 0) if isinstance(value, int) else 0

    def by_layer(self, key: str) -> list[int]:
        """Given once for all layers, or for each."""
        if isinstance(value := self.own(key), tuple):
            return [max(it, 0) for it in value if isinstance(it, int)]
        return [self.count(key)] * min(self.count("block_count"), _MOST_LAYERS)


def _cache_bytes(fields: _Fields) -> int:
    heads, cached_heads = fields.by_layer("attention.head_count"), fields.by_layer("attention.head_count_kv")
    if not any(heads):
        return 0
    cached_heads = cached_heads if any(cached_heads) else heads
    every = fields.count("full_attention_interval") or _FULL_LAYER_EVERY.get(fields.architecture, 1)
    if isinstance(is_short := fields.own("attention.sliding_window_pattern"), tuple):
        cached_heads, every = [it for it, short in zip(cached_heads, is_short, strict=False) if not short], 1
    size = fields.count("embedding_length") // max(heads)
    numbers = sum(fields.count(f"attention.{part}_length") or size for part in ("key", "value"))
    return 2 * numbers * sum(cached_heads) // every


def _projection(fields: _Fields, shapes: dict[str, tuple[int, ...]]) -> Projection:
    widths = {fields.count("vision.projection_dim"), fields.count("audio.projection_dim")}
    if fields.text("general.type") != "mmproj":
        # Older converters wrote the image encoder's own width there, so only the last tensors tell.
        last = (shape for name, shape in shapes.items() if name.startswith(("mm.", "resampler.", "adapter.")))
        widths.update(*last)
    kind = fields.text("clip.projector_type") or fields.text("clip.vision.projector_type")
    return Projection(kind, frozenset(widths - {0}), has_vision=bool(fields.own("has_vision_encoder")))


class _Reader:
    """Reads the values of one open GGUF file's header, in order."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size

    def number(self, code: str) -> int:
        value: int = struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]
        return value

    def fields(self, count: int, whole: bool) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for _ in range(count):
            key, kind = self._string(), self.number("I")
            if key == _VOCABULARY and not whole:
                return fields | {key: None} | self._search_templates()
            if kind == _ARRAY:
                fields[key] = self._short_array()
            else:
                fields[key] = self._string() if kind == _STRING else self.number(_scalar(kind))
        return fields

    def shapes(self, count: int) -> dict[str, tuple[int, ...]]:
        """Of the tensors. Catches a download that stopped anywhere before the last one."""
        shapes, last_offset = {}, 0
        for _ in range(count):
            name, rank = self._string(), self.number("I")
            shapes[name] = self._numbers("Q", rank)
            self.number("I")
            last_offset = max(last_offset, self.number("Q"))
        self._require(last_offset)
        return shapes

    def _search_templates(self) -> dict[str, str]:
        """Searching the vocabulary for the keys behind it is many times quicker than stepping through it."""
        start, seen = self._file.tell(), bytearray()
        # The names of the tensors come next, and no vocabulary has such a token.
        while len(seen) < _LONGEST_HEADER and (block := self._file.read(1 << 20)):
            seen += block
            if b"blk.0." in block:
                break
        templates = {}
        for key in _TEMPLATES:
            mark = struct.pack("<Q", len(key)) + key.encode() + struct.pack("<I", _STRING)
            if (at := seen.rfind(mark)) >= 0:
                self._file.seek(start + at + len(mark))
                templates[key] = self._string()
        return templates

    def _short_array(self) -> tuple[Any, ...] | None:
        """Its numbers, if there are no more than a model has layers."""
        kind, count = self.number("I"), self.number("Q")
        if kind == _STRING:
            for _ in range(count):
                self._take(self.number("Q"))
        elif count <= _MOST_LAYERS:
            return self._numbers(_scalar(kind), count)
        else:
            self._take(count * struct.calcsize(f"<{_scalar(kind)}"))
        return None

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self._take(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def _string(self) -> str:
        return self._take(self.number("Q")).decode(errors="replace")

    def _take(self, length: int) -> bytes:
        if length > _LONGEST_HEADER:
            raise ValueError("its header is damaged")
        self._require(length)
        return self._file.read(length)

    def _require(self, length: int) -> None:
        if self._file.tell() + length > self._size:
            raise ValueError("it is cut short")


def _scalar(kind: int) -> str:
    if code := _SCALARS[kind : kind + 1].strip():
        return code
    raise ValueError("its header is damaged")
