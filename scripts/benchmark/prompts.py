"""Builds requests that look like a coding agent's, in each dialect.

As with a real agent, the tools and the system prompt stay the same. Unlike with a real agent,
no message is ever sent twice, so nothing that a gateway remembers about a conversation helps it.
"""

import base64
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.json import encode

from .client import Request
from .script import Script

Json = dict[str, Any]
PATHS = {
    "chat": "/v1/chat/completions",
    "messages": "/v1/messages",
    "responses": "/v1/responses",
    "ollama": "/api/chat",
}
# Those whose errors `replies` can read.
DIALECTS = ("chat", "messages", "responses")
MODEL = "bench"

_VOCABULARY = (
    "the a of to in and is that for with file path test function returns error value when each line "
    'config request should not before after read write change `name` "quoted" self.items[index] '
    "def import if else: (first, second) {'key':1} C:\\temp café → .\n :\n\t \n\n 42"
)
_PROPERTIES: tuple[Json, ...] = (
    {"type": "string"},
    {"type": "integer", "minimum": 0, "maximum": 600_000},
    {"type": "boolean", "default": False},
    {"type": "string", "enum": ["content", "files", "count"]},
    {"type": "array", "items": {"type": "object", "properties": {"old": {"type": "string"}}}},
    {"anyOf": [{"type": "string"}, {"type": "null"}]},
    # The rest need repair for some upstreams.
    {"type": "string", "format": "date-time"},
    {"type": "string", "pattern": "^\\w+-\\d+$"},
    {"type": "object"},
    {},
)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    schema: Json


@dataclass(frozen=True)
class Step:
    """Two messages: the model says something and calls a tool, and the tool answers."""

    remark: str
    call_id: str
    tool: str
    arguments: Json
    result: str


@dataclass(frozen=True)
class Conversation:
    system: str = ""
    task: str = "Say hello."
    steps: Sequence[Step] = ()
    tools: Sequence[Tool] = ()
    image: str = ""


class Author:
    def __init__(self, seed: int = 1) -> None:
        self._random = random.Random(seed)
        self._corpus = " ".join(self._random.choices(_VOCABULARY.split(" "), k=100_000))
        self._system = self.prose(11_000)
        self._tools = self.tools(24)

    def prose(self, length: int) -> str:
        start = self._random.randrange(len(self._corpus) - length)
        return f"{self._random.getrandbits(32):08x} {self._corpus[start : start + length]}"

    def tools(self, count: int) -> list[Tool]:
        return [Tool(f"tool_{number}", self.prose(1000), self._schema()) for number in range(count)]

    def _schema(self) -> Json:
        chosen = enumerate(self._random.choices(_PROPERTIES, k=6))
        properties = {f"field_{number}": {**kind, "description": self.prose(90)} for number, kind in chosen}
        return {
            "type": "object",
            "properties": properties,
            "required": ["field_0"],
            "additionalProperties": False,
        }

    def _step(self) -> Step:
        call_id = f"call_{self._random.getrandbits(96):024x}"
        arguments = {"field_0": self.prose(60), "field_1": self._random.randrange(2000)}
        tool = self._random.choice(self._tools).name
        return Step(self.prose(200), call_id, tool, arguments, self.prose(self._random.randrange(100, 3800)))

    def agent(self, messages: int = 50, tools: Sequence[Tool] = ()) -> Conversation:
        """With the defaults, about 130 KB on the wire."""
        steps = [self._step() for _ in range(messages // 2 - 1)]
        return Conversation(self._system, self.prose(600), steps, tools or self._tools)

    def picture(self, encoded_size: int) -> Conversation:
        image = b"\x89PNG\r\n\x1a\n" + self._random.randbytes(encoded_size * 3 // 4)
        return Conversation(task="What is this?", image=base64.b64encode(image).decode())


def request(
    dialect: str, conversation: Conversation, script: Script, *, stream: bool, model: str = MODEL
) -> Request:
    body = {"model": model, **fields_of(dialect, conversation, script)}
    return Request.posting(PATHS[dialect], {**body, "stream": True} if stream else body, script)


def fields_of(dialect: str, conversation: Conversation, script: Script) -> Json:
    write = {"chat": _chat, "messages": _messages, "responses": _responses, "ollama": _ollama}[dialect]
    fields = write(conversation, f"{conversation.task} {script}")
    return {name: value for name, value in fields.items() if value}


def _function(tool: Tool) -> Json:
    return {"name": tool.name, "description": tool.description, "parameters": tool.schema}


def _call(step: Step) -> Json:
    return {"name": step.tool, "arguments": encode(step.arguments).decode()}


def _chat(conversation: Conversation, task: str) -> Json:
    messages: list[Json] = [{"role": "user", "content": task}]
    if conversation.image:
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{conversation.image}"}}
        messages[0]["content"] = [image, {"type": "text", "text": task}]
    if conversation.system:
        messages.insert(0, {"role": "system", "content": conversation.system})
    for step in conversation.steps:
        call = {"id": step.call_id, "type": "function", "function": _call(step)}
        messages.append({"role": "assistant", "content": step.remark, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": step.call_id, "content": step.result})
    tools = [{"type": "function", "function": _function(tool)} for tool in conversation.tools]
    return {"messages": messages, "tools": tools}


def _ollama(conversation: Conversation, task: str) -> Json:
    fields = _chat(conversation, task)
    calls = (call for message in fields["messages"] for call in message.get("tool_calls", ()))
    for call, step in zip(calls, conversation.steps, strict=True):
        call["function"]["arguments"] = step.arguments
    return fields


def _messages(conversation: Conversation, task: str) -> Json:
    messages: list[Json] = [{"role": "user", "content": [{"type": "text", "text": task}]}]
    if conversation.image:
        source = {"type": "base64", "media_type": "image/png", "data": conversation.image}
        messages[0]["content"].insert(0, {"type": "image", "source": source})
    for step in conversation.steps:
        call = {"type": "tool_use", "id": step.call_id, "name": step.tool, "input": step.arguments}
        result = {"type": "tool_result", "tool_use_id": step.call_id, "content": step.result}
        messages.append({"role": "assistant", "content": [{"type": "text", "text": step.remark}, call]})
        messages.append({"role": "user", "content": [result]})
    system: list[Json] = []
    if conversation.system:
        # Claude Code sends such a line, different each time, and marks where to cache.
        billing = f"x-anthropic-billing-header: cc_version=2.1.0; cc_entrypoint=cli; cch={task[:5]};"
        system = [{"type": "text", "text": text} for text in (billing, conversation.system)]
        for block in (system[-1], messages[-1]["content"][-1]):
            block["cache_control"] = {"type": "ephemeral"}
    tools = [
        {"name": tool.name, "description": tool.description, "input_schema": tool.schema}
        for tool in conversation.tools
    ]
    return {"max_tokens": 8192, "system": system, "messages": messages, "tools": tools}


def _responses(conversation: Conversation, task: str) -> Json:
    items: list[Json] = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": task}]}
    ]
    if conversation.image:
        url = f"data:image/png;base64,{conversation.image}"
        items[0]["content"].insert(0, {"type": "input_image", "image_url": url})
    for step in conversation.steps:
        remark = {"type": "output_text", "text": step.remark}
        items.append({"type": "message", "role": "assistant", "content": [remark]})
        items.append({"type": "function_call", "call_id": step.call_id, **_call(step)})
        items.append({"type": "function_call_output", "call_id": step.call_id, "output": step.result})
    tools = [{"type": "function", **_function(tool)} for tool in conversation.tools]
    return {"instructions": conversation.system, "input": items, "tools": tools}
