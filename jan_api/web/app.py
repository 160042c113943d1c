"""The app factory."""

import atexit
from collections.abc import Callable
from typing import Any

from flask import Flask, Request
from werkzeug.routing import MapAdapter

from jan_api.access.servable import load_servable
from jan_api.config.source import ConfigSource
from jan_api.gateway.last_good import LastGood
from jan_api.gateway.state import Gateway
from jan_api.log import log_to_stderr
from jan_api.web import anthropic, docs, models, openai, operator, probes, responses
from jan_api.web.guards import guard
from jan_api.web.rendering import render_error
from jan_api.web.visit import with_visits

BLUEPRINTS = [module.blueprint for module in (openai, anthropic, responses, models, probes, docs, operator)]


class _App(Flask):
    """Leaves out per-request work for features that we do not use."""

    def create_url_adapter(self, request: Request | None) -> MapAdapter | None:
        """Routes depend on path and method alone, and the Host is our own guard's to check."""
        if request is None or "HTTP_UPGRADE" in request.environ:
            return super().create_url_adapter(request)
        return MapAdapter(self.url_map, "", "/", "", "http", request.path, request.method)

    def ensure_sync(self, func: Callable[..., Any]) -> Callable[..., Any]:
        return func


def create_app(source: ConfigSource, last_good: LastGood | None = None) -> Flask:
    """Starts threads, so under a forking server call it in the worker."""
    log_to_stderr()
    gateway = Gateway(source, last_good or LastGood(load_servable(source)))
    atexit.register(gateway.close)
    app = _App("jan_api.web", static_folder=None)
    app.extensions["jan_api"] = gateway
    # On the app, because a blueprint's guards and handlers miss unknown routes and methods.
    app.before_request(guard)
    app.register_error_handler(Exception, render_error)
    for blueprint in BLUEPRINTS:
        app.register_blueprint(blueprint)
    app.wsgi_app = with_visits(app.wsgi_app, gateway)  # type: ignore[assignment,method-assign]
    return app
