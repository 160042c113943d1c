"""What types cannot say about a config: tidy forms of its values, and rules that span keys."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from jan_api.config.schema import Alias, Config, Engines, Model, Provider
from jan_api.config.tables import join_key, suggest

GROUP_PREFIX = "group/"
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[ -~]*")
_KEY = re.compile(r"[!-~]+")
_KEY_FIX = "a key is one word of plain ASCII; remove it or paste it again"
_WithDefaults = TypeVar("_WithDefaults", Model, Alias)
# No model costs less for a million tokens, and none costs more for one.
_LEAST_PRICE = 0.001
_PER_REQUEST_FIELDS = ("model", "messages", "input", "stream")
# The defaults that the gateway reads itself.
_DEFAULT_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), ((int,), "a whole number")),
    **dict.fromkeys(("temperature", "top_p"), ((int, float), "a number")),
    **dict.fromkeys(("stop", "stop_sequences"), ((str, list), "a list of strings")),
    "reasoning_effort": ((str,), "a string in quotes"),
}


def is_glob(alias: str) -> bool:
    return any(mark in alias for mark in "*?[")


def linked_names(config: Config) -> set[str]:
    """The names that an alias or a group leads to."""
    members = (it for group in config.groups.values() for it in group.members)
    return {*map(config.follow, config.aliases), *members}


def tidy(config: Config, folder: Path) -> Config:
    server = config.server
    server = replace(
        server,
        host=server.host.strip().strip("[]"),
        prefix=f"/{server.prefix.strip().strip('/')}".rstrip("/"),
        api_key=server.api_key and server.api_key.strip(),
    )
    providers = {name: _tidy_provider(provider) for name, provider in config.providers.items()}
    return replace(
        config,
        server=server,
        providers=providers,
        engines=_tidy_engines(config.engines, folder),
        models={name: _tidy_effort(model) for name, model in config.models.items()},
        aliases={
            name: it if isinstance(it, str) else _tidy_effort(it) for name, it in config.aliases.items()
        },
    )


def _tidy_effort(table: _WithDefaults) -> _WithDefaults:
    """Any effort but "none" turns thinking on, and so would "None" or "off"."""
    if not isinstance(effort := table.defaults.get("reasoning_effort"), str):
        return table
    effort = effort.strip().lower()
    return replace(
        table, defaults=table.defaults | {"reasoning_effort": "none" if effort == "off" else effort}
    )


def _tidy_engines(engines: Engines, folder: Path) -> Engines:
    """These values are paths only when they look like one; otherwise they name a command or a Hub repo."""
    llamacpp, mlx = engines.llamacpp, engines.mlx
    if llamacpp and llamacpp.command and "/" in llamacpp.command:
        llamacpp = replace(llamacpp, command=str(folder / os.path.expanduser(llamacpp.command)))
    if mlx:
        mlx = replace(mlx, models=[_folder_or_repo(name, folder) for name in dict.fromkeys(mlx.models)])
    return Engines(llamacpp=llamacpp, mlx=mlx)


def _folder_or_repo(name: str, folder: Path) -> str:
    path = folder / os.path.expanduser(name)
    return str(path) if name.startswith((".", "~", "/")) or path.is_dir() else name


def _tidy_provider(provider: Provider) -> Provider:
    keys = provider.api_keys if provider.api_key is None else [provider.api_key, *provider.api_keys]
    return replace(
        provider,
        base_url=provider.base_url.strip().rstrip("/"),
        api_key=None,
        api_keys=list(dict.fromkeys(key.strip() for key in keys)),
    )


def find_problems(config: Config) -> Iterator[str]:
    server = config.server
    if server.api_key is not None and not _KEY.fullmatch(server.api_key):
        yield f"server.api_key: {_KEY_FIX}"
    if not re.fullmatch(r"(/[\w.~-]+)*", server.prefix, re.ASCII):
        yield 'server.prefix: write a plain path, such as "/v1"'
    if server.redis_url and not server.redis_url.startswith(("redis://", "rediss://", "unix://", "${")):
        yield 'server.redis_url: write a URL such as "redis://127.0.0.1:6379"'
    for name, provider in config.providers.items():
        yield from _provider_problems(name, provider)
    for name in config.models:
        yield from _model_problems(name, config)
    for name, alias in config.aliases.items():
        if isinstance(alias, Alias):
            yield from _default_problems(join_key("aliases", name), alias.defaults)
    for name, tool_server in config.tools.servers.items():
        if bool(tool_server.command) == bool(tool_server.url):
            yield f"{join_key('tools.servers', name)}: give either `command` or `url`"
    if config.tools.web_search is not None and not re.fullmatch(r".+/.+", config.tools.web_search):
        yield 'tools.web_search: write SERVER/TOOL, such as "brave/brave_web_search"'
    yield from _name_problems(config)


def _model_problems(name: str, config: Config) -> Iterator[str]:
    key = join_key("models", name)
    if name.startswith(GROUP_PREFIX) and name.removeprefix(GROUP_PREFIX) in config.groups:
        yield f"{key}: settings belong to the model that answers; give each member a table"
    elif name in config.aliases and not _is_also_an_id(name, config):
        fix = "put the table under the id of the model that answers, or give the alias its own `defaults`"
        yield f"{key}: `{name}` is an alias; {fix}"
    price = config.models[name].price
    if price and 0 < max(price.input, price.output) < _LEAST_PRICE:
        yield f"{key}.price: this looks like the price of one token; write that of a million"
    yield from _default_problems(key, config.models[name].defaults)


def _default_problems(key: str, defaults: dict[str, object]) -> Iterator[str]:
    for field in filter(defaults.__contains__, _PER_REQUEST_FIELDS):
        yield f"{key}.defaults.{field}: each request sets this itself; remove it"
    for field, value in defaults.items():
        types, expected = _DEFAULT_TYPES.get(field, ((), ""))
        if types and type(value) not in types:
            yield f"{key}.defaults.{field}: expected {expected}"
    if msgspec.json.decode(msgspec.json.encode(defaults)) != defaults:
        yield f"{key}.defaults: JSON has no dates, nan or inf; use strings and plain numbers"


def _is_also_an_id(alias: str, config: Config) -> bool:
    """As where `qwen` leads to a group of `laptop/qwen` and `desktop/qwen`."""
    ids = {name.partition("/")[2] for name in linked_names(config) if not name.startswith(GROUP_PREFIX)}
    return alias in ids or _is_listed(alias, config)


def _is_listed(name: str, config: Config) -> bool:
    return any(name in provider.models for provider in config.providers.values())


def _provider_problems(name: str, provider: Provider) -> Iterator[str]:
    key = join_key("providers", name)
    if not name or "/" in name or name == "group":
        yield f"{key}: a provider's name cannot be empty, be `group` or hold a slash; rename it"
    if "${" not in provider.base_url and not _is_base_url(provider.base_url):
        example = "http://127.0.0.1:8080/v1"
        yield f'{key}.base_url: write an http or https URL with no password, such as "{example}"'
    if not all(_KEY.fullmatch(api_key) for api_key in provider.api_keys):
        yield f"{key}.api_keys: {_KEY_FIX}"
    for header, value in provider.headers.items():
        if not (_HEADER_NAME.fullmatch(header) and _HEADER_VALUE.fullmatch(value)):
            yield f"{join_key(f'{key}.headers', header)}: a header is one line of plain ASCII; correct it"


def _is_base_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        is_http = url.scheme in ("http", "https") and url.port != 0
    except ValueError:
        return False
    return is_http and bool(url.hostname) and "@" not in url.netloc and bool(_KEY.fullmatch(text))


def _name_problems(config: Config) -> Iterator[str]:
    """Aliases and groups lead to other names; each must lead somewhere, and never back to itself."""
    links = {f"{GROUP_PREFIX}{name}": group.members for name, group in config.groups.items()}
    groups = list(links)
    links |= {name: [config.follow(name)] for name in config.aliases}
    for name, targets in links.items():
        # An alias of `PROVIDER/ID` to itself means that provider, whatever local model has the id.
        if (
            targets == [name]
            and "/" in name
            and name.partition("/")[0] in config.providers
            and not is_glob(name)
        ):
            continue
        key = join_key("aliases", name)
        if name not in config.aliases:
            key = f"{join_key('groups', name.removeprefix(GROUP_PREFIX))}.members"
        for target in targets:
            if target.startswith(GROUP_PREFIX) and target not in links:
                yield f"{key}: there is no `{target}`; {suggest(target, groups) if groups else 'add it'}"
        reached, frontier = set[str](), set(targets)
        while frontier:
            reached |= frontier
            frontier = {onward for step in frontier for onward in links.get(step, ())} - reached
        if name in reached or (name in config.aliases and _globs_lead_back(name, config)):
            yield f"{key}: `{name}` leads back to itself; point it at a model"


def _globs_lead_back(alias: str, config: Config) -> bool:
    """Follows an alias as a request would, for as long as no step can be a model."""
    path = [alias]
    while True:
        target = config.follow(path[-1])
        if target in config.aliases:
            matches = [target]
        elif _may_be_a_model(target, config):
            return False
        else:
            matches = [it for it in config.aliases if is_glob(it) and fnmatchcase(target, it)]
        if not (onward := [it for it in matches if it not in path]):
            return alias in matches
        path.append(onward[0])


def _may_be_a_model(name: str, config: Config) -> bool:
    """Jan's folder, --model and a local server can supply any name that has no wildcard."""
    has_wildcard = "*" in name or "?" in name
    return not has_wildcard or name.partition("/")[0] in config.providers or _is_listed(name, config)
