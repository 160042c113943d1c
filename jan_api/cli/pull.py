"""`jan-api pull`."""

import shlex

import click

from jan_api.cli.options import config_option
from jan_api.config.source import ConfigSource
from jan_api.telemetry.text import printable


@click.command("pull")
@click.argument("name", metavar="REPO[:QUANT]")
@config_option
def command(name: str, source: ConfigSource) -> None:
    """Fetch a model from Hugging Face, such as unsloth/Qwen3-4B-GGUF:Q4_K_M.

    REPO may also be the address of a repo or of one of its files. Without QUANT, about four bits are chosen.
    """
    from jan_api.cli.download import choose_for_this_machine, run_with_progress, warn_first
    from jan_api.engines.download import Download
    from jan_api.engines.hub import in_units, read_hub_name
    from jan_api.engines.inventory import take_inventory
    from jan_api.engines.protocol import EngineFailure
    from jan_api.engines.pulled import PulledModels

    if not (hub_name := read_hub_name(name)):
        raise click.UsageError(
            f"Models come from Hugging Face, and `{printable(name)}` is not how it names one; "
            "write OWNER/NAME or OWNER/NAME:QUANT, or paste the address of a repo or of a file."
        )
    config = source.load(needs=("server.data_dir",))
    try:
        download = Download(choose_for_this_machine(hub_name), PulledModels(config.server.data_dir))
        download.check_disk()
        warn_first(download)
        run_with_progress(download)
    except EngineFailure as error:
        raise click.ClickException(f"{printable(str(error), 2000)}.") from None
    except KeyboardInterrupt:
        raise click.ClickException("Stopped. Run the same command to go on from here.") from None
    model_id = printable(download.choice.id)
    click.echo(f"{model_id} is here ({in_units(download.size)}).")
    inventory = take_inventory(config)
    program, model = inventory.programs.get(download.choice.kind), inventory.models.get(download.choice.id)
    if program and program.missing:
        click.echo(f"It cannot run yet: {program.missing}.", err=True)
    elif not (model and model.embedding):
        click.echo(
            f"With the gateway running, try: jan-api launch claude --model {shlex.quote(model_id)}", err=True
        )
