"""The app factory."""

import atexit
import logging
import time

from flask import Flask

from jan_api.config.schema import Config
from jan_api.config.source import ConfigSource
from jan_api.gateway.state import Gateway
from jan_api.web import anthropic, docs, models, openai, operator, probes, responses
from jan_api.web.guards import guard
from jan_api.web.rendering import render_error
from jan_api.web.visit import with_visits


def create_app(source: ConfigSource, last_good: Config | None = None) -> Flask:
    """Starts threads, so under a forking server call it in the worker."""
    _log_to_stderr()
    gateway = Gateway(source, last_good)
    atexit.register(gateway.close)
    app = Flask("jan_api.web", static_folder=None)
    app.extensions["jan_api"] = gateway
    # On the app, because a blueprint's guards and handlers miss unknown routes and methods.
    app.before_request(guard)
    app.register_error_handler(Exception, render_error)
    for module in (openai, anthropic, responses, models, probes, docs, operator):
        app.register_blueprint(module.blueprint)
    app.wsgi_app = with_visits(app.wsgi_app, gateway)  # type: ignore[assignment,method-assign]
    return app


def _log_to_stderr() -> None:
    log = logging.getLogger("jan_api")
    if not log.handlers:
        formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
        formatter.converter = time.gmtime
        handler = logging.StreamHandler()
        handler.setFormatter(formatter)
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
