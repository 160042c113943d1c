"""Makes any MCP search tool serve as web search: what to send it, and the sources in its result."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import islice
from urllib.parse import urlsplit

from msgspec import Struct

from jan_api.cache import cached
from jan_api.conversation import Json, Source, Tool, WebSearch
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
_LABELLED_URL = re.compile(r"\W{0,8}(url|link|source)\W{1,8}https?://", re.IGNORECASE)
_TITLE = re.compile(
    r"^\W{0,8}(?:\d+\W{1,8})?title[*\s]*:(.+)|\[([^\[\]\n]+)\]\(http", re.IGNORECASE | re.MULTILINE
)
_NUMBERING = re.compile(r"^[\s#*-]*(\d+[.)]\s)?")


class Hit(Struct):
    """One source, with all that the result says about it."""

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
        hosts = [_split(domain)[0] for domain in domains]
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
    return reply, list({hit.source.url: hit.source for hit in hits}.values())


def _is_within(url: str, domains: list[tuple[str, str]]) -> bool:
    host, path = _split(url)
    return any(
        f".{host}".endswith(f".{name}") and fnmatchcase(f"{path}/", f"{prefix}/*") for name, prefix in domains
    )


def _split(address: str) -> tuple[str, str]:
    """The host and the path of a URL, or of a domain as a filter has it."""
    try:
        parts = urlsplit(address.strip() if "://" in address else f"//{address.strip()}")
        host = (parts.hostname or "").strip("*.").encode("idna").decode()
    except ValueError:
        return "", ""
    return host, parts.path.rstrip("/")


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
    """A hit starts as many lines above its URL as the first one does, or else with its paragraph."""
    lines = text.splitlines()
    marks = [at for at, line in enumerate(lines) if _LABELLED_URL.match(line) and _URL.search(line)]
    marks = (marks or [at for at, line in enumerate(lines) if _URL.search(line)])[: _MOST_HITS + 1]
    starts: list[int] = []
    for floor, mark in zip([-1, *marks], marks, strict=False):
        if starts:
            floor = max(floor, mark - (marks[0] - starts[0]) - 1)
        starts.append(_start_of(lines, mark, floor))
    for start, mark, end in zip(starts, marks, [*starts[1:], len(lines)], strict=False):
        url = _URL.findall(lines[mark])[0].rstrip(".,;:*'")
        whole = "\n".join(lines[start:end]).strip()
        yield Hit(Source(url, _title_in(whole) or url), whole)


def _start_of(lines: list[str], mark: int, floor: int) -> int:
    """A line that ends in a colon heads the whole list."""
    while mark - 1 > floor and (above := lines[mark - 1].strip()) and not above.endswith(":"):
        mark -= 1
    return mark


def _title_in(text: str) -> str:
    named = _TITLE.search(text)
    title = (named[1] or named[2]) if named else _NUMBERING.sub("", _URL.sub("", text.partition("\n")[0]))
    return title.removesuffix("()").strip(" *-:<>")[:_LONGEST_TITLE]
