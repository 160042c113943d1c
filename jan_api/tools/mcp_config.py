"""Reads an `mcpServers` file, as Jan, Claude Desktop, Cursor and their like write it."""

import json
import os
import re
import shlex
from pathlib import Path

import msgspec

from jan_api.config.schema import ToolServer
from jan_api.conversation import Json
from jan_api.tools.json_file import UnreadableFile, read_json_object

# Cursor writes ${env:NAME}; Claude Code writes ${NAME} or ${NAME:-default}.
_VARIABLE = re.compile(r"\$\{(env:|input:)?([A-Za-z_][\w-]*)(?::-([^}]*))?\}")
_FIELDS = ("command", "args", "env", "cwd", "url", "headers", "timeout")
# Each with the value that leaves a server on.
_SWITCHES = (("active", True), ("isactive", True), ("enabled", True), ("disabled", False))
_TOOL_FILTERS = ("disabledTools", "excludeTools", "includeTools")
_HTTP_SPELLINGS = ("streamablehttp", "httpstream")


class _BadEntry(Exception):
    pass


def read_mcp_config(path: Path) -> tuple[dict[str, ToolServer], dict[str, str]]:
    """The active servers, and for each entry that cannot be used, why. Raises `UnreadableFile`."""
    saved = _plain_keys(read_json_object(path))
    entries = saved.get("mcpservers", saved.get("servers"))
    if entries is None:
        # Unlike a broken file this is a whole one, so the servers that it used to name must stop.
        return {}, {path.name: f'{path} names no servers; they belong in an "mcpServers" object'}
    if not isinstance(entries, dict):
        raise UnreadableFile('needs an "mcpServers" object that maps names to servers')
    servers, problems = {}, {}
    for name, entry in entries.items():
        try:
            if not isinstance(entry, dict):
                raise _BadEntry('write an object with "command" or "url"')
            if _is_active(entry := _plain_keys(entry)):
                servers[name] = _read_entry(entry, path.parent)
        except _BadEntry as problem:
            problems[name] = f"its entry in {path.name} cannot be used: {problem}"
    return servers, problems


def _plain(word: str) -> str:
    return re.sub(r"[-_\s]", "", word).lower()


def _plain_keys(saved: Json) -> Json:
    """Jan fills the fields that an entry does not use with empty values."""
    trimmed = {
        _plain(key): value.strip() if isinstance(value, str) else value for key, value in saved.items()
    }
    return {key: value for key, value in trimmed.items() if value not in (None, "")}


def _is_active(entry: Json) -> bool:
    try:
        return all(msgspec.convert(entry.get(key, on), bool, strict=False) == on for key, on in _SWITCHES)
    except msgspec.ValidationError:
        raise _BadEntry('"active", "enabled" and "disabled" take true or false') from None


def _read_entry(entry: Json, folder: Path) -> ToolServer:
    if "envfile" in entry:
        raise _BadEntry('"envFile" is not read; put the variables in "env"')
    for name in _TOOL_FILTERS:
        if entry.get(_plain(name)):
            raise _BadEntry(f'"{name}" is not read; remove it, and use tools.allow or tools.deny')
    if "serverurl" in entry:
        entry.setdefault("url", entry["serverurl"])
    if isinstance(entry.get("command"), str) and not entry.get("args"):
        entry["command"], *entry["args"] = _split_command(entry["command"])
    own_env = entry["env"] if isinstance(entry.get("env"), dict) else {}
    fields = {
        # mcp-remote fills its own variables into its arguments, which keeps them out of `ps`.
        name: _expand(entry[name], folder, own_env if name == "args" else {})
        for name in _FIELDS
        if entry.get(name)
    }
    if transport := _plain(str(entry.get("type") or entry.get("transport") or "")):
        if transport not in ("stdio", "http", "sse", *_HTTP_SPELLINGS):
            raise _BadEntry('"type" must be "stdio", "http" or "sse"')
        fields["type"] = "http" if transport in _HTTP_SPELLINGS else transport
        # Jan keeps what was typed for the other transport.
        fields.pop("url" if transport == "stdio" else "command", None)
    if ("command" in fields) == ("url" in fields):
        raise _BadEntry('give either "command" (for stdio) or "url" (for http and sse)')
    try:
        return msgspec.convert(
            fields, ToolServer, strict=False, dec_hook=lambda _, cwd: folder / os.path.expanduser(cwd)
        )
    except msgspec.ValidationError as error:
        raise _BadEntry(str(error).replace("$.", "")) from None


def _split_command(line: str) -> list[str]:
    """Cursor takes a whole command line in `command`. A program's own path may have spaces too."""
    if os.path.isfile(os.path.expanduser(line)):
        return [line]
    try:
        return shlex.split(line)
    except ValueError:
        raise _BadEntry('"command" has a quote that is never closed') from None


def _expand(value: object, folder: Path, keep: Json) -> object:
    if isinstance(value, list):
        return [_expand_text(item, folder, keep) for item in value]
    if isinstance(value, dict):
        return {key: _expand_text(item, folder, keep) for key, item in value.items() if item is not None}
    return _expand_text(value, folder, keep)


def _expand_text(value: object, folder: Path, keep: Json) -> object:
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    workspace = folder.parent if folder.name in (".cursor", ".vscode") else folder
    places = {"userHome": os.path.expanduser("~"), "workspaceFolder": str(workspace)}

    def lookup(match: re.Match[str]) -> str:
        scope, name, default = match.groups()
        if scope == "input:":
            raise _BadEntry(f"nobody can be asked for {match[0]}; use ${{env:NAME}}")
        if name in keep and not scope:
            return match[0]
        found: str | None = places.get(name) or os.environ.get(name) or default
        if found is None:
            raise _BadEntry(f"the variable {name} is unset or empty; export it")
        return found

    return _VARIABLE.sub(lookup, value)
