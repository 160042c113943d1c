"""Refuses a config that is well formed, but would expose the gateway or could not keep its limits.

gunicorn's master uses this, so it imports nothing of the app.
"""

from collections.abc import Iterator

from jan_api.access.keys import Keyring
from jan_api.access.trust import ANY_HOST, read_entry
from jan_api.config.address import is_loopback
from jan_api.config.schema import Config
from jan_api.config.source import ConfigSource

_ADD_KEY = "set `server.api_key` or run `jan-api keys add NAME`"


def load_servable(source: ConfigSource) -> Config:
    """The config, if it is also safe to serve."""
    return check_exposure(source, source.load())


def check_exposure(source: ConfigSource, config: Config) -> Config:
    if problems := exposure_problems(config, Keyring(config.server).required):
        raise source.error(*problems)
    return config


def exposure_problems(config: Config, has_key: bool) -> list[str]:
    """One `key: fix` line for each reason not to serve."""
    problems = [] if has_key else list(_keyless_problems(config))
    for entry in config.server.trusted_hosts:
        if not _can_match(entry):
            problems.append(
                f"server.trusted_hosts: {entry!r} would match nothing; list each name or origin by itself, "
                'such as "ai.example.com" or "app://obsidian.md"'
            )
    if config.server.redis_url:
        problems += _redis_problems(config.server.redis_url)
    return problems


def _can_match(entry: str) -> bool:
    # Any site can send the Origin `null`, so it is never trusted.
    if entry.strip() == "null":
        return False
    return entry.strip() == ANY_HOST or read_entry(entry) is not None


def _keyless_problems(config: Config) -> Iterator[str]:
    server = config.server
    if not is_loopback(server.host) and not server.allow_anonymous:
        yield (
            f"server.host: `{server.host}` lets other machines in, and there is no key; {_ADD_KEY} "
            "(or set `server.allow_anonymous = true` to serve anyone)"
        )
    if ANY_HOST in map(str.strip, server.trusted_hosts):
        yield f'server.trusted_hosts: "*" lets every web page in, and there is no key; {_ADD_KEY}'
    if config.tools.servers or config.tools.mcp_config:
        key = "tools.servers" if config.tools.servers else "tools.mcp_config"
        yield f"{key}: MCP tools run only for a caller with a key, and there is none; {_ADD_KEY}"


def _redis_problems(url: str) -> Iterator[str]:
    try:
        from redis import ConnectionPool

        ConnectionPool.from_url(url).make_connection()  # Checks the options, without connecting.
    except ImportError:
        yield (
            "server.redis_url: needs the `redis` extra; install jan-api with it, "
            "as in `uv tool install '.[redis]'` in its source folder"
        )
    except (ValueError, TypeError):
        # The library's own words can quote the password.
        yield "server.redis_url: its port or an option is not valid; percent-encode any password in it"
