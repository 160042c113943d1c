"""Follows a schema's `$ref`s, and merges what `$ref`, `allOf` and unions keep apart."""

from typing import Any
from urllib.parse import unquote

from jan_api.conversation import Json
from jan_api.wire import encode

# Writing references out may make a schema this many times larger, and no more.
_MAX_GROWTH = 20
_MAX_CHAIN = 32
_UNIONS = ("anyOf", "oneOf")


class References:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._allowance: int | None = None

    def resolve(self, reference: object) -> Json | None:
        if type(reference) is not str or not (reference == "#" or reference.startswith("#/")):
            return None
        found: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            if type(found) is list and step.isdecimal() and len(step) < 9 and int(step) < len(found):
                found = found[int(step)]
            else:
                found = found.get(step.replace("~1", "/").replace("~0", "~")) if type(found) is dict else None
        return found if type(found) is dict else None

    def inline(self, node: Json, enclosing: tuple[str, ...]) -> tuple[Json, tuple[str, ...]]:
        """A copy without `$ref` and `allOf`, and the references that its children are now inside of."""
        node = dict(node)
        while "$ref" in node or type(node.get("allOf")) is list:
            parts = _objects(node.pop("allOf", None))
            if (target := self.resolve(reference := node.pop("$ref", None))) is not None:
                fits = reference not in enclosing and len(enclosing) < _MAX_CHAIN and self._afford(target)
                parts.append(target if fits else {"type": target.get("type", "object")})
                enclosing = (*enclosing, reference)
            node = _merge([*parts, node])
        return node, enclosing

    def flatten_root(self) -> Json:
        """One object with the properties of every alternative, requiring what all of them require."""
        root = self.inline(self._root, ())[0]
        options = [self.inline(it, ())[0] for name in _UNIONS for it in _objects(root.pop(name, None))]
        properties: dict[str, dict[bytes, Any]] = {}
        for option in options:
            for name, child in _merge([option, {"properties": {}}])["properties"].items():
                properties.setdefault(name, {})[encode(child)] = child
        either = {
            name: {"anyOf": [*forms.values()]} if len(forms) > 1 else next(iter(forms.values()))
            for name, forms in properties.items()
        }
        required = [set(_required(option)) for option in options]
        shared = sorted(set.intersection(*required)) if required else []
        return _merge([{"properties": either, "required": shared}, root, {"type": "object"}])

    def _afford(self, target: Json) -> bool:
        if self._allowance is None:
            self._allowance = _MAX_GROWTH * len(encode(self._root))
        if self._allowance > 0:
            self._allowance -= len(encode(target))
        return self._allowance > 0


def _objects(value: object) -> list[Json]:
    return [item for item in value if type(item) is dict] if type(value) is list else []


def _required(node: Json) -> list[str]:
    names = node.get("required")
    return [str(name) for name in names] if type(names) is list else []


def _merge(parts: list[Json]) -> Json:
    merged = {name: value for part in parts for name, value in part.items()}
    if properties := _objects([part.get("properties") for part in parts]):
        merged["properties"] = {name: child for group in properties for name, child in group.items()}
    if "required" in merged:
        merged["required"] = list(dict.fromkeys(name for part in parts for name in _required(part)))
    return merged
