"""Writes a prompt for a Messages upstream. Each function gives some of the body's top-level fields."""

from msgspec import Raw

from jan_api.cache import cached
from jan_api.conversation import (
    Block,
    Json,
    Media,
    Opaque,
    Prompt,
    Reasoning,
    Text,
    Thinking,
    Tool,
    ToolCall,
    ToolReference,
    count_system,
)
from jan_api.dialects.writing import over, template_thinking, untranslatable, write_opaque
from jan_api.quirks import Quirks
from jan_api.wire import encode, present

_TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any", "named": "tool"}
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16_384, "xhigh": 24_000, "max": 32_000}
_MIN_BUDGET = 1024
_CACHE_MARK = {"cache_control": {"type": "ephemeral"}}


def write_history(prompt: Prompt, quirks: Quirks) -> Json:
    native = prompt.dialect == "messages"
    leading = count_system(prompt.messages)
    system = [
        _write_block(block, native) for message in prompt.messages[:leading] for block in message.blocks
    ]
    turns: list[Json] = []
    for message in prompt.messages[leading:]:
        role = "user" if message.role == "tool" else message.role
        blocks = [_write_block(block, native) for block in message.blocks]
        if turns and turns[-1]["role"] == role != "system":
            turns[-1]["content"] += blocks
        else:
            turns.append(over(message.source, native, {"role": role, "content": blocks}))
    if not native:
        _mark_for_cache(system, turns)
        _trim_prefill(turns)
    return present(system=system or None, messages=turns)


def _mark_for_cache(system: list[Json], turns: list[Json]) -> None:
    """The earlier user turn is marked too, because a cache entry is only sought 20 blocks back."""
    user_turns = [turn["content"] for turn in turns[-4:] if turn["role"] == "user"]
    for blocks in (system, *user_turns[-2:]):
        if blocks:
            blocks[-1] |= _CACHE_MARK


def _trim_prefill(turns: list[Json]) -> None:
    """The API refuses a prefill that ends in white space."""
    if turns and turns[-1]["role"] == "assistant" and (last := turns[-1]["content"][-1])["type"] == "text":
        last["text"] = last["text"].rstrip()


def _write_block(block: Block, native: bool) -> Json:
    if isinstance(block, Text):
        return over(block.source, native, {"type": "text", "text": block.text})
    if isinstance(block, Media):
        return block.source if native and block.source else _write_media(block)
    if isinstance(block, Reasoning):
        if block.issuer == "redacted":
            return {"type": "redacted_thinking", "data": block.signature}
        signature = block.signature if block.issuer == "anthropic" else ""
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    if isinstance(block, ToolCall):
        call = {"type": "tool_use", "id": block.id, "name": block.name, "input": Raw(block.arguments)}
        return over(block.source, native, call)
    if isinstance(block, ToolReference):
        return over(block.source, native, {"type": "tool_reference", "tool_name": block.name})
    if isinstance(block, Opaque):
        return write_opaque(block, native)
    content = [_write_block(part, native) for part in block.content]
    result = {"type": "tool_result", "tool_use_id": block.call_id, "content": content or ""}
    return over(block.source, native, result | present(is_error=block.is_error or None))


def _write_media(media: Media) -> Json:
    if media.kind == "audio":
        raise untranslatable("Audio")
    source = {"type": "base64", "media_type": media.media_type.replace("/jpg", "/jpeg"), "data": media.data}
    written = {"type": media.kind, "source": {"type": "url", "url": media.url} if media.url else source}
    return written | present(title=media.name if media.name and media.kind == "document" else None)


def write_tools(prompt: Prompt) -> Json:
    written: Json = {"tools": _write_tools(prompt.tools, prompt.dialect == "messages")}
    choice = prompt.tool_choice
    if choice or prompt.parallel_tools is False:
        mode = choice.mode if choice else "auto"
        written["tool_choice"] = present(
            type=_TOOL_CHOICES[mode],
            name=choice.name if choice and mode == "named" else None,
            disable_parallel_tool_use=True if prompt.parallel_tools is False and mode != "none" else None,
        )
    return written


@cached
def _write_tools(tools: tuple[Tool, ...], native: bool) -> Raw:
    return Raw(encode([tool.source if tool.hosted else _write_tool(tool, native) for tool in tools]))


def _write_tool(tool: Tool, native: bool) -> Json:
    written = present(name=tool.name, description=tool.description or None, input_schema=tool.schema)
    written = over(tool.source, native, written | present(strict=tool.strict or None))
    if not tool.deferred:
        written.pop("defer_loading", None)
    return written


def write_settings(prompt: Prompt, quirks: Quirks) -> Json:
    written = _write_thinking(prompt, quirks)
    sampling: Json = {
        name: prompt.sampling[name] for name in ("temperature", "top_p", "top_k") if name in prompt.sampling
    }
    if "temperature" in sampling:
        # The range here ends at 1, and recent models refuse temperature and top_p together.
        sampling["temperature"] = min(sampling["temperature"], 1)
        if quirks.is_anthropic:
            sampling.pop("top_p", None)
    # Thinking cannot be combined with changes to sampling.
    if "thinking" not in written or written["thinking"]["type"] in ("disabled", "between_tools"):
        written |= sampling
    if prompt.stop:
        written["stop_sequences"] = prompt.stop
    if prompt.output_format and prompt.output_format.schema is not None:
        wanted = {"type": "json_schema", "schema": prompt.output_format.schema}
        written["output_config"] = written.get("output_config", {}) | {"format": wanted}
    return written


def _write_thinking(prompt: Prompt, quirks: Quirks) -> Json:
    thinking = prompt.thinking
    if thinking is None or quirks.thinking == "none":
        return {}
    if thinking.effort == "none":
        return turn_thinking_off(quirks)
    # The API takes neither a forced call nor a prefill together with thinking.
    is_forced = prompt.tool_choice and prompt.tool_choice.mode in ("required", "named")
    if is_forced or (prompt.messages and prompt.messages[-1].role == "assistant"):
        return {}
    takes_effort = quirks.thinking == "adaptive" or (quirks.is_anthropic and quirks.thinking == "effort")
    if takes_effort and thinking.budget is None:
        # Some models leave the thinking's text out unless it is asked for.
        adaptive = {"type": "adaptive", "display": "summarized"}
        return present(
            thinking=adaptive, output_config={"effort": thinking.effort} if thinking.effort else None
        )
    budget = min(thinking.budget or _BUDGETS.get(thinking.effort, 16_384), (prompt.max_tokens or 0) * 3 // 4)
    if budget < _MIN_BUDGET or resumes_without_thinking(prompt):
        return {}
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def turn_thinking_off(quirks: Quirks) -> Json:
    written: Json = {"thinking": {"type": quirks.thinking_off or "disabled"}}
    # llama-server ignores that field, and takes this one.
    return written | template_thinking(Thinking("none")) if quirks.is_partial else written


def resumes_without_thinking(prompt: Prompt) -> bool:
    """With a budget, the API refuses to go on with a run of tool calls that did not start with thinking."""
    opening = None
    for message in reversed(prompt.messages):
        if message.role == "assistant":
            if not any(isinstance(block, ToolCall) for block in message.blocks):
                break
            opening = message
        elif message.role == "user" and opening:
            break
    return opening is not None and not isinstance(opening.blocks[0], Reasoning)
