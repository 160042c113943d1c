"""`jan-api serve`."""

import dataclasses

import click
from msgspec.structs import replace

from jan_api.cli.options import config_option
from jan_api.config.schema import Config
from jan_api.config.source import ConfigSource


@click.command("serve")
@config_option
@click.option("--host", metavar="HOST", help="The address to listen on. Default: the config's, or 127.0.0.1.")
@click.option(
    "--port", type=click.IntRange(1, 65_535), metavar="PORT", help="Default: the config's, or 1337."
)
@click.option("--workers", type=click.IntRange(1), default=1, metavar="N", help="Processes. Default: 1.")
def command(source: ConfigSource, host: str | None, port: int | None, workers: int) -> None:
    """Run the gateway."""
    from jan_api.server.run import serve

    def adjust(config: Config) -> Config:
        server = config.server
        server = replace(server, host=(host or server.host).strip("[]"), port=port or server.port)
        return replace(config, server=server)

    serve(dataclasses.replace(source, adjust=adjust), workers)
