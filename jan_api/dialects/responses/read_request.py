"""Reads a Responses request.

Whatever a Responses upstream could take is accepted here. What no other dialect can express is marked, and
refused only if the request has to be translated.
"""

from msgspec import Raw

from jan_api.conversation import Json, Message, OutputFormat, Prompt, Text, Thinking, Tool, ToolChoice
from jan_api.dialects import reading
from jan_api.dialects.responses.compaction import ask_for_summary
from jan_api.dialects.responses.hosted import ServedItems
from jan_api.dialects.responses.read_items import read_item
from jan_api.dialects.responses.tools import name_of, read_tool
from jan_api.errors import FieldError
from jan_api.wire import Fields, encode, take, take_choice, take_each, take_object

# The first two stand for input that the upstream holds.
_RESPONSES_ONLY = ("conversation", "prompt", "top_logprobs")
# The number of tools times the number of changes to them.
_MOST_TOOL_LOOKUPS = 1_000_000
_ECHOED_TYPES = {
    "metadata": dict,
    "safety_identifier": str,
    "prompt_cache_key": str,
    "store": bool,
    "include": list,
}


def read_request(fields: Fields) -> Prompt:
    """The stored conversation that `previous_response_id` names has to be in `input` by now."""
    body = reading.read_body(fields)
    for name, kind in _ECHOED_TYPES.items():
        take(body, name, kind, None)
    prompt = Prompt(
        "responses",
        [],
        parallel_tools=take(body, "parallel_tool_calls", bool, None),
        max_tokens=reading.read_limit(body, "max_output_tokens"),
        max_tool_calls=take(body, "max_tool_calls", int, None),
        sampling=reading.read_sampling(body),
        untranslatable=[name for name in _RESPONSES_ONLY if body.get(name)],
    )
    _read_settings(body, prompt)
    tools = ToolSet(reading.read_tools(fields, read_tool))
    _read_input(body, prompt, tools)
    prompt.tools = tools.on_offer()
    if type(body.get("tool_choice")) is dict:
        take_object(body, "tool_choice", lambda choice: _read_tool_choice(choice, prompt))
    else:
        prompt.tool_choice = take_choice(body, "tool_choice", reading.OPENAI_CHOICES, None)
    if prompt.source and prompt.source[-1].get("type") == "compaction_trigger":
        ask_for_summary(prompt)
    return prompt


class ToolSet:
    """The tools of one request, as the items of its input add and remove them."""

    def __init__(self, tools: tuple[Tool, ...]) -> None:
        self._known = list(tools)
        self._removed: set[Tool] = set()
        self._looked_at = 0

    def on_offer(self) -> tuple[Tool, ...]:
        """A later tool takes the place of an earlier one with its name. Hosted tools have no names."""
        latest = {it if it.hosted else it.name: it for it in self._known}
        return tuple(it for it in latest.values() if it not in self._removed)

    def add(self, tools: list[Tool] | tuple[Tool, ...]) -> None:
        self._known += tools
        self._removed.difference_update(tools)

    def update(self, change: Json) -> None:
        if "replace" in change:
            self._removed = set(self._look_through())
        take_each(change, "remove", lambda reference: self._removed.update(self._find(reference)), ())
        for name in ("replace", "add"):
            take_each(change, name, self._add_entry, ())

    def _add_entry(self, entry: Json) -> None:
        self.add(take_object(entry, "definition", read_tool, []))
        self._removed.difference_update(take_object(entry, "reference", self._find, []))

    def _find(self, reference: Json) -> list[Tool]:
        if reference.get("type") == "namespace":
            name = take(reference, "name", str)
            return [it for it in self._look_through() if it.source and it.source.get("namespace") == name]
        name = name_of(reference)
        return [it for it in self._look_through() if it.name == name]

    def _look_through(self) -> list[Tool]:
        self._looked_at += len(self._known)
        if self._looked_at > _MOST_TOOL_LOOKUPS:
            raise FieldError("", "is one change of tools too many for a request; list them in `tools`")
        return self._known


def _read_settings(parent: Json, prompt: Prompt) -> None:
    """The request has these, and so has an item that changes them from there on."""
    if effort := take_object(parent, "reasoning", lambda it: take(it, "effort", str, None), None):
        prompt.thinking = Thinking(effort)

    def read_format(spec: Json) -> None:
        kind = take(spec, "type", str)
        prompt.output_format = None
        if kind == "json_schema":
            prompt.output_format = reading.read_named_schema(spec)
        elif kind == "json_object":
            prompt.output_format = OutputFormat()
        elif kind != "text":
            prompt.untranslatable.append("text.format")

    take_object(parent, "text", lambda text: take_object(text, "format", read_format, None), None)


def _read_input(body: Json, prompt: Prompt, tools: ToolSet) -> None:
    """The items of one model turn become one message."""
    messages = prompt.messages
    if instructions := take(body, "instructions", str, ""):
        messages.append(Message("system", [Text(instructions)]))
    items = body.get("input")
    if type(items) is str:
        items = [{"role": "user", "content": items}]
    elif items is None and (body.get("prompt") or body.get("conversation")):
        items = []
    elif type(items) is not list:
        raise FieldError("input", "is required, and must be a string or an array of items")
    served = ServedItems(messages)

    def read(item: Json) -> None:
        kind = take(item, "type", str, "message")
        _apply(kind, item, prompt, tools)
        if not served.take(kind, item) and (message := read_item(kind, item)):
            if message.role in ("assistant", "tool") and messages and messages[-1].role == message.role:
                messages[-1].blocks += message.blocks
            else:
                messages.append(message)

    take_each({"input": items}, "input", read)
    prompt.source = items
    if not (messages or prompt.untranslatable):
        raise FieldError("input", "must hold at least one message")


def _apply(kind: str, item: Json, prompt: Prompt, tools: ToolSet) -> None:
    """Some items change the request's tools or settings."""
    if kind == "additional_tools":
        # Through the cache, since Codex sends all its tools so, on every turn.
        tools.add(reading.read_tools({"tools": Raw(encode(take(item, "tools", list)))}, read_tool))
    elif kind == "tool_search_output":
        take_each(item, "tools", lambda tool: tools.add(read_tool(tool)), ())
    elif kind == "mcp_list_tools":
        prompt.listed_servers.append(take(item, "server_label", str, ""))
    elif kind == "configuration_update":
        _read_settings(item, prompt)
        take_object(item, "tools", tools.update, None)


def _label_of(tool: Json | None) -> str:
    """What tells one `mcp` tool from another."""
    return str((tool or {}).get("server_label") or "")


def _read_tool_choice(choice: Json, prompt: Prompt) -> None:
    if choice.get("type") == "allowed_tools":
        allowed = set(take_each(choice, "tools", lambda it: (name_of(it), _label_of(it))))
        prompt.tools = tuple(
            it
            for it in prompt.tools
            if (it.name, "") in allowed or (it.name, _label_of(it.source)) in allowed
        )
        prompt.tool_choice = take_choice(choice, "mode", reading.OPENAI_CHOICES, ToolChoice("auto"))
        return
    name = name_of(choice)
    if choice["type"].startswith("web_search"):
        # The SDK's choice names an older version of the tool than its own tool does.
        name = next((tool.name for tool in prompt.tools if tool.hosted.startswith("web_search")), name)
    if name == "mcp" and choice.get("server_label"):
        server, tool = take(choice, "server_label", str), take(choice, "name", str, "")
        prompt.tool_choice = ToolChoice("named", name, server, tool)
    elif choice["type"] in ("function", "custom") or any(tool.name == name for tool in prompt.tools):
        prompt.tool_choice = ToolChoice("named", name)
    else:
        prompt.untranslatable.append("tool_choice")
