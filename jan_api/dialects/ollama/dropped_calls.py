"""Finds the call that Ollama drops without a word, if its name is not exact or its JSON is not strict."""

import re

from jan_api.conversation import Json
from jan_api.repairs.markup import OPENERS

_OPENER = re.compile("|".join(map(re.escape, OPENERS)))
# The tags and blank lines around reasoning are tokens too. No call is as short.
_UNSEEN_TOKENS = 8


class DroppedCalls:
    """Compares what Ollama gives of one answer without calls with what the model wrote.

    The tokens come only with logprobs, which slow the model. So they are asked for once a call has been lost.
    """

    def __init__(self) -> None:
        self._thinking: list[str] = []
        self._text: list[str] = []
        self._tokens: list[str] = []

    def note(self, thinking: str, text: str, logprobs: list[Json]) -> None:
        self._thinking.append(thinking)
        self._text.append(text)
        self._tokens += (str(entry.get("token", "")) for entry in logprobs)

    def recover(self) -> str:
        """The markup that follows all that was given, on a line of its own."""
        text, written = "".join(self._text), "".join(self._tokens)
        rest = written
        for given in filter(None, ("".join(self._thinking).strip(), text.strip())):
            rest = rest.partition(given)[2]
        if not (found := _OPENER.search(rest)):
            return ""
        return ("\n" if text and not text.endswith("\n") else "") + rest[found.start() :]

    def is_all_lost(self, token_count: int) -> bool:
        """Whether the answer is empty though the model wrote one. In a stream, a piece is about a token."""
        if self._tokens or "".join(self._text).strip():
            return False
        given = sum(1 if piece.isascii() else len(piece.encode()) for piece in self._thinking if piece)
        return token_count > given + _UNSEEN_TOKENS
