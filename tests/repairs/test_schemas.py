import json

import pytest

from jan_api.errors import FieldError
from jan_api.repairs.schemas import MAX_DEPTH, repair_schema

STRING = {"type": "string"}
EMPTY = {"type": "object", "properties": {}}


def holding(**properties):
    return {"type": "object", "properties": properties}


def repaired(node, style="grammar", **root):
    return repair_schema(holding(value=node) | root, style)["properties"]["value"]


@pytest.mark.parametrize("style", ["plain", "flat", "grammar", "gemini"])
@pytest.mark.parametrize(
    ("broken", "sound"),
    [
        ({"description": "A."}, {"description": "A.", "type": "string"}),
        ({"type": "object"}, EMPTY),
        ("string", STRING),
        ("Integer", {"type": "integer"}),
        ({"type": "any"}, {}),
        ({"type": "String"}, STRING),
        ({"type": "dict", "required": None}, EMPTY),
    ],
)
def test_the_common_mistakes_are_mended_at_every_schema_position(style, broken, sound):
    assert repaired(broken, style) == sound
    assert repaired({"type": "array", "items": broken}, style)["items"] == sound
    assert repaired({"anyOf": [broken]}, style) == {"anyOf": [sound]}
    assert repaired({"properties": {"inner": broken}}, style) == {"properties": {"inner": sound}}


def test_ollama_gets_a_schema_in_the_keywords_that_it_shows_to_the_model():
    city = {"type": "string", "enum": ["Oslo"], "maxLength": 9}
    written = holding(value={"oneOf": [{"$ref": "#/$defs/City"}, {"const": 1}]}) | {"$defs": {"City": city}}
    assert repair_schema(written, "ollama") == holding(value={"anyOf": [city, {"enum": [1]}]})


@pytest.mark.parametrize("keyword", ["oneOf", "allOf", "prefixItems"])
def test_lists_of_schemas_are_visited(keyword):
    assert repaired({keyword: [{"type": "object"}]}) == {keyword: [EMPTY]}


@pytest.mark.parametrize("schema", [{}, {"type": "object"}, {"type": "object", "properties": None}])
def test_empty_parameters_become_an_object_with_no_properties(schema):
    assert repair_schema(schema, "llama.cpp") == EMPTY


@pytest.mark.parametrize(
    "node",
    [
        {"description": "A.", "enum": [1, 2]},
        {"description": "A.", "$ref": "#"},
        {
            "type": "string",
            "default": {"type": "object"},
            "examples": [{"description": "x"}],
            "const": "string",
        },
        holding(pattern=STRING, format=STRING, description=STRING, type=STRING, maxLength=STRING),
        {"type": "string", "pattern": "^(?:[a-z]+\\.)+[^A-Z]{1,20}$", "maxLength": 1999, "format": "uri"},
        {"type": "integer", "maximum": 9007199254740991},
    ],
)
def test_what_is_sound_is_unchanged(node):
    assert repaired(node) == node


@pytest.mark.parametrize(
    "pattern",
    [
        "[a-z]+",
        "^a",
        "^(?!\\.)a$",
        "^\\d+$",
        "^[\\s\\S]{0,300}$",
        "^a\\-b$",
        "^a\\/b$",
        "^a$|^b$",
        "^a+?$",
        "^a\\$",
    ],
)
def test_a_pattern_that_breaks_a_grammar_moves_to_the_description(pattern):
    assert repaired(STRING | {"pattern": pattern}) == STRING
    node = STRING | {"pattern": pattern, "description": "A."}
    assert repaired(node, "llama.cpp") == STRING | {"description": f"A. (pattern: {pattern})"}
    assert repaired(node, "plain") == node


@pytest.mark.parametrize(
    "extra",
    [{"format": name} for name in ("date", "time", "date-time")]
    + [{"maxLength": 2000}, {"maxLength": 524288.0}, {"minItems": 10_000}, {"$ref": "#/$defs/gone"}],
)
def test_formats_bounds_and_references_that_break_a_grammar_go(extra):
    assert repaired(STRING | extra) == STRING
    assert repaired(STRING | extra, "plain") == STRING | extra


def test_true_and_false_as_schemas_are_kept_from_a_grammar():
    schema = holding(anything=True, forbidden=False) | {"additionalProperties": False}
    assert repair_schema(schema, "grammar") == holding(anything={}) | {"additionalProperties": False}
    assert repair_schema(schema, "plain") == schema


def test_a_leaf_that_loses_its_last_keyword_gains_a_type():
    assert repaired({"description": "A.", "format": "date"}) == STRING | {"description": "A. (format: date)"}


def test_a_free_form_object_stays_free_under_llama_cpps_grammar():
    assert repaired({"type": "object"}, "llama.cpp") == EMPTY | {"additionalProperties": True}


def test_the_last_resort_keeps_only_the_structure():
    node = {"type": "array", "maxItems": 5, "items": {"$ref": "#/$defs/word"}}
    defs = {"$defs": {"word": STRING | {"pattern": "^a$", "description": "A."}}}
    assert repaired(node, "structure", **defs) == {"type": "array", "items": STRING | {"description": "A."}}


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ({"type": "array", "uniqueItems": True}, {"type": "array", "items": {}}),
        (
            {"type": "number", "exclusiveMinimum": 0, "$schema": "x", "minimum": 0},
            {"type": "number", "minimum": 0},
        ),
        ({"type": "object", "propertyNames": STRING, "additionalProperties": False}, EMPTY),
        (holding(uniqueItems=STRING), holding(uniqueItems=STRING)),
        ({"type": ["string", "null"]}, STRING | {"nullable": True}),
        ({"oneOf": [{"const": "a"}]}, {"anyOf": [{"enum": ["a"]}]}),
        ({"description": "A.", "enum": [1, 2]}, {"description": "A. (enum: [1,2])", "type": "integer"}),
        (holding(a=STRING) | {"required": ["a", "b"]}, holding(a=STRING) | {"required": ["a"]}),
        ({"allOf": [holding(a=STRING), holding(b=STRING)]}, holding(a=STRING, b=STRING)),
    ],
)
def test_gemini_gets_only_the_keywords_that_it_knows(node, expected):
    assert repaired(node, "gemini") == expected


def test_a_recursive_reference_is_written_out_once():
    defs = {"$defs": {"tree": holding(child={"$ref": "#/$defs/tree"})}}
    assert repaired({"$ref": "#/$defs/tree"}, "gemini", **defs) == holding(child=EMPTY)


def test_references_cannot_multiply_a_schemas_size():
    defs = {
        f"d{n}": holding(a={"$ref": f"#/$defs/d{n + 1}"}, b={"$ref": f"#/$defs/d{n + 1}"}) for n in range(40)
    }
    schema = holding(value={"$ref": "#/$defs/d0"}) | {"$defs": defs}
    assert len(json.dumps(repair_schema(schema, "gemini"))) < 25 * len(json.dumps(schema))


def test_a_union_at_the_root_becomes_one_object():
    by_id = holding(kind={"const": "id"}, id=STRING) | {"required": ["kind", "id"]}
    by_name = holding(kind={"const": "name"}, name=STRING) | {"required": ["kind", "name"]}
    kind = {"anyOf": [{"const": "id"}, {"const": "name"}]}
    expected = holding(kind=kind, id=STRING, name=STRING) | {"required": ["kind"]}
    assert repair_schema({"oneOf": [by_id, by_name]}, "flat") == expected


def test_a_closed_schema_says_in_words_what_anthropic_cannot_enforce():
    schema = holding(age={"type": "integer", "minimum": 0}, mail=STRING | {"format": "email"})
    age = {"type": "integer", "description": "(minimum: 0)"}
    expected = holding(age=age, mail=STRING | {"format": "email"}) | {"additionalProperties": False}
    assert repair_schema(schema, "closed") == expected


def test_a_schema_that_is_nested_too_deeply_is_refused():
    schema = STRING
    for _ in range(MAX_DEPTH + 1):
        schema = holding(inner=schema)
    with pytest.raises(FieldError, match=r"`tools` has a schema that is nested over 64 levels"):
        repair_schema(schema, "plain")
