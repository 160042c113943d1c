"""Codex's standalone search, which it asks for apart from any model call under OpenAI's newer names."""

from typing import NamedTuple

from msgspec.structs import replace

from jan_api.conversation import Json, WebSearch
from jan_api.dialects.responses.hosted import read_domains
from jan_api.errors import FieldError
from jan_api.wire import Fields, read_values, take, take_each, take_object, take_strings

_MOST_QUERIES = 8
_SERVED = ("search_query", "response_length")


class Commands(NamedTuple):
    searches: list[tuple[str, WebSearch]]
    # The names of those that only OpenAI has, such as `open`.
    others: list[str]


def read_commands(fields: Fields) -> Commands:
    body = read_values(fields, "commands", "settings")
    settings = take(body, "settings", dict, {})
    users = take_object(settings, "filters", read_domains, WebSearch())

    def read_query(entry: Json) -> tuple[str, WebSearch]:
        """The model may choose domains only if the user has not."""
        allowed = users.allowed or tuple(take_strings(entry, "domains"))
        return take(entry, "q", str), replace(users, allowed=allowed)

    searches = take_object(body, "commands", lambda it: take_each(it, "search_query", read_query, ()))
    if len(searches) > _MOST_QUERIES:
        raise FieldError("commands.search_query", f"has over {_MOST_QUERIES} queries")
    return Commands(searches, [name for name, it in body["commands"].items() if it and name not in _SERVED])


def write_output(commands: Commands, results: list[str]) -> Json:
    """The model gets `output` as it is."""
    parts = [
        f"Results for: {query}\n\n{it}" for (query, _), it in zip(commands.searches, results, strict=True)
    ]
    if commands.others or not parts:
        parts.append("Only `search_query` works here; any other command was not run.")
    return {"output": "\n\n".join([*parts, "Cite a page by a link to its URL."])}
