"""Repairs a tool's JSON Schema. Only schema positions are visited, never data or property names."""

import re
from typing import Any

from jan_api.conversation import Json
from jan_api.errors import FieldError
from jan_api.quirks import SchemaStyle
from jan_api.repairs.references import References
from jan_api.wire import encode

MAX_DEPTH = 64
# Authors of tools also write the types of their own language.
_TYPES = {name: name for name in ("string", "number", "integer", "boolean", "array", "object", "null", "any")}
_TYPES |= {
    "str": "string",
    "float": "number",
    "int": "integer",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_MAPS = frozenset({"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"})
_CHILDREN = frozenset(
    {"items", "prefixItems", "contains", "propertyNames"}
    | {"anyOf", "oneOf", "allOf", "not", "if", "then", "else"}
)
# These take a plain true or false everywhere.
_SWITCHES = frozenset(
    {"additionalProperties", "additionalItems", "unevaluatedProperties", "unevaluatedItems"}
)

_BOUNDS = ("minLength", "maxLength", "minItems", "maxItems")
_LARGEST_GRAMMAR_BOUND = 1999
_GRAMMAR_BREAKING_FORMATS = ("date", "time", "date-time")
# Class escapes, lookarounds, lazy or long repeats, and anchors in the middle.
_GRAMMAR_BREAKING = re.compile(r"\\(?![.()|{}*+?\[\]])|\(\?[^:]|[*+?}]\?|\d{3}\s*[,}]|(?<!\[)\^|\$")

_STRUCTURE_KEYWORDS = frozenset({"type", "description", "properties", "required", "items", "enum", "anyOf"})
_GEMINI_KEYWORDS = _STRUCTURE_KEYWORDS | {
    *("title", "nullable", "default", "format", "pattern", "minimum", "maximum"),
    *("minProperties", "maxProperties", *_BOUNDS),
}
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
# To a grammar, {} would mean only objects.
_ANY_ITEM = {"type": ["string", "number", "boolean", "object", "array", "null"]}

_ROOT_COMBINERS = frozenset({"anyOf", "oneOf", "allOf", "$ref"})
# What Anthropic's structured output refuses, and the formats that it takes.
_UNENFORCEABLE = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", *_BOUNDS),
    *("pattern", "uniqueItems", "minProperties", "maxProperties", "propertyNames"),
)
_ENFORCEABLE_FORMATS = (
    *_GRAMMAR_BREAKING_FORMATS,
    "duration",
    "email",
    "hostname",
    "uri",
    "ipv4",
    "ipv6",
    "uuid",
)


def repair_schema(schema: Json, style: SchemaStyle) -> Json:
    """The repaired copy of a tool's parameters."""
    root = schema if schema.keys() & {"type", "$ref"} else {"type": "object", **schema}
    if style in ("flat", "ollama") and root.keys() & _ROOT_COMBINERS:
        root = References(root).flatten_root()
    return _Repair(root, style).node(root, 0, ())


class _Repair:
    """Fits one schema, and all that it nests or refers to, to one style of upstream."""

    def __init__(self, root: Json, style: SchemaStyle) -> None:
        self._references = References(root)
        self._style = style
        self._takes_booleans = style in ("plain", "flat")
        self._kept = {"gemini": _GEMINI_KEYWORDS, "structure": _STRUCTURE_KEYWORDS}.get(style)
        self._inlines = style in ("gemini", "structure", "ollama")

    def node(self, original: Json, depth: int, enclosing: tuple[str, ...]) -> Json:
        if depth > MAX_DEPTH:
            raise FieldError("tools", f"has a schema that is nested over {MAX_DEPTH} levels deep; flatten it")
        node, enclosing = (
            self._references.inline(original, enclosing) if self._inlines else (dict(original), enclosing)
        )
        _correct(node)
        if self._inlines:
            _use_basic_keywords(node)
        if self._kept:
            node = self._simplify(node, self._kept)
        elif self._style in ("grammar", "llama.cpp", "ollama"):
            self._fit_grammar(node)
        elif self._style == "closed":
            _close(node)
        for name, value in node.items():
            if name in _MAPS and type(value) is dict:
                children = [it for it in value.items() if it[1] is not False or self._takes_booleans]
                node[name] = {key: self._child(child, depth, enclosing) for key, child in children}
            elif name in _CHILDREN and type(value) is list:
                node[name] = [self._child(child, depth, enclosing) for child in value]
            elif name in _CHILDREN or (name in _SWITCHES and type(value) is not bool):
                node[name] = self._child(value, depth, enclosing)
        self._complete(node, depth)
        return node

    def _child(self, child: Any, depth: int, enclosing: tuple[str, ...]) -> Any:
        if type(child) is str and child.lower() in _TYPES:
            child = {"type": child}
        elif child is True and not self._takes_booleans:
            child = {}
        return self.node(child, depth + 1, enclosing) if type(child) is dict else child

    def _complete(self, node: Json, depth: int) -> None:
        if node.get("type") == "any":
            del node["type"]
        elif "description" in node and node.keys() <= {"description", "title"}:
            node["type"] = "string"
        if node.get("type") == "object" and node.get("properties") is None:
            node["properties"] = {}
            if depth and self._style == "llama.cpp":
                # Its grammar takes listed properties to be the only ones, and would allow nothing but {}.
                node.setdefault("additionalProperties", True)
        if self._style == "llama.cpp" and node.get("type") == "array" and "prefixItems" not in node:
            node["items"] = _fit_items(node.get("items", _ANY_ITEM))

    def _fit_grammar(self, node: Json) -> None:
        if node.get("format") in _GRAMMAR_BREAKING_FORMATS:
            _drop_hint(node, "format")
        if type(node.get("pattern")) is str and not _compiles_to_grammar(node["pattern"]):
            _drop_hint(node, "pattern")
        for name in _BOUNDS:
            if type(node.get(name)) in (int, float) and node[name] > _LARGEST_GRAMMAR_BOUND:
                del node[name]
        if "$ref" in node and self._references.resolve(node["$ref"]) is None:
            del node["$ref"]

    def _simplify(self, node: Json, kept: frozenset[str]) -> Json:
        if self._style == "gemini":
            _fit_gemini(node)
        return {name: value for name, value in node.items() if name in kept}


def _correct(node: Json) -> None:
    if type(name := node.get("type")) is str:
        node["type"] = _TYPES.get(name.lower(), name)
    # Go writes an empty list as null, and the oldest draft of JSON Schema had a boolean here.
    if type(node.get("required", [])) is not list:
        del node["required"]


def _fit_items(items: Any) -> Any:
    """On llama-server, gpt-oss's template fails without `items`, and Gemma 4's on a list of types there."""
    if type(items) is dict and items.keys() == {"type"} and type(items["type"]) is list:
        return {"anyOf": [{"type": name} for name in items["type"]]}
    return items


def _use_basic_keywords(node: Json) -> None:
    """For a schema whose references are written out."""
    node.pop("$defs", None)
    node.pop("definitions", None)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "oneOf" in node:
        node["anyOf"] = node.pop("oneOf")


def _fit_gemini(node: Json) -> None:
    if type(types := node.get("type")) is list:
        others = [name for name in node.pop("type") if name != "null"] or ["null"]
        node |= {"type": others[0]} if len(others) == 1 else {"anyOf": [{"type": name} for name in others]}
        if len(others) < len(types):
            node["nullable"] = True
    if "format" in node and node["format"] not in ("enum", "date-time"):
        _drop_hint(node, "format")
    if type(values := node.get("enum")) is list and not all(type(value) is str for value in values):
        if "anyOf" not in node:
            node.setdefault("type", _JSON_TYPES.get(type(values[0]), "object"))
        _restate(node, "enum")
    if node.get("type") == "array":
        node.setdefault("items", {})
    if type(node.get("required")) is list:
        defined = node["properties"] if type(node.get("properties")) is dict else {}
        node["required"] = [name for name in node["required"] if type(name) is str and name in defined]


def _close(node: Json) -> None:
    if "oneOf" in node:
        node["anyOf"] = node.pop("oneOf")
    if "format" in node and node["format"] not in _ENFORCEABLE_FORMATS:
        _restate(node, "format")
    for name in _UNENFORCEABLE:
        if name in node:
            _restate(node, name)
    if node.get("type") == "object" or "properties" in node:
        node.setdefault("additionalProperties", False)


def _compiles_to_grammar(pattern: str) -> bool:
    return pattern.startswith("^") and pattern.endswith("$") and not _GRAMMAR_BREAKING.search(pattern[1:-1])


def _drop_hint(node: Json, keyword: str) -> None:
    """Worth a mention in a description that is there anyway."""
    if "description" in node:
        _restate(node, keyword)
    else:
        del node[keyword]


def _restate(node: Json, keyword: str) -> None:
    value = node.pop(keyword)
    rule = f"({keyword}: {value if type(value) is str else encode(value).decode()})"
    node["description"] = f"{node['description']} {rule}" if node.get("description") else rule
