"""The settings of `jan-api serve`. Lines added below, and gunicorn's own options, override them."""

from jan_api.server.entry import settings_from_environment

globals().update(settings_from_environment())
