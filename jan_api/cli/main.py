"""The `jan-api` command. A subcommand's module is imported only when it runs, which keeps --help quick."""

import importlib
from typing import Any

import click

from jan_api import __version__
from jan_api.errors import ConfigError

# Each is the `command` of the module with the same name.
_COMMANDS = {
    "serve": "Run the gateway.",
    "init": "Write a config for this machine.",
    "check": "Test the config and everything that it names.",
    "status": "Show how the running gateway is doing.",
    "models": "List the models of the running gateway.",
    "pull": "Fetch a model from Hugging Face.",
    "rm": "Delete a model that was pulled.",
    "unload": "Free the memory of a loaded model.",
    "launch": "Start Claude Code, Codex, opencode or pi against the gateway.",
    "service": "Run the gateway at login.",
    "keys": "Add, list, edit, rotate and revoke client keys.",
    "approvals": "List or settle tool calls that wait for approval.",
    "usage": "Report requests, tokens and cost.",
    "trace": "Show what happened to one call.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"jan_api.cli.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ConfigError as error:
            click.echo(str(error), err=True)
            ctx.exit(2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="jan-api")
def main() -> None:
    """One gateway that lets every AI client use every model on a laptop or a LAN."""
