"""Estimates a prompt's tokens for upstreams that do not count them, and the most that a call may take."""

from collections.abc import Sequence

from msgspec import Raw
from msgspec.json import decode

from jan_api.cache import cached
from jan_api.conversation import (
    Block,
    Json,
    Media,
    Opaque,
    Reasoning,
    Text,
    Tool,
    ToolCall,
    ToolResult,
)
from jan_api.dialects.decoding import estimate_tokens
from jan_api.dialects.dialect import LIMIT_FIELDS
from jan_api.gateway.request import ClientRequest
from jan_api.routing.facts import Candidates, ModelFacts
from jan_api.wire import NULL, encode, read_values

# A template's markers around each message, call and tool.
_OVERHEAD = 4
_IMAGE_TOKENS = 1500
_BASE64_PER_TOKEN = 50
# A reservation should err high: tokenizers differ, and a template may bring a system prompt of its own.
_INPUT_MARGIN = 1.25
_TEMPLATE_TOKENS = 64
# For an answer that neither the request nor the model is known to limit.
_GENEROUS_OUTPUT = 32_768
_LIMIT_FIELDS = (*LIMIT_FIELDS, "n_predict")
_CHOICE_FIELDS = ("n", "best_of", "n_cmpl")


def most_tokens(request: ClientRequest, candidates: Candidates) -> int:
    """The input and output that a request may come to, whichever of the candidates answers."""
    return most_input(request) + max((most_output(request, it.facts) for it in candidates.targets), default=0)


def most_input(request: ClientRequest) -> int:
    return round(estimate_input(request) * _INPUT_MARGIN) + _TEMPLATE_TOKENS


def most_output(request: ClientRequest, facts: ModelFacts) -> int:
    if not request.endpoint.generates:
        return 0
    output = _most_output(read_values(request.fields, *_LIMIT_FIELDS, *_CHOICE_FIELDS), facts)
    return output * (1 if request.prompt else _count_prompts(request.fields.get("prompt", NULL)))


def _most_output(asked: Json, facts: ModelFacts) -> int:
    def numbers(names: Sequence[str]) -> list[int]:
        found = [asked[name] for name in names if asked.get(name) is not None]
        found = found or [facts.settings.defaults.get(name) for name in names]
        return [int(it) for it in found if isinstance(it, int | float)]

    limits = numbers(_LIMIT_FIELDS)
    # To llama-server, -1 is no limit.
    wanted = max(limits) if limits and min(limits) > 0 else None
    bounds = filter(None, (wanted, facts.max_output_tokens, facts.context_window))
    return min(bounds, default=_GENEROUS_OUTPUT) * max([1, *numbers(_CHOICE_FIELDS)])


def _count_prompts(prompt: Raw) -> int:
    """/completions takes a text or a list of token ids, or a batch of either."""
    items = decode(prompt, type=list[Raw]) if memoryview(prompt)[0] == ord("[") else []
    return max(sum(memoryview(it)[0] in b'"[{' for it in items), 1)


def estimate_input(request: ClientRequest) -> int:
    if request.input_tokens is not None:
        return request.input_tokens
    if (prompt := request.prompt) is None:
        return request.size() // 4
    if request.estimate is None or request.estimate[0] is not prompt:
        tokens = _estimate_blocks([block for message in prompt.messages for block in message.blocks])
        tokens += _OVERHEAD * len(prompt.messages) + _estimate_tools(prompt.tools)
        request.estimate = prompt, round(tokens)
    return request.estimate[1]


def _estimate_blocks(blocks: Sequence[Block]) -> float:
    tokens = 0.0
    for block in blocks:
        if isinstance(block, Text | Reasoning):
            tokens += estimate_tokens(block.text)
        elif isinstance(block, ToolCall):
            tokens += _OVERHEAD * 3 + estimate_tokens(block.name + block.arguments)
        elif isinstance(block, ToolResult):
            tokens += _OVERHEAD + _estimate_blocks(block.content)
        elif isinstance(block, Media):
            tokens += max(
                _IMAGE_TOKENS, len(block.data) / _BASE64_PER_TOKEN if block.kind == "document" else 0
            )
        elif isinstance(block, Opaque):
            tokens += estimate_tokens(block.text or "")
    return tokens


@cached
def _estimate_tools(tools: tuple[Tool, ...]) -> float:
    texts = (tool.name + tool.description + encode(tool.schema).decode() for tool in tools)
    return sum(_OVERHEAD * 4 + estimate_tokens(text) for text in texts)
