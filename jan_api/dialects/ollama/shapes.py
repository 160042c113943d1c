"""Ollama's shapes, the same towards clients and towards an upstream."""

import re
from datetime import UTC, datetime
from itertools import islice

from msgspec import Raw, Struct

from jan_api.conversation import Json
from jan_api.dialects.reading import SAMPLING
from jan_api.wire import encode

NAME = "ollama"
STREAM_TYPE = "application/x-ndjson"
THINK_LEVELS = ("low", "medium", "high", "max")
# The options that any model's API has a field for, with their types.
SAMPLING_OPTIONS = SAMPLING | {"repeat_penalty": float}
_FIELD_NAME = re.compile(r"\w{1,40}", re.ASCII)
_MAX_NAMES = 20


class Function(Struct, kw_only=True):
    index: int = 0
    name: str
    arguments: Raw = Raw(b"{}")


class Call(Struct, kw_only=True):
    id: str = ""
    function: Function


class Said(Struct, omit_defaults=True):
    """One message, or the next piece of one."""

    role: str
    content: str
    thinking: str = ""
    images: list[str] | None = None
    tool_calls: list[Call] | None = None
    tool_name: str = ""
    tool_call_id: str = ""


def line(value: object) -> bytes:
    return encode(value) + b"\n"


def timestamp(moment: datetime | None = None) -> str:
    return f"{moment or datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%f}Z"


def option_names(options: Json) -> list[str]:
    """As x-jan-dropped names them."""
    return [f"options.{name}" for name in field_names(options)]


def field_names(fields: Json) -> list[str]:
    """Of those that are set, as many as are fit for a header and a log."""
    names = (name for name, value in fields.items() if value is not None and _FIELD_NAME.fullmatch(name))
    return list(islice(names, _MAX_NAMES))
