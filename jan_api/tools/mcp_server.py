"""The gateway as one MCP server, which has the tools of all the servers behind it."""

from collections.abc import Generator, Iterator
from contextlib import closing

from jan_api.conversation import Json, ToolCall
from jan_api.events import Flow
from jan_api.tools import mcp_wire
from jan_api.tools.job import Job
from jan_api.tools.mcp_wire import Request
from jan_api.tools.runner import Runner
from jan_api.wire import encode

_SMALLEST_STEP = 1e-6


def answer(request: Request, runner: Runner) -> Flow[Json]:
    """Yields ticks and notifications, and returns the response."""
    if request.method == "tools/list":
        offer = yield from runner.offer()
        result: Json = {"tools": [tool.entry | {"name": tool.name} for _, tool in offer.entries()]}
    elif request.method == "tools/call":
        result = yield from _call_tool(request, runner)
    else:
        result = {} if request.method == "ping" else mcp_wire.describe_server(request)
    return mcp_wire.write_result(request, result)


def _call_tool(request: Request, runner: Runner) -> Generator[Json | None, None, Json]:
    name = request.params["name"]
    offer = yield from runner.offer(name)
    origin = offer.origins.get(name)
    schema = next((tool.schema for it, tool in offer.entries() if it == origin), {})
    mcp_wire.check_argument_headers(request, schema)
    arguments = encode(request.params.get("arguments") or {}).decode()
    job = runner.job(ToolCall("", name, arguments), origin)
    relay = _ProgressRelay(job, request.progress_token)
    with closing(runner.run([job])) as ticks:
        for _ in ticks:
            yield from relay.notifications()
            yield None
    if job.origin is None:
        raise mcp_wire.unknown_tool()
    yield from relay.notifications()
    return job.reply


class _ProgressRelay:
    """Tells a client that asked for it how one call is going, first at the gateway and then at its server."""

    def __init__(self, job: Job, token: mcp_wire.RequestId | None) -> None:
        self._job = job
        self._token = token
        self._last = -_SMALLEST_STEP

    def notifications(self) -> Iterator[Json]:
        job = self._job
        if self._token is None:
            return
        if job.approval:
            message = f"Waiting for an operator: jan-api approvals allow {job.approval.id}"
            job.progress.append({"progress": 0, "message": message})
        while job.progress:
            report = job.progress.popleft()
            # Each number has to be above the one before it.
            self._last = max(report["progress"], round(self._last + _SMALLEST_STEP, 6))
            yield mcp_wire.write_progress(self._token, report | {"progress": self._last})
