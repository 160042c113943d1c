"""`jan-api launch`: starts an agent with a key for models alone, and with none of the operator's secrets."""

import contextlib
import os
import re
import shlex
import shutil
import signal
from typing import Any
from urllib.parse import quote, urlsplit

import click

from jan_api.access.keys import ANONYMOUS, agent_key
from jan_api.cli.agents import AGENTS, KEY_VARIABLE, Connection
from jan_api.cli.options import gateway_options
from jan_api.cli.running import RunningGateway
from jan_api.config.schema import Config
from jan_api.config.source import ConfigSource

# Shorter secrets, such as "none" for a local server, occur in other values by chance.
_DISTINCTIVE_LENGTH = 12
_SECRET_NAME = re.compile(r"key|token|secret|passw|credential", re.IGNORECASE)
# Agents insist on a key even where the gateway needs none.
_PLACEHOLDER = "no-key-needed"
_FIX = f"Make a key with `jan-api keys add NAME`, and export it as {KEY_VARIABLE}."


@click.command("launch")
@click.argument("name", type=click.Choice(list(AGENTS), case_sensitive=False))
@click.argument("args", nargs=-1, metavar="[-- ARGS]")
@click.option("--model", metavar="MODEL", help="Default: the first local chat model in `jan-api models`.")
@click.option("--opus", metavar="MODEL", help="Claude Code's strongest tier. Default: --model.")
@click.option("--sonnet", metavar="MODEL", help="Claude Code's middle tier. Default: --model.")
@click.option("--haiku", metavar="MODEL", help="Claude Code's tier for small jobs. Default: --model.")
@click.option("--print", "show", is_flag=True, help="Print the settings as shell commands instead.")
@gateway_options
def command(
    name: str, args: tuple[str, ...], model: str | None, show: bool, source: ConfigSource, **tiers: str | None
) -> None:
    """Start Claude Code, Codex, opencode or pi against the gateway. ARGS go to the agent.

    The agent gets a key for models alone: one derived from the operator's, or the client key in
    $JAN_API_CLIENT_KEY.
    """
    agent = AGENTS[name]
    if name != "claude" and any(tiers.values()):
        raise click.UsageError(f"--opus, --sonnet and --haiku are for claude; give {name} a --model.")
    if not show and not shutil.which(name):
        raise click.ClickException(f"`{name}` is not on PATH. Install it: npm install -g {agent.package}")
    gateway = RunningGateway(source)
    key = _choose_key(gateway)
    settings = agent.configure(_connect(gateway, key, model, tiers))
    defaults = {it: value for it, value in settings.defaults.items() if it not in os.environ}
    env = defaults | settings.env | _bypass_proxy(gateway.url) | {agent.key_variable: key}
    unwanted = _secret_variables(gateway.config) | set(agent.conflicts)
    hidden = {it for it in unwanted if it in os.environ and it not in env}
    line = [name, *settings.args, *args]
    if show:
        _print(line, env, hidden, by_name=agent.key_variable if _supplied_key() else None)
    else:
        _become(line, env, hidden)


def _connect(
    gateway: RunningGateway, key: str, model: str | None, tiers: dict[str, str | None]
) -> Connection:
    model = model or tiers["opus"] or tiers["sonnet"] or _first_model(gateway, key)
    for other in filter(None, tiers.values()):
        _describe(gateway, key, other)
    entry = _describe(gateway, key, model)
    if entry["owned_by"] == "llama.cpp":
        # llama.cpp settles the window as it loads a model. A count makes it load, and generates nothing.
        with contextlib.suppress(click.ClickException):
            body = {"model": model, "messages": [{"role": "user", "content": "Hi"}]}
            gateway.ask("POST", "/messages/count_tokens", key=key, body=body)
        entry = _describe(gateway, key, model)
    # A prompt that is too long for one member of a group goes on to the next.
    window = entry.get("largest_context_window") or entry["context_window"]
    if not window:
        click.echo(
            f"The context window of {model} is unknown, so the agent will guess when to compact. "
            'Set `context_window` under [models."ID"], for the model that answers and not an alias or group.',
            err=True,
        )
    chosen = {tier: tiers[tier] or model for tier in ("opus", "sonnet", "haiku")}
    prefix = gateway.config.server.prefix
    searches_in = tuple(entry.get("web_search", ()))
    return Connection(gateway.url, prefix, model, chosen, window, entry["max_output_tokens"], searches_in)


def _first_model(gateway: RunningGateway, key: str) -> str:
    entries = gateway.ask("GET", "/models", key=key)["data"]
    entries = [entry for entry in entries if not (entry["embedding"] or entry["empty"])]
    # A model that only happens to lie in another program's folder is the last choice.
    entries.sort(key=lambda entry: bool(entry.get("discovered")))
    if not entries:
        raise click.ClickException("The gateway lists no chat model. Run `jan-api check` to see why.")
    # A local server that is down must not send a whole project to a hosted model that nobody chose.
    config = gateway.config
    has_one_source = len(config.providers) == 1 and not (config.engines.llamacpp or config.engines.mlx)
    models: list[str] = [entry["id"] for entry in entries if has_one_source or not entry.get("hosted")]
    if not models:
        raise click.ClickException(
            f"The gateway lists no local chat model. To use a hosted one, name it: --model {entries[0]['id']}"
        )
    if len(models) > 1:
        click.echo(f"Using {models[0]}. Choose another of `jan-api models` with --model.", err=True)
    return models[0]


def _describe(gateway: RunningGateway, key: str, model: str) -> Any:
    entry = gateway.ask("GET", f"/models/{quote(model, safe='', errors='replace')}", key=key)
    if entry["empty"]:
        raise click.ClickException(f"No member of `{model}` names a model. Run `jan-api check` to see why.")
    return entry


def _bypass_proxy(url: str) -> dict[str, str]:
    """The agents honour proxy variables even for loopback, which would show a proxy the key and prompts."""
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in os.environ):
        return {}
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if hosts != "*":
        hosts = ",".join(filter(None, (hosts, urlsplit(url).hostname)))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


def _print(line: list[str], env: dict[str, str], hidden: set[str], by_name: str | None) -> None:
    """`by_name` is the variable for a client key, which stays off the screen."""
    if hidden:
        click.echo(shlex.join(["unset", *sorted(hidden)]))
    for name, value in env.items():
        shown = f'"${KEY_VARIABLE}"' if name == by_name else shlex.quote(value)
        click.echo(f"export {name}={shown}")
    click.echo(shlex.join(line))


def _become(line: list[str], env: dict[str, str], hidden: set[str]) -> None:
    """The agent replaces this process, so it has the terminal, the signals and the exit code to itself."""
    inherited = {name: value for name, value in os.environ.items() if name not in hidden}
    # Python ignores this signal, and the agent would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(line[0], line, inherited | env)
    except OSError as error:
        raise click.ClickException(f"`{line[0]}` could not be started: {error.strerror}.") from None


def _supplied_key() -> str:
    return os.environ.get(KEY_VARIABLE, "").strip()


def _choose_key(gateway: RunningGateway) -> str:
    if key := _supplied_key():
        _check_rights(gateway, key)
        return key
    if operator_key := gateway.config.server.api_key:
        return agent_key(operator_key)
    try:
        gateway.ask("GET", "/key", key=_PLACEHOLDER)
    except click.ClickException as error:
        if "API key" in error.message:
            raise click.ClickException(f"The gateway at {gateway.url} needs a key. {_FIX}") from None
        raise
    return _PLACEHOLDER


def _check_rights(gateway: RunningGateway, key: str) -> None:
    if not (key.isascii() and key.isprintable()):
        raise click.ClickException(f"{KEY_VARIABLE} holds characters that no key has. {_FIX}")
    caller = gateway.ask("GET", "/key", key=key)
    # Everyone is an admin of a gateway without keys, which has no tools to approve.
    may_approve = caller["admin"] and caller["name"] != ANONYMOUS.name
    if caller["tools"] or may_approve:
        raise click.ClickException(
            f"The key `{caller['name']}` may run or approve server-side tools, so no agent gets it. {_FIX}"
        )


def _secret_variables(config: Config) -> set[str]:
    """The names of the variables that hold the operator's key, or credentials that the config uses."""
    keys = [config.server.api_key, os.environ.get("JAN_API_KEY"), config.server.redis_url]
    composites = [config.server.redis_url or ""]
    for provider in config.providers.values():
        keys += provider.api_keys
        composites += provider.headers.values()
    # With these the agent could do what a tool does, and no operator would be asked.
    for server in config.tools.servers.values():
        composites += server.headers.values()
        keys += [
            value
            for name, value in server.env.items()
            if len(value) >= _DISTINCTIVE_LENGTH and _SECRET_NAME.search(name)
        ]

    def is_secret(value: str) -> bool:
        if len(value) < _DISTINCTIVE_LENGTH:
            return value in keys
        in_value = (key in value for key in keys if key and len(key) >= _DISTINCTIVE_LENGTH)
        return any(in_value) or any(value in composite for composite in composites)

    return {name for name, value in os.environ.items() if name == "JAN_API_KEY" or is_secret(value.strip())}
