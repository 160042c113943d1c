"""The server-side tool loop and its MCP servers."""
