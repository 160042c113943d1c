"""Makes text that a client chose safe to show, and to keep."""

import re
from urllib.parse import quote

NAME_LIMIT = 200
# The form of every key that jan-api makes.
_KEY = re.compile(r"jan-(?:launch-)?[0-9a-f]{48}")
# No route has a word this long, and every vendor's keys are longer.
_TOKEN = re.compile(r"[\w-]{28,}", re.ASCII)


def printable(text: str, limit: int | None = None) -> str:
    """Spells out whatever could start a line, drive a terminal, hide or reorder text, or fail to encode."""
    if limit is not None and len(text) > limit:
        return printable(text[: limit - 1]) + "…"
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def without_keys(text: str, limit: int) -> str:
    """Printable too. A key gets pasted into a client's model setting now and then."""
    return printable(hide_keys(text), limit)


def hide_keys(text: str) -> str:
    return _KEY.sub("[key]", text) if "jan-" in text else text


def safe_path(path: str, secret: str | None) -> str:
    """A WSGI path as one word of ASCII, without `secret` or whatever else may be a key."""
    if secret:
        path = path.replace(secret, "[key]")
    quoted = quote(_TOKEN.sub("[key]", path), safe="/[]:@", encoding="latin-1", errors="replace")
    return printable(quoted, NAME_LIMIT)
