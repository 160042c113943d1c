"""The routes of the Anthropic dialect."""

from flask import Blueprint, Response

from jan_api.web.model_call import answer, count

blueprint = Blueprint("anthropic", __name__)


@blueprint.post("/messages")
def messages() -> Response:
    return answer("messages")


@blueprint.post("/messages/count_tokens")
def count_tokens() -> Response:
    return count()
