"""Reads JSON from the wire, and names the field when it is not what the API calls for."""

import codecs
import random
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from jan_api.conversation import Json
from jan_api.errors import FieldError, GatewayError
from jan_api.outline import has_more_values

T = TypeVar("T")
# The top level of a request. Its values stay as they were sent until something needs them.
Fields = dict[str, Raw]

NULL = Raw(b"null")
# Parsing stops every other thread, and takes up to 100 bytes for a value that was sent in three.
MAX_VALUES = 1_000_000

encode = msgspec.json.Encoder().encode
_decode_any = msgspec.json.Decoder().decode
_FIELDS = msgspec.json.Decoder(Fields)
_ANY_OBJECT = msgspec.json.Decoder(msgspec.defstruct("AnyObject", []))
_REQUIRED: Any = object()
_TYPE_NAMES = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "an array",
    dict: "an object",
}
# An escaped backslash and a whole pair are matched first, so that they are stepped over.
_SURROGATE = re.compile(
    rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE
)


def new_id(prefix: str) -> str:
    return f"{prefix}{random.getrandbits(96):024x}"


def decode(decoder: "msgspec.json.Decoder[T]", data: bytes) -> T:
    """JavaScript cuts strings inside an emoji, and the half then stays in a history; it becomes U+FFFD."""
    try:
        return decoder.decode(data)
    except msgspec.DecodeError:
        mended = _SURROGATE.sub(lambda match: rb"\ufffd" if match[1] else match[0], data)
        if mended == data:
            raise
    return decoder.decode(mended)


def too_deep() -> GatewayError:
    return GatewayError(400, "The request is nested too deeply; flatten it to a few hundred levels or fewer.")


def read_fields(body: bytes) -> Fields:
    """A value is checked for UTF-8 when it is read. One that is only passed on needs `check_text`."""
    try:
        return decode(_FIELDS, body.removeprefix(codecs.BOM_UTF8))
    except msgspec.ValidationError:
        raise GatewayError(400, "The request body must be a JSON object.") from None
    except msgspec.DecodeError as error:
        raise GatewayError(400, f"The request body is not valid JSON ({error}).") from None
    except UnicodeError as error:
        raise GatewayError(400, "The request body is not UTF-8 text.") from error
    except RecursionError:
        raise too_deep() from None


def read_value(name: str, raw: Raw | bytes) -> Any:
    try:
        return _decode_any(raw)
    except (msgspec.DecodeError, UnicodeError):
        check_text({name: Raw(raw)})
        raise FieldError(name[:80], "holds a number that is out of range") from None


def check_text(fields: Fields) -> None:
    for name, raw in fields.items():
        try:
            str(raw, "utf-8")
        except UnicodeError:
            raise FieldError(name[:80], "is not UTF-8 text") from None


def read_values(fields: Fields, *names: str) -> Json:
    return {name: read_value(name, fields[name]) for name in names if name in fields}


def is_json_object(text: str) -> bool:
    try:
        _ANY_OBJECT.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def parse_embedded(text: str, kind: type[T]) -> T:
    """JSON that came inside a string, such as a call's arguments, and so has not been counted."""
    if len(text) > MAX_VALUES and has_more_values(text.encode(), MAX_VALUES):
        raise msgspec.DecodeError("too many values")
    return msgspec.json.decode(text, type=kind)


def take(parent: Json, name: str, kind: type, default: Any = _REQUIRED) -> Any:
    """`parent[name]`, which must be of that `kind`. Null counts as absent."""
    value = parent.get(name)
    if type(value) is kind:
        return value
    if value is None:
        if default is _REQUIRED:
            raise FieldError(name, f"is required, and must be {_TYPE_NAMES[kind]}")
        return default
    if kind is float and type(value) is int:
        return value
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    raise FieldError(name, f"must be {_TYPE_NAMES[kind]}")


def take_object(parent: Json, name: str, read: Callable[[Json], T], default: Any = _REQUIRED) -> T:
    """What `read` makes of the object at `parent[name]`."""
    value = take(parent, name, dict, default)
    if value is default:
        return default  # type: ignore[no-any-return]
    try:
        return read(value)
    except FieldError as error:
        raise error.under(name) from None


def take_each(parent: Json, name: str, read: Callable[[Json], T], default: Any = _REQUIRED) -> list[T]:
    """What `read` makes of each object in the array at `parent[name]`."""
    results: list[T] = []
    items = take(parent, name, list, default)
    try:
        for item in items:
            if type(item) is not dict:
                raise FieldError("", "must be an object")
            results.append(read(item))
    except FieldError as error:
        raise error.under(f"{name}[{len(results)}]") from None
    return results


def take_choice(parent: Json, name: str, choices: dict[str, T], default: Any = _REQUIRED) -> T:
    if type(value := parent.get(name)) is str and value in choices:
        return choices[value]
    value = take(parent, name, str, default if default is _REQUIRED else None)
    if value is None:
        return default  # type: ignore[no-any-return]
    raise FieldError(name, f"must be one of: {', '.join(choices)}")


def take_strings(parent: Json, name: str) -> list[str]:
    value = parent.get(name)
    strings = [] if value is None else [value] if type(value) is str else value
    if type(strings) is not list or not all(type(item) is str for item in strings):
        raise FieldError(name, "must be an array of strings")
    return strings


def present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def add_missing(body: Json, fields: Json) -> None:
    """Adds the fields that `body` lacks. Null counts as missing."""
    for name, value in fields.items():
        known = body.get(name, NULL)
        if type(known) is dict and type(value) is dict:
            body[name] = value | known
        elif known == NULL:
            body[name] = value
