"""Repairs a tool's JSON Schema. Only schema positions are visited, never data or property names."""

import re
from typing import Any
from urllib.parse import unquote

from jan_api.conversation import Json
from jan_api.errors import FieldError
from jan_api.quirks import SchemaStyle

MAX_DEPTH = 64
_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
_MAPS = frozenset({"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"})
_CHILDREN = frozenset(
    {
        "items",
        "prefixItems",
        "anyOf",
        "oneOf",
        "allOf",
        "not",
        "if",
        "then",
        "else",
        "contains",
        "propertyNames",
    }
)
# These take a plain true or false everywhere.
_SWITCHES = frozenset(
    {"additionalProperties", "additionalItems", "unevaluatedProperties", "unevaluatedItems"}
)

_BOUNDS = ("minLength", "maxLength", "minItems", "maxItems")
_LARGEST_GRAMMAR_BOUND = 1999
_GRAMMAR_BREAKING_FORMATS = ("date", "time", "date-time")
# Class escapes, lookarounds, lazy or long repeats, and anchors in the middle.
_GRAMMAR_BREAKING = re.compile(r"\\[^.()|{}*+?\[\]]|\(\?[^:]|[*+?}]\?|\d{3}\s*[,}]|(?<!\[)\^|\$")

_STRUCTURE_KEYWORDS = frozenset({"type", "description", "properties", "required", "items", "enum", "anyOf"})
_GEMINI_KEYWORDS = _STRUCTURE_KEYWORDS | {
    *("title", "nullable", "default", "format", "pattern", "minimum", "maximum"),
    *("minProperties", "maxProperties", *_BOUNDS),
}
# Bounds the growth of a schema whose references are written out.
_MAX_INLINED_REFERENCES = 200


def repair_schema(schema: Json, style: SchemaStyle) -> Json:
    """The repaired copy of a tool's parameters."""
    root = schema if schema.keys() & {"type", "$ref"} else {"type": "object", **schema}
    return _Repair(root, style).node(root, 0, ())


class _Repair:
    def __init__(self, root: Json, style: SchemaStyle) -> None:
        self._root = root
        self._style = style
        self._kept = {"gemini": _GEMINI_KEYWORDS, "structure": _STRUCTURE_KEYWORDS}.get(style)
        self._inlined = 0

    def node(self, original: Json, depth: int, references: tuple[str, ...]) -> Json:
        if depth > MAX_DEPTH:
            raise FieldError("tools", f"has a schema that is nested over {MAX_DEPTH} levels deep; flatten it")
        node = dict(original)
        if self._kept:
            node, references = self._simplify(node, references)
            node = {name: value for name, value in node.items() if name in self._kept}
        for name, value in node.items():
            if name in _MAPS and type(value) is dict:
                node[name] = {key: self._child(child, depth, references) for key, child in value.items()}
            elif name in _CHILDREN and type(value) is list:
                node[name] = [self._child(child, depth, references) for child in value]
            elif name in _CHILDREN or (name in _SWITCHES and type(value) is not bool):
                node[name] = self._child(value, depth, references)
        self._complete(node, depth)
        if self._style in ("grammar", "llama.cpp"):
            self._fit_grammar(node)
        return node

    def _child(self, child: Any, depth: int, references: tuple[str, ...]) -> Any:
        if type(child) is str and child.lower() in _TYPES:
            child = {"type": child.lower()}
        elif child is True and self._style != "plain":
            child = {}
        return self.node(child, depth + 1, references) if type(child) is dict else child

    def _complete(self, node: Json, depth: int) -> None:
        if "description" in node and node.keys() <= {"description", "title"}:
            node["type"] = "string"
        if node.get("type") == "any":
            del node["type"]
        if node.get("type") == "object" and node.get("properties") is None:
            node["properties"] = {}
            if depth and self._style == "llama.cpp":
                # Its grammar takes listed properties to be the only ones, and would allow nothing but {}.
                node.setdefault("additionalProperties", True)

    def _fit_grammar(self, node: Json) -> None:
        if node.get("format") in _GRAMMAR_BREAKING_FORMATS:
            _move_to_description(node, "format")
        if type(node.get("pattern")) is str and not _compiles_to_grammar(node["pattern"]):
            _move_to_description(node, "pattern")
        for name in _BOUNDS:
            if type(node.get(name)) in (int, float) and node[name] > _LARGEST_GRAMMAR_BOUND:
                del node[name]
        if "$ref" in node and self._resolve(node["$ref"]) is None:
            del node["$ref"]

    def _simplify(self, node: Json, references: tuple[str, ...]) -> tuple[Json, tuple[str, ...]]:
        """Says with basic keywords what the others meant, before those are dropped."""
        while "$ref" in node or type(node.get("allOf")) is list:
            parts = node.pop("allOf", None)
            parts = [part for part in parts if type(part) is dict] if type(parts) is list else []
            if (target := self._resolve(reference := node.pop("$ref", None))) is not None:
                self._inlined += 1
                is_endless = reference in references or self._inlined > _MAX_INLINED_REFERENCES
                parts.append({"type": "object"} if is_endless else target)
                references = (*references, reference)
            node = _merge([*parts, node])
        if "const" in node:
            node["enum"] = [node["const"]]
        if "oneOf" in node:
            node["anyOf"] = node["oneOf"]
        if self._style == "gemini":
            _fit_gemini(node)
        return node, references

    def _resolve(self, reference: object) -> Json | None:
        if type(reference) is not str or not (reference == "#" or reference.startswith("#/")):
            return None
        found: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            if type(found) is list:
                found = {str(at): item for at, item in enumerate(found)}
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if type(found) is dict else None
        return found if type(found) is dict else None


def _merge(parts: list[Json]) -> Json:
    merged = {name: value for part in parts for name, value in part.items()}
    properties = [part["properties"] for part in parts if type(part.get("properties")) is dict]
    required = [part["required"] for part in parts if type(part.get("required")) is list]
    if properties:
        merged["properties"] = {name: child for group in properties for name, child in group.items()}
    if required:
        merged["required"] = list(dict.fromkeys(str(name) for group in required for name in group))
    return merged


def _fit_gemini(node: Json) -> None:
    if type(types := node.get("type")) is list:
        if "null" in types:
            node["nullable"] = True
        types = [name for name in node.pop("type") if name != "null"]
        node |= {"type": types[0]} if len(types) == 1 else {"anyOf": [{"type": name} for name in types]}
    if "format" in node and node["format"] not in ("enum", "date-time"):
        _move_to_description(node, "format")
    if type(node.get("enum")) is list and not all(type(value) is str for value in node["enum"]):
        _move_to_description(node, "enum")
    if node.get("type") == "array":
        node.setdefault("items", {})


def _compiles_to_grammar(pattern: str) -> bool:
    return pattern.startswith("^") and pattern.endswith("$") and not _GRAMMAR_BREAKING.search(pattern[1:-1])


def _move_to_description(node: Json, keyword: str) -> None:
    value = node.pop(keyword)
    if type(node.get("description")) is str:
        node["description"] += f" ({keyword}: {value})"
