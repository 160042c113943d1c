"""Finds tool calls that a model's server left in its text, in the markup of the common chat templates."""

import json
import re
from collections.abc import Callable

import msgspec
from msgspec import Raw

from jan_api.conversation import Tool, ToolCall
from jan_api.repairs.argument_types import ArgumentTypes
from jan_api.repairs.arguments import LONGEST_CALL
from jan_api.wire import encode

FindTool = Callable[[str], Tool | None]

OPENERS = ("<tool_call>", "<function=", "[TOOL_CALLS]")
_NAME = r"([\w.:/-]{1,128})"
# Up to its arguments: Qwen3-Coder and Llama; GLM; Mistral; and Hermes, whose JSON has the name too.
_HEAD = re.compile(
    rf"(?:<tool_call>\s*)?<function={_NAME}>\s*|<tool_call>{_NAME}\s*(?=<arg_key>|</tool_call>)"
    rf"|\[TOOL_CALLS\]{_NAME}(?:\[ARGS\])?(?=\{{)|<tool_call>\s*(?=\{{)"
)
_LONGEST_HEAD = 160
_PARAMETER = re.compile(
    r"<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|</function>)"
    r"|<arg_key>([^<>\n]+)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*(?=<arg_key>|</tool_call>)",
    re.DOTALL,
)
_TAIL = re.compile(r"\s*(</function>)?\s*(</tool_call>)?\s*")
_FENCE = re.compile(r"[ \t>*+.\d-]*(`{3,}|~{3,})([^`]*)")
_LONGEST_FENCE = 200
_find_end = json.JSONDecoder(strict=False).raw_decode
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}


class _Hermes(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    arguments: Raw = Raw()
    parameters: Raw = Raw()


class MarkupCalls:
    """Takes calls out of one answer's text, if they start a line outside a code fence and end the answer.

    Text waits only from a line that opens like a call, and only until it is seen to be something else.
    """

    def __init__(self, find_tool: FindTool) -> None:
        self._find_tool = find_tool
        self._held: list[str] = []
        self._size = 0
        # Reading what is held again for every piece would be quadratic.
        self._next_look = 0
        # The start of the line that is going out, and the fence that it is in.
        self._line = ""
        self._fence = ""

    def feed(self, piece: str) -> str:
        if self._line and "\n" not in piece:
            if len(self._line) < _LONGEST_FENCE:
                self._line += piece
            return piece
        self._held.append(piece)
        self._size += len(piece)
        return self._sift() if self._size >= self._next_look else ""

    def finish(self, *, may_call: bool) -> tuple[str, list[ToolCall]]:
        """The rest of the text, and the calls that it ended in."""
        text, markup = self._sift(), "".join(self._held)
        self._held, self._size, self._next_look = [], 0, 0
        calls, end = self._read_calls(markup, 0)
        return (text, calls) if may_call and end == len(markup) else (text + markup, [])

    def _sift(self) -> str:
        """Gives the lines that are not calls, and holds on to the rest."""
        text, at, prose_until = "".join(self._held), 0, 0
        if len(text) > LONGEST_CALL:
            prose_until = len(text)
        while at < len(text):
            if not (self._line or self._fence) and at >= prose_until and _opens_call(text, at):
                prose_until = self._read_calls(text, at)[1]
                if self._may_go_on(text, prose_until):
                    break
            end = text.find("\n", at) + 1 or len(text)
            self._pass(text[at:end])
            at = end
        self._held, self._size = [text[at:]], len(text) - at
        self._next_look = self._size + self._size // 8
        return text[:at]

    def _pass(self, text: str) -> None:
        self._line += text[:_LONGEST_FENCE]
        if not text.endswith("\n"):
            return
        fence, self._line = _FENCE.fullmatch(self._line), ""
        if fence and not self._fence:
            self._fence = fence[1]
        elif fence and fence[1].startswith(self._fence) and fence[2].isspace():
            self._fence = ""

    def _may_go_on(self, text: str, at: int) -> bool:
        """Whether the text from `at` may be a call that is not yet whole, or the end of one."""
        rest = text[at : at + _LONGEST_HEAD]
        if head := _HEAD.match(text, at):
            name = head[head.lastindex] if head.lastindex else None
            is_whole = name is None and _read_json(text, head.end())
            return not is_whole and (name is None or self._find_tool(name) is not None)
        if any(tag.startswith(rest) for tag in ("</function>", "</tool_call>")):
            return True
        return _opens_call(text, at) and len(rest) < _LONGEST_HEAD and len(rest.split()) <= 2

    def _read_calls(self, text: str, at: int) -> tuple[list[ToolCall], int]:
        """The whole calls to offered tools that follow one another from `at`, and where they end."""
        calls = []
        while (head := _HEAD.match(text, at)) and (found := self._read_call(text, head)):
            calls.append(found[0])
            at = found[1]
        return calls, at

    def _read_call(self, text: str, head: re.Match[str]) -> tuple[ToolCall, int] | None:
        name, at = head[head.lastindex] if head.lastindex else "", head.end()
        is_json = text.startswith("{", at)
        if is_json:
            arguments = _read_json(text, at)
            at += len(arguments)
            # Models forget to escape the line breaks of a file, which can mean nothing else.
            arguments = _STRING.sub(lambda string: string[0].translate(_ESCAPES), arguments)
            if not name:
                name, arguments = _read_hermes(arguments)
        tool = self._find_tool(name) if name else None
        if tool is None:
            return None
        if not is_json:
            arguments, at = _read_parameters(text, at, tool)
        tail = _TAIL.match(text, at)
        assert tail
        # Without a closing tag, more parameters may have been meant to follow.
        is_whole = arguments and (is_json or tail.lastindex)
        return (ToolCall("", name, arguments), tail.end()) if is_whole else None


def _opens_call(text: str, at: int) -> bool:
    return any(opener.startswith(text[at : at + len(opener)]) for opener in OPENERS)


def _read_json(text: str, at: int) -> str:
    """The text of the object that starts there; empty if it is not whole."""
    try:
        return text[at : _find_end(text, at)[1]]
    except (ValueError, RecursionError):
        return ""


def _read_hermes(text: str) -> tuple[str, str]:
    try:
        call = msgspec.json.decode(text, type=_Hermes)
    except (ValueError, RecursionError):
        return "", ""
    if call.arguments and call.parameters:
        return "", ""
    return call.name, bytes(call.arguments or call.parameters).decode() or "{}"


def _read_parameters(text: str, at: int, tool: Tool) -> tuple[str, int]:
    """This markup has only text, so the schema says what type each value is. Empty if it is broken."""
    types, values = ArgumentTypes(tool.schema), dict[str, Raw]()
    while found := _PARAMETER.match(text, at):
        name, value = found.group(1, 2) if found[1] else found.group(3, 4)
        # A value would be lost: under a second one, or inside one that lacks its closing tag.
        if name in values or "\n<parameter=" in value:
            return "", at
        values[name], at = Raw(types.fit(name, encode(value).decode())), found.end()
    return encode(values).decode(), at
