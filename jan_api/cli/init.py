"""`jan-api init`: what this machine has is written out as a config, and the rest is shown in comments."""

import os
import shlex
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import click
import msgspec

from jan_api.access.key_file import new_key
from jan_api.cli.discovery import find_running_servers
from jan_api.cli.first_run import STARTER_MODEL, has_starter, has_usable_model, holds_gguf_models
from jan_api.cli.options import config_option
from jan_api.cli.tables import count
from jan_api.config.schema import Config, Server
from jan_api.config.source import ConfigSource
from jan_api.engines.inventory import find_jan_folder, take_inventory

# Each one's key is looked for in NAME_API_KEY.
_HOSTED = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com/v1",
    "gemini": "https://generativelanguage.googleapis.com/v1beta/openai",
    "deepseek": "https://api.deepseek.com/v1",
    "mistral": "https://api.mistral.ai/v1",
    "openrouter": "https://openrouter.ai/api/v1",
    "groq": "https://api.groq.com/openai/v1",
    "xai": "https://api.x.ai/v1",
}
_HEADING = """\
# jan-api's config. A running gateway applies changes when you save.
# ${NAME} in a string is read from the environment."""
_EXAMPLES = """\
# Served as group/coder: when one member fails, the next one answers.
# [groups.coder]
# members = ["qwen3-coder", "openrouter/qwen/qwen3-coder"]

# Other names for a model or a group. Globs work.
# [aliases]
# "claude-*" = "group/coder"

# An MCP server, whose tools the gateway runs for /orchestrations.
# [tools.servers.files]
# command = "npx"
# args = ["-y", "@modelcontextprotocol/server-filesystem", "/srv/docs"]"""


@dataclass
class _Draft:
    """The text of a first config, section by section."""

    sections: list[str] = field(default_factory=list)
    # One line for each source of models that went in.
    findings: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "\n\n".join(self.sections) + "\n"


@click.command("init")
@config_option
def command(source: ConfigSource) -> None:
    """Write a config for this machine, with a new key. An existing file is never overwritten."""
    path = source.path
    if os.path.lexists(path):
        raise click.ClickException(f"{path} already exists. Edit it, or name another file with --config.")
    draft = _draft_config()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(path, "x", encoding="utf-8", opener=partial(os.open, mode=0o600)) as file:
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


def _draft_config() -> _Draft:
    draft = _Draft([_HEADING])
    _add_server(draft)
    from_jan = len(draft.findings)
    _add_running_servers(draft)
    _add_hosted_providers(draft)
    _add_models_folder(draft)
    _add_mlx(draft, has_others=len(draft.findings) > from_jan or has_usable_model(Config()))
    draft.sections.append(_EXAMPLES)
    return draft


def _add_server(draft: _Draft) -> None:
    server = Server()
    lines = [
        "[server]",
        f'host = "{server.host}"  # "0.0.0.0" serves other machines too',
        f"port = {server.port}",
        f'api_key = "{new_key()}"  # the operator\'s key: may do everything',
        f"data_dir = {_quoted(server.data_dir.absolute())}  # client keys, the usage log and other records",
    ]
    if jan_folder := find_jan_folder(None):
        lines.append(f"jan_data_dir = {_quoted(jan_folder)}  # only ever read")
        models = count(len(take_inventory(Config()).models), "model")
        draft.findings.append(f"{models} from Jan, in {jan_folder}")
    draft.sections.append("\n".join(lines))


def _add_running_servers(draft: _Draft) -> None:
    for name, provider in find_running_servers().items():
        draft.sections.append(
            f'[providers.{name}]\nbase_url = "{provider.base_url}"\nkind = "{provider.kind}"'
        )
        draft.findings.append(f"{name}, running at {provider.base_url}")


def _add_hosted_providers(draft: _Draft) -> None:
    tables = {
        name: f'[providers.{name}]\nbase_url = "{url}"\napi_key = "${{{name.upper()}_API_KEY}}"'
        for name, url in _HOSTED.items()
    }
    found = [name for name in _HOSTED if _has_own_key(name.upper())]
    for name in found:
        draft.sections.append(
            f"# Its models are served as {name}/ID, and billed to this key.\n{tables[name]}"
        )
        draft.findings.append(f"{name}, with the key in ${name.upper()}_API_KEY")
    if not (_add_azure(draft) or found):
        draft.sections.append(_commented(f"Any OpenAI or Anthropic API.\n{tables['openrouter']}"))


def _add_azure(draft: _Draft) -> bool:
    """From the variables that Azure's own SDKs read."""
    if not all(os.environ.get(f"AZURE_OPENAI_{name}", "").strip() for name in ("API_KEY", "ENDPOINT")):
        return False
    draft.sections.append(
        "# A deployment is served as azure/NAME, and billed to this key. Azure does not list them.\n"
        '[providers.azure]\nbase_url = "${AZURE_OPENAI_ENDPOINT}"\nkind = "azure"\n'
        'api_key = "${AZURE_OPENAI_API_KEY}"'
    )
    draft.findings.append("azure, with the key in $AZURE_OPENAI_API_KEY")
    return True


def _has_own_key(prefix: str) -> bool:
    """Beside a URL of the user's, the key belongs to that server and must not go to the vendor."""
    redirected = any(os.environ.get(f"{prefix}_{ending}") for ending in ("BASE_URL", "API_BASE"))
    return bool(os.environ.get(f"{prefix}_API_KEY", "").strip()) and not redirected


def _add_models_folder(draft: _Draft) -> None:
    folder = Path.home() / "models"
    note = "GGUF files, served by a llama-server that the gateway starts and stops."
    table = f"[engines.llamacpp]\nmodels_dir = {_quoted(folder)}"
    if holds_gguf_models(folder):
        draft.sections.append(f"# {note}\n{table}")
        draft.findings.append(f"the GGUF files in {folder}")
    else:
        draft.sections.append(_commented(f"{note}\n{table}"))


def _add_mlx(draft: _Draft, *, has_others: bool) -> None:
    """A gateway that has only the starter model must not lose it when its first config appears."""
    note = "One mlx_lm.server for each model, started on first use. Needs the `mlx` extra."
    if has_starter() and not has_others:
        draft.sections.append(f'# {note}\n[engines.mlx]\nmodels = ["{STARTER_MODEL}"]')
        draft.findings.append(f"{STARTER_MODEL}, which is already downloaded")
    else:
        draft.sections.append(_commented(f'{note}\n[engines.mlx]\nmodels = ["mlx-community/Qwen3-4B-4bit"]'))


def _commented(text: str) -> str:
    return "\n".join(f"# {line}" for line in text.splitlines())


def _quoted(path: Path) -> str:
    """A JSON string is also a TOML string."""
    return msgspec.json.encode(str(path)).decode()
