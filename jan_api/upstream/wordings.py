"""The words in which upstreams refuse, each with what it means and where it was read.

This is the last resort: `refusals.py` goes by the status, the code and the structure first.
"""

import re
from typing import Any, NamedTuple

from jan_api.dialects.reading import SAMPLING
from jan_api.errors import Cause


class Wording(NamedTuple):
    """A pattern for a refusal's message. It gives away a cause, or a quirk of the model, or both.

    An overflow's pattern may capture the `window`, the prompt's `input`, the `output` limit, and their
    `total`. An `output` that is empty says that the limit may have been counted.
    """

    pattern: str
    # Who says it, and after the colon, where that was read.
    source: str
    cause: Cause | None = None
    # The quirk, and the value that may get the request through. A `value` group in the pattern supplies it.
    teaches: tuple[str, Any] | None = None
    # The lesson is kept once it has worked, for requests that share the settings named in `when`.
    lasts: bool = True
    when: tuple[str, ...] = ()

    def search(self, text: str) -> re.Match[str] | None:
        return re.search(self.pattern, text, re.IGNORECASE | re.DOTALL)


_UNKNOWN = (
    r"(?:unsupported|not support|unrecognized|unknown|not permitted|extra_forbidden|deprecated|not enabled)"
)
# These only tune, cache or report, and so may go when a model refuses them.
_DISPENSABLE = (
    *("stream_options", *SAMPLING, "repeat_penalty", "repetition_penalty"),
    *("store", "prompt_cache_key", "prompt_cache_retention"),
)


def _refuses(field: str) -> str:
    return rf"{field}.{{0,80}}{_UNKNOWN}|{_UNKNOWN}.{{0,80}}{field}"


def _overflow(pattern: str, source: str) -> Wording:
    return Wording(pattern.replace("#", r"\d{1,12}"), source, "overflow")


# The first row that fits gives the cause, and the first whose lesson changes the request is tried.
WORDINGS = (
    # The account. Some of these come with a 400 or a 403.
    Wording(r"pass a valid api key|api key (not valid|expired)", "Gemini: LiteLLM", "key"),
    Wording(r"^incorrect api key provided", "xAI: reports", "key"),
    Wording(
        r"credit balance is too low|reached your specified.{0,20}usage limits", "Anthropic: reports", "quota"
    ),
    Wording(
        r"(organization|account) (has been|is) (disabled|restricted|suspended|deactivated)|in good standing",
        "Anthropic, Groq, DashScope: reports",
        "key",
    ),
    # With credit for less than a thousand tokens, an answer would only be cut off.
    Wording(
        r"can only afford (?P<value>\d{4,12})",
        "OpenRouter: reports",
        "quota",
        ("max_output_tokens", None),
        lasts=False,
    ),
    Wording(r"used all available credits|monthly spending limit", "xAI: reports", "quota"),
    Wording(
        r"^(key limit exceeded|insufficient (credits|balance))", "OpenRouter, DeepSeek: reports", "quota"
    ),
    Wording(r"^throttling|ThrottlingException", "Bedrock: pi", "rate"),
    Wording(r"^request too large for.{0,200}tokens per min", "Groq: reports", "rate"),
    # The window
    _overflow(r"prompt is too long(?:: (?P<input>#) tokens > (?P<window>#))?", "Anthropic: pi"),
    _overflow(r"exceed context limit: (?P<input>#) \+ (?P<output>#) > (?P<window>#)", "Anthropic: LiteLLM"),
    _overflow(
        r"\((?P<input>#)(?: tokens)?\) (?:exceeds|is longer than) the [a-z' ]*(?:context|maximum)[a-z ]+"
        r"\((?P<window>#)",
        "llama-server, Gemini, SGLang: its source",
    ),
    _overflow(
        r"maximum context length (?:is|of) (?P<window>#) tokens.{0,60}?requested (?:about |a total of )?"
        r"(?P<total>#) tokens.{0,200}?"
        r"\b(?P<output>#) (?:in the|tokens for the|for the) (?:completion|output)",
        "OpenAI, OpenRouter, older vLLM, SGLang: its source",
    ),
    # With "at least", or in characters, vLLM has stopped counting, and the number is not the prompt's.
    _overflow(
        r"maximum context length is (?P<window>#) tokens.{0,30}requested (?P<output>#) output tokens"
        r"(?: and your prompt contains (?P<input>#) input)?",
        "vLLM before 0.36: reports",
    ),
    _overflow(
        r"(?:too large: (?P<output>#)\D{0,20})?maximum context length is (?P<window>#) tokens\D{0,40}?"
        r"(?:request has|prompt contains|resulted in) (?P<input>#) (?:input )?tokens",
        "OpenAI, vLLM: its source",
    ),
    _overflow(
        r"passed # input (?:tokens|characters) and requested (?P<output>#) output tokens",
        "older vLLM: reports",
    ),
    _overflow(r"tokens=(?P<output>#) cannot be greater than max_model_len", "vLLM: its source"),
    _overflow(
        r"\(length (?P<input>#)\) is longer than the maximum model length of (?P<window>#)",
        "vLLM: its source",
    ),
    _overflow(r"configured limit of (?P<window>#) tokens\D{1,60}(?P<input>#)", "OpenAI: LiteLLM"),
    _overflow(r"contains (?P<input>#) tokens.{0,80}model with (?P<window>#)", "Mistral: pi"),
    _overflow(
        r"maximum prompt length is (?P<window>#)(?: but the request contains (?P<input>#))?", "xAI: pi"
    ),
    _overflow(r"prompt token count of (?P<input>#) exceeds the limit of (?P<window>#)", "Copilot: pi"),
    _overflow(r"current length is (?P<input>#) while limit is (?P<window>#)", "Cerebras: LiteLLM"),
    _overflow(
        r"`max_new_tokens` must be <= (?P<window>#)\. Given: (?P<input>#) `inputs` tokens and (?P<output>#)",
        "TGI, Together: LiteLLM",
    ),
    _overflow(
        r"keep the first # tokens when context|greater than the context length", "LM Studio: pi, reports"
    ),
    _overflow(r"reduce the length of the messages or completion(?P<output>)", "Groq: pi"),
    _overflow(r"exceeded model token limit(?P<output>)", "Kimi: pi"),
    _overflow(r"maximum context length.{0,60}you requested(?P<output>)", "OpenAI's imitators: pi"),
    _overflow(r"input is too long|too many input tokens|maximum input length is", "Bedrock: pi, LiteLLM"),
    _overflow(
        r"input length \((?P<input>#) tokens\) exceeds the model's maximum context length \((?P<window>#)",
        "Ollama on MLX: its source",
    ),
    _overflow(r"prompt too long|prompt is longer than the context", "Ollama: its source"),
    _overflow(r"context window exceeds limit|context[_ ](length|window)[_ ]exceeded", "MiniMax, z.ai: pi"),
    _overflow(
        r"input \((?P<input>#) tokens\) is (?:too large to process|larger than the max context size)"
        r"\D{1,80}(?P<window>#)",
        "llama-server, of an input to embed or rank: its answers",
    ),
    _overflow(
        r"input length \(?(?P<input>#)(?: tokens\))? exceeds the maximum allowed\D{1,30}(?P<window>#)",
        "Together, SGLang: pi, its source",
    ),
    _overflow(r"must have less than (?P<window>#) tokens\. Given: (?P<input>#)", "TGI: reports"),
    # vLLM has worked out the limit itself, as what the prompt leaves.
    _overflow(r"max_tokens must be at least 1, got -\d{2}", "older vLLM: reports"),
    _overflow(r"range of input length should be|^reached context length", "DashScope, LM Studio: reports"),
    _overflow(r"prompt exceeds max length|but the configured context size is", "z.ai, DS4: pi"),
    # Its slots share one context, and have filled it between them. A prompt that is too long says so.
    Wording(r"context size has been exceeded", "llama-server: its answers", "crowded"),
    _overflow(
        r"maximum context (length|limit)|exceeds? (the )?(available |model's )?context (size|window|length)"
        r"|exceeds the maximum number of tokens|exceed the configured limit",
        "OpenAI, Gemini, Ollama, llama-server: pi, LiteLLM",
    ),
    # The server
    Wording(
        r"out of memory|requires more system memory|failed to allocate",
        "Ollama: its source",
        "memory",
        ("saves_memory", True),
    ),
    Wording(r"insufficient (system resources|memory)", "LM Studio, MLX: reports", "memory"),
    Wording(r"^loading model", "llama-server: its answers", "loading"),
    Wording(r"^failed to load model|^no models loaded", "LM Studio: reports", "unloadable"),
    Wording(r"^(the )?model (has crashed|unloaded)", "LM Studio: reports", "server"),
    Wording(r"overloaded|out of capacity|capacity exceeded", "Gemini, Mistral: LiteLLM", "overloaded"),
    # The route
    Wording(
        r"function tools with reasoning_effort are not supported",
        "OpenAI: reports",
        "unsupported",
        ("thinks_with_tools", False),
    ),
    Wording(
        r"only supported in v1/responses|use (the )?/?v1/responses|not a chat model"
        r"|not (supported in|accessible via|allowed on) (the )?/?(v1/)?chat.completions",
        "OpenAI, Copilot, xAI: reports",
        "dialect",
    ),
    Wording(r"must be verified to stream", "OpenAI: reports", "unsupported", ("streams", False)),
    Wording(r"^unexpected endpoint or method", "LM Studio: reports", "route"),
    # Tools
    Wording(r"does not support tools", "Ollama: its source", "tools"),
    Wording(r"requires --(enable-auto-tool-choice|tool-call-parser)", "vLLM: its source", "tools"),
    Wording(
        r"no user query found|no first user message|roles must alternate",
        "Qwen, Llama, Mistral, Gemma: their templates",
        teaches=("user_first", True),
    ),
    Wording(r"roles must alternate", "Mistral: its templates", teaches=("user_after_tool", False)),
    Wording(
        r"call ids should be alphanumeric strings with length 9",
        "Mistral: its templates",
        teaches=("call_id_pattern", r"[A-Za-z0-9]{9}"),
    ),
    Wording(r"^Ollama has dropped", "dialects/ollama/upstream.py", teaches=("drops_calls", True)),
    Wording(
        r"endpoints found that support tool use|requires --jinja",
        "OpenRouter, llama-server: reports",
        "tools",
    ),
    Wording(
        r"(\btools|(tool|function) calling)['`]? (is |are )?not supported|not support (function|tool) call",
        "OpenAI, Groq, DeepSeek: reports",
        "tools",
    ),
    *(
        Wording(
            r"failed to parse grammar|schema conversion failed",
            "llama-server: its answers",
            "unsupported",
            ("schemas", style),
            lasts=style == "grammar",
        )
        for style in ("grammar", "structure")
    ),
    Wording(r"invalid tool_choice type", "LM Studio: reports", teaches=("named_tool_choice", False)),
    Wording(
        r"thinking mode does not support this tool_choice",
        "DeepSeek: reports",
        teaches=("thinks_with_tools", False),
        lasts=False,
    ),
    Wording(r"tool_choice.{0,40}not supported", "Anthropic: reports", teaches=("forces_tools", False)),
    # The history
    Wording(
        r"invalid.{0,20}signature|signature.{0,30}(invalid|required)",
        "Anthropic: reports",
        teaches=("reasoning", "drop"),
        lasts=False,
    ),
    Wording(r"encrypted content is not supported", "OpenAI: reports", teaches=("encrypts_reasoning", False)),
    # Another issuer's reasoning, after a failover between Responses upstreams or their keys.
    Wording(
        r"encrypted[ _]content|could not decrypt|required following item|content': array too long",
        "OpenAI, xAI: recordings, reports",
        teaches=("reasoning", "drop"),
        lasts=False,
    ),
    Wording(
        r"reasoning_content.{0,80}(missing|must be passed)|missing.{0,40}reasoning_content",
        "DeepSeek, Kimi: reports",
        teaches=("reasoning", "require"),
    ),
    Wording(
        _refuses("(reasoning_content|reasoning_details|property 'reasoning')"),
        "Groq, Mistral: reports",
        teaches=("reasoning", "drop"),
    ),
    Wording(r"missing a thought_signature", "Gemini: reports", teaches=("signs_calls", True)),
    Wording(r"role 'system' is not supported", "Anthropic: reports", teaches=("free_turns", False)),
    Wording(
        r"prefill is incompatible|not support.{0,30}prefill",
        "llama-server, Anthropic: reports",
        teaches=("prefill", "none"),
    ),
    Wording(
        r"image input is not supported|only 'text' content|not a multimodal"
        r"|no endpoints found that support image|at most 0 image",
        "llama-server, MLX, OpenRouter, vLLM: its source",
        "vision",
        ("vision", False),
    ),
    Wording(
        r"(?:at most|supports up to|maximum of) (?P<value>\d{1,6}) image",
        "vLLM, Groq: its source, reports",
        teaches=("max_images", None),
    ),
    Wording(
        r"(?:image count \d+ exceeds limit|images exceeds the maximum allowed of) (?P<value>\d{1,6})",
        "SGLang, Mistral: reports",
        teaches=("max_images", None),
    ),
    Wording(r"only supports one image", "Ollama: reports", teaches=("max_images", 1)),
    Wording(
        r"failed to load image|(unknown|unsupported|invalid) (image )?format|image/(webp|gif)",
        "llama-server, Ollama: reports",
        teaches=("web_images", False),
    ),
    # These may be about one image or file, which must not cost the model its sight.
    Wording(
        _refuses("image[ _](input|url)") + "|support (image|multimodal)|image_url is only supported",
        "OpenAI, DeepSeek, Ollama, LM Studio: reports",
        "vision",
        ("vision", False),
        lasts=False,
    ),
    Wording(
        r"content\[\]\.type|" + _refuses("type.{0,10}['`\"]file"),
        "llama-server, vLLM: reports",
        teaches=("documents", False),
        lasts=False,
    ),
    # The output limit
    Wording(
        r"(?:max_tokens: \d+ > |supports at most |range of max_tokens (?:is|should be) \[1, "
        r"|max_\w*tokens\W? must be less than or equal to \W?)(?P<value>\d{1,12})",
        "Anthropic, OpenAI, DeepSeek, Groq, SGLang: its source",
        teaches=("max_output_tokens", None),
    ),
    Wording(
        r"maximum tokens you requested exceeds the model limit of (?P<value>\d{1,12})",
        "Bedrock: reports",
        teaches=("max_output_tokens", None),
    ),
    Wording(
        r"use 'max_completion_tokens' instead",
        "OpenAI: reports",
        teaches=("limit_field", "max_completion_tokens"),
    ),
    Wording(_refuses("max_completion_tokens"), "older Azure: reports", teaches=("limit_field", "max_tokens")),
    # Thinking
    Wording(
        r"reasoning\.summary|generate reasoning summaries",
        "OpenAI: reports",
        teaches=("dropped", ("reasoning.summary",)),
    ),
    Wording(
        r"thinking\.type\.enabled.{0,5}is not supported",
        "Anthropic: reports",
        teaches=("thinking", "adaptive"),
    ),
    Wording(
        r"thinking off.{0,60}between_tools", "Anthropic: reports", teaches=("thinking_off", "between_tools")
    ),
    Wording(
        r"between_tools.{0,40}(not supported|does not match)",
        "Anthropic: its SDK",
        teaches=("thinking_off", "disabled"),
    ),
    Wording(
        r"(?:effort|think value|reasoning value).{0,160}?"
        r"(?:one of|must be|should be|(?:supported|valid|allowed) (?:values|levels|types))"
        r"(?P<value>.{1,160})",
        "OpenAI, Anthropic, Groq, vLLM, Ollama: its source",
        teaches=("missing_efforts", None),
    ),
    Wording(
        r"thinking\.type\.disabled.{0,5}is not supported|to turn thinking off|does not support 'none'"
        r"|only works in thinking mode|reasoning is mandatory",
        "Anthropic, OpenAI, OpenRouter: reports",
        teaches=("missing_efforts", ("none", "minimal")),
    ),
    Wording(
        r"(effort|think value).{0,80}\b(xhigh|max|minimal)\b",
        "Anthropic, SGLang: its source",
        teaches=("missing_efforts", ("minimal", "xhigh", "max")),
    ),
    Wording(
        r"adaptive.{0,60}not supported|not support.{0,30}(adaptive|effort param)",
        "Anthropic: reports",
        teaches=("thinking", "budget"),
    ),
    Wording(
        r"effort.{0,5} does not support '|think value|(invalid|unexpected) reasoning.effort",
        "OpenAI, Ollama: its source",
        teaches=("thinking", "none"),
        lasts=False,
    ),
    Wording(
        _refuses("reasoning[_.]?effort") + r"|does not support thinking",
        "OpenAI, xAI, Ollama: its source",
        teaches=("thinking", "none"),
        when=("effort",),
    ),
    # Other fields. xAI names them in camel case.
    Wording(
        r"response_format.type' must be 'json_schema'", "LM Studio: reports", teaches=("json_mode", False)
    ),
    Wording(
        r"(json mode|response_format|mime type).{0,60}(combined|used) with.{0,20}(tool|function)"
        r"|function calling with a response mime type",
        "Groq, Gemini: reports",
        teaches=("format_with_tools", False),
    ),
    Wording(_refuses(r"\bstop\b"), "OpenAI, xAI: reports", teaches=("stops", "none")),
    Wording(
        r"'stop': array too long|stop sequence must contain non-whitespace",
        "OpenAI, Anthropic: reports",
        teaches=("stops", "none"),
        lasts=False,
    ),
    *(
        Wording(
            _refuses(rf"\b{field.replace('_', '_?')}\b"),
            "OpenAI, Groq, xAI: reports",
            teaches=("dropped", (field,)),
            when=("effort", field) if field in SAMPLING else (),
        )
        for field in _DISPENSABLE
    ),
    # These are broad, and so come last.
    Wording(
        r"\bmodel\b.{0,200}(not found|not exist)|(unknown|invalid|no such) model|not a valid model"
        r"|^model: \S+$|no endpoints found for|supported API model names are|model identifier is invalid"
        r"|^models/\S+ is not found",
        "OpenAI, Anthropic, Gemini, Bedrock: recordings",
        "model",
    ),
    Wording(r"unsupported|not support|n't support", "OpenAI, Bedrock: recordings", "unsupported"),
    # They come with a 500, but say nothing about the server's health.
    Wording(
        r"failed to parse|too large to process|jinja exception|while executing \w+ at line|invalid",
        "llama-server: its answers",
        "unreadable",
    ),
)
