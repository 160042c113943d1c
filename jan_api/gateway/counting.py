"""Counts a Messages request's tokens, without ever running the model."""

import msgspec

from jan_api.call import Call
from jan_api.conversation import Prompt
from jan_api.errors import UpstreamError
from jan_api.gateway.attempt import MISSING_ROUTE, Attempt
from jan_api.gateway.estimate import estimate_prompt
from jan_api.gateway.inquiry import Inquiry
from jan_api.gateway.state import Gateway
from jan_api.repairs.billing import remove_billing_line
from jan_api.upstream.failover import Flow
from jan_api.upstream.failures import MissingModel
from jan_api.upstream.targets import Route
from jan_api.wire import encode

COUNT_TOKENS = "/messages/count_tokens"
_SECONDS = 10.0


class _Count(msgspec.Struct):
    input_tokens: int


def count_tokens(gateway: Gateway, call: Call, inquiry: Inquiry, prompt: Prompt, route: Route) -> Flow[bytes]:
    """Asks the member that would answer. A failure here is not held against its health."""
    health = gateway.catalog.health
    for target in health.order_targets(route, "conversation", None, takes_turn=False)[:1]:
        call.model_used, call.model_label = target.name, target.label
        if target.owned_by == "mlx":
            break
        for key in health.order_keys(target, "conversation"):
            upstream = None
            try:
                upstream, model = yield from gateway.members.locate(target, call)
                may_count = upstream.dialect != "openai" or upstream.quirks.counts_tokens
                if not upstream.routes.get(COUNT_TOKENS, may_count):
                    break
                counted = yield from Attempt(inquiry, call, target, upstream, model, key).count_tokens(
                    prompt, _SECONDS
                )
                msgspec.json.decode(counted, type=_Count)
                return counted
            except UpstreamError as failure:
                if upstream and failure.answered in MISSING_ROUTE and not isinstance(failure, MissingModel):
                    upstream.routes[COUNT_TOKENS] = False
                if failure.kind not in ("key", "rate"):
                    break
            except ValueError:
                break
    cleaned = msgspec.structs.replace(prompt, messages=remove_billing_line(prompt.messages))
    return encode(_Count(estimate_prompt(cleaned)))
