"""--host and --port, for `serve` and for the commands that talk to what it started."""

import dataclasses

import click
from msgspec.structs import replace

from jan_api.config.schema import Config
from jan_api.config.source import ConfigSource

host_option = click.option("--host", metavar="HOST", help="Default: the config's, or 127.0.0.1.")
port_option = click.option(
    "--port", type=click.IntRange(1, 65_535), metavar="PORT", help="Default: the config's, or 1337."
)


def at_address(source: ConfigSource, host: str | None, port: int | None) -> ConfigSource:
    def adjust(config: Config) -> Config:
        server = config.server
        server = replace(server, host=(host or server.host).strip("[]"), port=port or server.port)
        return replace(config, server=server)

    return dataclasses.replace(source, adjust=adjust)
