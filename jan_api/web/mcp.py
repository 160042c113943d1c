"""POST /mcp: the gateway's tools over MCP's streamable HTTP, without sessions.

The views import what speaks MCP themselves, since the SDK is slow to import and most gateways never need it.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

from flask import Blueprint, Response

from jan_api.access.keys import ANONYMOUS
from jan_api.conversation import Json
from jan_api.errors import GatewayError
from jan_api.events import TICK_SECONDS, Flow, run_to_end
from jan_api.gateway.delivery import explain
from jan_api.gateway.orchestration import may_not_run_tools, runner_for
from jan_api.gateway.stored import owner_of
from jan_api.sse import COMMENT
from jan_api.web.body import read_json
from jan_api.web.context import RequestContext, current_context
from jan_api.web.model_routes import STREAM_HEADERS, admit
from jan_api.web.rendering import json_response, render_error
from jan_api.wire import encode, read_values

WriteError = Callable[[GatewayError], Json]

blueprint = Blueprint("mcp", __name__)


@blueprint.post("/mcp")
def serve() -> Response:
    from jan_api.tools import mcp_server, mcp_wire

    context = current_context()
    body = _read_body(context)
    write_error = partial(mcp_wire.write_error, mcp_wire.id_of(body))
    try:
        if not context.caller.tools and context.caller is not ANONYMOUS:
            raise may_not_run_tools()
        request = mcp_wire.read_request(body, {name.lower(): it for name, it in context.sent_headers})
        if request.id is None:
            if request.method == "notifications/cancelled":
                _cancel(context, request.params.get("requestId"))
            return Response(status=202, headers={"Content-Type": "application/json"})
        permit = admit(context)
        runner = runner_for(context.runtime, context.call, permit)
        if request.method == "tools/call":
            context.call.is_model_call, context.call.known_as = True, _known_as(context, request.id)
            context.resources.callback(permit.close)
            permit.admit_without_model()
    except GatewayError as error:
        return _refuse(error, write_error)
    flow = _with_errors_answered(context, mcp_server.answer(request, runner), write_error)
    context.resources.callback(flow.close)
    return _deliver(context, flow)


@blueprint.errorhandler(Exception)
def render_rpc_error(raised: Exception) -> Response:
    from jan_api.tools.mcp_wire import write_error

    return _refuse(explain(raised), partial(write_error, None))


def _read_body(context: RequestContext) -> Json:
    from jan_api.tools.mcp_wire import unreadable

    try:
        fields = read_json(context)
        return read_values(fields, *fields)
    except GatewayError as error:
        raise unreadable(error) if error.status == 400 else error from None


def _refuse(error: GatewayError, write_error: WriteError) -> Response:
    response = render_error(error)
    response.data = encode(write_error(error))
    return response


def _with_errors_answered(context: RequestContext, flow: Flow[Json], write_error: WriteError) -> Flow[Json]:
    """Once a request is under way its failure is a message like any other, which a client shows its model."""
    try:
        return (yield from flow)
    except Exception as raised:
        context.call.fail(error := explain(raised))
        return write_error(error)


def _deliver(context: RequestContext, flow: Flow[Json]) -> Response:
    """As JSON, unless there is something to say before the response or a silence to fill."""
    if "text/event-stream" not in context.environ.get("HTTP_ACCEPT", ""):
        return _whole(context, run_to_end(flow))
    try:
        while (first := next(flow)) is None and context.call.elapsed() < TICK_SECONDS:
            pass
    except StopIteration as stop:
        return _whole(context, stop.value)
    context.call.stream = True
    context.headers += STREAM_HEADERS
    return Response(_stream(context, first, flow), content_type="text/event-stream", direct_passthrough=True)


def _whole(context: RequestContext, response: Json) -> Response:
    context.release()
    context.name_dropped()
    # The spec gives a status of its own to a header that contradicts the body.
    return json_response(response, 400 if context.call.status == 400 else 200)


def _stream(context: RequestContext, message: Json | None, flow: Flow[Json]) -> Iterator[bytes]:
    due = 0.0
    try:
        while True:
            if message or time.monotonic() >= due:
                due = time.monotonic() + TICK_SECONDS * 0.9
                yield _frame(message) if message else COMMENT
            message = next(flow)
    except StopIteration as stop:
        context.release()
        yield _frame(stop.value)


def _frame(message: Json) -> bytes:
    return b"event: message\ndata: %b\n\n" % encode(message)


def _known_as(context: RequestContext, request_id: object) -> str:
    """With no session, this is all that tells one client's request from another's."""
    client = [context.environ.get(name) for name in ("REMOTE_ADDR", "HTTP_USER_AGENT")]
    return repr((owner_of(context.caller), *client, request_id))


def _cancel(context: RequestContext, request_id: object) -> None:
    """Two agents on one machine may share a key and an id. Then neither call is cancelled."""
    rpc = context.runtime.rpc
    answers = rpc.call_all("calls_known_as", list[str], _known_as(context, request_id))
    if len(found := [call_id for answer in answers for call_id in answer or ()]) == 1:
        rpc.call_all("cancel_call", type(None), found[0])
