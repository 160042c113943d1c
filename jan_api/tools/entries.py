"""What follows from a server's entry alone, wherever that was written."""

import re
from urllib.parse import parse_qsl

from jan_api.config.schema import ToolServer
from jan_api.tools.failures import ServerFailure

_SHORTEST_SECRET = 8
_LONGEST_PROBLEM = 400


def transports_for(server: ToolServer) -> tuple[str, ...]:
    """The transports to try, the likeliest first."""
    if server.command:
        return ("stdio",)
    if server.type in ("http", "sse"):
        return (server.type,)
    return ("sse", "http") if re.search(r"/sse/?(\?|$)", server.url or "") else ("http", "sse")


def check_entry(server: ToolServer) -> None:
    """Names the mistakes that would otherwise come back as an obscure error."""
    if server.command:
        if server.cwd and not server.cwd.is_dir():
            raise ServerFailure(f"its `cwd`, {server.cwd}, is not a folder")
        return
    if not re.fullmatch(r"https?://[^\s/]+\S*", server.url or "", re.IGNORECASE):
        raise ServerFailure('its `url` must be an http or https URL, such as "http://127.0.0.1:8000/mcp"')
    for name, value in server.headers.items():
        if not (value.isascii() and value.isprintable() and value == value.strip()):
            raise ServerFailure(f"its header {name!r} must be one line of ASCII, with no space at either end")


def hide_secrets(problem: str, server: ToolServer) -> str:
    """One short line for the log and the status page. A server that fails may quote its own settings."""
    settings = [*server.env.values(), *server.headers.values()]
    # Arguments are mostly packages and paths, which the reader needs; these look like credentials.
    arguments = " ".join(server.args)
    settings += re.findall(r"(?:key|token|secret|password|bearer)[ =:]+(\S+)", arguments, re.IGNORECASE)
    if query := (server.url or "").partition("?")[2]:
        settings += [value for _, value in parse_qsl(query)]
    words = {word for setting in settings for word in setting.split() if len(word) >= _SHORTEST_SECRET}
    for secret in sorted(words, key=len, reverse=True):
        problem = problem.replace(secret, "***")
    problem = re.sub(r"://[^\s/@]+@", "://***@", problem)
    return "".join(char if char.isprintable() else " " for char in problem[:_LONGEST_PROBLEM])
