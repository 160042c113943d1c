"""Quirks that a refusal gives away. Models of one provider differ, and new ones keep coming."""

import re
from typing import Any, NamedTuple

from msgspec.structs import replace

from jan_api.quirks import Quirks


class Remedy(NamedTuple):
    """A `lasting` remedy is kept for the model once it has worked. The others are about one request."""

    pattern: str
    changes: dict[str, Any]
    lasting: bool = True


_UNKNOWN = (
    r"(?:unsupported|not support|unrecognized|unknown|not permitted|extra_forbidden|deprecated|not enabled)"
)


def _refuses(field: str) -> str:
    return rf"{field}.{{0,80}}{_UNKNOWN}|{_UNKNOWN}.{{0,80}}{field}"


# The first that matches and changes something is tried.
_REMEDIES = (
    # Tools
    Remedy(r"failed to parse grammar|schema conversion failed", {"schemas": "structure"}, lasting=False),
    Remedy(r"invalid tool_choice type", {"named_tool_choice": False}),
    Remedy(r"thinking mode does not support this tool_choice", {"thinks_with_tools": False}, lasting=False),
    Remedy(r"tool_choice.{0,40}not supported", {"forces_tools": False}),
    Remedy(r"function tools with reasoning_effort are not supported", {"thinks_with_tools": False}),
    # History
    Remedy(
        r"invalid.{0,20}signature|signature.{0,30}(invalid|required)", {"reasoning": "drop"}, lasting=False
    ),
    Remedy(r"reasoning_content.{0,80}(missing|must be passed)", {"reasoning": "require"}),
    Remedy(r"missing.{0,40}reasoning_content", {"reasoning": "require"}),
    Remedy(_refuses("reasoning_content"), {"reasoning": "drop"}),
    Remedy(r"missing a thought_signature", {"signs_calls": True}),
    Remedy(r"role 'system' is not supported", {"free_turns": False}),
    Remedy(r"prefill is incompatible|not support.{0,30}prefill", {"prefill": "none"}),
    Remedy(r"image input is not supported|only 'text' content|not a multimodal", {"vision": False}),
    # These may be about one image or file, which must not cost the model its sight.
    Remedy(_refuses("image[ _](input|url)") + "|support image", {"vision": False}, lasting=False),
    Remedy(r"content\[\]\.type|" + _refuses("type.{0,10}['`\"]file"), {"documents": False}, lasting=False),
    # Parameters
    Remedy(r"use 'max_completion_tokens' instead", {"limit_field": "max_completion_tokens"}),
    Remedy(r"thinking\.type\.enabled.{0,5}is not supported", {"thinking": "adaptive"}),
    Remedy(
        r"thinking\.type\.disabled.{0,5}is not supported|to turn thinking off",
        {"efforts": (("none", "low"),)},
    ),
    Remedy(r"does not support 'none'|only works in thinking mode", {"efforts": (("none", "low"),)}),
    Remedy(r"not support effort level", {"efforts": (("xhigh", "high"), ("max", "high"))}),
    Remedy(r"adaptive.{0,60}not supported|not support.{0,30}(adaptive|effort param)", {"thinking": "budget"}),
    Remedy(r"effort.{0,5} does not support '|think value", {"thinking": "none"}, lasting=False),
    Remedy(_refuses("reasoning[_.]effort") + r"|does not support thinking", {"thinking": "none"}),
    # These only tune or report, and so may go when a model refuses them.
    *(
        Remedy(_refuses(rf"\b{field}\b"), {"dropped": (field,)})
        for field in ("stream_options", "temperature", "top_p", "top_k", "min_p", "store")
    ),
)
_OUTPUT_CAP = re.compile(
    r"max_tokens: \d+ > (\d+)|supports at most (\d+) completion tokens|range of max_tokens is \[1, (\d+)\]"
)


def find_remedy(message: str, quirks: Quirks) -> tuple[Quirks, bool] | None:
    """Quirks that may get past this refusal, and whether they should last."""
    if cap := _OUTPUT_CAP.search(message):
        return replace(quirks, max_output_tokens=int(cap[cap.lastindex or 0])), True
    for remedy in _REMEDIES:
        if re.search(remedy.pattern, message, re.IGNORECASE | re.DOTALL):
            changes = {
                name: tuple(dict.fromkeys(getattr(quirks, name) + value)) if type(value) is tuple else value
                for name, value in remedy.changes.items()
            }
            if (changed := replace(quirks, **changes)) != quirks:
                return changed, remedy.lasting
    return None
