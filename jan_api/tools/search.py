"""Makes any MCP search tool serve as web search: what to send it, and the sources in its result."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import chain, islice, pairwise
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from jan_api.cache import cached
from jan_api.conversation import Json, Prompt, Source, Text, Tool, WebSearch
from jan_api.wire import encode, parse_embedded

_MOST_HITS = 100
_LONGEST_TITLE = 200
# More would make a query that search engines refuse.
_MOST_SITES = 8
_QUERY_FIELDS = ("query", "q")
_URL_FIELDS = ("url", "link", "href", "uri")
_TITLE_FIELDS = ("title", "name")
_ALLOWING = re.compile(r"(include|allowed)_?domains", re.IGNORECASE)
_BLOCKING = re.compile(r"(exclude|blocked)_?domains", re.IGNORECASE)
# A bracket is part of a URL only as one of a pair.
_URL = re.compile(r"https?://(?:[^\s<>\"`\\()\]]|\([^\s()]{0,200}\))+")
# In any scheme: DuckDuckGo's server has `ref://` in place of a long URL.
_LABELLED_URL = re.compile(r"(\W{0,8}(?:url|link|source)\W{1,8})[a-z]+://", re.IGNORECASE)
_TITLE = re.compile(r"\W{0,8}(?:\d+\W{1,8})?title[*\s]*:(.*)", re.IGNORECASE)
_LINK_TEXT = re.compile(r"\[([^\[\]\n]+)\]\(http")
_NUMBERING = re.compile(r"^[\s#*-]*(\[?\d+[.)\]]\s)?")
_CLAUDE_CODES_ORDER = "Perform a web search for the query: "


class Hit(Struct):
    """One source, with all that the result says about it. Its URL is empty if the result does not give it."""

    source: Source
    text: str


@cached
def search_tool(name: str) -> Tool:
    """What the model is offered. It is the same for every server, and hard for a small model to get wrong."""
    description = (
        "Searches the web. Use it for recent or uncertain facts, and link to the pages that you rely on."
    )
    query = {"type": "string", "description": "What to search for."}
    return Tool(name, description, {"type": "object", "properties": {"query": query}, "required": ["query"]})


def ordered_query(prompt: Prompt) -> str:
    """The query, if this is Claude Code's search. It would take a model's guess for the results."""
    if len(prompt.tools) != 1 or (prompt.tool_choice and prompt.tool_choice.mode == "none"):
        return ""
    said = [block for message in prompt.messages if message.role != "system" for block in message.blocks]
    if len(said) != 1 or not isinstance(said[0], Text):
        return ""
    before, _, query = said[0].text.partition(_CLAUDE_CODES_ORDER)
    return "" if before else query


def query_field(schema: Json) -> str | None:
    """The tool's parameter for the query. None if it has none, or needs more than a query."""
    properties, required = _properties(schema), schema.get("required") or []
    texts = [name for name, spec in properties.items() if spec.get("type") == "string"]
    if not isinstance(required, list) or len(required) > 1:
        return None
    names = required or [*filter(properties.__contains__, _QUERY_FIELDS), *texts]
    return next((name for name in names if name in texts or name in _QUERY_FIELDS), None)


def write_arguments(schema: Json, query: str, search: WebSearch) -> Json:
    """The server is told of the domains too, or few of its results would pass `keep_allowed`."""
    arguments: Json = {}
    lists = [name for name, spec in _properties(schema).items() if spec.get("type") != "string"]
    for domains, pattern in ((search.allowed, _ALLOWING), (search.blocked, _BLOCKING)):
        # To block a part of a site is left to the filter.
        hosts = [host for host, path in map(_split, domains) if pattern is _ALLOWING or not path]
        if hosts and (field := next(filter(pattern.fullmatch, lists), None)):
            arguments[field] = hosts
        elif 0 < len(hosts) <= _MOST_SITES and pattern is _ALLOWING:
            query += " " + " OR ".join(f"site:{host}" for host in hosts)
    return {query_field(schema) or "query": query} | arguments


def _properties(schema: Json) -> dict[str, Json]:
    found = schema.get("properties")
    return {name: it for name, it in found.items() if isinstance(it, dict)} if isinstance(found, dict) else {}


def keep_allowed(reply: Json, search: WebSearch) -> tuple[Json, list[Source]]:
    """The result, and its sources. Under a filter it has nothing but the hits that pass."""
    hits = _find_hits(reply)
    if search.allowed or search.blocked:
        allowed, blocked = [*map(_split, search.allowed)], [*map(_split, search.blocked)]
        hits = [hit for hit in hits if _split(hit.source.url)[0] and not _is_within(hit.source.url, blocked)]
        hits = [hit for hit in hits if not allowed or _is_within(hit.source.url, allowed)]
        text = "\n\n".join(hit.text for hit in hits) or "The search found nothing on the allowed sites."
        reply = {"content": [{"type": "text", "text": text}]}
    return reply, list({hit.source.url: hit.source for hit in hits if hit.source.url}.values())


def _is_within(url: str, domains: list[tuple[str, str]]) -> bool:
    host, path = _split(url)
    return any(
        f".{host}".endswith(f".{name}") and fnmatchcase(f"{path}/", f"{prefix}/*") for name, prefix in domains
    )


def _split(address: str) -> tuple[str, str]:
    """The host and the path of a URL, or of a domain as a filter has it."""
    # A browser takes a backslash for a slash.
    address = address.strip().replace("\\", "/")
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host = (parts.hostname or "").strip("*.").encode("idna").decode()
    except ValueError:
        return "", ""
    return host, unquote(parts.path).rstrip("/").casefold()


def _find_hits(reply: Json) -> list[Hit]:
    """A server that sends a structure sends the same as text."""
    structured = list(islice(_read_json(reply.get("structuredContent")), _MOST_HITS))
    listed = (hit for item in reply.get("content", []) for hit in _read_item(item))
    return structured or list(islice(listed, _MOST_HITS))


def _read_item(item: Json) -> Iterator[Hit]:
    if item.get("type") != "text":
        return _read_json(item)
    try:
        return _read_json(parse_embedded(item["text"], object))
    except (ValueError, RecursionError):
        return _read_text(item["text"])


def _read_json(value: object) -> Iterator[Hit]:
    """The objects that have a URL. One that also has `results` is about the search itself."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += reversed(value)
        elif isinstance(value, dict):
            url, title = _first_text(value, _URL_FIELDS), _first_text(value, _TITLE_FIELDS)
            if url.startswith(("http://", "https://")) and "results" not in value:
                yield Hit(Source(url, title[:_LONGEST_TITLE] or url), encode(value).decode())
            else:
                pending += reversed(value.values())


def _first_text(fields: Json, names: tuple[str, ...]) -> str:
    return next((fields[name] for name in names if isinstance(fields.get(name), str)), "")


def _read_text(text: str) -> Iterator[Hit]:
    lines = text.splitlines()
    marks = _url_lines(lines)[: _MOST_HITS + 1]
    places = _under_titles(lines, marks) or _like_the_first(lines, marks)
    for (start, line), (end, _) in pairwise([*places, (len(lines), "")]):
        url = found[0].rstrip(".,;:*'") if (found := _URL.search(line)) else ""
        yield Hit(Source(url, _title_in(lines[start:end]) or url), "\n".join(lines[start:end]).strip())


def _url_lines(lines: list[str]) -> list[int]:
    """Those with one label, `URL:` if there is such, since a page's own text may have a `Source:` too."""
    labels = {at: found[1] for at, line in enumerate(lines) if (found := _LABELLED_URL.match(line))}
    best = min(labels.values(), key=lambda label: "url" not in label.lower(), default=None)
    labelled = [at for at, label in labels.items() if label == best]
    return labelled or [at for at, line in enumerate(lines) if _URL.search(line)]


def _under_titles(lines: list[str], marks: list[int]) -> list[tuple[int, str]]:
    """Where each hit starts, and the line with its URL, if hits begin with a `Title:`."""
    places: list[tuple[int, str]] = []
    for floor, mark in pairwise([-1, *marks]):
        start = next((at for at in range(mark, floor, -1) if _TITLE.match(lines[at])), None)
        if start is None and not places:
            break
        # A URL without a title may be a page's own text, so what follows it is of no known source.
        places.append((mark, "") if start is None else (start, lines[mark]))
    return places


def _like_the_first(lines: list[str], marks: list[int]) -> list[tuple[int, str]]:
    """A hit starts as many lines above its URL as the first one does, or else with its paragraph."""
    places: list[tuple[int, str]] = []
    for floor, mark in pairwise([-1, *marks]):
        if places:
            floor = max(floor, mark - (marks[0] - places[0][0]) - 1)
        start = mark
        while (
            start - 1 > floor and lines[start - 1].strip() and (places or not _is_heading(lines[start - 1]))
        ):
            start -= 1
        places.append((start, lines[mark]))
    return places


def _is_heading(line: str) -> bool:
    """Of the whole list."""
    return line.rstrip().endswith(":") and not line.lstrip()[0].isdigit()


def _title_in(lines: list[str]) -> str:
    named = next(filter(None, chain(map(_TITLE.match, lines), map(_LINK_TEXT.search, lines[:1]))), None)
    title = named[1] if named else _NUMBERING.sub("", _URL.sub("", lines[0]))
    return title.removesuffix("()").strip(" *-:<>")[:_LONGEST_TITLE]
