"""Loads a config for serving. gunicorn's master uses this, so it imports nothing of the app."""

from jan_api.access.exposure import exposure_problems
from jan_api.access.keys import Keyring
from jan_api.config.schema import Config
from jan_api.config.source import ConfigSource


def load_servable(source: ConfigSource) -> Config:
    """The config, if it is also safe to serve."""
    return check_exposure(source, source.load())


def check_exposure(source: ConfigSource, config: Config) -> Config:
    if problems := exposure_problems(config, Keyring(config.server).required):
        raise source.error(*problems)
    return config
