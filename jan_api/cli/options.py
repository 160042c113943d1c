"""Options that every command shares."""

import click

from jan_api.config.source import ConfigSource

config_option = click.option(
    "--config",
    "source",
    metavar="FILE",
    callback=lambda _context, _option, path: ConfigSource.find(path),
    help="The config file. Default: $JAN_API_CONFIG, else config.toml in your jan-api config folder.",
)
