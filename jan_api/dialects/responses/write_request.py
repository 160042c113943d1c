"""Writes a prompt for a Responses upstream, in the basic items that every such server takes.

Each function gives some of the body's top-level fields.
"""

from itertools import groupby

from msgspec import Raw

from jan_api.cache import cached
from jan_api.conversation import (
    Block,
    Json,
    Media,
    Message,
    Opaque,
    OutputFormat,
    Prompt,
    Reasoning,
    Text,
    Tool,
    ToolCall,
    ToolResult,
)
from jan_api.dialects.responses.objects import text_part
from jan_api.dialects.responses.read_items import Item
from jan_api.dialects.responses.reasoning import Encrypted, takes_ciphertext, write_reasoning
from jan_api.dialects.writing import failure_text, template_thinking, untranslatable, url_of, write_opaque
from jan_api.quirks import Quirks
from jan_api.wire import encode, present

ENCRYPTED_REASONING = "reasoning.encrypted_content"


def write_history(prompt: Prompt, quirks: Quirks) -> Json:
    native = prompt.dialect == "responses"
    items: list[Json] = []
    has_phases = False
    for message in prompt.messages:
        if message.role == "assistant":
            turn = _write_turn(message, native, quirks)
            has_phases = has_phases or any("phase" in item for item in turn)
            items += _fill_in_phases(turn) if has_phases else turn
        elif message.role == "tool":
            items += [_write_result(block, native) for block in message.blocks if type(block) is ToolResult]
        else:
            items += _write_message(message, native)
    return {"input": items}


def _write_message(message: Message, native: bool) -> list[Json]:
    items: list[Json] = []
    for are_items, blocks in groupby(message.blocks or [Text("")], key=lambda block: type(block) is Item):
        if are_items:
            items += [_write_part(block, native) for block in blocks]
        else:
            items.append(
                {"type": "message", "role": message.role, "content": _write_content([*blocks], native)}
            )
    return items


def _write_content(blocks: list[Block], native: bool) -> str | list[Json]:
    texts = [block.text for block in blocks if type(block) is Text]
    return "\n".join(texts) if len(texts) == len(blocks) else [_write_part(block, native) for block in blocks]


def _write_part(block: Block, native: bool) -> Json:
    if isinstance(block, Text):
        return {"type": "input_text", "text": block.text}
    if isinstance(block, Opaque):
        return write_opaque(block, native)
    if not isinstance(block, Media):
        raise untranslatable("A tool call or reasoning outside an assistant message")
    if native and block.source:
        return block.source
    if block.kind == "audio":
        raise untranslatable("Audio")
    url = url_of(block)
    if block.kind == "image":
        return {"type": "input_image", "image_url": url, "detail": block.detail or "auto"}
    if block.url:
        return {"type": "input_file", "file_url": url}
    return {"type": "input_file", "filename": block.name or "document.pdf", "file_data": url}


def _write_turn(message: Message, native: bool, quirks: Quirks) -> list[Json]:
    items: list[Json] = []
    # The reasoning that was written last, and what it knows of the item that has to follow it.
    leader: tuple[Json, Encrypted] | None = None
    for block in _reasoning_first(message.blocks):
        if isinstance(block, Reasoning):
            if item := write_reasoning(block, quirks):
                leader = item, Encrypted.of(block)
                items.append(item)
        elif not isinstance(block, Text) or block.text:
            items.append(_write_said(block, native))
            if leader:
                _pair(*leader, items[-1])
            leader = None
    # Reasoning that nothing follows is refused.
    while items and items[-1]["type"] == "reasoning":
        items.pop()
    return items


def _reasoning_first(blocks: list[Block]) -> list[Block]:
    """Some upstreams hand out a turn's encrypted reasoning only at its end."""
    end = len(blocks)
    while end and isinstance(blocks[end - 1], Reasoning):
        end -= 1
    return blocks[end:] + blocks[:end]


def _write_said(block: Block, native: bool) -> Json:
    if isinstance(block, ToolCall):
        return {
            "type": "function_call",
            "call_id": block.id,
            "name": block.name,
            "arguments": block.arguments,
        }
    if isinstance(block, Text):
        phase = block.source if native and block.source else {}
        return {"type": "message", "role": "assistant", "content": block.text, **phase}
    return {"type": "message", "role": "assistant", "content": [_write_part(block, native)]}


def _pair(reasoning: Json, encrypted: Encrypted, item: Json) -> None:
    """Gives both items their ids back, if this is still the item that followed the reasoning."""
    follower = encrypted.follower
    if not (follower and follower.id and encrypted.id) or follower.call_id != item.get("call_id", ""):
        return
    reasoning["id"], item["id"] = encrypted.id, follower.id
    if type(item.get("content")) is str:
        item |= present(
            content=[text_part(item["content"])], status="completed", phase=follower.phase or None
        )


def _fill_in_phases(turn: list[Json]) -> list[Json]:
    """A model that marks its messages would take an unmarked remark before a call for its final answer."""
    phase = "commentary" if any(item["type"] == "function_call" for item in turn) else "final_answer"
    return [{"phase": phase} | item if item["type"] == "message" else item for item in turn]


def _write_result(result: ToolResult, native: bool) -> Json:
    output = _write_content([*result.content], native)
    if result.is_error and isinstance(output, str):
        output = failure_text(output)
    return {"type": "function_call_output", "call_id": result.call_id, "output": output}


def write_tools(prompt: Prompt) -> Json:
    written = present(tools=_write_tools(prompt.tools), parallel_tool_calls=prompt.parallel_tools)
    if choice := prompt.tool_choice:
        is_hosted = any(tool.hosted and tool.name == choice.name for tool in prompt.tools)
        named = {"type": choice.name} if is_hosted else {"type": "function", "name": choice.name}
        written["tool_choice"] = named if choice.mode == "named" else choice.mode
    return written


@cached
def _write_tools(tools: tuple[Tool, ...]) -> Raw:
    return Raw(encode([tool.source if tool.hosted else _write_function(tool) for tool in tools]))


def _write_function(tool: Tool) -> Json:
    """Left unsaid, `strict` is on here, and would make every optional parameter required."""
    return present(
        type="function",
        name=tool.name,
        description=tool.description or None,
        parameters=tool.schema,
        strict=bool(tool.strict),
    )


def write_settings(prompt: Prompt, quirks: Quirks) -> Json:
    """All our keys share the provider's, so the upstream is never left to store a response."""
    is_engine = quirks.is_local or quirks.is_partial
    written: Json = {
        name: value
        for name, value in prompt.sampling.items()
        if is_engine or name in ("temperature", "top_p")
    }
    written |= _write_thinking(prompt, quirks) | {"store": False}
    if include := write_include(quirks):
        written["include"] = include
    if prompt.output_format:
        written |= _write_format(prompt.output_format, quirks)
    return written


def write_include(quirks: Quirks) -> list[str]:
    return [ENCRYPTED_REASONING] if takes_ciphertext(quirks) else []


def _write_format(wanted: OutputFormat, quirks: Quirks) -> Json:
    kind, spec = "json_object", dict[str, object]()
    if wanted.schema is not None:
        kind = "json_schema"
        spec = present(
            name=wanted.name, schema=wanted.schema, strict=bool(wanted.strict), description=wanted.description
        )
    written = {"text": {"format": {"type": kind, **spec}}}
    # llama-server ignores `text`, and hands the fields that it does not know to its chat route.
    as_in_chat = present(type=kind, json_schema=spec or None)
    return written | {"response_format": as_in_chat} if quirks.is_partial else written


def _write_thinking(prompt: Prompt, quirks: Quirks) -> Json:
    if prompt.thinking is None or quirks.thinking == "none":
        return {}
    if quirks.thinking == "template":
        return template_thinking(prompt.thinking)
    effort = prompt.thinking.named_effort()
    is_on = effort != "none"
    # Without a summary the client would see none of the thinking. A Responses client asks for its own.
    wants_summary = is_on and prompt.dialect != "responses" and "reasoning.summary" not in quirks.dropped
    reasoning = present(effort=effort or None, summary="auto" if wants_summary else None)
    return {"reasoning": reasoning} if reasoning else {}
