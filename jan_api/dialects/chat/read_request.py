"""Reads a chat request."""

from jan_api.conversation import (
    Block,
    Content,
    Json,
    Media,
    Message,
    OutputFormat,
    Prompt,
    Role,
    Text,
    Thinking,
    Tool,
    ToolCall,
    ToolChoice,
    ToolResult,
)
from jan_api.dialects import reading
from jan_api.dialects.chat.reasoning import read_reasoning
from jan_api.dialects.chat.shapes import signature_of
from jan_api.errors import FieldError
from jan_api.wire import Fields, encode, take, take_choice, take_each, take_object, take_strings

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "user",
}
_CHAT_ONLY = ("logprobs", "logit_bias", "audio", "functions", "grammar", "json_schema")


def read_request(fields: Fields) -> Prompt:
    body = reading.read_body(fields)
    messages = take_each(body, "messages", _read_message)
    if not messages:
        raise FieldError("messages", "must hold at least one message")
    take_object(body, "stream_options", lambda options: take(options, "include_usage", bool, None), None)
    limit = take(body, "max_completion_tokens", int, take(body, "max_tokens", int, None))
    prompt = Prompt(
        "chat",
        _group_results(messages),
        tools=reading.read_tools(fields, _read_tool),
        parallel_tools=take(body, "parallel_tool_calls", bool, None),
        # llama.cpp and LM Studio taught clients to send -1 for no limit.
        max_tokens=None if limit is None or limit < 0 else limit,
        stop=take_strings(body, "stop"),
        sampling=reading.read_sampling(body),
        untranslatable=[name for name in _CHAT_ONLY if body.get(name)],
    )
    if take(body, "n", int, 1) != 1:
        prompt.untranslatable.append("n")
    if body.get("web_search_options") is not None:
        prompt.untranslatable.append("web_search_options")
    if effort := take(body, "reasoning_effort", str, None):
        prompt.thinking = Thinking(effort)
    take_object(body, "response_format", lambda spec: _read_format(spec, prompt), None)
    _read_tool_choice(body, prompt)
    return prompt


def _read_message(message: Json) -> Message:
    role = take_choice(message, "role", _ROLES)
    content = reading.read_content(message, "content", _read_part)
    if role == "tool":
        return Message(role, [ToolResult(take(message, "tool_call_id", str, ""), content, source=message)])
    blocks: list[Block] = [*content]
    if role != "assistant":
        if message.get("content") is None:
            raise FieldError("content", "is required, and must be a string or an array of parts")
    elif len(message) > 2 or not blocks:
        blocks = [*read_reasoning(message), *blocks, *take_each(message, "tool_calls", _read_call, ())]
        if not content and (refusal := take(message, "refusal", str, "")):
            blocks.append(Text(refusal))
    return Message(role, blocks, message)


def _group_results(messages: list[Message]) -> list[Message]:
    grouped: list[Message] = []
    for message in messages:
        if message.role == "tool" and grouped and grouped[-1].role == "tool":
            grouped[-1].blocks += message.blocks
        else:
            grouped.append(message)
    return grouped


def _read_part(part: Json) -> Content:
    kind = take(part, "type", str)
    if kind == "text":
        return Text(take(part, "text", str), part)
    if kind == "refusal":
        return Text(take(part, "refusal", str))
    if kind == "image_url":
        image = part.get("image_url")
        if type(image) is str:
            return reading.read_media_url("image", image, part)
        media = reading.read_media_url(
            "image", take_object(part, kind, lambda it: take(it, "url", str)), part
        )
        media.detail = take_object(part, kind, lambda it: take(it, "detail", str, ""))
        return media
    if kind == "file" and take(part, "file", dict).get("file_data"):
        return take_object(part, "file", lambda file: reading.read_file(file, part))
    if kind == "input_audio":
        return Media("audio", source=part)
    return reading.read_unknown(kind, part)


def _read_call(call: Json) -> ToolCall:
    call_id = take(call, "id", str, "")
    if call.get("type") == "custom":
        name = take_object(call, "custom", _read_name)
        return ToolCall(call_id, name, encode({"input": call["custom"].get("input")}).decode(), source=call)
    name = take_object(call, "function", _read_name)
    arguments = call["function"].get("arguments")
    if type(arguments) is not str:
        arguments = encode(arguments).decode()
    return ToolCall(call_id, name, arguments, signature_of(call.get("extra_content")), call)


def _read_name(function: Json) -> str:
    name: str = take(function, "name", str)
    return name


def _read_tool(tool: Json) -> list[Tool]:
    kind = take(tool, "type", str, "") or "function"
    if kind != "function":
        return [Tool(kind, "", {}, hosted=kind, source=tool)]
    return [take_object(tool, "function", lambda it: reading.read_function(it, "parameters", tool))]


def _read_tool_choice(body: Json, prompt: Prompt) -> None:
    choice = body.get("tool_choice")
    if type(choice) is not dict:
        prompt.tool_choice = take_choice(
            body, "tool_choice", reading.OPENAI_CHOICES | {"any": ToolChoice("required")}, None
        )
    elif choice.get("type", "function") == "function":
        prompt.tool_choice = take_object(body, "tool_choice", _read_named_choice)
    else:
        prompt.untranslatable.append("tool_choice")


def _read_named_choice(choice: Json) -> ToolChoice:
    return ToolChoice("named", take_object(choice, "function", _read_name))


def _read_format(spec: Json, prompt: Prompt) -> None:
    kind = take(spec, "type", str)
    if kind == "json_schema":
        prompt.output_format = take_object(spec, kind, reading.read_named_schema, OutputFormat())
    elif kind == "json_object":
        # llama.cpp takes a schema here.
        prompt.output_format = OutputFormat(take(spec, "schema", dict, None))
    elif kind != "text":
        prompt.untranslatable.append("response_format")
