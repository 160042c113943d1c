"""Holds a model's answer to its request. Readers and relays pass their text and calls through here."""

import re
from collections.abc import Sequence
from functools import cached_property
from io import StringIO

from msgspec import Struct

from jan_api.conversation import OutputFormat, Tool, ToolCall
from jan_api.events import StopReason
from jan_api.repairs.arguments import LONGEST_CALL, CallRepair
from jan_api.repairs.markup import OPENERS, MarkupCalls
from jan_api.repairs.text import PlainJson, StopSequences
from jan_api.repairs.tools import fit_name
from jan_api.repairs.validation import is_valid
from jan_api.wire import is_json_object

# What templates put around a name: a namespace of their own before it, and a control token after it.
_AROUND_NAME = re.compile(r"^\s*(?:to=)?(?:functions?|tools?|default_api)[./:]|<\|.*", re.DOTALL)
_SEPARATORS = re.compile(r"[\s\"'`_./:-]+")


class Expected(Struct):
    """What the gateway holds an answer to, since the model's server may not."""

    # The client's own tools, and those that the model was offered, under the names that it knows.
    tools: tuple[Tool, ...] = ()
    offered: tuple[Tool, ...] = ()
    finds_markup: bool = False
    stops: Sequence[str] = ()
    # The server was not given the stop sequences. Past one, the model is not left to run on.
    keeps_stops: bool = False
    hangs_up: bool = False
    output_format: OutputFormat | None = None
    # The format was only asked for in the prompt; and an answer that misses it can be asked for again.
    is_format_asked: bool = False
    checks_format: bool = False

    @property
    def needs_text(self) -> bool:
        """Whether it would be wrong to pass the text on unread."""
        return self.finds_markup or self.keeps_stops or self.is_format_asked

    @property
    def shapes_text(self) -> bool:
        return bool(self.stops or self.output_format)


class AnswerRepair:
    """The repairs to one answer. It belongs to the request's thread, and adds their kinds to `made`."""

    def __init__(self, expected: Expected, made: list[str]) -> None:
        self.expected = expected
        self.made = made
        self.is_stopped = False
        self.misses_format = False

    def note(self, kind: str) -> None:
        if kind not in self.made:
            self.made.append(kind)

    def call(self, name: str) -> CallRepair:
        tool = self._by_name.get(name)
        if tool is None and (tool := self.find_tool(name)):
            self.note("tool_name")
        return CallRepair(name, tool, self.note)

    def text(self) -> "TextRepair | None":
        """For the text of one choice; None if nothing is expected of it."""
        return TextRepair(self) if self.expected.finds_markup or self.expected.shapes_text else None

    def find_tool(self, name: str) -> Tool | None:
        """The one offered tool that a name can mean."""
        meant = self._by_spelling.get(_spelling(_AROUND_NAME.sub("", name)), set())
        tool = self._by_name.get(name) or (next(iter(meant)) if len(meant) == 1 else None)
        return tool if tool and fit_name(tool.name) in self._offered else None

    @cached_property
    def _by_name(self) -> dict[str, Tool]:
        tools = {tool.name: tool for tool in self.expected.tools if not tool.hosted}
        return {fit_name(name): tool for name, tool in tools.items()} | tools

    @cached_property
    def _offered(self) -> set[str]:
        return {tool.name for tool in self.expected.offered}

    @cached_property
    def _by_spelling(self) -> dict[str, set[Tool]]:
        """A tool in a namespace also goes by its bare name."""
        meant: dict[str, set[Tool]] = {}
        for name, tool in self._by_name.items():
            for spelling in filter(None, map(_spelling, (name, name.rpartition("__")[2]))):
                meant.setdefault(spelling, set()).add(tool)
        return meant


def _spelling(name: str) -> str:
    return _SEPARATORS.sub("", name).casefold()


def _is_prose(text: str) -> bool:
    """Whether a text that was cut off was not on its way to JSON, or to a call."""
    return text.lstrip()[:1].isalpha() and not any(mark in text for mark in ("```", *OPENERS))


class TextRepair:
    """The text of one answer on its way to the client: to its stop, less any calls, out of its fence."""

    def __init__(self, answer: AnswerRepair) -> None:
        expected = answer.expected
        self._answer = answer
        self._stops = StopSequences(expected.stops) if expected.stops else None
        self._markup = MarkupCalls(answer.find_tool) if expected.finds_markup else None
        self._json = PlainJson() if expected.output_format else None
        self._has_calls = False
        # The reasoning, for as long as it is all that the model has written.
        self._thought = StringIO() if expected.finds_markup else None
        self.stop_sequence: str | None = None

    def note_reasoning(self, piece: str) -> None:
        """A model may write its call without ending its reasoning, where no server looks for one."""
        if self._thought:
            self._thought.write(piece)
            if self._thought.tell() > LONGEST_CALL:
                self._thought = None

    def feed(self, piece: str) -> str:
        """The text that may go on now."""
        if self._thought and piece.strip():
            self._thought = None
        if self._stops:
            piece = self._stops.feed(piece)
            if self._stops.found:
                self.stop_sequence, self._answer.is_stopped = self._stops.found, True
                self._answer.note("stop_sequence")
        if self._markup:
            piece = self._markup.feed(piece)
        return self._json.feed(piece) if self._json else piece

    def before_call(self) -> str:
        """The server has found a call itself, so whatever was held is only text."""
        self._has_calls = True
        text = self.finish("tool_calls")[0]
        self._markup = self._json = None
        return text

    def finish(self, reason: StopReason) -> tuple[str, list[ToolCall]]:
        """The rest of the text, and the calls that were in it. One that was cut off stays as it is."""
        is_last_word = reason not in ("length", "refusal") and not self._has_calls
        text, calls = self._stops.flush() if self._stops else "", list[ToolCall]()
        if self._markup:
            text = self._markup.feed(text)
            rest, calls = self._markup.finish(may_call=is_last_word)
            text += rest
        if calls:
            self._answer.note("call_markup")
        elif self._thought and is_last_word:
            calls = self._calls_in(self._thought.getvalue())
        if self._json:
            text = self._json.feed(text)
            if is_last_word and not calls:
                self._settle_json(self._json)
            elif reason == "length" and self._answer.expected.checks_format and not self._has_calls:
                self._answer.misses_format |= _is_prose(self._json.text())
            text += self._json.flush()
        return text, calls

    def _calls_in(self, reasoning: str) -> list[ToolCall]:
        markup = MarkupCalls(self._answer.find_tool)
        markup.feed(reasoning)
        if calls := markup.finish(may_call=True)[1]:
            self._answer.note("call_in_reasoning")
        return calls

    def _settle_json(self, json: PlainJson) -> None:
        answer, wanted = self._answer, self._answer.expected.output_format
        if json.unwrap():
            answer.note("json_fence")
        if wanted and answer.expected.checks_format:
            fits = is_valid(json.text(), wanted.schema) if wanted.schema else is_json_object(json.text())
            answer.misses_format |= not fits
