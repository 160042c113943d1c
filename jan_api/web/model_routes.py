"""The routes that call a model: a blueprint for each dialect, and the steps that they all share."""

from functools import partial

from flask import Blueprint, Response

from jan_api.access.keys import Caller
from jan_api.access.permit import Permit, names_other_models, remove_other_models
from jan_api.errors import GatewayError
from jan_api.events import Flow, run_to_end
from jan_api.forms import Upload
from jan_api.gateway.batches import answer_batch
from jan_api.gateway.compaction import compact
from jan_api.gateway.delivery import Delivery
from jan_api.gateway.dispatch import Dispatch
from jan_api.gateway.endpoints import DIALECTS, ENDPOINTS, Endpoint
from jan_api.gateway.hosted import tools_to_serve
from jan_api.gateway.orchestration import orchestrate, prepare, runs_tools
from jan_api.gateway.request import ClientRequest, hosted_tools_of, missing_model, read_request
from jan_api.gateway.stored import StoredTurn, owner_of
from jan_api.gateway.tokens import most_tokens
from jan_api.routing.catalog import permitted_part
from jan_api.routing.facts import Candidates
from jan_api.runtime.body_budget import COPIES, Share, memory_for
from jan_api.web.body import body_limit, hold, read_json, read_multipart
from jan_api.web.context import RequestContext, current_context
from jan_api.web.lean_flask import PostResponse
from jan_api.web.rendering import JSON
from jan_api.wire import NULL, Fields, read_values

STREAM_HEADERS = (("Cache-Control", "no-cache"), ("X-Accel-Buffering", "no"))


def call_model(endpoint: Endpoint, fields: Fields | None = None) -> Response:
    """`fields` stands in for the body, for a view that has read that already."""
    context = current_context()
    uploads: list[Upload] = []
    if endpoint.takes_form:
        fields, uploads = read_multipart(context)
    elif fields is None:
        fields = read_json(context)
    permit = admit(context)
    turn = StoredTurn(context.runtime.responses, permit.caller, body_limit(context))
    request = _read(context, endpoint, fields, permit.caller, turn)
    request.uploads = uploads
    _count_memory(context, request)
    dispatch, flow = _start(context, request, permit)
    flow = turn.keep(request, flow)
    context.resources.callback(flow.close)
    if not (request.stream or endpoint.does == "pass"):
        return _whole(context, run_to_end(flow), JSON)
    comments = context.runtime.config.server.comment_heartbeats
    body = Delivery(dispatch, flow, context.release, comments=comments).start()
    context.headers += STREAM_HEADERS
    content_type = dispatch.content_type or endpoint.dialect.stream_type
    if isinstance(body, bytes):
        return _whole(context, body, content_type)
    context.name_model()
    return PostResponse(body, content_type=content_type)


def admit(context: RequestContext) -> Permit:
    """The slot is taken after the body has come, so that slow senders cannot use the slots up."""
    runtime, call, environ = context.runtime, context.call, context.environ
    several = bool(environ.get("wsgi.multiprocess"))
    permit = Permit(call, context.presented, runtime.keyring, runtime.limits, several_workers=several)
    runtime.calls.admit(call, permit, environ.get("gunicorn.socket"), runtime.config.server.max_requests)
    context.is_under_way = True
    context.resources.callback(runtime.calls.remove, call)
    if runtime.draining:
        raise GatewayError(503, "The gateway is shutting down; try again.", code="draining", retry_after=1)
    runtime.signatures.note_owner(call.key_name, owner_of(permit.caller))
    return permit


def _read(
    context: RequestContext, endpoint: Endpoint, fields: Fields, caller: Caller, turn: StoredTurn
) -> ClientRequest:
    call = context.call
    if caller.has_model_rules:
        call.withheld += remove_other_models(fields)
    headers = {
        name: context.sent_headers[name]
        for name in endpoint.dialect.passed_headers
        if name in context.sent_headers
    }
    request = (turn.read_request if endpoint.stores else read_request)(endpoint, fields, headers)
    if caller.has_model_rules:
        remove_other_models(hosted_tools_of(request))
    call.model_asked, call.stream = request.model, request.stream
    return request


def _count_memory(context: RequestContext, request: ClientRequest) -> None:
    """Stored items may have made the request larger than its body, and its answer will make it smaller."""
    stores = request.endpoint.stores
    if stores and (size := COPIES * request.size()) > (context.share.size if context.share else 2**20):
        hold(context, size)
    if context.share:
        is_stored = stores and read_values(request.fields, "store").get("store") is not False
        kept = request.size() if is_stored else 0
        request.on_let_go = partial(_shrink, context.share, request.fields, kept)


def _shrink(share: Share, fields: Fields, stored_bytes: int) -> None:
    share.shrink(stored_bytes + memory_for(memoryview(fields.get("tools", NULL))))


def _start(context: RequestContext, request: ClientRequest, permit: Permit) -> tuple[Dispatch, Flow[bytes]]:
    """Finds the candidates, and charges the call to its key. Nothing is sent until the flow is read."""
    runtime, call = context.runtime, context.call
    if uses_tools := runs_tools(runtime, permit.caller, request):
        prepare(runtime, call, request)
    if not request.model and request.endpoint.guesses_model:
        request.model = runtime.catalog.only_llama_model(permit.caller)
    if not request.model:
        raise missing_model()
    call.model_asked = request.model
    candidates = runtime.catalog.resolve(request.model, permit.caller)
    permit.objection = partial(_objection, request, candidates, uses_tools=uses_tools)
    dispatch = Dispatch(runtime, call, request, candidates, permit)
    if request.endpoint.does == "count":
        return dispatch, dispatch.count_tokens(request)
    hosted = [] if uses_tools else tools_to_serve(runtime, call, permit.caller, request, candidates)
    context.resources.callback(permit.close)
    permit.admit(lambda: most_tokens(request, candidates))
    if uses_tools or hosted:
        return dispatch, orchestrate(runtime, dispatch, request, permit, hosted)
    if request.endpoint.does == "compact":
        return dispatch, compact(dispatch, request)
    if request.endpoint.batch_field:
        return dispatch, answer_batch(dispatch, request)
    return dispatch, dispatch.answer(request)


def _objection(
    request: ClientRequest, candidates: Candidates, caller: Caller, *, uses_tools: bool
) -> str | None:
    """Why a key that was edited during this call may not go on with it, if it may not."""
    if uses_tools and not caller.tools:
        return "may no longer run tools"
    left = permitted_part(candidates, caller)
    has_lost_some = left is None or left.targets != candidates.targets
    names_others = any(map(names_other_models, (request.fields, hosted_tools_of(request))))
    if has_lost_some or (caller.has_model_rules and names_others):
        return "may no longer use a model that the call can reach"
    return None


def _whole(context: RequestContext, body: bytes, content_type: str) -> Response:
    context.release()
    context.name_model()
    return PostResponse(body, content_type=content_type)


blueprints = {dialect: Blueprint(dialect.name, __name__) for dialect in DIALECTS}
for _endpoint in ENDPOINTS.values():
    if not _endpoint.has_own_view:
        blueprints[_endpoint.dialect].add_url_rule(
            _endpoint.path, _endpoint.path, partial(call_model, _endpoint), methods=["POST"]
        )
