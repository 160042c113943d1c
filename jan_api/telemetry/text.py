"""Makes text that a client chose safe to show."""


def printable(text: str, limit: int | None = None) -> str:
    """Spells out whatever could start a line, drive a terminal, hide or reorder text, or fail to encode."""
    if limit is not None and len(text) > limit:
        return printable(text[: limit - 1]) + "…"
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
