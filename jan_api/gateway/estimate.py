"""Estimates a prompt's tokens for upstreams that do not count them."""

from collections.abc import Sequence
from functools import lru_cache

from jan_api.conversation import Block, Media, Opaque, Prompt, Reasoning, Text, Tool, ToolCall, ToolResult
from jan_api.dialects.decoding import estimate_tokens
from jan_api.wire import encode

# A template's markers around each message, call and tool.
_OVERHEAD = 4
_IMAGE_TOKENS = 1500
_BASE64_PER_TOKEN = 50


def estimate_prompt(prompt: Prompt) -> int:
    tokens = _estimate_blocks([block for message in prompt.messages for block in message.blocks])
    return round(tokens + _OVERHEAD * len(prompt.messages) + _estimate_tools(prompt.tools))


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


@lru_cache(maxsize=16)
def _estimate_tools(tools: tuple[Tool, ...]) -> float:
    texts = (tool.name + tool.description + encode(tool.schema).decode() for tool in tools)
    return sum(_OVERHEAD * 4 + estimate_tokens(text) for text in texts)
