"""An answer's text: calls that were left in it, stop sequences, and JSON in a code fence."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jan_api.conversation import OutputFormat, Tool
from jan_api.repairs.answer import AnswerRepair, Expected

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "limit": {"type": "integer"}}}
TOOLS = (Tool("Read", "", SCHEMA),)
MARKUP = Expected(TOOLS, TOOLS, finds_markup=True)
QWEN = "<function=Read>\n<parameter=path>\n12\n</parameter>\n<parameter=limit>\n5\n</parameter>\n</function>"
HERMES = '<tool_call>\n{"name": "Read", "arguments": {"path": "12", "limit": 5}}\n</tool_call>'
CALL = ("Read", {"path": "12", "limit": 5})


def run(expected, pieces, reason="end"):
    text = AnswerRepair(expected, []).text()
    said = "".join(map(text.feed, pieces))
    rest, calls = text.finish(reason)
    return said + rest, [(call.name, json.loads(call.arguments)) for call in calls]


def read(expected, answer, reason="end"):
    whole = run(expected, [answer], reason)
    assert run(expected, answer, reason) == whole
    return whole


@pytest.mark.parametrize(
    "markup",
    [
        QWEN,
        f"{QWEN}\n</tool_call>\n",
        f"<tool_call>\n{QWEN}\n</tool_call>",
        HERMES,
        HERMES.removesuffix("</tool_call>"),
        HERMES.replace("arguments", "parameters"),
        '<function=Read>{"path": "12", "limit": 5}</function>',
        '[TOOL_CALLS]Read[ARGS]{"path": "12", "limit": 5}',
        "<tool_call>Read\n<arg_key>path</arg_key><arg_value>12</arg_value>\n"
        "<arg_key>limit</arg_key><arg_value>5</arg_value></tool_call>",
    ],
)
@pytest.mark.parametrize("before", ["", "Let me look.\n\n", "```sh\nls\n```\n", "<tool_call> is the tag.\n"])
def test_markup_that_ends_the_answer_is_a_call(before, markup):
    assert read(MARKUP, before + markup) == (before, [CALL])
    assert read(MARKUP, f"{before}{markup}\n{markup}") == (before, [CALL, CALL])


def test_a_line_break_in_a_string_need_not_be_escaped():
    markup = '<tool_call>{\n"name": "Read", "arguments": {"path": "a\n\t\\"b\\n"}}</tool_call>'
    assert read(MARKUP, markup) == ("", [("Read", {"path": 'a\n\t"b\n'})])


def test_a_value_keeps_its_lines_and_may_speak_of_markup():
    value = "  a\n\n```\n</function> and </parameter> close\n</tool_call>\n"
    markup = f"<function=Read>\n<parameter=path>\n{value}\n</parameter>\n</function>"
    assert read(MARKUP, markup) == ("", [("Read", {"path": value})])


@pytest.mark.parametrize(
    "answer",
    [
        f"Write it as {HERMES}",
        f"Like so:\n\n    {HERMES}",
        f"```xml\n{HERMES}\n```",
        f"```\n{QWEN}",
        f"````\n```\n{QWEN}",
        f"1. ~~~\n{QWEN}",
        f"{HERMES}\nThat is how a call looks.",
        HERMES.replace("Read", "Write"),
        QWEN.replace("Read", "Write"),
        HERMES[:-20],
        QWEN.removesuffix("</function>"),
        QWEN.replace("</parameter>", "", 1),
        QWEN.replace("limit", "path"),
        '<tool_call>{"name": "Read", "path": "12"}</tool_call>',
        '{"name": "Read", "arguments": {}}',
        "<tool_call>",
        "</think>",
    ],
)
def test_other_markup_is_text(answer):
    assert read(MARKUP, answer) == (answer, [])


def test_markup_is_text_in_an_answer_that_was_cut_off_or_has_a_real_call():
    assert read(MARKUP, HERMES, "length") == (HERMES, [])
    text = AnswerRepair(MARKUP, []).text()
    assert (text.feed(HERMES), text.before_call(), text.feed(QWEN)) == ("", HERMES, QWEN)
    assert text.finish("tool_calls") == ("", [])


@pytest.mark.parametrize(
    "line", ["<div>", "<tool_call> opens a call", "[1] A note", HERMES, "<function=Other>"]
)
def test_text_goes_on_once_it_is_seen_to_be_no_call(line):
    text, answer = AnswerRepair(MARKUP, []).text(), f"{line}\nAnd so on, for a little while.\n"
    assert "".join(map(text.feed, answer)) == answer


_BITS = st.sampled_from([QWEN, HERMES, "<tool_call>", "</tool_call>", "<", "{", "```", "\n", "\n", " ", "a"])


@given(st.lists(_BITS, max_size=8))
def test_no_text_is_lost_but_the_calls_at_its_end(bits):
    answer = "".join(bits)
    text, calls = read(MARKUP, answer)
    assert answer.startswith(text)
    assert answer[len(text) :].count("Read") == len(calls)
    assert calls or text == answer


@given(st.lists(st.text("abc", min_size=1, max_size=3), min_size=1, max_size=3), st.text("abc "))
def test_text_ends_at_the_first_stop_sequence_to_be_completed(stops, answer):
    ends = [end for end in range(len(answer) + 1) if answer[:end].endswith(tuple(stops))]
    said = answer[: ends[0]] if ends else answer
    matched = max((stop for stop in stops if ends and said.endswith(stop)), key=len, default="")
    assert read(Expected(stops=stops), answer) == (said.removesuffix(matched), [])


def test_only_what_may_open_a_stop_sequence_waits():
    text = AnswerRepair(Expected(stops=["END"]), []).text()
    assert [*map(text.feed, ["The ", "EN", "?", " EN", "D", "x"])] == ["The ", "", "EN?", " ", "", ""]


JSON = Expected(output_format=OutputFormat())
OBJECT = '{"code": "```json\\n1\\n```"}'


@pytest.mark.parametrize(
    "form", ["```json\n%s\n```", "\n```\n%s\n```\n", "```JSON\n%s", "Here:\n```json\n%s\n```\nBye."]
)
def test_json_comes_out_of_its_fence(form):
    assert read(JSON, form % OBJECT) == (OBJECT, [])


@pytest.mark.parametrize(
    "answer",
    [f" {OBJECT}\n", '"```1```"', "I cannot.", '```json\n{"a": \n```', "```\n1\n```\n```\n2\n```", ""],
)
def test_anything_else_that_was_to_be_json_stays(answer):
    assert read(JSON, answer) == (answer, [])


@pytest.mark.parametrize(
    ("answer", "misses"), [("Well, I", True), ('{"a', False), ("", False), ("So:\n<tool_call>{", False)]
)
def test_an_answer_that_was_cut_off_is_asked_for_again_only_if_it_is_prose(answer, misses):
    repair = AnswerRepair(Expected(output_format=OutputFormat(), checks_format=True), [])
    text = repair.text()
    assert text.feed(answer) + text.finish("length")[0] == answer
    assert repair.misses_format == misses


def test_plain_json_is_not_held_back():
    assert [*map(AnswerRepair(JSON, []).text().feed, ["\n", '{"a"', ": 1}"])] == ["", '\n{"a"', ": 1}"]
