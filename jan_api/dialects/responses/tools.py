"""Tools that are not plain functions. Upstreams see each as a function, and calls are mapped back.

A tool's `source` holds the `type`, `name` and `namespace` that the client knows it by.
"""

import msgspec
from msgspec.structs import replace

from jan_api.conversation import Json, Tool
from jan_api.dialects.reading import read_function
from jan_api.errors import FieldError
from jan_api.wire import encode, take, take_each

TOOL_SEARCH = "tool_search"
_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
}


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def read_tool(tool: Json, namespace: str = "") -> list[Tool]:
    if not (kind := take(tool, "type", str)):
        raise FieldError("type", "must not be empty")
    if kind == "namespace" and not namespace:
        name = take(tool, "name", str)
        return [
            inner for group in take_each(tool, "tools", lambda it: read_tool(it, name)) for inner in group
        ]
    if kind == TOOL_SEARCH and tool.get("execution") == "client":
        tool = tool | {"name": TOOL_SEARCH}
    elif kind not in ("function", "custom"):
        return [Tool(kind, "", {}, hosted=kind)]
    read = read_function(tool, "parameters", {"type": kind, "name": tool.get("name"), "namespace": namespace})
    # Only a hosted search could load a deferred tool, so here it is offered from the start.
    read = replace(read, name=flat_name(namespace, read.name), deferred=False)
    if kind == "custom":
        grammar = take(tool, "format", dict, {}).get("definition")
        rule = f"\n\n`input` must follow this grammar:\n{grammar}" if grammar else ""
        read = replace(read, description=read.description + rule, schema=_CUSTOM_SCHEMA)
    return [read]


def wrap_input(text: str) -> str:
    return encode({"input": text}).decode()


def unwrap_input(arguments: str) -> str:
    text = parse_arguments(arguments).get("input")
    return text if isinstance(text, str) else arguments


def parse_arguments(arguments: str) -> Json:
    try:
        return msgspec.json.decode(arguments, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {}
