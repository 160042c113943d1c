"""`jan-api init`."""

import os
import shlex

import click

from jan_api.cli.options import config_option
from jan_api.config.source import ConfigSource


@click.command("init")
@config_option
def command(source: ConfigSource) -> None:
    """Write a config for this machine, with a new key. An existing file is never overwritten."""
    from jan_api.cli.config_draft import draft_config

    path = source.path
    if os.path.lexists(path):
        raise click.ClickException(f"{path} already exists. Edit it, or name another file with --config.")
    draft = draft_config()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(
            path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)
        ) as file:
            file.write(draft.text)
    except OSError as error:
        raise click.ClickException(f"{path} cannot be written: {error.strerror}.") from None

    click.echo(f"Wrote {path}")
    for finding in draft.findings or ["no model yet: add a provider or an engine, as its comments show"]:
        click.echo(f"  {finding}")
    option = f" --config {shlex.quote(str(path))}" if source.required else ""
    click.echo("Clients now need the key that stands in it as `api_key`. To use it in this shell:")
    click.echo(f"  export JAN_API_KEY=$(grep '^api_key = \"jan-' {shlex.quote(str(path))} | cut -d'\"' -f2)")
    click.echo(f"Next: `jan-api check{option}`, then `jan-api serve{option}`.")
