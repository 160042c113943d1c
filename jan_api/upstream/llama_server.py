"""What a llama-server says of a model beyond its list: its /props, and under a router, its command line."""

from functools import partial
from itertools import pairwise
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct

from jan_api.config.schema import Count
from jan_api.conversation import Json
from jan_api.quirks import Lesson
from jan_api.upstream.details import Ask, Question
from jan_api.upstream.listing import Details
from jan_api.upstream.templates import NO_TOOLS, read_template

# Unless it is given a number, it has this many slots, and they share one context.
_USUAL_SLOTS = 4
# It may be started again with other options between two probes, and give the same list.
_FRESH_SECONDS = 60.0
_SHARING = {"--kv-unified": True, "-kvu": True, "--no-kv-unified": False, "-no-kvu": False}


class _Status(Struct):
    value: str = ""
    args: list[str] = []


class _Settings(Struct):
    n_ctx: Count | None = None


class _Props(Struct):
    default_generation_settings: _Settings = msgspec.field(default_factory=_Settings)
    total_slots: Count | None = None
    modalities: dict[str, Any] = {}
    chat_template: str = ""
    chat_template_tool_use: str = ""
    chat_template_caps: dict[str, Any] = {}


def question_for(entry: Json, ask: Ask) -> Question:
    version = entry.get("status"), entry.get("meta")
    return Question(version, partial(_ask_for_details, entry, ask), _FRESH_SECONDS)


def _ask_for_details(entry: Json, ask: Ask, known: Details | None) -> Details:
    """A router's model that is not loaded is left so."""
    status = msgspec.convert(entry.get("status", {}), _Status)
    if not status.value:
        return _read(msgspec.json.decode(ask("/props"), type=_Props), [])
    if status.value in ("loaded", "sleeping"):
        body = ask(f"/props?model={quote(entry['id'], safe='')}&autoload=false")
        return _read(msgspec.json.decode(body, type=_Props), status.args)
    if known or not status.args:
        return known or Details()
    slots = _number(status.args, "--parallel", "-np") or _USUAL_SLOTS
    context = _number(status.args, "--ctx-size", "-c")
    return Details(slots=slots, shared_context=context if _is_shared(slots, status.args) else None)


def _read(props: _Props, args: list[str]) -> Details:
    slots, window = props.total_slots, props.default_generation_settings.n_ctx
    # Its own verdict is wrong for some templates that do have tools, such as GLM-5.3's.
    quirks = read_template(props.chat_template + props.chat_template_tool_use)
    if not props.chat_template and props.chat_template_caps.get("supports_tools") is False:
        quirks = NO_TOOLS
    if type(vision := props.modalities.get("vision")) is bool:
        quirks += (Lesson("vision", vision),)
    return Details(window, slots, window if slots and _is_shared(slots, args) else None, quirks=quirks)


def _is_shared(slots: int, args: list[str]) -> bool:
    """Only a router tells. A single server reports `-c 8192` just as it does `-c 32768 --parallel 4`."""
    if not args:
        return slots == _USUAL_SLOTS
    if not _number(args, "--parallel", "-np"):
        return slots > 1
    return slots > 1 and next((_SHARING[arg] for arg in reversed(args) if arg in _SHARING), False)


def _number(args: list[str], *names: str) -> int | None:
    given = dict(pairwise(args))
    return next((int(given[it]) or None for it in names if given.get(it, "").isdecimal()), None)
