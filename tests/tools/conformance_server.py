"""An MCP server on stdio with the tools that the protocol's conformance suite expects."""

import anyio
from mcp import types
from mcp.server.mcpserver import Context, MCPServer

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
TEXT = {"type": "text", "text": "Some text."}
IMAGE = {"type": "image", "data": PIXEL, "mimeType": "image/png"}
RESOURCE = {
    "type": "resource",
    "resource": {"uri": "test://note", "mimeType": "text/plain", "text": "A note."},
}
RESULTS = {
    "test_simple_text": {"content": [TEXT]},
    "test_image_content": {"content": [IMAGE]},
    "test_audio_content": {"content": [{"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}]},
    "test_embedded_resource": {"content": [RESOURCE]},
    "test_multiple_content_types": {"content": [TEXT, IMAGE, RESOURCE]},
    "test_error_handling": {"content": [TEXT], "isError": True},
    "json_schema_2020_12_tool": {"content": [TEXT]},
    "test_header": {"content": [TEXT]},
}
STRING = {"type": "string"}
SCHEMAS = {
    "json_schema_2020_12_tool": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$defs": {"address": {"$anchor": "addressDef", "type": "object", "properties": {"city": STRING}}},
        "properties": {"address": {"$ref": "#/$defs/address"}, "phone": STRING, "email": STRING},
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
        "if": {"required": ["address"]},
        "then": {"required": ["phone"]},
        "else": {"required": ["email"]},
        "additionalProperties": False,
    },
    "test_header": {"properties": {"zone": STRING | {"x-mcp-header": "Zone"}}},
}


class Server(MCPServer):
    async def list_tools(self):
        tools = await super().list_tools()
        for tool in tools:
            tool.input_schema = {"type": "object"} | SCHEMAS.get(tool.name, {})
        return tools


def answering(result):
    async def tool() -> types.CallToolResult:
        """Always gives the same result."""
        return types.CallToolResult.model_validate(result)

    return tool


async def with_progress(ctx: Context) -> str:
    """Reports its progress three times."""
    for done in (0, 50, 100):
        await ctx.report_progress(done, 100)
        await anyio.sleep(0.05)
    return "Done."


if __name__ == "__main__":
    server = Server("conformance", log_level="ERROR")
    for name, result in RESULTS.items():
        server.add_tool(answering(result), name=name)
    server.add_tool(with_progress, name="test_tool_with_progress")
    server.run()
