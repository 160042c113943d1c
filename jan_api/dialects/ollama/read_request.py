"""Reads a request to Ollama's /api/chat or /api/generate."""

import base64
import re
from collections import defaultdict, deque
from contextlib import suppress

from jan_api.conversation import (
    Block,
    Content,
    Json,
    Media,
    Message,
    OutputFormat,
    Prompt,
    Reasoning,
    Role,
    Text,
    Thinking,
    Tool,
    ToolCall,
    ToolResult,
)
from jan_api.dialects import reading
from jan_api.dialects.ollama.shapes import NAME, SAMPLING_OPTIONS, THINK_LEVELS, option_names
from jan_api.errors import FieldError
from jan_api.wire import Fields, encode, read_values, take, take_choice, take_each, take_object, take_strings

_ROLES: dict[str, Role] = {"system": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# Ollama takes any role. Continue sends a model's thinking back as a message of its own.
_ROLES |= {"developer": "system", "thinking": "assistant"}
_READ_OPTIONS = {*SAMPLING_OPTIONS, "num_predict", "stop"}
# Ollama's clients do not say what kind of image they send.
_IMAGE_TYPES = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)|(?P<bmp>BM)", re.DOTALL
)


def read_chat(fields: Fields) -> Prompt:
    body = reading.read_body(fields)
    messages = _join_thinking(take_each(body, "messages", _read_message))
    if not messages:
        raise FieldError("messages", "must hold at least one message")
    prompt = Prompt(NAME, _pair_results(messages), tools=reading.read_tools(fields, _read_tool))
    return _read_settings(body, prompt)


def read_generate(fields: Fields) -> Prompt:
    body = reading.read_body(fields)
    refuse_template(body)
    messages = [Message("user", [*_read_images(body), Text(take(body, "prompt", str))])]
    if system := take(body, "system", str, ""):
        messages.insert(0, Message("system", [Text(system)]))
    return _read_settings(body, Prompt(NAME, messages))


def refuse_template(body: Json) -> None:
    if body.get("template"):
        raise FieldError("template", "is not supported; write the whole prompt yourself, and set `raw`")
    if body.get("context"):
        raise FieldError("context", "is not supported; send the earlier turns to /api/chat")


def read_options(body: Json) -> tuple[Json, int | None, list[str]]:
    """The sampling parameters, the output limit and the stop sequences."""
    return take_object(body, "options", _read_options, ({}, None, []))


def unread_options(fields: Fields) -> list[str]:
    options = take(read_values(fields, "options"), "options", dict, {})
    return option_names({name: value for name, value in options.items() if name not in _READ_OPTIONS})


def _read_options(options: Json) -> tuple[Json, int | None, list[str]]:
    given = {name: kind for name, kind in SAMPLING_OPTIONS.items() if options.get(name) is not None}
    sampling = {name: take(options, name, kind) for name, kind in given.items()}
    # To Ollama these mean a random seed, and no limit.
    if sampling.get("seed", 0) < 0:
        del sampling["seed"]
    limit = take(options, "num_predict", int, 0)
    return sampling, limit if limit > 0 else None, take_strings(options, "stop")


def _read_settings(body: Json, prompt: Prompt) -> Prompt:
    prompt.sampling, prompt.max_tokens, prompt.stop = read_options(body)
    think, wanted = body.get("think"), body.get("format")
    if type(think) is bool:
        prompt.thinking = Thinking("" if think else "none")
    elif think in THINK_LEVELS:
        prompt.thinking = Thinking(think)
    elif think is not None:
        raise FieldError("think", f"must be true, false, or one of: {', '.join(THINK_LEVELS)}")
    if wanted in ("json", {}):
        prompt.output_format = OutputFormat()
    elif type(wanted) is dict:
        prompt.output_format = OutputFormat(wanted)
    elif wanted not in (None, ""):
        raise FieldError("format", 'must be "json" or a JSON Schema')
    if body.get("logprobs"):
        raise FieldError("logprobs", "is not supported on Ollama's routes; use /v1/chat/completions")
    return prompt


def _read_message(message: Json) -> Message:
    given = take(message, "role", str).lower()
    role = take_choice({"role": given}, "role", _ROLES)
    if given == "thinking":
        return Message(role, [Reasoning(take(message, "content", str, ""))])
    content: list[Content] = [*_read_images(message)]
    if (text := take(message, "content", str, "")) or not (content or role == "assistant"):
        content.append(Text(text))
    if role == "tool":
        name = take(message, "tool_name", str, "") or take(message, "name", str, "")
        return Message(role, [ToolResult(take(message, "tool_call_id", str, ""), content)], {"name": name})
    blocks: list[Block] = [*content]
    if role == "assistant":
        if thought := take(message, "thinking", str, ""):
            blocks.insert(0, Reasoning(thought))
        blocks += take_each(message, "tool_calls", _read_call, ())
    return Message(role, blocks)


def _read_images(parent: Json) -> list[Media]:
    images = []
    for index, given in enumerate(take_strings(parent, "images")):
        data = reading.read_media_url("image", given, {}).data or given
        data, found = data.replace("\n", "").replace("\r", ""), None
        with suppress(ValueError):
            found = _IMAGE_TYPES.match(base64.b64decode(data[:16], validate=True))
        if not found:
            raise FieldError(f"images[{index}]", "must be the base64 of a PNG, JPEG, GIF, WebP or BMP image")
        images.append(Media("image", f"image/{found.lastgroup}", data))
    return images


def _read_call(call: Json) -> ToolCall:
    name = take_object(call, "function", lambda function: take(function, "name", str))
    arguments = take_object(call, "function", lambda function: take(function, "arguments", dict, {}))
    return ToolCall(take(call, "id", str, ""), name, encode(arguments).decode())


def _read_tool(tool: Json) -> list[Tool]:
    return [take_object(tool, "function", lambda it: reading.read_function(it, "parameters", tool))]


def _join_thinking(messages: list[Message]) -> list[Message]:
    """Thinking that stands alone belongs to the answer that follows it. Without one it is of no use."""
    joined: list[Message] = []
    thoughts: list[Block] = []
    for message in messages:
        if message.blocks and all(isinstance(block, Reasoning) for block in message.blocks):
            thoughts += message.blocks
            continue
        if message.role == "assistant":
            message.blocks[:0] = thoughts
        joined.append(message)
        thoughts = []
    return joined


def _pair_results(messages: list[Message]) -> list[Message]:
    """Most clients send no ids. So a call is named after its place, which every later turn keeps."""
    paired: list[Message] = []
    waiting = _Unanswered([])
    for place, message in enumerate(messages):
        calls = [block for block in message.blocks if isinstance(block, ToolCall)]
        for index, call in enumerate(calls):
            call.id = call.id or f"call_{place}_{index}"
        if message.role == "assistant":
            waiting = _Unanswered(calls)
        if message.role != "tool":
            paired.append(message)
            continue
        (result,) = message.blocks
        assert isinstance(result, ToolResult)
        result.call_id = waiting.answer(result.call_id, (message.source or {})["name"])
        if not paired or paired[-1].role != "tool":
            paired.append(Message("tool", []))
        paired[-1].blocks.append(result)
    return paired


class _Unanswered:
    """The calls of one assistant message that have no result yet."""

    def __init__(self, calls: list[ToolCall]) -> None:
        self._ids = {call.id for call in calls}
        # Under "", all of them.
        self._by_name: dict[str, deque[str]] = defaultdict(deque)
        for call in calls:
            self._by_name[""].append(call.id)
            self._by_name[call.name].append(call.id)

    def answer(self, call_id: str, name: str) -> str:
        """The id of the call that a result is for: by its id, else by its tool's name, else the first."""
        queue = self._by_name.get(name) or self._by_name[""]
        while call_id not in self._ids and queue:
            call_id = queue.popleft()
        self._ids.discard(call_id)
        return call_id
