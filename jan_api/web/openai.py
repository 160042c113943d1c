"""The routes of the OpenAI dialect."""

from flask import Blueprint, Response

from jan_api.web.model_call import answer

blueprint = Blueprint("openai", __name__)


@blueprint.post("/chat/completions")
@blueprint.post("/completions")
@blueprint.post("/embeddings")
@blueprint.post("/rerank")
@blueprint.post("/orchestrations")
def call_model() -> Response:
    return answer("chat")
