"""Builds the body for one upstream. In the client's own dialect, only repaired fields are rewritten."""

from msgspec import Raw, Struct
from msgspec.structs import replace

from jan_api.conversation import DialectName, Json, Prompt, Thinking
from jan_api.dialects.messages.write_request import resumes_without_thinking
from jan_api.dialects.reading import SAMPLING
from jan_api.dialects.unread import unread_fields
from jan_api.dialects.writing import untranslatable
from jan_api.gateway.dialects import UPSTREAM_DIALECTS
from jan_api.gateway.inquiry import Inquiry
from jan_api.quirks import Quirks
from jan_api.repairs.prompt import repair
from jan_api.wire import Fields

_NULL = Raw(b"null")
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_HISTORY_FIELDS = {"chat": ("messages",), "messages": ("system", "messages")}
_TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
_THINKING_FIELDS = ("thinking", "reasoning_effort", "chat_template_kwargs")
_OWN_FIELDS = ("max_turns", "assistant_id")
_PROMPT_DEFAULTS = (*_LIMIT_FIELDS, *SAMPLING, "stop", "stop_sequences", "reasoning_effort")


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
    fitted = repaired.prompt
    if native and inquiry.prompt:
        body = _edit(inquiry.fields, inquiry.prompt, fitted, quirks)
    else:
        body = _translate(fitted, dialect, quirks)
    if fitted.max_tokens is not None:
        body[quirks.limit_field] = fitted.max_tokens
    _add_missing(body, {name: value for name, value in defaults.items() if name not in _PROMPT_DEFAULTS})
    lost = _find_lost(inquiry, prompt, body, native=native)
    return Outgoing(body, repaired.names, [*_fit_fields(body, quirks), *repaired.left_out, *lost])


def write_plain(inquiry: Inquiry, quirks: Quirks, defaults: Json) -> Outgoing:
    body: Json = dict(inquiry.fields)
    _add_missing(body, defaults)
    return Outgoing(body, dropped=_fit_fields(body, quirks))


def _find_lost(inquiry: Inquiry, prompt: Prompt, body: Json, *, native: bool) -> list[str]:
    asked = ["context_management"] if "context_management" in inquiry.fields else []
    names = [*(asked if native else unread_fields(inquiry.dialect, inquiry.fields)), *prompt.sampling]
    lost = [name for name in names if name not in body]
    has_thinking = not body.keys().isdisjoint(_THINKING_FIELDS) or (native and "output_config" in body)
    return [*lost, "reasoning"] if prompt.thinking and not has_thinking else lost


def _translate(fitted: Prompt, dialect: DialectName, quirks: Quirks) -> Json:
    codec = UPSTREAM_DIALECTS[dialect]
    body = codec.write_history(fitted, quirks) | codec.write_settings(fitted, quirks)
    return body | codec.write_tools(fitted) if fitted.tools else body


def _edit(fields: Fields, original: Prompt, fitted: Prompt, quirks: Quirks) -> Json:
    """The client's own fields, less those that the repairs have made stale, plus their replacements."""
    codec = UPSTREAM_DIALECTS[original.dialect]
    stale = [*_OWN_FIELDS, *_LIMIT_FIELDS]
    fresh: Json = {}
    needs_flag = quirks.prefill == "flagged" and original.messages[-1].role == "assistant"
    if needs_flag or fitted.messages != original.messages:
        stale += _HISTORY_FIELDS[original.dialect]
        fresh |= codec.write_history(fitted, quirks)
    if not fitted.tools:
        stale += _TOOL_FIELDS
    elif (fitted.tools, fitted.tool_choice) != (original.tools, original.tool_choice):
        stale += ["tools", "tool_choice"] if original.tool_choice else ["tools"]
        fresh |= codec.write_tools(fitted)
    stale_settings, settings = _changed_settings(original, fitted, quirks)
    body: Json = dict(fields)
    for name in stale + stale_settings:
        body.pop(name, None)
    _add_missing(body, fresh | codec.write_settings(settings, quirks))
    return body


def _changed_settings(original: Prompt, fitted: Prompt, quirks: Quirks) -> tuple[list[str], Prompt]:
    """The client's fields that have to go, and a prompt with only the settings that have to be written."""
    stale: list[str] = []
    settings = replace(fitted, output_format=None, thinking=None if original.thinking else fitted.thinking)
    if fitted.output_format != original.output_format:
        stale.append("response_format")
        settings.output_format = fitted.output_format
    if original.thinking and (
        fitted.thinking != original.thinking or _refuses_thinking(original.thinking, fitted, quirks)
    ):
        # The API refuses `context_management` that edits thinking in a request that has none.
        stale += ["thinking", "reasoning_effort", "output_config", "context_management"]
        settings.thinking = fitted.thinking
        if original.dialect == "messages":
            settings.output_format = fitted.output_format
    if original.dialect == "messages" and original.thinking and original.thinking.effort != "none":
        # A default must not make the request one that the API refuses.
        settings.sampling = {}
    return stale, settings


def _refuses_thinking(thinking: Thinking, fitted: Prompt, quirks: Quirks) -> bool:
    if quirks.thinking == "none":
        return True
    if fitted.dialect != "messages" or thinking.effort == "none":
        return False
    if thinking.budget is None:
        return quirks.thinking == "budget"
    is_past_cap = fitted.max_tokens == quirks.max_output_tokens and thinking.budget >= (
        fitted.max_tokens or 0
    )
    return is_past_cap or (quirks.is_anthropic and resumes_without_thinking(fitted))


def _fill_in(prompt: Prompt, defaults: Json) -> Prompt:
    """Defaults are written under their chat names, and apply whichever dialects meet."""
    limit = next((defaults[name] for name in _LIMIT_FIELDS if name in defaults), None)
    stop = defaults.get("stop") or defaults.get("stop_sequences") or []
    effort = defaults.get("reasoning_effort")
    return replace(
        prompt,
        sampling={name: defaults[name] for name in SAMPLING if name in defaults} | prompt.sampling,
        max_tokens=limit if prompt.max_tokens is None else prompt.max_tokens,
        stop=prompt.stop or ([stop] if isinstance(stop, str) else stop),
        thinking=prompt.thinking or (Thinking(effort) if effort else None),
    )


def _add_missing(body: Json, fields: Json) -> None:
    """Null counts as missing."""
    for name, value in fields.items():
        known = body.get(name, _NULL)
        if type(known) is dict and type(value) is dict:
            body[name] = value | known
        elif known == _NULL:
            body[name] = value


def _fit_fields(body: Json, quirks: Quirks) -> list[str]:
    """Renames and drops as the provider needs, and gives the names of what was dropped."""
    for old, new in quirks.renamed:
        if old in body:
            body[new] = body.pop(old)
    return [name for name in quirks.dropped if body.pop(name, _NULL) != _NULL]
