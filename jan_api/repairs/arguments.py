"""Holds a call's arguments to its tool's schema while they stream."""

import re
from collections.abc import Callable
from contextlib import suppress

import msgspec

from jan_api.conversation import Json, Tool
from jan_api.repairs.argument_types import ArgumentTypes
from jan_api.repairs.validation import is_valid

# Past this many characters a call goes on unread. No model writes one so long.
LONGEST_CALL = 2**20
Rewrite = Callable[[bytes, str], bytes]
_REST_OF_STRING = re.compile(r'(?:[^"\\]++|\\.)*+("|\\\Z|\Z)', re.DOTALL)
_MARK = re.compile(r'["{}\[\],:]')
# Codex declares these as numbers, but refuses a call in which one is written as 2000.0.
_CODEX_INTEGERS = {
    "exec_command": ("yield_time_ms", "max_output_tokens"),
    "write_stdin": ("yield_time_ms", "max_output_tokens", "session_id"),
    "multi_agent_v1__wait_agent": ("timeout_ms",),
}


class _Splitter:
    """Cuts the text of a JSON object, as it comes, at its own braces, colons and commas."""

    def __init__(self) -> None:
        # The text since the last cut, and its first character that is not blank.
        self.open: list[str] = []
        self.opening = ""
        self._depth = 0
        self._in_string = False
        self._is_escaped = False

    def feed(self, piece: str) -> list[tuple[str, str]]:
        """Each stretch of text that has ended, with the mark that ended it."""
        ended, start, at = [], 0, 0
        while mark := self._next_mark(piece, at):
            at = mark.end()
            self._depth += mark[0] in "{["
            if self._depth == 1 and mark[0] != '"':
                ended.append(("".join([*self.open, piece[start : mark.start()]]), mark[0]))
                self.open, self.opening, start = [], "", at
            self._depth -= mark[0] in "}]"
            self._in_string = mark[0] == '"'
        self.open.append(piece[start:])
        self.opening = self.opening or self.open[-1].lstrip()[:1]
        return ended

    def _next_mark(self, piece: str, at: int) -> re.Match[str] | None:
        if self._in_string and piece:
            rest = _REST_OF_STRING.match(piece, at + self._is_escaped)
            assert rest
            at, self._in_string, self._is_escaped = rest.end(), rest[1] != '"', rest[1] == "\\"
        return _MARK.search(piece, at)


class CallRepair:
    """One call on its way to the client. `name` is the one that the client is to see.

    Pieces of the arguments go on at once, unless they hold a value whose type may yet have to change: those
    wait for the value's end. Once a value does need another type, the rest waits for the closing brace,
    because nothing changes unless the whole call is then valid.
    """

    def __init__(self, name: str, tool: Tool | None, note: Callable[[str], None]) -> None:
        self.name = tool.name if tool else name
        self.tool = tool
        # All of the arguments, if they were changed.
        self.repaired = ""
        self._schema = _true_schema(tool) if tool else {}
        self._note = note
        self._is_settled = not self._schema
        self._types = ArgumentTypes(self._schema)
        self._splitter = _Splitter()
        self._fitted: list[str] = []
        self._is_changed = False
        # The argument whose value is being read; and whether a string there can go on unread.
        self._argument: str | None = None
        self._streams_strings = False
        self._held: list[str] = []
        self._frames: list[tuple[str, bytes]] = []
        self._size = self._given = 0

    def feed(self, piece: str) -> str:
        """The text that may go on now."""
        if self._is_settled:
            return piece
        self._held.append(piece)
        self._size += len(piece)
        if self._size > LONGEST_CALL:
            self._is_settled = True
            return self._release()
        for text, mark in self._splitter.feed(piece):
            self._read(text, mark)
        if self._is_settled and self._is_changed:
            self._adopt("".join(self._fitted + self._splitter.open))
        return "" if self._must_wait() else self._release()

    def flush(self) -> str:
        """What is still held when the call ends: arguments that were cut off, or an object in a string."""
        if not (self._is_settled or self._fitted) and (inner := _read_string("".join(self._held))):
            self._adopt(CallRepair(self.name, self.tool, lambda _: None).whole(inner.strip()))
        self._is_settled = True
        return self._release()

    def whole(self, arguments: str) -> str:
        return self.feed(arguments) + self.flush()

    def relay(self, piece: str, frame: bytes, rewrite: Rewrite) -> list[bytes]:
        """As `feed`, for a piece in a frame. Frames go on as they came, unless their text has changed."""
        if not (piece or self._held):
            return [frame]
        frames = self._frames
        frames.append((piece, frame))
        text = self.feed(piece)
        if self._held:
            return []
        self._frames = []
        return _carry(text, frames, rewrite)

    def relay_rest(self, rewrite: Rewrite) -> list[bytes]:
        frames = self._frames
        return _carry(self.flush(), frames, rewrite)

    def _read(self, text: str, mark: str) -> None:
        if self._argument is not None and not self._is_free_string(text.lstrip()[:1]):
            fitted = self._types.fit(self._argument, text)
            self._is_changed |= fitted is not text
            text = fitted
        self._fitted += (text, mark)
        self._argument = _read_string(text) if mark == ":" else None
        self._streams_strings = self._argument is not None and self._types.takes_any_string(self._argument)
        self._is_settled |= mark in "}]"

    def _is_free_string(self, opening: str) -> bool:
        return opening == '"' and self._streams_strings

    def _must_wait(self) -> bool:
        if self._is_settled:
            return False
        opening = self._splitter.opening
        if not self._fitted:
            return opening in ("", '"')
        is_in_value = self._argument is not None and opening != ""
        return self._is_changed or (is_in_value and not self._is_free_string(opening))

    def _adopt(self, arguments: str) -> None:
        if arguments.lstrip()[:1] == "{" and is_valid(arguments, self._schema, trusts_patterns=True):
            self.repaired, self._held = arguments, [arguments[self._given :]]
            self._note("argument_types")

    def _release(self) -> str:
        text, self._held, self._frames = "".join(self._held), [], []
        self._given += len(text)
        return text


def _true_schema(tool: Tool) -> Json:
    if tool.name not in _CODEX_INTEGERS or type(listed := tool.schema.get("properties")) is not dict:
        return tool.schema
    declared = {name: listed[name] for name in _CODEX_INTEGERS[tool.name] if type(listed.get(name)) is dict}
    meant = {name: it | {"type": "integer"} for name, it in declared.items() if it.get("type") == "number"}
    return tool.schema | {"properties": listed | meant}


def _carry(text: str, frames: list[tuple[str, bytes]], rewrite: Rewrite) -> list[bytes]:
    """No frame is left out, since frames may be numbered."""
    if text == "".join(piece for piece, _ in frames):
        return [frame for _, frame in frames]
    return [rewrite(frame, "" if at else text) for at, (_, frame) in enumerate(frames)]


def _read_string(text: str) -> str | None:
    with suppress(ValueError):
        return msgspec.json.decode(text, type=str)
    return None
