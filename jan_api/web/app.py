"""The app factory."""

import atexit

from flask import Flask

from jan_api.access.exposure import load_servable
from jan_api.config.source import ConfigSource
from jan_api.log import log_to_stderr
from jan_api.runtime.reloading import LastGood
from jan_api.runtime.report import answer_other_workers
from jan_api.runtime.state import Runtime
from jan_api.runtime.trace import trace_lookups
from jan_api.web import docs, mcp, model_routes, models, ollama, operator, responses, search
from jan_api.web.context import with_contexts
from jan_api.web.guards import guard
from jan_api.web.lean_flask import LeanFlask
from jan_api.web.rendering import render_error

BLUEPRINTS = [
    *model_routes.blueprints.values(),
    responses.blueprint,
    ollama.blueprint,
    mcp.blueprint,
    search.blueprint,
    models.blueprint,
    docs.blueprint,
    operator.blueprint,
]


def create_app(source: ConfigSource, last_good: LastGood | None = None) -> Flask:
    """Starts threads, so under a forking server call it in the worker."""
    log_to_stderr()
    runtime = Runtime(source, last_good or LastGood(load_servable(source)))
    runtime.rpc.offer(*trace_lookups(runtime), runtime.toolbox.approvals.used_approvals)
    answer_other_workers(runtime)
    atexit.register(runtime.close)
    app = LeanFlask("jan_api.web")
    app.extensions["jan_api"] = runtime
    # On the app, because a blueprint's guards and handlers miss unknown routes and methods.
    app.before_request(guard)
    app.register_error_handler(Exception, render_error)
    for blueprint in BLUEPRINTS:
        app.register_blueprint(blueprint)
    app.wsgi_app = with_contexts(app.wsgi_app, runtime)  # type: ignore[assignment,method-assign]
    return app
