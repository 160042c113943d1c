"""Writes a prompt for a chat upstream. Each function gives some of the body's top-level fields."""

import re

from msgspec import Raw

from jan_api.cache import cached
from jan_api.conversation import (
    Block,
    Json,
    Media,
    Message,
    Opaque,
    Prompt,
    Reasoning,
    Text,
    Thinking,
    Tool,
    ToolCall,
    ToolResult,
)
from jan_api.dialects.chat.reasoning import REASONING_FIELDS, write_details
from jan_api.dialects.chat.shapes import write_call
from jan_api.dialects.writing import (
    failure_text,
    over,
    template_thinking,
    untranslatable,
    url_of,
    write_opaque,
)
from jan_api.quirks import Quirks
from jan_api.wire import encode, present

_REWRITTEN = ("tool_calls", *REASONING_FIELDS)


def write_history(prompt: Prompt, quirks: Quirks) -> Json:
    native = prompt.dialect == "chat"
    written: list[Json] = []
    for message in prompt.messages:
        if message.role == "assistant":
            written.append(_write_assistant(message, native, quirks))
        elif message.role == "tool":
            written += [
                _write_result(block, native) for block in message.blocks if isinstance(block, ToolResult)
            ]
        else:
            entry = over(message.source, native, {"content": _write_content(message.blocks, native)})
            written.append(entry if entry.get("role") == "function" else {**entry, "role": message.role})
    if quirks.prefill == "flagged" and written and written[-1]["role"] == "assistant":
        written[-1]["prefix"] = True
    return {"messages": written}


def _write_content(blocks: list[Block], native: bool) -> str | list[Json]:
    """Text alone becomes one string, which every server and template takes."""
    texts = [block.text for block in blocks if type(block) is Text and not (native and _is_marked(block))]
    if len(texts) == len(blocks):
        return "\n".join(texts)
    return [_write_part(block, native) for block in blocks]


def _is_marked(text: Text) -> bool:
    return text.source is not None and len(text.source) > 2


def _write_part(block: Block, native: bool) -> Json:
    if isinstance(block, Text):
        return over(block.source, native, {"type": "text", "text": block.text})
    if isinstance(block, Opaque):
        return write_opaque(block, native)
    if not isinstance(block, Media):
        raise untranslatable("A tool call or reasoning outside an assistant message")
    if native and block.source:
        return block.source
    if block.kind == "audio":
        form = "mp3" if block.media_type == "audio/mpeg" else re.split("[/-]", block.media_type)[-1]
        return {"type": "input_audio", "input_audio": {"data": block.data, "format": form}}
    url = url_of(block)
    if block.kind == "image":
        return {"type": "image_url", "image_url": present(url=url, detail=block.detail or None)}
    return {"type": "file", "file": {"filename": block.name or "document.pdf", "file_data": url}}


def _write_assistant(message: Message, native: bool, quirks: Quirks) -> Json:
    content: list[Block] = []
    calls: list[Json] = []
    thoughts: list[Reasoning] = []
    for block in message.blocks:
        if isinstance(block, ToolCall):
            calls.append(_edit_call(block, block.source) if native and block.source else write_call(block))
        elif isinstance(block, Reasoning):
            thoughts.append(block)
        else:
            content.append(block)
    written: Json = {
        "role": "assistant",
        "content": _write_content(content, native) or (None if calls else ""),
    }
    source = message.source if native and message.source else {}
    if source:
        written = {name: value for name, value in source.items() if name not in _REWRITTEN} | written
    if thoughts:
        written |= _write_reasoning(thoughts, source, quirks)
    if calls:
        written["tool_calls"] = calls
    return written


def _edit_call(call: ToolCall, source: Json) -> Json:
    if source.get("type") == "custom":
        return source | {"id": call.id}
    return {name: value for name, value in source.items() if name != "extra_content"} | write_call(call)


def _write_reasoning(thoughts: list[Reasoning], source: Json, quirks: Quirks) -> Json:
    """`source` is the message as a chat client sent it, and empty for any other client."""
    text = "".join(thought.text for thought in thoughts)
    if quirks.reasoning == "require":
        written: Json = {"reasoning_content": text or " "}
    else:
        # Some servers take back only the field that they wrote, and that is the one the client has.
        written = {"reasoning" if source.get("reasoning") else quirks.reasoning_field: text} if text else {}
    details = [detail for it in thoughts if source or it.issuer == "details" for detail in write_details(it)]
    return written | present(reasoning_details=details or None)


def _write_result(result: ToolResult, native: bool) -> Json:
    content = _write_content([*result.content], native)
    if result.is_error and isinstance(content, str):
        content = failure_text(content)
    return over(result.source, native, {"role": "tool", "tool_call_id": result.call_id, "content": content})


def write_tools(prompt: Prompt) -> Json:
    written = present(
        tools=_write_tools(prompt.tools, prompt.dialect == "chat"), parallel_tool_calls=prompt.parallel_tools
    )
    if choice := prompt.tool_choice:
        named = {"type": "function", "function": {"name": choice.name}}
        written["tool_choice"] = named if choice.mode == "named" else choice.mode
    return written


@cached
def _write_tools(tools: tuple[Tool, ...], native: bool) -> Raw:
    return Raw(encode([_write_tool(tool, native) for tool in tools]))


def _write_tool(tool: Tool, native: bool) -> Json | None:
    if tool.hosted:
        return tool.source
    function = present(name=tool.name, description=tool.description or None, parameters=tool.schema)
    if tool.strict:
        function["strict"] = True
    function = over(tool.source and tool.source.get("function"), native, function)
    return over(tool.source, native, {"type": "function", "function": function})


def write_settings(prompt: Prompt, quirks: Quirks) -> Json:
    written = dict(prompt.sampling)
    if prompt.stop:
        written["stop"] = prompt.stop
    if prompt.thinking:
        written |= _write_thinking(prompt.thinking, quirks)
    if wanted := prompt.output_format:
        written["response_format"] = {"type": "json_object"}
        if wanted.schema is not None:
            spec = present(name=wanted.name, schema=wanted.schema, strict=wanted.strict)
            spec |= present(description=wanted.description)
            written["response_format"] = {"type": "json_schema", "json_schema": spec}
    return written


def _write_thinking(thinking: Thinking, quirks: Quirks) -> Json:
    if quirks.thinking == "none":
        return {}
    if quirks.thinking == "template":
        return template_thinking(thinking)
    return present(reasoning_effort=thinking.named_effort() or None)
