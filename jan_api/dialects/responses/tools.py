"""Tools that are not plain functions. A translation offers each as a function, and maps its calls back.

A tool's `source` holds the `type`, `name` and `namespace` that the client knows it by.
"""

from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from jan_api.conversation import Json, Tool, ToolCall
from jan_api.dialects.reading import read_function
from jan_api.dialects.responses.hosted import read_service
from jan_api.errors import FieldError
from jan_api.wire import encode, new_id, parse_embedded, take, take_each


class BuiltIn(NamedTuple):
    """A tool that the API defines and the client runs. Its calls hold their arguments as an object."""

    arguments_field: str
    id_prefix: str
    description: str = ""
    schema: Json | None = None


def _object(*required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


def _strings(description: str) -> Json:
    return {"type": "array", "items": {"type": "string"}, "description": description}


_DIFF = (
    "To create: every line of the file, each starting with +. To update: hunks that each start with a line "
    "@@, and whose other lines start with a space (unchanged), - (removed) or + (added)."
)
BUILT_IN = {
    # The client describes this one.
    "tool_search": BuiltIn("arguments", "tsc_"),
    "shell": BuiltIn(
        "action",
        "sh_",
        "Runs shell commands, and gives their output.",
        _object("commands", commands=_strings("Command lines, in order."), timeout_ms={"type": "integer"}),
    ),
    "local_shell": BuiltIn(
        "action",
        "lsh_",
        "Runs one program, and gives its output.",
        _object("command", command=_strings("The program and its arguments.")),
    ),
    "apply_patch": BuiltIn(
        "operation",
        "apc_",
        "Creates, updates or deletes one file.",
        _object(
            "type",
            "path",
            type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            path={"type": "string"},
            diff={"type": "string", "description": _DIFF},
        ),
    ),
}
CALL_TYPES = frozenset({"function_call", "custom_tool_call", *(f"{kind}_call" for kind in BUILT_IN)})
_CUSTOM_SCHEMA = _object(
    "input", input={"type": "string", "description": "The tool's whole input, as plain text."}
)
# Tools that name no namespace are in this one.
_DEFAULT_NAMESPACE = "functions"


def flat_name(namespace: str, name: str) -> str:
    return name if namespace in ("", _DEFAULT_NAMESPACE) else f"{namespace.removesuffix('__')}__{name}"


def name_of(reference: Json) -> str:
    """The flat name of the tool that a choice or an update refers to."""
    kind: str = take(reference, "type", str)
    if kind not in ("function", "custom"):
        return kind
    return flat_name(take(reference, "namespace", str, ""), take(reference, "name", str))


def read_tool(tool: Json, namespace: str = "") -> list[Tool]:
    if not (kind := take(tool, "type", str)):
        raise FieldError("type", "must not be empty")
    if kind == "namespace" and not namespace:
        name = take(tool, "name", str)
        return [
            inner for group in take_each(tool, "tools", lambda it: read_tool(it, name)) for inner in group
        ]
    if not _is_run_by_client(kind, tool):
        return [Tool(kind, "", {}, hosted=kind, source=tool, service=read_service(kind, tool))]
    if built_in := BUILT_IN.get(kind):
        tool = {"description": built_in.description, "parameters": built_in.schema} | tool | {"name": kind}
    read = read_function(tool, "parameters", {"type": kind, "name": tool.get("name"), "namespace": namespace})
    # Only a hosted search could load a deferred tool, so here it is offered from the start.
    read = replace(read, name=flat_name(namespace, read.name), deferred=False)
    if kind == "custom":
        grammar = take(tool, "format", dict, {}).get("definition")
        rule = f"\n\n`input` must follow this grammar:\n{grammar}" if grammar else ""
        read = replace(read, description=read.description + rule, schema=_CUSTOM_SCHEMA)
    return [read]


def _is_run_by_client(kind: str, tool: Json) -> bool:
    if kind == "tool_search":
        return tool.get("execution") == "client"
    if kind == "shell":
        return take(tool, "environment", dict, {}).get("type") in (None, "local")
    return kind in ("function", "custom") or kind in BUILT_IN


def read_call(kind: str, item: Json) -> ToolCall:
    """`kind` is one of `CALL_TYPES`."""
    name = kind.removesuffix("_call")
    if name in BUILT_IN:
        arguments = encode(item.get(BUILT_IN[name].arguments_field)).decode()
        return ToolCall(take(item, "call_id", str, ""), name, arguments)
    name = flat_name(take(item, "namespace", str, ""), take(item, "name", str))
    if kind == "custom_tool_call":
        arguments = encode({"input": take(item, "input", str)}).decode()
    else:
        arguments = take(item, "arguments", str, "")
    return ToolCall(take(item, "call_id", str), name, arguments)


def write_call(call: ToolCall, tool: Tool | None) -> Json:
    """The item for a call, in the form of the client's own tool. OpenAI checks the prefix of its id."""
    known = (tool and not tool.hosted and tool.source) or {"type": "function", "name": call.name}
    kind = known["type"]
    if kind in BUILT_IN:
        field, prefix = BUILT_IN[kind].arguments_field, BUILT_IN[kind].id_prefix
        item = {"id": new_id(prefix), "type": f"{kind}_call", field: _parse_arguments(call.arguments)}
        return _complete_built_in(kind, item) | {"call_id": call.id}
    item = {"call_id": call.id, "name": known["name"]}
    if known.get("namespace"):
        item["namespace"] = known["namespace"]
    if kind == "custom":
        text = _parse_arguments(call.arguments).get("input")
        text = text if isinstance(text, str) else call.arguments
        return item | {"id": new_id("ctc_"), "type": "custom_tool_call", "input": text}
    return item | {"id": new_id("fc_"), "type": "function_call", "arguments": call.arguments}


def _complete_built_in(kind: str, item: Json) -> Json:
    """Adds what the SDKs require of the item, and the model was not asked for or has not yet said."""
    if kind == "tool_search":
        return item | {"execution": "client"}
    if kind == "apply_patch":
        return item | {"operation": {"type": "update_file", "path": "", "diff": ""} | item["operation"]}
    fixed: Json = {"commands": []} if kind == "shell" else {"type": "exec", "command": [], "env": {}}
    return item | {"action": fixed | item["action"]}


def _parse_arguments(arguments: str) -> Json:
    try:
        return parse_embedded(arguments, Json)
    except (msgspec.DecodeError, RecursionError):
        return {}
