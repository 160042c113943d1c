"""Builds a whole completion from relayed chunks, keeping logprobs, timings and unknown fields."""

from typing import Any

from jan_api.conversation import Json
from jan_api.dialects.decoding import DONE, parse_object
from jan_api.sse import data_of

_STREAMED = frozenset({"content", "reasoning_content", "reasoning", "refusal", "arguments", "text"})
_SCALARS = frozenset({str, int, float, bool})


class _Pieces(list[str]):
    """A string that is still growing."""


class _Entries(dict[str, Json]):
    """An array whose entries grow, by their `index`."""


def assemble(frames: list[bytes]) -> Json:
    merged: Json = {}
    for frame in frames:
        if (data := data_of(frame)) != DONE:
            _merge(merged, parse_object(data))
    answer: Json = _join(merged)
    for choice in answer["choices"]:
        choice.setdefault("logprobs", None)
        if "delta" in choice:
            answer["object"] = "chat.completion"
            message = choice["message"] = {"refusal": None, **choice.pop("delta")}
            for call in message.get("tool_calls") or ():
                call.pop("index", None)
            message["content"] = message.get("content") or (None if message.get("tool_calls") else "")
    return answer


def _merge(into: Json, chunk: Json) -> None:
    for name, value in chunk.items():
        kind = type(value)
        if kind is str and name in _STREAMED:
            _ensure(into, name, _Pieces).append(value)
        elif kind in _SCALARS:
            into[name] = value
        elif value is None:
            into.setdefault(name, None)
        elif kind is dict:
            _merge(_ensure(into, name, dict), value)
        elif name in ("choices", "tool_calls"):
            entries = _ensure(into, name, _Entries)
            for item in value:
                if isinstance(item, dict):
                    _merge(entries.setdefault(str(item.get("index")), {}), item)
        else:
            _ensure(into, name, list).extend(value)


def _ensure(parent: Json, name: str, kind: type) -> Any:
    if type(parent.get(name)) is not kind:
        parent[name] = kind()
    return parent[name]


def _join(value: Any) -> Any:
    if isinstance(value, _Pieces):
        return "".join(value)
    if isinstance(value, _Entries):
        return [_join(entry) for entry in value.values()]
    if isinstance(value, dict):
        return {name: _join(item) for name, item in value.items()}
    return [_join(item) for item in value] if isinstance(value, list) else value
