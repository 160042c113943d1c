"""What a key may use: its models, in one shape that both SDKs read, and its other rights."""

from flask import Blueprint, Response

from jan_api.conversation import Json
from jan_api.gateway.hosted import apis_with_search
from jan_api.gateway.request import MAX_MODEL_NAME
from jan_api.routing.facts import ListedModel
from jan_api.web.context import RequestContext, current_context
from jan_api.web.rendering import json_response

blueprint = Blueprint("models", __name__)


@blueprint.get("/models")
def list_models() -> Response:
    context = current_context()
    # A model that has just been pulled is listed at once.
    context.runtime.engines.rescan()
    models = context.runtime.catalog.listing(context.caller, fresh=True)
    ends = {"first_id": models[0].id if models else None, "last_id": models[-1].id if models else None}
    return json_response(
        {"object": "list", "data": [_write(model, context) for model in models], "has_more": False, **ends}
    )


@blueprint.get("/models/<path:name>")
def get_model(name: str) -> Response:
    context, name = current_context(), name[:MAX_MODEL_NAME]
    catalog = context.runtime.catalog
    catalog.wait_for_lists()
    route = catalog.resolve(name, context.caller)
    largest = max((target.facts.context_window or 0 for target in route.targets), default=0)
    searches_in = apis_with_search(context.runtime, context.caller, route)
    more = {"largest_context_window": largest or None, "web_search": searches_in}
    return json_response(_write(ListedModel.of(name, route), context) | more)


@blueprint.get("/key")
def describe_key() -> Response:
    context = current_context()
    caller, left = context.caller, context.runtime.limits.left_for(context.caller)
    rights = {"tools": caller.tools, "tool_globs": caller.tool_globs, "admin": caller.admin}
    return json_response({"name": caller.name, **rights, "local_only": caller.local_only, **left})


def _write(model: ListedModel, context: RequestContext) -> Json:
    engines = context.runtime.engines
    managed = engines.models().get(model.id)
    return {
        "id": model.id,
        "object": "model",
        "type": "model",
        "display_name": model.id,
        "owned_by": model.owned_by,
        # Upstreams rarely know a date, and both SDKs require one.
        "created": 1,
        "created_at": "1970-01-01T00:00:01Z",
        "lifecycle": "active",
        "embedding": model.is_embedding,
        "empty": model.is_empty,
        "hosted": model.is_hosted,
        "context_window": model.context_window,
        "max_output_tokens": model.max_output_tokens,
        "max_input_tokens": model.context_window,
        "max_tokens": model.max_output_tokens,
        "discovered": bool(managed and managed.is_discovered),
        # It shows what other keys are doing.
        "process": engines.describe_process(managed) if managed and context.caller.admin else None,
        **dict.fromkeys(("capabilities", "deprecated_at", "retires_at", "line")),
    }
