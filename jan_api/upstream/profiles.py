"""The quirks of each kind of provider, and those that an error message gives away."""

import re
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from msgspec.structs import replace

from jan_api.config.schema import Kind, Provider
from jan_api.quirks import Quirks

_LOCAL = Quirks(is_local=True, named_tool_choice=False, documents=False, thinking="template")
_EXTRA_SAMPLING = ("top_k", "min_p")

PROFILES: dict[Kind, Quirks] = {
    "generic": Quirks(),
    # It closes connections that it offered to keep, and its router cancels only streams.
    "llama.cpp": replace(
        _LOCAL, schemas="llama.cpp", keep_alive=False, always_stream=True, counts_tokens=True
    ),
    # Left to itself it stops after 512 tokens. The two dropped fields make it open or download any model.
    "mlx": replace(
        _LOCAL,
        schemas="plain",
        vision=False,
        prefill="none",
        output_format="none",
        default_output_tokens=8192,
        keep_alive=False,
        always_stream=True,
        dropped=("draft_model", "adapters"),
    ),
    "ollama": replace(_LOCAL, thinking="effort"),
    "openai": Quirks(
        free_turns=True,
        reasoning="drop",
        call_id_pattern=r".{1,40}",
        schemas="plain",
        limit_field="max_completion_tokens",
        dropped=_EXTRA_SAMPLING,
    ),
    "anthropic": Quirks(is_anthropic=True, free_turns=True, schemas="plain"),
    "gemini": Quirks(
        reasoning="drop",
        signs_calls=True,
        schemas="gemini",
        dropped=(*_EXTRA_SAMPLING, "store", "metadata", "seed", "frequency_penalty", "prompt_cache_key"),
    ),
    "deepseek": Quirks(
        reasoning="require",
        prefill="none",
        vision=False,
        documents=False,
        schemas="plain",
        thinking="switch",
        output_format="object",
    ),
    "mistral": Quirks(
        user_after_tool=False,
        prefill="flagged",
        reasoning="drop",
        call_id_pattern=r"[A-Za-z0-9]{9}",
        documents=False,
        schemas="plain",
        thinking="none",
        dropped=(*_EXTRA_SAMPLING, "stream_options", "store", "user"),
        renamed=(("seed", "random_seed"),),
    ),
}
# What the Messages API demands, whoever serves it.
MESSAGES_RULES: dict[str, Any] = {"call_id_pattern": r"[A-Za-z0-9_-]+", "default_output_tokens": 32_000}

_WELL_KNOWN_HOSTS: dict[str | None, Kind] = {
    "api.openai.com": "openai",
    "api.anthropic.com": "anthropic",
    "generativelanguage.googleapis.com": "gemini",
    "api.deepseek.com": "deepseek",
    "api.mistral.ai": "mistral",
}
_OLLAMA_PORT = 11434


def kind_of(provider: Provider) -> Kind:
    url = urlsplit(provider.base_url)
    return provider.kind or _WELL_KNOWN_HOSTS.get(
        url.hostname, "ollama" if url.port == _OLLAMA_PORT else "generic"
    )


def dialect_of(provider: Provider) -> str:
    if provider.dialect != "auto":
        return provider.dialect
    return {"generic": "auto", "anthropic": "anthropic"}.get(kind_of(provider), "openai")


class Remedy(NamedTuple):
    """Quirks to try after a refusal. A `lasting` one is kept for the model once it has worked."""

    pattern: str
    changes: dict[str, Any]
    lasting: bool = True


_UNKNOWN = (
    r"(?:unsupported|not supported|unrecognized|unknown|not permitted|extra_forbidden|not support|deprecated)"
)


def _refuses(field: str) -> str:
    return rf"{field}.{{0,80}}{_UNKNOWN}|{_UNKNOWN}.{{0,80}}{field}"


_REMEDIES = (
    Remedy(r"failed to parse grammar|schema conversion failed", {"schemas": "structure"}, lasting=False),
    Remedy(
        r"invalid.{0,20}signature|signature.{0,30}(invalid|required)", {"reasoning": "drop"}, lasting=False
    ),
    Remedy(
        r"reasoning_content.{0,80}(missing|must be passed)|missing.{0,40}reasoning_content",
        {"reasoning": "require"},
    ),
    Remedy(_refuses("reasoning_content"), {"reasoning": "drop"}),
    Remedy(r"missing a thought_signature", {"signs_calls": True}),
    Remedy(
        _refuses("image[ _](input|url)") + r"|only 'text' content|support image|not a multimodal",
        {"vision": False},
    ),
    Remedy(r"unsupported content\[\]\.type|" + _refuses("type.{0,10}['`\"]file"), {"documents": False}),
    Remedy(r"prefill is incompatible|not support.{0,30}prefill", {"prefill": "none"}),
    Remedy(r"invalid tool_choice type", {"named_tool_choice": False}),
    Remedy(r"use 'max_completion_tokens' instead", {"limit_field": "max_completion_tokens"}),
    Remedy(r"adaptive.{0,60}not supported|not support.{0,30}(adaptive|effort param)", {"thinking": "budget"}),
    Remedy(_refuses("reasoning[_.]effort") + r"|does not support thinking", {"thinking": "none"}),
)
# Fields that only tune or report, and so may go when a model refuses them.
_OPTIONAL_FIELDS = ("stream_options", "temperature", "top_p", "top_k", "min_p", "store")
_OUTPUT_CAP = re.compile(
    r"max_tokens: \d+ > (\d+)|supports at most (\d+) completion tokens|range of max_tokens is \[1, (\d+)\]"
)


def find_remedy(message: str, quirks: Quirks) -> tuple[Quirks, bool] | None:
    """Quirks that may get past this refusal, and whether they should last."""
    message = message[:2000]
    found = [remedy for remedy in _REMEDIES if re.search(remedy.pattern, message, re.IGNORECASE | re.DOTALL)]
    if cap := _OUTPUT_CAP.search(message):
        found.append(Remedy("", {"max_output_tokens": int(cap[cap.lastindex or 0])}))
    for field in _OPTIONAL_FIELDS:
        if field not in quirks.dropped and re.search(_refuses(rf"\b{field}\b"), message, re.IGNORECASE):
            found.append(Remedy("", {"dropped": (*quirks.dropped, field)}))
    for remedy in found:
        if (changed := replace(quirks, **remedy.changes)) != quirks:
            return changed, remedy.lasting
    return None
