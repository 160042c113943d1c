"""POST /alpha/search: web search without a model, as Codex asks for it."""

from flask import Blueprint, Response

from jan_api.dialects.responses.standalone_search import read_commands, write_output
from jan_api.events import run_to_end
from jan_api.gateway.hosted import search_origin_for
from jan_api.gateway.orchestration import runner_for
from jan_api.tools.hosted import run_searches
from jan_api.web.body import read_json
from jan_api.web.context import current_context
from jan_api.web.model_routes import admit
from jan_api.web.rendering import json_response

blueprint = Blueprint("search", __name__)


@blueprint.post("/alpha/search")
def search() -> Response:
    context = current_context()
    commands = read_commands(read_json(context))
    permit = admit(context)
    origin = search_origin_for(context.runtime, permit.caller)
    context.call.is_model_call = True
    context.resources.callback(permit.close)
    permit.admit_without_model()
    runner = runner_for(context.runtime, context.call, permit, searches=True)
    results = run_to_end(run_searches(runner, origin, commands.searches))
    context.release()
    return json_response(write_output(commands, results))
