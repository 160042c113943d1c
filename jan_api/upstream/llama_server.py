"""What a llama-server says of a model beyond its list: its /props, and under a router, its command line."""

from functools import partial
from urllib.parse import quote

import msgspec
from msgspec import Struct

from jan_api.conversation import Json
from jan_api.engines.llama import Props
from jan_api.engines.llama_options import USUAL_SLOTS, slots_under
from jan_api.engines.programs import last_value, number_in
from jan_api.quirks import Lesson
from jan_api.upstream.details import Ask, Question
from jan_api.upstream.listing import Details
from jan_api.upstream.templates import NO_TOOLS, read_template

# It may be started again with other options between two probes, and give the same list.
_FRESH_SECONDS = 60.0


class _Status(Struct):
    value: str = ""
    args: list[str] = []


def question_for(entry: Json, ask: Ask) -> Question:
    version = entry.get("status"), entry.get("meta")
    return Question(version, partial(_ask_for_details, entry, ask), _FRESH_SECONDS)


def _ask_for_details(entry: Json, ask: Ask, known: Details | None) -> Details:
    """A router's model that is not loaded is left so."""
    status = msgspec.convert(entry.get("status", {}), _Status)
    if not status.value:
        return _read(msgspec.json.decode(ask("/props"), type=Props), [])
    if status.value in ("loaded", "sleeping"):
        body = ask(f"/props?model={quote(entry['id'], safe='')}&autoload=false")
        return _read(msgspec.json.decode(body, type=Props), status.args)
    if known or not status.args:
        return known or Details()
    slots, is_shared = _slots_of(status.args)
    context = number_in(last_value(status.args, "--ctx-size", "-c")) or None
    return Details(slots=slots, shared_context=context if is_shared and slots > 1 else None)


def _read(props: Props, args: list[str]) -> Details:
    slots, window = props.total_slots, props.default_generation_settings.n_ctx
    # Its own verdict is wrong for some templates that do have tools, such as GLM-5.3's.
    quirks = read_template(props.templates)
    if not props.chat_template and props.chat_template_caps.get("supports_tools") is False:
        quirks = NO_TOOLS
    if type(vision := props.modalities.get("vision")) is bool:
        quirks += (Lesson("vision", vision),)
    return Details(window, slots, window if slots and _is_shared(slots, args) else None, quirks=quirks)


def _is_shared(slots: int, args: list[str]) -> bool:
    """Only a router tells. A single server reports `-c 8192` just as it does `-c 32768 --parallel 4`."""
    if not args:
        return slots == USUAL_SLOTS
    return slots > 1 and _slots_of(args)[1]


def _slots_of(args: list[str]) -> tuple[int, bool]:
    return slots_under(number_in(last_value(args, "--parallel", "-np")), args)
