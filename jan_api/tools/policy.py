"""Decides which tools a model is offered, and whether a call runs, waits for approval or is denied."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher, get_close_matches
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from jan_api.config.schema import Tools
from jan_api.conversation import Tool
from jan_api.tools.search import query_field
from jan_api.tools.session import McpTool

Verdict = Literal["allow", "ask", "deny"]
# Each server's tools, or None while they are not known.
Listings = Mapping[str, tuple[Tool, ...] | None]

_MOST_NAMED = 5
# What other programs put between a server and its tool.
_SEPARATOR = re.compile(r"__|[/\\:.\s]+")
_SHORTEST_WITH_TYPO = 3
_SHORTEST_PREFIX = 4
_LONGEST_WITH_ONE_TYPO = 8


class Origin(Struct, frozen=True):
    """A tool, by its server and the name that it has there."""

    server: str
    tool: str

    def __str__(self) -> str:
        return f"{self.server}/{self.tool}"

    def is_named(self, name: str | None) -> bool:
        return name is not None and str(self).casefold() == name.casefold()


class Offer(Struct, frozen=True):
    """The tools that a model is shown, and the origin behind each name.

    `origins` has denied tools too, so that a call to one is recorded as denied and not as unknown.
    """

    tools: tuple[Tool, ...] = ()
    origins: dict[str, Origin] = {}

    def has(self, name: str | None) -> bool:
        """None stands for any tool."""
        return any(name in (None, tool.name) for tool in self.tools)

    def entries(self) -> Iterator[tuple[Origin, McpTool]]:
        return ((self.origins[tool.name], tool) for tool in self.tools if isinstance(tool, McpTool))

    def find(self, name: str) -> tuple[Origin, McpTool] | None:
        """`name` is SERVER/TOOL."""
        return next((entry for entry in self.entries() if entry[0].is_named(name)), None)

    def only(self, is_kept: Callable[[Origin], bool]) -> "Offer":
        return Offer(tuple(tool for tool in self.tools if is_kept(self.origins[tool.name])), self.origins)


class ToolList(Struct, frozen=True):
    """Globs that narrow one server's tools, under the `key` that its entry in an `mcpServers` file has."""

    server: str
    key: str
    verdict: Literal["allow", "deny"]
    globs: tuple[str, ...]

    def removes(self, origin: Origin) -> bool:
        is_listed = _matches_name(self.globs, origin)
        return is_listed if self.verdict == "deny" else not is_listed


class _Rule(Struct, frozen=True):
    source: str
    verdict: Verdict
    glob: str
    # Set if the rule is about one server's tools alone.
    server: str | None = None


class Policy:
    """The rules, applied to the tools that the servers list. It never changes, and any thread may read it.

    A typo must not switch a guard off. So an `ask` or `deny` rule that matches no tool holds for approval
    those that it nearly names, and `problems` says so.
    """

    def __init__(
        self,
        settings: Tools,
        tool_lists: Iterable[ToolList],
        listings: Listings,
        switched_off: Iterable[str] = (),
    ) -> None:
        self._settings = settings
        self._tool_lists = tuple(tool_lists)
        self._unknown = [name for name, tools in listings.items() if tools is None]
        self._servers = [*listings, *switched_off]
        self._switched_off = [name for name in self._servers if name not in listings]
        known = {Origin(name, tool.name): tool for name, tools in listings.items() for tool in tools or ()}
        strays = dict(self._find_strays(known.keys()))
        self._verdicts = {origin: self._judge(origin, strays) for origin in known}
        self.offer = _make_offer(known, {origin for origin in known if self._verdicts[origin] == "deny"})
        self.problems = [
            self._describe(rule, held) for rule, held in strays.items() if held or self._is_settled(rule)
        ]
        problem = self._search_problem(settings.web_search) if settings.web_search else None
        # A server that is down counts as working.
        self.search_works = bool(settings.web_search) and not problem
        if problem:
            self.problems.append(f"tools.web_search: {settings.web_search!r} {problem}.")

    def judge(self, origin: Origin) -> Verdict:
        """A tool that is not listed now may be again by the time that its call is sent."""
        if origin in self._verdicts:
            return self._verdicts[origin]
        return self._judge(origin, dict(self._find_strays([*self._verdicts, origin])))

    def _judge(self, origin: Origin, strays: Mapping[_Rule, set[Origin]]) -> Verdict:
        settings = self._settings
        for narrowing in self._tool_lists:
            if narrowing.server == origin.server and narrowing.removes(origin):
                return "deny"
        if _restricts(settings.deny, origin):
            return "deny"
        if _matches(settings.ask, origin):
            return "ask"
        if not _matches(settings.allow, origin):
            return "deny"
        is_held = _restricts(settings.ask, origin) or any(origin in held for held in strays.values())
        return "ask" if is_held else "allow"

    def _search_problem(self, name: str) -> str | None:
        if found := self.offer.find(name):
            return (
                None
                if query_field(found[1].schema)
                else "cannot be called with only a query; name another tool"
            )
        if any(origin.is_named(name) for origin in self._verdicts):
            return "is denied by the rules for tools; allow it"
        if any(is_of_server(name, server) for server in self._unknown):
            return None
        nearest = get_close_matches(name, [*map(str, self._verdicts)], n=1, cutoff=0.3)
        return "is no server's tool" + (f"; the nearest is {nearest[0]!r}" if nearest else "")

    def _rules(self) -> Iterator[_Rule]:
        for verdict in ("deny", "ask", "allow"):
            yield from (_Rule(f"tools.{verdict}", verdict, glob) for glob in getattr(self._settings, verdict))
        for it in self._tool_lists:
            source = f'"{it.key}" of the MCP server `{it.server}`'
            yield from (_Rule(source, it.verdict, glob, it.server) for glob in it.globs)

    def _find_strays(self, known: Iterable[Origin]) -> Iterator[tuple[_Rule, set[Origin]]]:
        """Each rule that matches no tool, with the tools that it holds."""
        for rule in self._rules():
            tools = [origin for origin in known if rule.server in (None, origin.server)]
            matches = _restricts if rule.server is None else _matches_name
            if rule.glob == "*" or any(matches([rule.glob], origin) for origin in tools):
                continue
            if absent := self._absent_servers_in(rule):
                tools = [origin for origin in tools if origin.server in absent]
            yield rule, set() if rule.verdict == "allow" else _tools_meant(rule.glob, tools, self._servers)

    def _absent_servers_in(self, rule: _Rule) -> list[str]:
        """The server that it names, if that is down or switched off."""
        server, slash, _ = rule.glob.casefold().partition("/")
        return [name for name in (*self._unknown, *self._switched_off) if slash and name.casefold() == server]

    def _is_settled(self, rule: _Rule) -> bool:
        """False while a server whose tools are unknown may be the one that the rule is about."""
        if rule.server is not None:
            return rule.server not in self._unknown
        server, slash, _ = rule.glob.casefold().partition("/")
        if not slash:
            return not self._unknown
        may_be_down = any(fnmatchcase(name.casefold(), server) for name in self._unknown)
        return not may_be_down and not self._absent_servers_in(rule)

    def _describe(self, rule: _Rule, held: set[Origin]) -> str:
        problem = f"The rule {rule.glob!r} in {rule.source} matches no tool"
        names = sorted(str(it) for it in held if self._verdicts[it] != "deny")
        if not names:
            return f"{problem}. Correct or remove it."
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        shown = ", ".join(names[:_MOST_NAMED]) + more
        form = "as SERVER/TOOL, SERVER/* or TOOL" if rule.server is None else "with the tool's own name"
        return f"{problem}, so calls to {shown} wait for approval. Write it {form}."


def _make_offer(known: Mapping[Origin, Tool], denied: Container[Origin]) -> Offer:
    permitted = {origin: tool for origin, tool in known.items() if origin not in denied}
    owners = Counter(origin.tool for origin in permitted)
    origins = {origin.tool: origin for origin in permitted if owners[origin.tool] == 1}
    tools = []
    for origin, tool in permitted.items():
        if owners[origin.tool] > 1:
            name = qualified_name(origin, origins)
            origins[name] = origin
            tool = replace(tool, name=name)
        tools.append(tool)
    others = {origin.tool: origin for origin in known if origin.tool not in owners}
    # A tool loses its longer name while its namesake's server is down, and a client may still use that.
    longer = {qualified_name(origin, ()): origin for origin in permitted}
    return Offer(tuple(tools), longer | others | origins)


def is_of_server(name: str, server: str) -> bool:
    """`name` is SERVER/TOOL."""
    return name.casefold().startswith(f"{server.casefold()}/")


def qualified_name(origin: Origin, taken: Container[str]) -> str:
    """For a tool whose own name is not enough."""
    name = f"{re.sub(r'[^A-Za-z0-9_-]', '_', origin.server)}__{origin.tool}"
    while name in taken:
        name += "_"
    return name


def _matches(globs: Iterable[str], origin: Origin) -> bool:
    """Without a slash a glob is about tools alone: `read*` does not cover all of a server named `reader`."""
    tool = origin.tool.casefold()
    qualified = f"{origin.server.casefold()}/{tool}"
    return any(fnmatchcase(qualified if "/" in glob else tool, glob.casefold()) for glob in globs)


def _matches_name(globs: Iterable[str], origin: Origin) -> bool:
    return any(fnmatchcase(origin.tool.casefold(), glob.casefold()) for glob in globs)


def _restricts(globs: list[str], origin: Origin) -> bool:
    """A tool's own name may hold a slash. That can count against it, but not let it pose as another's."""
    return _matches(globs, origin) or _matches_name(globs, origin)


def _tools_meant(rule: str, tools: Collection[Origin], servers: Collection[str]) -> set[Origin]:
    """The tools that a rule was meant for, when it matches none as it is written.

    `servers` has every server's name, whether or not its tools are known.
    """
    alternatives = re.split(r"[,;|]", re.sub(r"\(.*\)$", "", rule.strip()) or rule)
    return {origin for text in alternatives for origin in _meant(text, tools, servers)}


def _meant(rule: str, tools: Collection[Origin], servers: Collection[str]) -> set[Origin]:
    """Tries the likeliest reading first, so that a rule holds no more than it was meant to."""
    parts = [words for part in _SEPARATOR.split(rule) if (words := _words(part))]
    if len(parts) > 1 and parts[0] == ["mcp"] and "mcp" not in servers:
        del parts[0]
    if not (words := [word for part in parts for word in part]):
        return set()
    has_server = any(fnmatchcase(_letters(server), "".join(parts[0])) for server in servers)
    found = {origin for origin in tools if _names_server_and_tool(words, origin)}
    may_be_tool_alone = len(parts) == 1 and not has_server
    if not found or may_be_tool_alone:
        found |= {origin for origin in tools if _names_tool(words, origin.tool)}
    if found or has_server:
        return found
    # The server has another name than the rule expects.
    if len(parts) > 1 and any(word != "*" for word in parts[-1]):
        found = {origin for origin in tools if _names_tool(parts[-1], origin.tool)}
    if found or (len(parts) == 1 and len(words) > 1):
        return found
    return {origin for origin in tools if _is_like_server(parts[0], origin.server)}


def _names_server_and_tool(words: list[str], origin: Origin) -> bool:
    """The server alone stands for all of its tools."""
    server = _letters(origin.server)
    if words[0] == "mcp" and not server.startswith("mcp"):
        words = words[1:]
    for at in range(1, len(words) + 1):
        head, rest = "".join(words[:at]), words[at:]
        if _is_near(head, server) and (not rest or _names_tool(rest, origin.tool)):
            return True
    run_together = "".join(words)
    return run_together.startswith(server) and _is_near(run_together[len(server) :], _letters(origin.tool))


def _names_tool(words: Sequence[str], tool: str) -> bool:
    """As a whole, or by some of its words in any order."""
    own = _words(tool)
    if _is_near("".join(words), "".join(own)):
        return True
    return all(any(_is_near(word.strip("*") or "*", it) for it in own) for word in words)


def _is_like_server(words: list[str], server: str) -> bool:
    shorter, longer = sorted(("".join(words), _letters(server)), key=len)
    return _names_tool(words, server) or (len(shorter) >= _SHORTEST_PREFIX and longer.startswith(shorter))


def _is_near(written: str, name: str) -> bool:
    if fnmatchcase(name, written):
        return True
    length = max(len(written), len(name))
    allowed = 1 if length <= _LONGEST_WITH_ONE_TYPO else 2
    if length < _SHORTEST_WITH_TYPO or abs(len(written) - len(name)) > allowed:
        return False
    shared = sum(block.size for block in SequenceMatcher(None, written, name).get_matching_blocks())
    return length - shared <= allowed


def _letters(name: str) -> str:
    return "".join(_words(name))


def _words(name: str) -> list[str]:
    return re.findall(r"(?:[^\W_]|[*?])+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
