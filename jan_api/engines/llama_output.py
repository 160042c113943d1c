"""Picks out of llama-server's output why it, or one of its models, could not start."""

import re
from collections import deque

# The router puts a child's port before each of the child's lines. Newer builds add a time and a level.
_LINE = re.compile(r"(?:\[ *(?P<port>\d+)\] ?)?(?:[\d.]+ (?P<level>[DIWE]) )?(?P<text>.*)")
_TROUBLE = re.compile(r"error|failed|invalid|unable|cannot|couldn't|not found", re.IGNORECASE)
_SOURCE = re.compile(r"^(?!error)(srv +)?\w+: +")
ROUTER = 0


class LlamaOutput:
    """Nothing here is logged as it comes: once a model runs, its lines may quote prompts."""

    def __init__(self) -> None:
        self._trouble: deque[tuple[int, str]] = deque(maxlen=200)

    def add(self, line: str) -> None:
        match = _LINE.match(line)
        if match and (match["level"] == "E" or (not match["level"] and _TROUBLE.search(match["text"]))):
            self._trouble.append((int(match["port"] or ROUTER), _SOURCE.sub("", match["text"].strip())[:300]))

    def reason(self, port: int) -> str:
        """The first complaints name the cause; later ones only repeat that loading failed."""
        lines = dict.fromkeys(text for source, text in self._trouble.copy() if source == port)
        return "; ".join(list(lines)[:2])
