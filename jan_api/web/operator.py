"""The operator's routes: health checks, metrics, the status page, approvals and unloading."""

from pathlib import Path

import msgspec
from flask import Blueprint, Response, request, send_from_directory
from werkzeug.exceptions import NotFound

from jan_api.errors import FieldError, GatewayError
from jan_api.gateway.request import MAX_MODEL_NAME
from jan_api.routing.facts import Candidates
from jan_api.runtime import report
from jan_api.runtime.trace import find_trace
from jan_api.web.body import read_json
from jan_api.web.context import RequestContext, current_context
from jan_api.web.rendering import json_response

blueprint = Blueprint("operator", __name__)

_PAGE_FOLDER = Path(__file__).with_name("status")
_UNLOAD_SECONDS = 5.0
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Trusted Types makes the browser refuse any attempt to turn a string into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
# Named here because the system's own table may be missing or wrong, and `nosniff` would then block the file.
_ASSET_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


@blueprint.get("/health")
def health() -> Response:
    return json_response({"status": "ok"})


@blueprint.get("/ready")
def ready() -> Response:
    """It needs no key, and so gives no details."""
    if current_context().runtime.is_ready():
        return json_response({"status": "ok"})
    return json_response({"status": "unavailable"}, 503)


@blueprint.get("/metrics")
def metrics() -> Response:
    return Response(report.metrics_text(_admin_context().runtime), content_type=_METRICS_TYPE)


@blueprint.get("/status")
def page() -> Response:
    # The page's links are relative, so that it works under any path that a proxy gives it.
    if request.environ.get("RAW_URI", "").partition("?")[0].endswith("/"):
        return Response(status=308, headers={"Location": "../status"})
    return asset("index.html")


@blueprint.get("/status/assets/<name>")
def asset(name: str) -> Response:
    mimetype = _ASSET_TYPES.get(Path(name).suffix)
    if mimetype is None:
        raise NotFound
    return send_from_directory(_PAGE_FOLDER, name, mimetype=mimetype)


@blueprint.get("/status/data")
def data() -> Response:
    return json_response(report.status_data(_admin_context().runtime, request.args.get("range", "24h")))


@blueprint.get("/status/trace/<id>")
def trace(id: str) -> Response:
    return json_response(find_trace(_admin_context().runtime, id))


@blueprint.get("/approvals")
def approvals() -> Response:
    return json_response({"approvals": report.pending_approvals(_admin_context().runtime)})


@blueprint.post("/approvals/<id>")
def settle(id: str) -> Response:
    context = _admin_context()
    try:
        allow = msgspec.json.decode(read_json(context).get("allow", b"null"), type=bool)
    except msgspec.DecodeError:
        raise FieldError("allow", "must be true or false") from None
    report.settle_approval(
        context.runtime, id, allow, None if context.caller.is_operator else context.caller.name
    )
    return json_response({"id": id, "allowed": allow})


@blueprint.post("/unload")
def unload() -> Response:
    """The models in `busy` are still answering, and go when they have finished."""
    context = _admin_context()
    runtime, fields = context.runtime, read_json(context)
    # A misspelt field must not unload everything.
    if unknown := fields.keys() - {"model"}:
        raise FieldError(min(unknown)[:100], "is not known; name a `model`, or send {} for all")
    try:
        name = msgspec.json.decode(fields.get("model", b"null"), type=str | None)
    except msgspec.DecodeError:
        raise FieldError("model", "must be a string") from None
    ids = list(runtime.engines.models())
    if name is not None:
        ids = ids_to_unload(runtime.catalog.resolve(name[:MAX_MODEL_NAME], context.caller))
    has_gone = runtime.engines.unload(ids, _UNLOAD_SECONDS)
    gone, busy = ([it for it in has_gone if has_gone[it] is state] for state in (True, False))
    return json_response({"unloaded": gone, "busy": busy})


def ids_to_unload(candidates: Candidates) -> list[str]:
    if ids := [target.name for target in candidates.targets if target.upstream is None]:
        return ids
    raise FieldError("model", "is not run by the gateway, so only its own server can unload it")


@blueprint.after_request
def _harden(response: Response) -> Response:
    response.headers["Content-Security-Policy"] = _POLICY
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers["Referrer-Policy"] = "same-origin"
    response.headers.setdefault("Cache-Control", "no-store")
    return response


def _admin_context() -> RequestContext:
    context = current_context()
    if not context.caller.admin:
        raise GatewayError(403, "This needs the operator's key, or one made with `jan-api keys add --admin`.")
    return context
