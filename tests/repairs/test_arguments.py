"""A call's name and arguments, held to the tools on offer."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from jan_api.conversation import Tool
from jan_api.repairs.answer import AnswerRepair, Expected
from jan_api.repairs.tools import fit_name

INTEGER, STRING, BOOLEAN = ({"type": name} for name in ("integer", "string", "boolean"))
INTEGERS = {"type": "array", "items": INTEGER}


def taking(**properties):
    return {"type": "object", "properties": properties}


def offering(*tools, hidden=()):
    offered = tuple(Tool(fit_name(tool.name), "", tool.schema) for tool in tools)
    return AnswerRepair(Expected((*tools, *hidden), offered), [])


def through(schema, *pieces):
    """What goes out for each piece and at the end, and the repairs that were noted."""
    answer = offering(Tool("f", "", schema))
    call = answer.call("f")
    return [*map(call.feed, pieces), call.flush()], answer.made


def repaired(schema, arguments):
    (whole, made), (in_pieces, _) = through(schema, arguments), through(schema, *arguments)
    assert "".join(whole) == "".join(in_pieces)
    assert made == ([] if "".join(whole) == arguments else ["argument_types"])
    return "".join(whole)


@pytest.mark.parametrize(
    ("schema", "given", "meant"),
    [
        (INTEGER, "2000.0", "2000"),
        (INTEGER, "2e3", "2000"),
        (INTEGER, '"-7"', "-7"),
        (INTEGER, '"30.0"', "30"),
        (INTEGER, '"123456789012345678901234567890"', "123456789012345678901234567890"),
        ({"type": "number"}, '"0.10"', "0.10"),
        (BOOLEAN, '"false"', "false"),
        (BOOLEAN, '"True"', "true"),
        (STRING, "1.10", '"1.10"'),
        (INTEGERS, '"[1, 2]"', "[1,2]"),
        (INTEGERS, '"[\\"1\\", 2.0]"', "[1,2]"),
        (
            taking(n=INTEGER),
            '{"n": "1", "exact": 0.30000000000000000001}',
            '{"n":1,"exact":0.30000000000000000001}',
        ),
        ({"anyOf": [INTEGER, {"type": "null"}]}, '"5"', "5"),
        ({"type": ["integer", "null"]}, '"null"', "null"),
        ({"anyOf": [{"enum": ["auto"]}, INTEGER]}, '"5"', "5"),
        ({"enum": [1, 2]}, '"2"', "2"),
        ({"$ref": "#/$defs/count"}, '"5"', "5"),
        ({"type": "array", "prefixItems": [STRING, INTEGER]}, '["1", "2"]', '["1",2]'),
        ({"type": "object", "additionalProperties": BOOLEAN}, '{"a": "true"}', '{"a":true}'),
    ],
)
def test_a_value_gets_its_declared_type_and_nothing_else_moves(schema, given, meant):
    written = '{ "text": "caf\\u00e9, \\"x\\": {",\n "value":  %s , "last": 1.50}'
    schema = taking(text=STRING, value=schema) | {"$defs": {"count": INTEGER}}
    assert repaired(schema, written % given) == written % meant


@pytest.mark.parametrize(
    ("schema", "given"),
    [
        (INTEGER, "2.5"),
        (INTEGER, "1e400"),
        (INTEGER, "1e99999999999999999999"),
        (INTEGER, '"007"'),
        (INTEGER, '"5 seconds"'),
        (INTEGER, '""'),
        (INTEGER, "null"),
        (INTEGER, "true"),
        (INTEGER | {"minimum": 10}, '"5"'),
        ({"type": "number"}, '"NaN"'),
        (BOOLEAN, '"yes"'),
        (BOOLEAN, "1"),
        (STRING, '["ls", "-l"]'),
        (STRING, '{"name": "Paris"}'),
        (INTEGERS, "5"),
        (INTEGERS, '"1, 2"'),
        (INTEGERS, '"[1, 2"'),
        (taking(n=INTEGER), '{"n": "1", "n": "2"}'),
        ({"type": ["integer", "string"]}, "5.0"),
        ({"anyOf": [INTEGERS, {"type": "array", "items": STRING}]}, '[1, "2"]'),
        ({"type": "Integer"}, '"5"'),
        ({"description": "Anything."}, "5"),
    ],
)
def test_a_value_with_no_valid_reading_or_with_two_stays(schema, given):
    assert repaired(taking(value=schema), f'{{"value": {given}}}') == f'{{"value": {given}}}'


@pytest.mark.parametrize("arguments", ['{"n": "1"}', '{"n": "1", "path": "a", "other": 1}'])
def test_a_call_that_would_still_be_invalid_stays(arguments):
    schema = taking(n=INTEGER, path=STRING) | {"required": ["path"], "additionalProperties": False}
    assert repaired(schema, arguments) == arguments


def test_arguments_that_were_cut_off_stay_cut_off():
    arguments = '{"n": "1", "list": "[1]", "text": "a"}'
    for end in range(len(arguments)):
        assert repaired(taking(n=INTEGER, list=INTEGERS), arguments[:end]) == arguments[:end]


def test_codex_gets_the_integers_that_it_declares_as_numbers():
    schema, arguments = taking(yield_time_ms={"type": "number"}), '{"yield_time_ms": 2000.0}'
    answer = offering(Tool("exec_command", "", schema), Tool("other", "", schema))
    assert answer.call("exec_command").whole(arguments) == '{"yield_time_ms": 2000}'
    assert answer.call("other").whole(arguments) == arguments


def test_an_object_inside_a_string_comes_out():
    assert repaired(taking(n=INTEGER), json.dumps('{"n": "1"}')) == '{"n": 1}'
    assert repaired(taking(n=INTEGER), json.dumps("[1]")) == '"[1]"'


def test_text_in_arguments_streams_and_other_values_wait_only_for_their_own_end():
    pieces = ['{"n": ', "1", "2", ', "text": "a', "\\", '"b', '"}']
    out, _ = through(taking(n=INTEGER, text=STRING), *pieces)
    assert out == ['{"n": ', "", "", '12, "text": "a', "\\", '"b', '"}', ""]


def test_a_reference_to_a_url_is_not_fetched(upstream):
    schema = taking(n=INTEGER, other={"$ref": f"{upstream.url}/schema"})
    assert repaired(schema, '{"n": "1", "other": 1}') == '{"n": "1", "other": 1}'
    assert upstream.probes == []


def test_a_schema_that_would_take_forever_is_not_followed_to_its_end():
    doubling = {f"s{n}": {"allOf": [{"$ref": f"#/$defs/s{n + 1}"}] * 2} for n in range(60)}
    defined = {"$defs": doubling | {"s60": {}}}
    for endless in ({"$ref": "#/$defs/s0"}, {"not": {"$ref": "#/$defs/s0"}}, {"$ref": "#/properties/x"}):
        assert through(taking(n=INTEGER, x=endless) | defined, '{"n": "1", "x": 1}')[1] == []
    backtracking = taking(n=INTEGER, x=STRING | {"pattern": "^(a+)+$"})
    assert through(backtracking, json.dumps({"n": "1", "x": "a" * 99 + "!"}))[1] == ["argument_types"]


_TEXTS = st.sampled_from(["1", "2.0", "true", "False", "null", "[1]", "{}", '"', "\\", "},", "é", ""])
_SCALARS = {
    "string": _TEXTS,
    "integer": st.integers(),
    "number": st.sampled_from([1, 2.0, 2.5, 1e30]),
    "boolean": st.booleans(),
    "null": st.none(),
}
_NAMES = st.sampled_from(["a", "b", "type", '"'])
_VALUES = st.recursive(
    st.one_of(*_SCALARS.values()),
    lambda it: st.lists(it, max_size=2) | st.dictionaries(_NAMES, it),
    max_leaves=4,
)


def _object(members):
    schema = taking(**{name: it[0] for name, it in members.items()}) | {"required": [*members]}
    return schema, {name: it[1] for name, it in members.items()}


def _grown(typed):
    return st.one_of(
        st.dictionaries(_NAMES, typed).map(_object),
        typed.map(lambda it: ({"type": "array", "items": it[0]}, [it[1]] * 2)),
        typed.map(lambda it: ({"allOf": [it[0], {}]}, it[1])),
        st.tuples(typed, typed).map(lambda two: ({"anyOf": [two[0][0], two[1][0]]}, two[1][1])),
    )


# A schema, with a value that is valid by it.
_TYPED = st.recursive(
    st.one_of(
        *(st.tuples(st.just({"type": name}), values) for name, values in _SCALARS.items()),
        _VALUES.map(lambda value: ({"enum": [value, 1, "1"]}, value)),
        _VALUES.map(lambda value: ({}, value)),
    ),
    _grown,
    max_leaves=6,
)
_CALLS = st.dictionaries(_NAMES, _TYPED).map(_object)


@given(_CALLS, st.sampled_from([None, 2]), st.booleans(), st.integers(1, 9))
def test_a_valid_call_is_never_changed(call, indent, escapes, size):
    schema, value = call
    Draft202012Validator(schema).validate(value)
    text = json.dumps(value, indent=indent, ensure_ascii=escapes)
    frames = [text[at : at + size] for at in range(0, len(text), size)]
    answer = offering(Tool("f", "", schema))
    relayed = answer.call("f")
    passed = [it for frame in frames for it in relayed.relay(frame, frame.encode(), None)]
    assert (passed, answer.made) == ([frame.encode() for frame in frames], [])
    assert repaired(schema, text) == text


def _same_but_for_type(before, after):
    if isinstance(before, dict) and isinstance(after, dict):
        return [*before] == [*after] and all(map(_same_but_for_type, before.values(), after.values()))
    if isinstance(before, list) and isinstance(after, list):
        return len(before) == len(after) and all(map(_same_but_for_type, before, after))
    if isinstance(before, str) != isinstance(after, str):
        text, other = (before, after) if isinstance(before, str) else (after, before)
        return _same_but_for_type(False if text == "False" else json.loads(text), other)
    return before == after


@given(_CALLS, st.data())
def test_a_changed_call_is_valid_and_has_the_same_values(call, data):
    schema, value = call
    spoilt = {name: data.draw(st.sampled_from([it, json.dumps(it)]) | _VALUES) for name, it in value.items()}
    if (result := repaired(schema, json.dumps(spoilt))) != json.dumps(spoilt):
        Draft202012Validator(schema).validate(json.loads(result))
        assert _same_but_for_type(spoilt, json.loads(result))


@given(_CALLS, st.text('{}[]":,\\ a1', max_size=20))
def test_text_that_is_no_json_passes_whole(call, text):
    assert "".join(through(call[0], "{?", *text)[0]) == "{?" + text


LONG = "a.very.long/name " * 5
TOOLS = [
    Tool(name, "", {}) for name in ("Read", "get-sum", "web__search", "a__list", "b__list", "Go", "GO", LONG)
]


@pytest.mark.parametrize(
    ("called", "meant"),
    [
        ("read", "Read"),
        (" Read\n", "Read"),
        ("Read<|channel|>commentary", "Read"),
        ("functions.read", "Read"),
        ("getSum", "get-sum"),
        ("web.search", "web__search"),
        ("search", "web__search"),
        (fit_name(LONG).upper(), LONG),
    ],
)
def test_a_name_becomes_the_one_offered_tool_that_it_can_mean(called, meant):
    answer = offering(*TOOLS)
    assert (answer.call(called).name, answer.made) == (meant, ["tool_name"])


@pytest.mark.parametrize("called", ["Read", "Go", "go", "list", "Reed", "Read2", "<|x|>", "READ_", "hidden"])
def test_any_other_name_stays(called):
    answer = offering(*TOOLS, hidden=[Tool("Hidden", "", {}), Tool("READ_", "", {})])
    assert (answer.call(called).name, answer.made) == (called, [])
