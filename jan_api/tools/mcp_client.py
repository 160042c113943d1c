"""Drives the asynchronous mcp SDK, and gives the rest of the gateway plain futures.

The SDK is slow to import, so this module is imported only once there is a server to connect to.
"""

import logging
import os
import re
import secrets
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx2
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.stdio import get_default_environment, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.shared.message import SessionMessage
from pydantic import TypeAdapter, ValidationError

from jan_api import __version__
from jan_api.config.address import is_private_host
from jan_api.config.schema import ToolServer
from jan_api.conversation import Json
from jan_api.tools.failures import ServerFailure, SessionExpired, Unreachable, WrongTransport
from jan_api.tools.mcp_wire import is_valid_detail, with_objects_only
from jan_api.wire import present

# The SDK's own limit of 1 MB would turn a screenshot into a broken connection.
_MAX_EVENT_BYTES = 64 * 1024 * 1024
_RELISTEN_SECONDS = 5.0
_UNKNOWN_SESSION = re.compile(rb"no valid session|server not initialized", re.IGNORECASE)

# The SDK logs tracebacks that quote messages, and so arguments and results. Its session logs as "client".
for _name in ("mcp", "client", "httpx2"):
    logging.getLogger(_name).addHandler(logging.NullHandler())
    logging.getLogger(_name).propagate = False
_KEPT_BYTES = 8192
_ERROR_LINE = re.compile(r"error\b", re.IGNORECASE)
_CONTENT_ITEM: TypeAdapter[types.ContentBlock] = TypeAdapter(types.ContentBlock)
_CALL_FIELDS = ("content", "structuredContent", "isError")
# What a tool may say about itself, beside what a model is shown.
_TOOL_DETAILS = ("title", "outputSchema", "annotations", "icons", "_meta")
_SHAPES: dict[str, type] = {"properties": dict, "required": list}


class _StdioProcess:
    """The gateway's side of a stdio server's process: the watchdog's lifeline, and the server's stderr.

    Whatever `command_line` starts ends soon after `close`, or after the death of this process.
    """

    def __init__(self, run_dir: Path) -> None:
        self._fifo = run_dir / f"mcp-{secrets.token_hex(6)}"
        os.mkfifo(self._fifo, 0o600)
        self._lifeline = os.open(self._fifo, os.O_RDWR)
        reading, writing = os.pipe()
        self.stderr = os.fdopen(writing, "w")
        self._said = b""
        self._listener = threading.Thread(target=self._listen, args=[reading], name="mcp-stderr", daemon=True)
        self._listener.start()

    def command_line(self, server: ToolServer, variables: Iterable[str]) -> list[str]:
        watchdog = [sys.executable, "-I", "-S", str(Path(__file__).with_name("stdio_watchdog.py"))]
        command = os.path.expanduser(server.command or "")
        return [*watchdog, str(self._fifo), "=".join(variables), command, *server.args]

    def close(self) -> None:
        self.stderr.close()
        os.close(self._lifeline)
        self._fifo.unlink(missing_ok=True)
        self._listener.join(timeout=1)

    def last_words(self) -> str:
        """Only for a server that failed to start: once it has had calls, its stderr may quote them."""
        lines = [line.strip() for line in self._said.decode(errors="replace").splitlines() if line.strip()]
        return " | ".join([line for line in lines if _ERROR_LINE.search(line)][:3] or lines[-1:])

    def _listen(self, pipe: int) -> None:
        while chunk := os.read(pipe, 65_536):
            self._said = (self._said + chunk)[-_KEPT_BYTES:]
        os.close(pipe)


class Connection:
    """One session with one server, on an event loop of its own. Every future fails with `ServerFailure`.

    `recheck` is called when the tool list may have changed or the connection may have broken.
    Cancelling a future cancels the request at the server.
    """

    def __init__(
        self, server: ToolServer, transport: str, run_dir: Path, recheck: Callable[[], None]
    ) -> None:
        self.opened: Future[None] = Future()
        # Set before any request fails for that reason.
        self.is_closed = False
        self._server = server
        self._recheck = recheck
        self._http_status = 0
        # Before protocol 2026-07-28, structured content has to be an object.
        self._needs_objects = True
        with ExitStack() as resources:
            self._child = _StdioProcess(run_dir) if transport == "stdio" else None
            if self._child:
                resources.callback(self._child.close)
            self._portal = resources.enter_context(start_blocking_portal(name="mcp-loop"))
            resources.callback(self._portal.call, self._portal.stop, True)
            self._client = Client(
                self._watched(self._stdio(self._child) if self._child else self._remote(transport)),
                client_info=types.Implementation(name="jan-api", version=__version__),
                message_handler=self._hear,
                # The tool has run by then, and the model can use a result that strays from its schema.
                validate_tool_results=False,
                cache=None,
            )
            self._portal.start_task_soon(self._hold)
            self._resources = resources.pop_all()

    def list_tools(self) -> Future[list[Json]]:
        return self._portal.start_task_soon(self._list_tools)

    def call_tool(self, name: str, arguments: Json, on_progress: Callable[[Json], None]) -> Future[Json]:
        """`on_progress` is called on the event loop, so it must not block."""
        return self._portal.start_task_soon(self._call_tool, name, arguments, on_progress)

    def close(self) -> None:
        self._resources.close()

    def last_words(self) -> str:
        return self._child.last_words() if self._child else ""

    async def _hold(self) -> None:
        """The SDK's contexts have to be entered and left by one task."""
        try:
            async with self._client:
                self._needs_objects = not self._client.session.discover_result
                self.opened.set_result(None)
                await self._follow_changes()
                await anyio.sleep_forever()
        except Exception as error:
            if not self.opened.done():
                self.opened.set_exception(self._refusal() or _explain(error))
            self._recheck()

    async def _follow_changes(self) -> None:
        """From protocol 2026-07-28 on, a server announces changes only to those who subscribe."""
        tools = self._client.server_capabilities.tools
        while self._client.session.discover_result and tools and tools.list_changed:
            with suppress(Exception):
                async with self._client.listen(tools_list_changed=True) as changes:
                    self._recheck()
                    async for _ in changes:
                        self._recheck()
            self._recheck()
            await anyio.sleep(_RELISTEN_SECONDS)

    async def _hear(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._recheck()

    async def _list_tools(self) -> list[Json]:
        tools: list[Json] = []
        cursor, seen = None, set[str]()
        with _failures():
            while self._client.server_capabilities.tools is not None:
                page = await self._client.list_tools(cursor=cursor)
                tools += [
                    tool.model_dump(by_alias=True, mode="json", exclude_none=True) for tool in page.tools
                ]
                if not (cursor := page.next_cursor) or cursor in seen:
                    break
                seen.add(cursor)
        return tools

    async def _call_tool(self, name: str, arguments: Json, on_progress: Callable[[Json], None]) -> Json:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            on_progress(present(progress=progress, total=total, message=message))

        with _failures():
            result = await self._client.call_tool(name, arguments, progress_callback=report)
            return result.model_dump(by_alias=True, mode="json", exclude_none=True)

    @asynccontextmanager
    async def _watched(self, transport: Any) -> AsyncIterator[Any]:
        """Mends results, and sees the end of the stream: the SDK tells nobody when a server dies idle."""
        sender, receiver = anyio.create_memory_object_stream[Any]()

        async def pass_on(incoming: AsyncIterator[Any]) -> None:
            with sender, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in incoming:
                    answer = message.message if isinstance(message, SessionMessage) else None
                    if isinstance(answer, types.JSONRPCResponse):
                        answer.result = _mend_result(answer.result)
                        if self._needs_objects:
                            answer.result = with_objects_only(answer.result)
                    await sender.send(message)
                self.is_closed = True
            self._recheck()

        with sender, receiver:
            async with transport as (incoming, outgoing), anyio.create_task_group() as tasks:
                tasks.start_soon(pass_on, incoming)
                yield receiver, outgoing
                tasks.cancel_scope.cancel()

    def _stdio(self, child: _StdioProcess) -> Any:
        server = self._server
        program, *args = child.command_line(server, get_default_environment() | server.env)
        parameters = StdioServerParameters(command=program, args=args, env=server.env, cwd=server.cwd)
        return stdio_client(parameters, errlog=child.stderr)

    @asynccontextmanager
    async def _remote(self, transport: str) -> AsyncIterator[Any]:
        url = self._server.url or ""
        http = httpx2.AsyncClient(
            headers=self._server.headers,
            # Deadlines are the callers' own, and the pool of threads bounds the connections.
            timeout=None,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=2),
            # No proxy gets what is meant for the LAN. SSL_CERT_FILE applies all the same.
            trust_env=not is_private_host(urlsplit(url).hostname or ""),
            verify=httpx2.create_ssl_context(),
            event_hooks={"response": [self._see_response]},
        )
        if transport == "sse":
            async with sse_client(
                url, httpx_client_factory=lambda *_, **__: http, max_sse_event_size=_MAX_EVENT_BYTES
            ) as streams:
                yield streams
            return
        opening = streamable_http_client(
            url, http_client=http, max_sse_event_size=_MAX_EVENT_BYTES, keep_open_on_network_error=True
        )
        async with http, opening as streams:
            yield streams

    async def _see_response(self, response: httpx2.Response) -> None:
        self._http_status = response.status_code
        # Servers modelled on the TypeScript SDK's examples refuse an unknown session with 400 instead of 404.
        in_session = "mcp-session-id" in response.request.headers
        if response.status_code == 400 and in_session and _UNKNOWN_SESSION.search(await response.aread()):
            response.status_code = 404

    def _refusal(self) -> ServerFailure | None:
        """The SDK words every HTTP error alike."""
        status = self._http_status
        if status in (401, 403):
            return ServerFailure(f"it answered HTTP {status}; check the credentials in `headers`")
        if status in (400, 404, 405):
            return WrongTransport(f"it answered HTTP {status}; check `url`, which often ends in /mcp or /sse")
        return ServerFailure(f"it answered HTTP {status}") if status >= 300 else None


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _explain(error) from None


def _explain(error: BaseException) -> ServerFailure:
    """Never quotes a transport's error, which can hold a header or the URL's query."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, SessionNotFoundError):
        return SessionExpired("its session expired")
    if isinstance(error, httpx2.ConnectError) or isinstance(error.__cause__, httpx2.ConnectError):
        return Unreachable(
            "it cannot be reached; check that it runs, its `url` and, for https, its certificate"
        )
    # RuntimeError is what the SDK's client raises once it has been left.
    if isinstance(error, ConnectionClosedError) or type(error) is RuntimeError:
        return ServerFailure("it closed the connection")
    if isinstance(error, MCPError):
        return ServerFailure(f"it answered: {error.message}")
    if isinstance(error, ValidationError):
        return ServerFailure("its answer is not valid MCP")
    if isinstance(error, OSError) and error.strerror:
        return ServerFailure(f"it cannot be started: {error.strerror}")
    return ServerFailure(f"the exchange with it failed ({type(error).__name__})")


def _mend_result(result: Json) -> Json:
    """Mends a list of tools or a call's result, since the SDK refuses a whole answer over one flaw."""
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
    """A detail that is flawed costs only itself."""
    description, schema = tool.get("description"), tool.get("inputSchema")
    mended = {
        "name": tool["name"],
        "description": description if isinstance(description, str) else "",
        "inputSchema": _mend_schema(schema if isinstance(schema, dict) else {}),
    }
    for name in _TOOL_DETAILS:
        if name in tool and is_valid_detail(name, tool[name]):
            mended[name] = tool[name]
    return mended


def _mend_schema(schema: Json) -> Json:
    """For a tool without arguments, servers write `{}`, `"properties": []` or `"required": null`."""
    mended = {name: value for name, value in schema.items() if isinstance(value, _SHAPES.get(name, object))}
    return mended | {"type": "object"}


def _mend_call(result: Json) -> Json:
    """The tool has run, and a model that is told of a failure would run it again."""
    mended = {name: value for name, value in result.items() if value is not None}
    content = mended.get("content", [])
    mended["content"] = [*map(_mend_item, content if isinstance(content, list) else [content])]
    return mended


def _mend_item(item: object) -> object:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    try:
        return _CONTENT_ITEM.validate_python(item).model_dump(by_alias=True, mode="json", exclude_none=True)
    except ValidationError:
        return {"type": "text", "text": "[Left out: content in a form that MCP does not define]"}
