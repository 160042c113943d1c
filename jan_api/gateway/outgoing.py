"""Builds the body for one upstream. In the client's own dialect, only repaired fields are rewritten."""

from msgspec import Raw, Struct
from msgspec.structs import replace

from jan_api.conversation import DialectName, Json, Prompt, Thinking
from jan_api.dialects.writing import untranslatable
from jan_api.gateway.dialects import UPSTREAM_DIALECTS
from jan_api.gateway.inquiry import Inquiry
from jan_api.quirks import Quirks
from jan_api.repairs.prompt import repair

_NULL = Raw(b"null")
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
_THINKING_FIELDS = ("thinking", "reasoning_effort", "chat_template_kwargs")
_OWN_FIELDS = ("max_turns", "assistant_id")
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "seed", "frequency_penalty", "presence_penalty")
_PROMPT_DEFAULTS = (*_LIMIT_FIELDS, *_SAMPLING_FIELDS, "stop", "stop_sequences", "reasoning_effort")


class Outgoing(Struct):
    body: Json
    # The client's name for each tool whose name was changed.
    names: dict[str, str] = {}
    dropped: list[str] = []


def write_conversation(
    inquiry: Inquiry, prompt: Prompt, dialect: DialectName, quirks: Quirks, defaults: Json
) -> Outgoing:
    native = inquiry.dialect == dialect
    if prompt.untranslatable and not native:
        raise untranslatable(f"`{prompt.untranslatable[0]}`")
    repaired = repair(_fill_in(prompt, defaults) if defaults else prompt, quirks, dialect)
    fitted, codec = repaired.prompt, UPSTREAM_DIALECTS[dialect]
    if native and inquiry.prompt:
        body = _edit(inquiry, inquiry.prompt, fitted, quirks)
    else:
        body = codec.write_history(fitted, quirks) | codec.write_settings(fitted, quirks)
        body |= codec.write_tools(fitted) if fitted.tools else {}
    if fitted.max_tokens is not None:
        body[quirks.limit_field] = fitted.max_tokens
    extra = {name: value for name, value in defaults.items() if name not in _PROMPT_DEFAULTS}
    outgoing = _finish(body, extra, quirks)
    outgoing.names = repaired.names
    outgoing.dropped += repaired.left_out
    if not native:
        sent = outgoing.body.keys() | {old for old, _ in quirks.renamed} | set(outgoing.dropped)
        outgoing.dropped += [name for name in prompt.sampling if name not in sent]
        if prompt.thinking and sent.isdisjoint(_THINKING_FIELDS):
            outgoing.dropped.append("reasoning")
    return outgoing


def write_plain(inquiry: Inquiry, quirks: Quirks, defaults: Json) -> Outgoing:
    return _finish(dict(inquiry.fields), defaults, quirks)


def _edit(inquiry: Inquiry, original: Prompt, fitted: Prompt, quirks: Quirks) -> Json:
    codec = UPSTREAM_DIALECTS[inquiry.dialect]
    body: Json = dict(inquiry.fields)
    for name in (*_OWN_FIELDS, *_LIMIT_FIELDS, *(() if fitted.tools else _TOOL_FIELDS)):
        body.pop(name, None)
    if fitted.messages != original.messages or (
        quirks.prefill == "flagged" and fitted.messages[-1].role == "assistant"
    ):
        body |= codec.write_history(fitted, quirks)
    if fitted.tools and (fitted.tools, fitted.tool_choice) != (original.tools, original.tool_choice):
        body |= codec.write_tools(fitted)
    if fitted.output_format != original.output_format:
        body.pop("response_format", None)
    added = Prompt(
        fitted.dialect,
        fitted.messages,
        max_tokens=fitted.max_tokens,
        tool_choice=fitted.tool_choice,
        sampling={name: value for name, value in fitted.sampling.items() if name not in original.sampling},
        stop=[] if original.stop else fitted.stop,
        thinking=None if original.thinking else fitted.thinking,
        output_format=None if fitted.output_format == original.output_format else fitted.output_format,
    )
    if original.thinking and original.thinking.effort != "none" and inquiry.dialect == "messages":
        # A default must not make the request one that the API refuses.
        added.sampling = {}
    return body | codec.write_settings(added, quirks)


def _fill_in(prompt: Prompt, defaults: Json) -> Prompt:
    """Defaults are written under their chat names, and apply whichever dialects meet."""
    limit = next((defaults[name] for name in _LIMIT_FIELDS if name in defaults), None)
    stop = defaults.get("stop") or defaults.get("stop_sequences") or []
    effort = defaults.get("reasoning_effort")
    return replace(
        prompt,
        sampling={name: defaults[name] for name in _SAMPLING_FIELDS if name in defaults} | prompt.sampling,
        max_tokens=limit if prompt.max_tokens is None else prompt.max_tokens,
        stop=prompt.stop or ([stop] if isinstance(stop, str) else stop),
        thinking=prompt.thinking or (Thinking(effort) if effort else None),
    )


def _finish(body: Json, defaults: Json, quirks: Quirks) -> Outgoing:
    for name, value in defaults.items():
        if isinstance(body.get(name), dict) and isinstance(value, dict):
            body[name] = value | body[name]
        elif body.get(name, _NULL) == _NULL:
            body[name] = value
    if body.get("system", "") is None:
        del body["system"]
    for old, new in quirks.renamed:
        if old in body:
            body[new] = body.pop(old)
    return Outgoing(body, dropped=[name for name in quirks.dropped if body.pop(name, None) is not None])
