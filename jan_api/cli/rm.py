"""`jan-api rm`."""

import os
from pathlib import Path

import click

from jan_api.cli.options import config_option
from jan_api.config.source import ConfigSource
from jan_api.telemetry.text import printable


@click.command("rm")
@click.argument("name", metavar="MODEL")
@config_option
def command(name: str, source: ConfigSource) -> None:
    """Delete a model that was pulled, or an unfinished pull.

    Only what `jan-api pull` fetched is deleted, never a file that you or another program put there.
    """
    from jan_api.engines.hub import HubName, alone_in, in_units, read_hub_name
    from jan_api.engines.pulled import PulledModels

    pulled = PulledModels(source.load(needs=("server.data_dir",)).server.data_dir)
    records, asked = list(pulled), read_hub_name(name) or HubName(name)
    found = [it for it in records if it.id == name] or [
        it for it in records if asked.matches(it.id, it.location)
    ]
    if len(found) != 1:
        ids = printable(", ".join(record.id for record in found or records) or "none", 2000)
        problem = (
            "names several models" if found else "was not pulled, so it is not ours to delete. Pulled models"
        )
        raise click.ClickException(f"`{name}` {problem}: {ids}.")
    try:
        with alone_in(Path(found[0].folder), _refuse_during_pull):
            freed = pulled.remove(found[0])
    except OSError as error:
        raise click.ClickException(f"{error.filename} could not be deleted: {error.strerror}.") from None
    if kept := [path for path in found[0].files if path not in found[0].fetched and os.path.exists(path)]:
        click.echo(f"{printable(kept[-1], 2000)} was not fetched by this pull, and stays.", err=True)
    click.echo(f"Removed {printable(found[0].id)}, which frees {in_units(freed)}.")


def _refuse_during_pull() -> None:
    raise click.ClickException("A pull from that repo is running. Stop it, or wait for its end.")
