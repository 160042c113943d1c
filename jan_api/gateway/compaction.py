"""Answers /responses/compact: by the upstream's own route where that is safe, and else with a summary."""

from msgspec import Raw
from msgspec.structs import replace

from jan_api.dialects.responses import RESPONSES
from jan_api.dialects.responses.compaction import write_compacted
from jan_api.dialects.responses.edit_request import mend_input
from jan_api.errors import GatewayError, UpstreamError
from jan_api.events import Flow
from jan_api.gateway.dispatch import Dispatch
from jan_api.gateway.plan import plan
from jan_api.gateway.request import ClientRequest
from jan_api.routing.facts import Candidates
from jan_api.wire import encode


def compact(dispatch: Dispatch, request: ClientRequest) -> Flow[bytes]:
    """The request's input ends in a `compaction_trigger`, which its prompt has as a call for a summary."""
    assert request.prompt and request.original
    if relayed := _for_own_route(request, dispatch.candidates):
        try:
            compacted: bytes = yield from dispatch.answer(relayed)
            return compacted
        except GatewayError:
            # Most servers lack the route. Any other refusal comes again, unless the server itself is unwell.
            dispatch.call.raise_if_cancelled()
            if any(attempt.cooled for attempt in dispatch.call.attempts):
                raise
    response = yield from dispatch.answer(replace(request, prompt=replace(request.prompt, source=None)))
    return write_compacted(request.original, response)


def _for_own_route(request: ClientRequest, candidates: Candidates) -> ClientRequest | None:
    """Only its maker can read what that route gives, so a name that can fail over never uses it."""
    if candidates.can_fail_over:
        return None
    try:
        planned = plan(request, candidates.targets[0].facts)
    except UpstreamError:
        return None
    prompt, quirks = planned.prompt, planned.quirks
    if not (planned.dialect is RESPONSES and prompt and prompt.source and RESPONSES.relays(prompt, quirks)):
        return None
    ours = ("previous_response_id", "stream", "store")
    fields = {name: value for name, value in request.fields.items() if name not in ours}
    fields["input"] = Raw(encode(mend_input(prompt.source[:-1], quirks)))
    endpoint = replace(request.endpoint, does="relay")
    return replace(request, endpoint=endpoint, fields=fields, original=None, prompt=None)
