"""Shows a download's progress. `serve` also runs this as a program, to keep huggingface_hub out of workers.

python -m jan_api.cli.download kind NAME     prints the engine that the repo is for
python -m jan_api.cli.download fetch REPO    downloads a safetensors repo
"""

import sys

import click

from jan_api.config.schema import MlxEngine
from jan_api.engines.download import Choice, Download, choose, progress_lines, safetensors_download
from jan_api.engines.hub import HubName, in_units, read_hub_name
from jan_api.engines.memory import total_memory
from jan_api.engines.programs import mlx_program
from jan_api.engines.protocol import EngineFailure
from jan_api.telemetry.text import printable


def choose_for_this_machine(name: HubName) -> Choice:
    return choose(name, prefers_gguf=bool(mlx_program(MlxEngine()).missing))


def warn_first(download: Download) -> None:
    """Neither is an error: a graphics card may have the memory, and MLX can be installed later."""
    if not download.bytes_missing():
        return
    doubts = []
    if download.size > 0.8 * total_memory():
        doubts.append(
            f"It takes {in_units(download.size)} and more for its context, and this machine has "
            f"{in_units(total_memory())} of memory. It will be very slow, or not load at all; "
            "a smaller model or quantisation would suit it better."
        )
    if download.choice.kind == "mlx" and mlx_program(MlxEngine()).missing:
        doubts.append(
            f"{download.choice.repo} has safetensors ({in_units(download.size)}), which need MLX, and that "
            "is not installed. For llama.cpp, pull a repo of GGUF files; its name usually ends in -GGUF."
        )
    if doubts:
        click.echo("\n".join(doubts), err=True)
        if sys.stdin.isatty():
            click.confirm("Download it anyway?", abort=True, err=True)


def run_with_progress(download: Download) -> None:
    """A bar on a terminal, else a line now and then."""
    name = printable(download.choice.id)
    if not (sys.stderr.isatty() and download.bytes_missing()):
        download.run(progress_lines(name))
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    click.echo(f"Downloading {name}", err=True)
    columns = (BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(name, total=download.size, completed=download.size - download.bytes_missing())
        download.run(lambda done, _total: bar.update(task, completed=done))


def _main(job: str, name: str) -> None:
    if job == "kind":
        print(choose_for_this_machine(read_hub_name(name) or HubName(name)).kind)
    else:
        download = safetensors_download(name)
        warn_first(download)
        run_with_progress(download)


if __name__ == "__main__":
    try:
        _main(*sys.argv[1:])
    except EngineFailure as error:
        sys.exit(printable(str(error), 2000))
    except (KeyboardInterrupt, click.Abort):
        sys.exit(1)
