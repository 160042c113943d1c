"""`jan-api serve`."""

from pathlib import Path

import click

from jan_api.cli.options import gateway_options
from jan_api.config.source import ConfigSource


@click.command("serve")
@gateway_options
@click.option("--workers", type=click.IntRange(1), default=1, metavar="N", help="Processes. Default: 1.")
@click.option(
    "--model",
    "models",
    multiple=True,
    metavar="MODEL",
    help="REPO[:QUANT] on Hugging Face, a GGUF file or folder, or a safetensors folder. Repeat it for more.",
)
# From scripts/run, which owns its environment and so lets us install into it.
@click.option("--checkout", type=Path, hidden=True)
def command(source: ConfigSource, workers: int, models: tuple[str, ...], checkout: Path | None) -> None:
    """Run the gateway.

    With no config it serves the models that are on this machine already, and those of any llama-server,
    Ollama, LM Studio, vLLM or SGLang that runs here.
    """
    from jan_api.cli.first_run import with_local_models
    from jan_api.server.entry import serve

    serve(with_local_models(source, models, checkout), workers)
