"""Estimates a prompt's tokens for upstreams that do not count them."""

from collections.abc import Sequence
from functools import lru_cache

from jan_api.conversation import Block, Media, Opaque, Prompt, Reasoning, Text, Tool, ToolCall, ToolResult
from jan_api.wire import encode

# A template's markers around each message, call and tool.
_OVERHEAD = 4
_IMAGE_TOKENS = 1500
_BASE64_PER_TOKEN = 50
_CHARACTERS_PER_TOKEN = 3.8


def estimate_prompt(prompt: Prompt) -> int:
    tokens = _estimate_blocks([block for message in prompt.messages for block in message.blocks])
    return round(tokens + _OVERHEAD * len(prompt.messages) + _estimate_tools(prompt.tools))


def _estimate_text(text: str) -> float:
    """Beyond ASCII, a tokenizer needs about one token for each character."""
    wide = 0 if text.isascii() else len(text.encode()) - len(text)
    return len(text) / _CHARACTERS_PER_TOKEN + wide * 0.4


def _estimate_blocks(blocks: Sequence[Block]) -> float:
    tokens = 0.0
    for block in blocks:
        if isinstance(block, Text | Reasoning):
            tokens += _estimate_text(block.text)
        elif isinstance(block, ToolCall):
            tokens += _OVERHEAD * 3 + _estimate_text(block.name + block.arguments)
        elif isinstance(block, ToolResult):
            tokens += _OVERHEAD + _estimate_blocks(block.content)
        elif isinstance(block, Media):
            tokens += max(
                _IMAGE_TOKENS, len(block.data) / _BASE64_PER_TOKEN if block.kind == "document" else 0
            )
        elif isinstance(block, Opaque):
            tokens += _estimate_text(block.text or "")
    return tokens


@lru_cache(maxsize=16)
def _estimate_tools(tools: tuple[Tool, ...]) -> float:
    texts = (tool.name + tool.description + encode(tool.schema).decode() for tool in tools)
    return sum(_OVERHEAD * 4 + _estimate_text(text) for text in texts)
