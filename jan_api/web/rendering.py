"""Renders every error, once, in the dialect of its route."""

import math

from flask import Response
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from jan_api.errors import GatewayError, TurnsExhausted, UpstreamError
from jan_api.gateway.delivery import explain
from jan_api.gateway.dialects import CLIENT_DIALECTS
from jan_api.gateway.orchestration import ORCHESTRATIONS
from jan_api.web.body import discard_body
from jan_api.web.visit import Visit, current_visit
from jan_api.wire import encode, is_json_object

JSON = "application/json"


def json_response(value: object, status: int = 200) -> Response:
    return Response(encode(value), status, content_type=JSON)


def render_error(raised: Exception) -> Response:
    visit = current_visit()
    error = _from_http(raised, visit) if isinstance(raised, HTTPException) else explain(raised)
    visit.call.fail(error)
    visit.release()
    discard_body(visit)
    if error.retry_after is not None:
        visit.headers.append(("Retry-After", str(max(math.ceil(error.retry_after), 1))))
    if error.should_retry is not None:
        visit.headers.append(("x-should-retry", str(error.should_retry).lower()))
    if error.status == 401:
        visit.headers.append(("WWW-Authenticate", "Bearer"))
    if isinstance(error, UpstreamError) and error.body and error.dialect == visit.dialect:
        is_json = is_json_object(error.body.decode(errors="replace"))
        return Response(
            error.body, error.status, content_type=JSON if is_json else "text/plain; charset=utf-8"
        )
    if isinstance(error, TurnsExhausted) and visit.path == ORCHESTRATIONS:
        return json_response({"error": error.message, "last_response": error.last_response}, error.status)
    envelope = CLIENT_DIALECTS[visit.dialect].write_error(error)
    return json_response(
        envelope | {"request_id": visit.call.id} if "request_id" in envelope else envelope, error.status
    )


def _from_http(error: HTTPException, visit: Visit) -> GatewayError:
    if isinstance(error, MethodNotAllowed):
        allowed = ", ".join(sorted(error.valid_methods or ()))
        visit.headers.append(("Allow", allowed))
        return GatewayError(405, f"This route takes only {allowed}.")
    if error.code == 404:
        return GatewayError(404, "There is no such route; GET / lists them.")
    return GatewayError(error.code or 400, error.description or error.name)
