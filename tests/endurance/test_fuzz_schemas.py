import copy
import json
from typing import get_args

from hypothesis import example, given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from jan_api.errors import FieldError
from jan_api.quirks import SchemaStyle
from jan_api.repairs.schemas import repair_schema

TYPES = ["string", "integer", "array", "object", "null"]
REFERENCES = ["#", "#/$defs/type", "#/properties/items", "#/anyOf/0", "#/$defs/gone", "other.json"]
# Names that are also keywords catch a repair that takes data for a schema.
names = st.sampled_from(["type", "items", "properties", "description", "format"])
styles = st.sampled_from(get_args(SchemaStyle))
LOOKS_LIKE_A_SCHEMA = {"type": "object", "format": "date", "items": "string"}

LEAF_KEYWORDS = {
    "type": st.sampled_from([*TYPES, ["string", "null"], ["integer", "string"], ["null"]]),
    "description": st.just("Text."),
    "format": st.sampled_from(["date", "date-time", "uri"]),
    "pattern": st.sampled_from(["^a+$", "\\d", "^(?=a)a{1,5000}$"]),
    "maxLength": st.sampled_from([5, 100_000]),
    "enum": st.sampled_from([["a"], [1, None], [LOOKS_LIKE_A_SCHEMA]]),
    "const": st.sampled_from(["a", 1]),
    "default": st.just(LOOKS_LIKE_A_SCHEMA),
    "required": st.lists(names, unique=True, max_size=2),
    "$ref": st.sampled_from(REFERENCES),
}


def objects(keywords):
    entry = st.one_of(st.tuples(st.just(keyword), values) for keyword, values in keywords.items())
    return st.lists(entry, max_size=4).map(dict)


def nesting_keywords(children):
    return {
        **dict.fromkeys(["properties", "$defs"], st.dictionaries(names, children, max_size=3)),
        **dict.fromkeys(["anyOf", "oneOf", "allOf"], st.lists(children, min_size=1, max_size=3)),
        **dict.fromkeys(["items", "not", "additionalProperties"], children),
    }


def nested(children):
    return objects(LEAF_KEYWORDS | nesting_keywords(children))


valid_schemas = nested(st.recursive(objects(LEAF_KEYWORDS) | st.booleans(), nested, max_leaves=12))
keywords = st.sampled_from([*LEAF_KEYWORDS, *nesting_keywords(st.none())])
any_json = st.recursive(
    st.sampled_from([None, True, False, 0, 1e9, "", "any", *TYPES, *REFERENCES]),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(keywords, children, max_size=4),
    max_leaves=20,
)


@given(st.dictionaries(keywords, any_json, max_size=5), styles)
def test_any_object_is_repaired_or_refused_and_is_itself_left_alone(schema, style):
    before = copy.deepcopy(schema)
    try:
        repaired = repair_schema(schema, style)
    except FieldError as error:
        assert error.param == "tools"
    else:
        assert json.loads(json.dumps(repaired)) == repaired
    assert schema == before


@given(valid_schemas, styles)
@example({"type": ["null"]}, "gemini")
def test_a_valid_schema_stays_valid(schema, style):
    Draft202012Validator.check_schema(repair_schema(schema, style))


@given(valid_schemas, styles)
@example({"description": "Text.", "format": "date"}, "grammar")
@example({"description": "Text.", "$ref": "#/$defs/gone"}, "grammar")
def test_a_repaired_schema_needs_no_second_repair(schema, style):
    """One gateway may stand behind another."""
    once = repair_schema({"type": "object", "properties": {"value": schema}}, style)
    assert repair_schema(once, style) == once


@given(st.dictionaries(names, valid_schemas, min_size=1), styles)
def test_parameters_keep_their_names_and_order(properties, style):
    repaired = repair_schema({"type": "object", "properties": properties}, style)
    assert list(repaired["properties"]) == list(properties)


@given(valid_schemas)
def test_data_that_looks_like_a_schema_is_not_repaired(schema):
    data = {"default": LOOKS_LIKE_A_SCHEMA, "enum": [LOOKS_LIKE_A_SCHEMA]}
    repaired = repair_schema({"type": "object", "properties": {"value": schema | data}}, "grammar")
    assert {keyword: repaired["properties"]["value"][keyword] for keyword in data} == data
