"""Fits the list of tools, their names and the tool choice to an upstream."""

import hashlib
import re

from msgspec.structs import replace

from jan_api.cache import cached
from jan_api.conversation import (
    Message,
    Prompt,
    ServerTools,
    Tool,
    ToolCall,
    ToolChoice,
    ToolReference,
    ToolResult,
    WebSearch,
)
from jan_api.errors import FieldError, UpstreamError
from jan_api.quirks import Quirks, SchemaStyle
from jan_api.repairs.schemas import repair_schema

_MAX_NAME = 64
_GOOD_NAME = re.compile(rf"[A-Za-z0-9_-]{{1,{_MAX_NAME}}}")
_TOOL_SEARCH = re.compile(r"tools?[_-]?search|search[_-]?tools?", re.IGNORECASE)
_WAYS_OUT: dict[type, str] = {
    WebSearch: 'Set `tools.web_search = "SERVER/TOOL"` in the config to search with an MCP server',
    ServerTools: "Name one of the gateway's servers in `server_label`, as it connects to no `server_url`",
}


def fit_name(name: str) -> str:
    """The same name always gives the same result, so the prompt's prefix stays put."""
    if _GOOD_NAME.fullmatch(name):
        return name
    suffix = hashlib.sha256(name.encode()).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name[: _MAX_NAME - len(suffix) - 1])}_{suffix}"


def fit_tools(prompt: Prompt, quirks: Quirks, *, native: bool) -> tuple[Prompt, dict[str, str], list[str]]:
    """The prompt; the original of each changed name; and the hosted tools that were left out."""
    tools, choice = prompt.tools, prompt.tool_choice
    left_out = [] if native and quirks.hosted_tools else [tool.hosted for tool in tools if tool.hosted]
    if left_out:
        tools = tuple(tool for tool in tools if not tool.hosted)
        if not tools or (choice and any(it.hosted and it.name == choice.name for it in prompt.tools)):
            raise _hosted_only(next(tool for tool in prompt.tools if tool.hosted))
    keeps_deferred = native and quirks.is_anthropic
    if not keeps_deferred and any(tool.deferred for tool in tools):
        tools = _load_deferred(tools, prompt)
    if choice and choice.mode == "named":
        if not any(tool.name == choice.name for tool in tools):
            raise FieldError("tool_choice", "names a tool that is not in `tools`")
        if quirks.named_tool_choice:
            choice = ToolChoice("named", fit_name(choice.name))
        else:
            tools, choice = tuple(tool for tool in tools if tool.name == choice.name), ToolChoice("required")
    if choice and choice.mode == "none" and not quirks.named_tool_choice:
        # These engines ignore the choice, and would answer with a call's markup as text.
        tools = ()
    if tools and quirks.ignores_tools:
        problem = "has a chat template without tool support"
        message = (
            f"`tools`: this model {problem}, and would never see them. Use another model, or offer none."
        )
        raise UpstreamError("unfit", message, status=400, reason=problem)
    tools, names = _repair(tools, quirks.schemas, keeps_deferred, quirks.closes_schemas)
    return replace(prompt, tools=tools, tool_choice=choice), names, left_out


def _hosted_only(tool: Tool) -> UpstreamError:
    """Claude Code would present a plain answer as the results of its search."""
    problem = "is run by its vendor, and this model has no such tool"
    way_out = _WAYS_OUT.get(type(tool.service), "Offer a function tool instead")
    message = f"`tools`: `{tool.hosted[:80]}` {problem}. {way_out}, or use that vendor's model."
    return UpstreamError("unfit", message, status=400, reason=f"a hosted tool {problem}")


def _load_deferred(tools: tuple[Tool, ...], prompt: Prompt) -> tuple[Tool, ...]:
    """A deferred tool is hidden until the history names it, if the client has a search that can do so."""
    if not any(_TOOL_SEARCH.search(tool.name) and not (tool.deferred or tool.hosted) for tool in tools):
        return tools
    named = _named_in(prompt.messages) | {prompt.tool_choice.name if prompt.tool_choice else ""}
    return tuple(tool for tool in tools if not tool.deferred or tool.name in named)


def _named_in(messages: list[Message]) -> set[str]:
    names = set()
    for message in messages:
        for block in message.blocks:
            for part in block.content if isinstance(block, ToolResult) else (block,):
                if isinstance(part, ToolReference | ToolCall):
                    names.add(part.name)
    return names


@cached
def _repair(
    tools: tuple[Tool, ...], style: SchemaStyle, keeps_deferred: bool, closes_strict: bool
) -> tuple[tuple[Tool, ...], dict[str, str]]:
    """Cached, since an agent sends the same tools every turn. Sound tools come back as the same objects."""
    repaired, names = [], {}
    for tool in tools:
        if not tool.hosted:
            name, schema = fit_name(tool.name), repair_schema(tool.schema, style)
            if tool.strict and closes_strict:
                schema = repair_schema(schema, "closed")
            if name != tool.name:
                names[name] = tool.name
            deferred = tool.deferred and keeps_deferred
            if (name, schema, deferred) != (tool.name, tool.schema, tool.deferred):
                tool = replace(tool, name=name, schema=schema, deferred=deferred)
        repaired.append(tool)
    return tuple(repaired), names
