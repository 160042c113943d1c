"""Which tools a model is offered, and under which names."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from jan_api.config.schema import Tools
from jan_api.conversation import Tool

Verdict = Literal["allow", "ask", "deny"]


class Origin(Struct, frozen=True):
    server: str
    tool: str


class Offer(Struct, frozen=True):
    """`origins` has denied tools too, so that a call to one is recorded as denied and not as unknown."""

    tools: tuple[Tool, ...] = ()
    origins: dict[str, Origin] = {}


def judge(policy: Tools, origin: Origin) -> Verdict:
    tool = origin.tool.casefold()
    qualified = f"{origin.server.casefold()}/{tool}"

    def matches(globs: Iterable[str]) -> bool:
        # Without a slash a glob is about tools alone: `read*` does not cover all of a server named `reader`.
        return any(fnmatchcase(qualified if "/" in glob else tool, glob.casefold()) for glob in globs)

    def restricts(globs: list[str]) -> bool:
        # A tool's own name may hold a slash. That can count against it, but not let it pose as another's.
        return matches(globs) or any(fnmatchcase(tool, glob.casefold()) for glob in globs)

    if restricts(policy.deny):
        return "deny"
    if matches(policy.ask):
        return "ask"
    if not matches(policy.allow):
        return "deny"
    return "ask" if restricts(policy.ask) else "allow"


def make_offer(policy: Tools, listings: Mapping[str, tuple[Tool, ...]]) -> Offer:
    known = {Origin(server, tool.name): tool for server, tools in listings.items() for tool in tools}
    permitted = {origin: tool for origin, tool in known.items() if judge(policy, origin) != "deny"}
    owners = Counter(origin.tool for origin in permitted)
    origins = {origin.tool: origin for origin in permitted if owners[origin.tool] == 1}
    tools = []
    for origin, tool in permitted.items():
        if owners[origin.tool] > 1:
            name = f"{re.sub(r'[^A-Za-z0-9_-]', '_', origin.server)}__{origin.tool}"
            while name in origins:
                name += "_"
            origins[name] = origin
            tool = replace(tool, name=name)
        tools.append(tool)
    denied = {origin.tool: origin for origin in known if origin.tool not in owners}
    return Offer(tuple(tools), denied | origins)
