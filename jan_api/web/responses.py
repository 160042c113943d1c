"""The route of the Responses dialect."""

from flask import Blueprint, Response

from jan_api.errors import GatewayError
from jan_api.web.model_call import answer

blueprint = Blueprint("responses", __name__)


@blueprint.post("/responses")
def responses() -> Response:
    return answer("responses")


@blueprint.route("/responses", websocket=True)
def refuse_websocket() -> Response:
    """On this status Codex falls back to HTTP at once; on any other it first retries for seconds."""
    raise GatewayError(426, "WebSocket is not supported; POST to this route instead.")
