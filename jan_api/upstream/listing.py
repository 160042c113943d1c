"""Reads what a provider's list says about each model. Every server has its own names for these facts."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from jan_api.config.schema import TokenPrices
from jan_api.conversation import Json
from jan_api.dialects.reading import SAMPLING
from jan_api.errors import UpstreamError
from jan_api.quirks import EFFORTS, Lesson, efforts_other_than

_WINDOW_FIELDS = (
    *("n_ctx", "loaded_context_length", "context_window", "context_length"),
    *("max_context_length", "max_model_len", "max_input_tokens"),
)
_CAP_FIELDS = ("max_output_tokens", "max_completion_tokens", "max_tokens")
_PRICE_FIELDS = {
    "prompt": "input",
    "completion": "output",
    "input_cache_read": "cached",
    "input_cache_write": "cache_write",
}


class Details(Struct, frozen=True):
    """What an engine says of one model when it is asked about that model."""

    context_window: int | None = None
    # The calls that it runs at once, and the tokens that those share, if they do.
    slots: int | None = None
    shared_context: int | None = None
    is_embedding: bool | None = None
    # Sight, tools and efforts.
    quirks: tuple[Lesson, ...] = ()


class Listed(Struct, frozen=True):
    """One entry of a provider's list."""

    context_window: int | None = None
    max_output_tokens: int | None = None
    # Other ids under which the server knows it.
    aliases: tuple[str, ...] = ()
    # The server only passes its prompts on, as Ollama does for a cloud model.
    is_remote: bool = False
    is_embedding: bool = False
    # Where the entry departs from the profile of the provider's kind: sight, tools, efforts, parameters.
    quirks: tuple[Lesson, ...] = ()
    details: Details = Details()
    price: TokenPrices | None = None


def read_entries(body: bytes, field: str = "data") -> list[Json]:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        listing = msgspec.json.decode(body)
        entries = listing if type(listing) is list else listing[field] or []
        return [entry for entry in entries if type(entry["id"]) is str]
    failure = UpstreamError("down", "sent a list of models that is not in the API's format")
    failure.answered = 200
    raise failure


def read_entry(entry: Json, kind: str) -> Listed:
    for nested in ("top_provider", "meta", "architecture"):
        entry = entry | {name: it for name, it in _object(entry, nested).items() if it is not None}
    if kind == "lmstudio":
        # A model is loaded with a window of the user's choosing, which is seldom its largest.
        entry = entry | {"max_context_length": None}
    changes = _read_abilities(entry) | _read_efforts(entry)
    if kind == "openrouter":
        changes |= _read_parameters(entry)
    return Listed(
        _first_count(entry, _WINDOW_FIELDS),
        _first_count(entry, _CAP_FIELDS),
        _strings(entry, "aliases"),
        is_embedding=entry.get("type") == "embeddings"
        or _strings(entry, "output_modalities") == ("embeddings",),
        quirks=tuple(Lesson(quirk, value) for quirk, value in changes.items() if value is not None),
        price=_read_price(_object(entry, "pricing")) if kind == "openrouter" else None,
    )


def _read_price(pricing: Json) -> TokenPrices | None:
    """Dollars for one token, as text. A model that routes to others has -1."""
    with suppress(ValueError, TypeError):
        given = {
            ours: float(pricing[name]) * 1e6 for name, ours in _PRICE_FIELDS.items() if pricing.get(name)
        }
        return msgspec.convert(given, TokenPrices)
    return None


def _read_abilities(entry: Json) -> dict[str, Any]:
    """Mistral and Anthropic give capabilities, OpenRouter and xAI modalities, and LM Studio a type."""
    capabilities = _object(entry, "capabilities")
    vision = _flag(capabilities, "vision", "image_input")
    if modalities := _strings(entry, "input_modalities"):
        vision = "image" in modalities
    elif entry.get("type") in ("llm", "vlm") and "compatibility_type" in entry:
        vision = entry["type"] == "vlm"
    return {
        "vision": vision,
        "tools": _flag(capabilities, "function_calling"),
        "documents": _flag(capabilities, "pdf_input"),
    }


def _read_efforts(entry: Json) -> dict[str, Any]:
    """As Anthropic gives them, or OpenRouter."""
    levels, reasoning = _object(_object(entry, "capabilities"), "effort"), _object(entry, "reasoning")
    efforts = set(_strings(reasoning, "supported_efforts") or EFFORTS) | {"none"}
    if levels.get("supported"):
        efforts = {"none", *(effort for effort in EFFORTS if _flag(levels, effort))}
    if reasoning.get("mandatory"):
        efforts.remove("none")
    return {"missing_efforts": efforts_other_than(efforts) or None}


def _read_parameters(entry: Json) -> dict[str, Any]:
    """OpenRouter ignores in silence what a model lacks, so we drop it, and say so."""
    if not (taken := _strings(entry, "supported_parameters")):
        return {}
    return {
        "tools": "tools" in taken,
        "thinking": None if {"reasoning", "reasoning_effort"} & {*taken} else "none",
        "dropped": tuple(name for name in (*SAMPLING, "repetition_penalty") if name not in taken),
    }


def _object(parent: Json, name: str) -> Json:
    return parent[name] if type(parent.get(name)) is dict else {}


def _strings(parent: Json, name: str) -> tuple[str, ...]:
    return tuple(it for it in parent[name] if type(it) is str) if type(parent.get(name)) is list else ()


def _flag(parent: Json, *names: str) -> bool | None:
    values = (_object(parent, name).get("supported", parent.get(name)) for name in names)
    return next((value for value in values if type(value) is bool), None)


def _first_count(entry: Json, names: tuple[str, ...]) -> int | None:
    return next((entry[name] for name in names if type(entry.get(name)) is int and entry[name] > 0), None)
