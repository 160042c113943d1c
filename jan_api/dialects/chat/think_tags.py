"""Finds reasoning that an upstream left in the text, between think tags that open the answer."""

from jan_api.conversation import Reasoning, Text

_OPEN, _CLOSE = "<think>", "</think>"
Piece = tuple[type[Text] | type[Reasoning], str]


class ThinkTags:
    """Holds text back only while it could still be part of a tag."""

    def __init__(self) -> None:
        self.is_over = False
        self._state = "before"
        self._held = ""

    def feed(self, text: str) -> list[Piece]:
        text, self._held = self._held + text, ""
        pieces: list[Piece] = []
        if self._state == "before":
            start = text.lstrip()
            if start.startswith(_OPEN):
                self._state, text = "inside", start[len(_OPEN) :]
            elif _OPEN.startswith(start) and len(text) < 64:
                self._held = text
                return []
            else:
                self.is_over = True
                return [(Text, text)]
        if self._state == "inside":
            thought, closed, text = text.partition(_CLOSE)
            if closed:
                self._state = "after"
            elif (at := thought.rfind("<")) >= 0 and _CLOSE.startswith(thought[at:]):
                thought, self._held = thought[:at], thought[at:]
            if thought:
                pieces.append((Reasoning, thought))
        if text := text.lstrip():
            self.is_over = True
            pieces.append((Text, text))
        return pieces

    def flush(self) -> list[Piece]:
        held, self._held = self._held, ""
        return [(Reasoning if self._state == "inside" else Text, held)] if held else []
