"""Mends a server's answers before the SDK checks them, since it refuses a whole answer over one flaw."""

from mcp import types
from pydantic import TypeAdapter, ValidationError

from jan_api.conversation import Json

_CONTENT_ITEM: TypeAdapter[types.ContentBlock] = TypeAdapter(types.ContentBlock)
_CALL_FIELDS = ("content", "structuredContent", "isError")
_SHAPES: dict[str, type] = {"properties": dict, "required": list}


def mend_result(result: Json) -> Json:
    """Any result but a list of tools or a call's comes back as it was."""
    if not result.keys().isdisjoint(_CALL_FIELDS):
        return _mend_call(result)
    if isinstance(tools := result.get("tools"), list):
        named = [tool for tool in tools if isinstance(tool, dict) and isinstance(tool.get("name"), str)]
        return result | {"tools": [_mend_tool(tool) for tool in named if not _needs_task(tool)]}
    return result


def _needs_task(tool: Json) -> bool:
    """A tool that runs only as an MCP task refuses every plain call."""
    execution = tool.get("execution")
    return isinstance(execution, dict) and execution.get("taskSupport") == "required"


def _mend_tool(tool: Json) -> Json:
    """Keeps only what the model is shown."""
    description, schema = tool.get("description"), tool.get("inputSchema")
    return {
        "name": tool["name"],
        "description": description if isinstance(description, str) else "",
        "inputSchema": _mend_schema(schema if isinstance(schema, dict) else {}),
    }


def _mend_schema(schema: Json) -> Json:
    """For a tool without arguments, servers write `{}`, `"properties": []` or `"required": null`."""
    mended = {name: value for name, value in schema.items() if isinstance(value, _SHAPES.get(name, object))}
    return mended | {"type": "object"}


def _mend_call(result: Json) -> Json:
    """The tool has run, and a model that is told of a failure would run it again."""
    mended = {name: value for name, value in result.items() if value is not None}
    content = mended.get("content", [])
    mended["content"] = [*map(_mend_item, content if isinstance(content, list) else [content])]
    if not isinstance(mended.get("structuredContent", {}), dict):
        mended["structuredContent"] = {"result": mended["structuredContent"]}
    return mended


def _mend_item(item: object) -> object:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    try:
        return _CONTENT_ITEM.validate_python(item).model_dump(by_alias=True, mode="json", exclude_none=True)
    except ValidationError:
        return {"type": "text", "text": "[Left out: content in a form that MCP does not define]"}
