"""Each kind of provider: how it is known, its quirks, and the dialects that it speaks."""

import re
from typing import NamedTuple
from urllib.parse import urlsplit

from msgspec.structs import replace

from jan_api.config.schema import Kind, Provider
from jan_api.dialects.chat import CHAT
from jan_api.dialects.dialect import Dialect
from jan_api.dialects.messages import MESSAGES
from jan_api.dialects.ollama.shapes import THINK_LEVELS
from jan_api.dialects.responses import RESPONSES
from jan_api.quirks import Lesson, Quirks, efforts_other_than

_LOCAL = Quirks(
    is_local=True,
    hosted_tools=False,
    named_tool_choice=False,
    documents=False,
    thinking="template",
    counts_limit=False,
    web_images=False,
    format_with_tools=False,
    stops="anywhere",
)
_EXTRA_SAMPLING = ("top_k", "min_p", "repeat_penalty")
_REPETITION_PENALTY = (("repeat_penalty", "repetition_penalty"),)
_SGLANG = replace(
    _LOCAL,
    schemas="plain",
    web_images=True,
    ignored=("suffix",),
    named_tool_choice=True,
    thinking="effort",
    counts_limit=True,
    renamed=_REPETITION_PENALTY,
    counts_tokens=True,
)
_OPENAI = Quirks(
    free_turns=True,
    reasoning="drop",
    call_id_pattern=r".{1,40}",
    schemas="flat",
    limit_field="max_completion_tokens",
    dropped=_EXTRA_SAMPLING,
    cache_key_field="prompt_cache_key",
    carried=("service_tier", "safety_identifier", "user"),
    openai_tokens=True,
    has_search=True,
)

PROFILES: dict[Kind, Quirks] = {
    "generic": Quirks(),
    # It closes connections that it offered to keep. As a router of several models, it cancels only streams.
    "llama.cpp": replace(
        _LOCAL,
        schemas="llama.cpp",
        is_partial=True,
        keep_alive=False,
        always_stream=True,
        counts_tokens=True,
        reports_progress=True,
        has_infill=True,
        ignored=("echo",),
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
        counts_tokens=False,
        dropped=("draft_model", "adapters"),
        ignored=("suffix",),
    ),
    "ollama": replace(
        _LOCAL,
        schemas="ollama",
        thinking="effort",
        missing_efforts=efforts_other_than(("none", *THINK_LEVELS)),
        reasoning_field="reasoning",
    ),
    # Its own /messages signs thinking in a way that Anthropic would refuse after a failover, so it gets chat.
    "vllm": replace(_SGLANG, reasoning_field="reasoning"),
    "sglang": _SGLANG,
    "lmstudio": replace(_LOCAL, thinking="effort", json_mode=False, ignored=("suffix",)),
    "openai": _OPENAI,
    "azure": _OPENAI,
    "anthropic": Quirks(
        is_anthropic=True, has_search=True, free_turns=True, schemas="flat", counts_limit=False
    ),
    "gemini": Quirks(
        reasoning="drop",
        prefill="none",
        signs_calls=True,
        format_with_tools=False,
        documents=False,
        schemas="gemini",
        counts_limit=False,
        missing_efforts=("xhigh", "max", "ultra"),
        dropped=(*_EXTRA_SAMPLING, "store", "metadata", "seed", "frequency_penalty", "prompt_cache_key"),
    ),
    "deepseek": Quirks(
        reasoning="require",
        prefill="none",
        documents=False,
        schemas="plain",
        missing_efforts=("minimal", "medium", "xhigh", "ultra"),
        output_format="object",
    ),
    "mistral": Quirks(
        user_after_tool=False,
        prefill="flagged",
        reasoning="drop",
        call_id_pattern=r"[A-Za-z0-9]{9}",
        documents=False,
        schemas="plain",
        missing_efforts=efforts_other_than(("none", "high")),
        dropped=(*_EXTRA_SAMPLING, "stream_options", "store", "user"),
        renamed=(("seed", "random_seed"),),
    ),
    "openrouter": Quirks(
        basic_responses=True,
        has_search=True,
        schemas="plain",
        renamed=_REPETITION_PENALTY,
        cache_key_field="session_id",
    ),
    "groq": Quirks(
        reasoning_field="reasoning",
        format_with_tools=False,
        documents=False,
        schemas="plain",
        missing_efforts=("minimal", "xhigh", "max", "ultra"),
        dropped=(*_EXTRA_SAMPLING, "metadata", "prompt_cache_key"),
    ),
    "xai": Quirks(
        basic_responses=True,
        has_search=True,
        documents=False,
        schemas="flat",
        counts_limit=False,
        dropped=_EXTRA_SAMPLING,
        web_images=False,
        stops="none",
    ),
}
# A llama-server that the config does not name as one would ignore parts of a request in silence.
LLAMA_SERVER = (
    Lesson("is_partial", True),
    Lesson("schemas", "llama.cpp"),
    Lesson("named_tool_choice", False),
    Lesson("web_images", False),
    Lesson("format_with_tools", False),
    Lesson("stops", "anywhere"),
    Lesson("has_infill", True),
    Lesson("ignored", ("echo",)),
)

# The kinds that run models themselves.
ENGINE_KINDS: tuple[Kind, ...] = ("llama.cpp", "mlx", "ollama", "vllm", "sglang", "lmstudio")
# What each engine writes as the `owned_by` of all its models.
ENGINE_OWNERS: dict[str, Kind] = {
    "llamacpp": "llama.cpp",
    "vllm": "vllm",
    "sglang": "sglang",
    "organization_owner": "lmstudio",
}
# Each stands for the names under it too, such as eu.api.openai.com.
_VENDORS_DOMAINS: dict[str, Kind] = {
    "api.openai.com": "openai",
    "openai.azure.com": "azure",
    "openai.azure.us": "azure",
    "cognitiveservices.azure.com": "azure",
    "services.ai.azure.com": "azure",
    "api.anthropic.com": "anthropic",
    "generativelanguage.googleapis.com": "gemini",
    "api.deepseek.com": "deepseek",
    "api.mistral.ai": "mistral",
    "openrouter.ai": "openrouter",
    "api.groq.com": "groq",
    "api.x.ai": "xai",
}
_OLLAMA_PORT = 11434
_AZURE_DEPLOYMENT = re.compile(r"/openai/deployments/([^/?]+)")
_NAMED_DIALECTS = {"openai": CHAT, "anthropic": MESSAGES, "responses": RESPONSES}


class Dialects(NamedTuple):
    """The dialects in which a model can be asked."""

    # The best first.
    spoken: tuple[Dialect, ...]
    # Tried for a client that speaks them too.
    possible: tuple[Dialect, ...] = ()
    # Tried only for a request that no other dialect can carry.
    spare: tuple[Dialect, ...] = ()


# The other kinds get chat. An engine's own /responses ignores a part of what it is sent.
_DIALECTS: dict[Kind, Dialects] = {
    "generic": Dialects((CHAT,), (MESSAGES,), (RESPONSES,)),
    "openai": Dialects((CHAT, RESPONSES)),
    "azure": Dialects((CHAT, RESPONSES)),
    "openrouter": Dialects((CHAT,), (MESSAGES, RESPONSES), (RESPONSES,)),
    "xai": Dialects((CHAT,), (RESPONSES,), (RESPONSES,)),
}


def vendor_of(host: str) -> Kind | None:
    name = f".{host.removesuffix('.')}"
    return next((kind for domain, kind in _VENDORS_DOMAINS.items() if name.endswith(f".{domain}")), None)


def kind_of(provider: Provider) -> Kind:
    """As far as the config tells. A generic one may yet be recognised from its list of models."""
    url = urlsplit(provider.base_url)
    vendor = vendor_of(url.hostname or "")
    # Azure's hosts have other vendors' APIs under other paths.
    if vendor == "azure" and url.path.split("/")[1:2] not in ([], [""], ["openai"]):
        vendor = None
    return provider.kind or vendor or ("ollama" if url.port == _OLLAMA_PORT else "generic")


def base_url_of(provider: Provider) -> str:
    """Azure's portal shows a resource's bare address, or a deployment's whole route. Either will do."""
    url = urlsplit(provider.base_url)
    if kind_of(provider) != "azure":
        return provider.base_url
    if deployment := _AZURE_DEPLOYMENT.search(url.path):
        return url._replace(path=url.path[: deployment.end()]).geturl()
    if url.path.rstrip("/") in ("", "/openai", "/openai/responses"):
        return url._replace(path="/openai/v1", query="").geturl()
    return provider.base_url


def deployment_of(provider: Provider) -> str | None:
    """The one model that a URL of Azure's dated form leads to."""
    found = _AZURE_DEPLOYMENT.search(provider.base_url) if kind_of(provider) == "azure" else None
    return found[1] if found else None


def dialects_of(provider: Provider, kind: Kind) -> Dialects:
    if provider.dialect != "auto":
        return Dialects((_NAMED_DIALECTS[provider.dialect],))
    if kind == "anthropic" or (kind == "deepseek" and "/anthropic" in provider.base_url):
        return Dialects((MESSAGES,))
    if kind == "llama.cpp" and provider.kind != kind:
        return Dialects((CHAT,), (MESSAGES,))
    return Dialects((CHAT,)) if deployment_of(provider) else _DIALECTS.get(kind, Dialects((CHAT,)))


def profile_of(provider: Provider, kind: Kind, model: str) -> Quirks:
    profile = PROFILES[kind]
    if provider.kind != kind:
        # A stream from its own /messages could not be relayed to a client that wants a whole answer.
        profile = replace(profile, always_stream=False)
    # Of OpenRouter's models, only Anthropic's cache nothing unless they are asked to.
    needs_mark = kind == "openrouter" and model.lstrip("~").startswith("anthropic/")
    return replace(profile, dropped=(*profile.dropped, *provider.drop_fields), needs_cache_mark=needs_mark)
