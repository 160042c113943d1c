"""The ways in for a server that someone else starts: wsgi.py and conf/gunicorn.conf.py."""

import os
import sys
from functools import cache
from typing import Any
from wsgiref.types import WSGIApplication

from jan_api.config.schema import Config
from jan_api.config.source import ConfigSource
from jan_api.errors import ConfigError
from jan_api.gateway.state import load_servable
from jan_api.server.settings import gunicorn_settings
from jan_api.web.app import create_app

# On this exit status of a worker's, gunicorn stops instead of starting another.
_APP_LOAD_ERROR = 4


@cache
def _first_config() -> Config:
    """Loaded in the master, so that a worker that is replaced while the file is broken still has one."""
    return load_servable(ConfigSource.find())


def settings_from_environment() -> dict[str, Any]:
    try:
        return gunicorn_settings(_first_config())
    except ConfigError as error:
        print(error, file=sys.stderr)
        sys.exit(2)


def app_from_environment() -> WSGIApplication:
    try:
        return create_app(ConfigSource.find(), _first_config())
    except ConfigError as error:
        print(error, file=sys.stderr)
        sys.exit(_APP_LOAD_ERROR if "gunicorn" in os.environ.get("SERVER_SOFTWARE", "") else 2)
