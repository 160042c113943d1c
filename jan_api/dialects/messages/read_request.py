"""Reads a Messages request."""

from msgspec.structs import replace

from jan_api.conversation import (
    Block,
    Content,
    Json,
    Media,
    Message,
    Opaque,
    OutputFormat,
    Prompt,
    Reasoning,
    Role,
    Text,
    Thinking,
    Tool,
    ToolCall,
    ToolChoice,
    ToolReference,
    ToolResult,
)
from jan_api.dialects import reading
from jan_api.dialects.messages import search
from jan_api.dialects.reasoning_token import read_token
from jan_api.errors import FieldError
from jan_api.wire import Fields, encode, take, take_choice, take_each, take_object, take_strings

_ROLES: dict[str, Role] = {"user": "user", "assistant": "assistant", "system": "system"}
_TOOL_CHOICES = {
    "auto": ToolChoice("auto"),
    "any": ToolChoice("required"),
    "none": ToolChoice("none"),
    "tool": ToolChoice("named"),
}
_MESSAGES_ONLY = ("mcp_servers", "container")


def read_request(fields: Fields) -> Prompt:
    body = reading.read_body(fields)
    turns = take_each(body, "messages", _read_message)
    if not turns:
        raise FieldError("messages", "must hold at least one message")
    system = reading.read_content(body, "system", _read_content)
    prompt = Prompt(
        "messages",
        [Message("system", [*system])] if system else [],
        tools=reading.read_tools(fields, _read_tool),
        max_tokens=reading.read_limit(body, "max_tokens"),
        stop=take_strings(body, "stop_sequences"),
        sampling=reading.read_sampling(body),
        thinking=take_object(body, "thinking", _read_thinking, None),
        thinks_unasked=False,
        names_stop=True,
        output_format=take_object(body, "output_format", _read_format, None),
        untranslatable=[name for name in _MESSAGES_ONLY if body.get(name)],
    )
    for turn in turns:
        prompt.messages += turn
    take_object(body, "tool_choice", lambda choice: _read_tool_choice(choice, prompt), None)
    take_object(body, "output_config", lambda config: _read_output_config(config, prompt), None)
    return prompt


def _read_message(message: Json) -> list[Message]:
    role = take_choice(message, "role", _ROLES)
    content = message.get("content")
    if type(content) is str:
        return [Message(role, [Text(content)], message)]
    if type(content) is not list:
        raise FieldError("content", "must be a string or an array of blocks")
    if role == "assistant":
        return [Message(role, take_each(message, "content", _read_assistant_block), message)]
    blocks = take_each(message, "content", _read_user_block)
    results: list[Block] = [block for block in blocks if type(block) is ToolResult]
    if not results:
        return [Message(role, blocks, message)]
    rest: list[Block] = [block for block in blocks if type(block) is not ToolResult]
    return [Message("tool", results), Message(role, rest, message)] if rest else [Message("tool", results)]


def _read_user_block(block: Json) -> Block:
    if block.get("type") != "tool_result":
        return _read_content(block)
    if type(block.get("content")) is dict:
        content: list[Content] = [Text(encode(block["content"]).decode())]
    else:
        content = reading.read_content(block, "content", _read_content)
    return ToolResult(take(block, "tool_use_id", str), content, take(block, "is_error", bool, False), block)


def _read_assistant_block(block: Json) -> Block:
    kind = block.get("type")
    if kind == "tool_use":
        arguments = encode(take(block, "input", dict, {})).decode()
        return ToolCall(take(block, "id", str), take(block, "name", str), arguments, source=block)
    if kind == "thinking":
        text, signature = take(block, "thinking", str, ""), take(block, "signature", str, "")
        ours = read_token(signature)
        return replace(ours, text=text) if ours else Reasoning(text, signature, "anthropic")
    if kind == "redacted_thinking":
        return Reasoning("", take(block, "data", str), "redacted")
    if kind == "web_search_tool_result" and (served := search.read_result(block)):
        return served
    if kind == "text":
        block = search.without_our_citations(block)
    return _read_content(block)


def _read_content(block: Json) -> Content:
    kind = take(block, "type", str)
    if kind == "text":
        return Text(take(block, "text", str), block)
    if kind in ("image", "document"):
        return take_object(block, "source", lambda source: _read_source(source, block))
    if kind == "tool_reference":
        return ToolReference(take(block, "tool_name", str), block)
    if kind == "search_result":
        heading = f"{take(block, 'title', str, '')} ({take(block, 'source', str, '')})"
        return Opaque(kind, block, f"{heading}\n{_text_of(block)}")
    if kind.endswith(("_tool_use", "_tool_result")):
        # What one of Anthropic's own tools did earlier in the conversation, before a change of model.
        return Opaque(kind, block, f"[{kind}: {encode(block.get('input', '')).decode()}]")
    return reading.read_unknown(kind, block)


def _read_source(source: Json, block: Json) -> Content:
    kind, origin = block["type"], take(source, "type", str)
    title = str(block.get("title") or "")
    if origin == "base64":
        return Media(
            kind, take(source, "media_type", str), take(source, "data", str), name=title, source=block
        )
    if origin == "url":
        return Media(kind, url=take(source, "url", str), name=title, source=block)
    if origin in ("text", "content"):
        text = take(source, "data", str) if origin == "text" else _text_of(source)
        return Opaque(kind, block, "\n".join(filter(None, (title, str(block.get("context") or ""), text))))
    return Opaque(f"{kind} with a {origin} source", block)


def _text_of(parent: Json) -> str:
    parts = reading.read_content(parent, "content", lambda part: Text(take(part, "text", str, "[image]")))
    return "\n".join(part.text for part in parts if isinstance(part, Text))


def _read_tool(tool: Json) -> list[Tool]:
    kind = take(tool, "type", str, "") or "custom"
    if kind != "custom" and "input_schema" not in tool:
        name = take(tool, "name", str, kind)
        return [Tool(name, "", {}, hosted=kind, source=tool, service=search.read_search(kind, tool))]
    return [reading.read_function(tool, "input_schema", tool)]


def _read_tool_choice(choice: Json, prompt: Prompt) -> None:
    prompt.tool_choice = take_choice(choice, "type", _TOOL_CHOICES)
    if prompt.tool_choice.mode == "named":
        prompt.tool_choice = ToolChoice("named", take(choice, "name", str))
    if take(choice, "disable_parallel_tool_use", bool, False):
        prompt.parallel_tools = False


def _read_thinking(thinking: Json) -> Thinking:
    # With the second, the model only writes short notes between its tool calls.
    if take(thinking, "type", str) in ("disabled", "between_tools"):
        return Thinking("none")
    return Thinking(budget=take(thinking, "budget_tokens", int, None))


def _read_output_config(config: Json, prompt: Prompt) -> None:
    prompt.output_format = take_object(config, "format", _read_format, prompt.output_format)
    effort = take(config, "effort", str, "")
    if effort and not (prompt.thinking and prompt.thinking.effort == "none"):
        prompt.thinking = Thinking(effort, prompt.thinking.budget if prompt.thinking else None)


def _read_format(spec: Json) -> OutputFormat:
    return OutputFormat(take(spec, "schema", dict))
