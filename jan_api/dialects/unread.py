"""Finds the fields of a request that a translation does not carry, so that none goes unmentioned."""

import re

from msgspec import Raw

from jan_api.conversation import DialectName
from jan_api.dialects.reading import SAMPLING
from jan_api.wire import Fields, read_values

_MAX_NAMES = 20
_NAME = re.compile(r"[A-Za-z0-9_]{1,40}")
_UNSET = (Raw(b"null"), Raw(b"false"))
_READ = {"model", "stream", "tools", "tool_choice", "max_turns", "assistant_id", *SAMPLING}
# These are for the vendor's records and billing, and leave the answer as it is.
_BOOKKEEPING = {
    *("user", "metadata", "client_metadata", "safety_identifier", "store", "service_tier", "stream_options"),
    *("cache_control", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}
_OWN = {
    "chat": {"messages", "max_tokens", "max_completion_tokens", "stop", "n"}
    | {"parallel_tool_calls", "reasoning_effort", "response_format"},
    "messages": {
        "messages",
        "system",
        "max_tokens",
        "stop_sequences",
        "thinking",
        "output_config",
        "output_format",
    },
    "responses": {
        "input",
        "instructions",
        "max_output_tokens",
        "parallel_tool_calls",
        "reasoning",
        "text",
        "include",
    },
}


def unread_fields(dialect: DialectName, fields: Fields) -> list[str]:
    others = sorted(fields.keys() - _READ - _BOOKKEEPING - _OWN[dialect])
    names = [name for name in others if fields[name] not in _UNSET and _NAME.fullmatch(name)]
    if dialect == "responses" and (read_values(fields, "text").get("text") or {}).get("verbosity"):
        names.append("text.verbosity")
    return names[:_MAX_NAMES]
