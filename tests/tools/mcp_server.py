"""A real MCP server for tests and benchmarks, on any of the three transports. Try --help."""

import argparse
import base64
import json
import os
import signal
import time

import anyio
import uvicorn
from mcp import types
from mcp.server.mcpserver import Context, MCPServer
from starlette.responses import PlainTextResponse

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
PAGE = 5


class PagedServer(MCPServer):
    async def _handle_list_tools(self, ctx, params):
        tools = (await super()._handle_list_tools(ctx, params)).tools
        start = int(params.cursor) if params and params.cursor else 0
        cursor = str(start + PAGE) if start + PAGE < len(tools) else None
        return types.ListToolsResult(tools=tools[start : start + PAGE], next_cursor=cursor)


class Tools:
    """The journal gets a line as a call starts, and another if it is cancelled."""

    def __init__(self, options):
        self._options = options
        self._arrived = 0

    async def echo(self, text: str) -> str:
        """Returns the text."""
        self._note(f"echo {text}")
        return text

    async def add(self, a: int, b: int) -> int:
        """Adds two numbers."""
        return a + b

    async def sleep(self, seconds: float, text: str = "slept") -> str:
        """Waits, and then returns the text."""
        self._note(f"sleep {text}")
        try:
            await anyio.sleep(seconds)
        except anyio.get_cancelled_exc_class():
            self._note(f"cancelled {text}")
            raise
        return text

    async def work(self, steps: int, pause: float, ctx: Context) -> str:
        """Reports its progress before each step."""
        for step in range(steps):
            await ctx.report_progress(step, steps, f"Step {step}")
            await anyio.sleep(pause)
        return "worked"

    async def meet(self, count: int, text: str) -> str:
        """Returns once `count` calls are waiting here, the last to arrive first."""
        self._arrived = place = self._arrived + 1
        while self._arrived < count:
            await anyio.sleep(0.01)
        await anyio.sleep((count - place) * 0.02)
        return text

    async def fail(self, text: str = "") -> types.CallToolResult:
        """Reports an error."""
        return types.CallToolResult(content=[types.TextContent(text=text)] if text else [], is_error=True)

    async def picture(self, padding: int = 0) -> types.CallToolResult:
        """Returns a caption and an image."""
        data = base64.b64encode(base64.b64decode(PIXEL) + bytes(padding)).decode()
        image = types.ImageContent(data=data, mime_type="image/png")
        return types.CallToolResult(content=[types.TextContent(text="A pixel."), image])

    async def weather(self) -> types.CallToolResult:
        """Returns structured content alone."""
        return types.CallToolResult(content=[], structured_content={"celsius": 21, "sky": "clear"})

    async def flood(self, size: int) -> str:
        """Returns that many characters."""
        return "x" * size

    async def whoami(self) -> str:
        """Describes the server's process."""
        about = {"label": self._options.label, "pid": os.getpid(), "cwd": os.getcwd()}
        return json.dumps(about | {"env": dict(os.environ)})

    async def learn(self, name: str, ctx: Context) -> str:
        """Adds a tool, and announces it."""
        ctx.mcp_server.add_tool(self.echo, name=name)
        await ctx.notify_tools_changed()
        if self._options.old_protocol:
            await ctx.session.send_tool_list_changed()
        return name

    async def crash(self) -> str:
        """Kills the server in the middle of the call."""
        self._note("crash")
        os.kill(os.getpid(), signal.SIGKILL)

    async def freeze(self) -> str:
        """Blocks the whole server for good."""
        time.sleep(3600)

    def _note(self, line):
        if self._options.journal:
            with open(self._options.journal, "a") as journal:
                print(line, file=journal)


def guarded(app, options):
    sessions = {None}

    async def guard(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        answer = app
        if options.unknown_session_400 and headers.get(b"mcp-session-id") not in sessions:
            answer = PlainTextResponse("Bad Request: No valid session ID provided", 400)

        async def note_session(message):
            sessions.add(dict(message.get("headers", ())).get(b"mcp-session-id"))
            await send(message)

        if options.old_protocol and headers.get(b"mcp-protocol-version", b"") >= b"2026":
            answer = PlainTextResponse("Unsupported protocol version", 400)
        if headers and options.token and headers.get(b"authorization") != f"Bearer {options.token}".encode():
            answer = PlainTextResponse("Who are you?", 401)
        await answer(scope, receive, note_session)

    return guard


def read_options():
    parser = argparse.ArgumentParser()
    parser.add_argument("transport", choices=["stdio", "http", "sse"], nargs="?", default="stdio")
    parser.add_argument("--port", type=int, help="on 127.0.0.1, at /mcp or /sse")
    parser.add_argument("--path", help="instead of /mcp or /sse")
    parser.add_argument("--tools", type=int, default=0, help="add tools until there are this many")
    parser.add_argument("--journal", help="a file that records calls")
    parser.add_argument("--label", default="")
    parser.add_argument("--token", help="the bearer token to demand")
    parser.add_argument("--old-protocol", action="store_true", help="over HTTP: 2025-11-25, with sessions")
    parser.add_argument("--unknown-session-400", action="store_true", help="as server-everything does")
    parser.add_argument("--stubborn", action="store_true", help="outlast SIGTERM and the end of stdin")
    return parser.parse_args()


def main():
    options = read_options()
    server, tools = PagedServer("test", log_level="ERROR"), Tools(options)
    names = [name for name in vars(Tools) if not name.startswith("_")]
    for name in names:
        server.add_tool(getattr(tools, name))
    for number in range(len(names), options.tools):
        server.add_tool(tools.echo, name=f"echo_{number}")
    if options.stubborn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if options.transport == "stdio":
        try:
            server.run()
        finally:
            time.sleep(3600 if options.stubborn else 0)
        return
    if options.transport == "sse":
        app = server.sse_app(sse_path=options.path or "/sse")
    else:
        app = server.streamable_http_app(streamable_http_path=options.path or "/mcp")
    uvicorn.run(guarded(app, options), host="127.0.0.1", port=options.port, log_level="error")


if __name__ == "__main__":
    main()
