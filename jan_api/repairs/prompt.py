"""All repairs, in order. What needs none comes back equal to the original, and can be relayed as it came."""

from msgspec import Struct
from msgspec.structs import replace

from jan_api.conversation import Message, OutputFormat, Prompt, Text, Thinking, ToolChoice, count_system
from jan_api.errors import UpstreamError
from jan_api.quirks import EFFORTS, Quirks
from jan_api.repairs.answer import Expected
from jan_api.repairs.billing import remove_billing_line
from jan_api.repairs.calls import fit_calls, lacks_signed_reasoning
from jan_api.repairs.content import ContentRepair, lift_media
from jan_api.repairs.schemas import repair_schema
from jan_api.repairs.text import can_watch, too_many_stops
from jan_api.repairs.tools import fit_tools
from jan_api.repairs.turns import alternate_roles, fit_ending, open_with_user, pair_results, split_calls
from jan_api.wire import encode


class Repaired(Struct):
    prompt: Prompt
    # The client's name for each tool whose name was changed.
    names: dict[str, str]
    left_out: list[str]
    # The kinds of those repairs that say something about the model.
    made: list[str]
    # What is left for the gateway to see to in the answer.
    expected: Expected


def repair(prompt: Prompt, quirks: Quirks, *, native: bool, runs_locally: bool = False) -> Repaired:
    """Fits `prompt` to an upstream with these `quirks`. `native` says that it speaks the client's dialect."""
    is_engine = runs_locally or quirks.is_local or quirks.is_partial
    fitted, names, left_out = fit_tools(prompt, quirks, native=native)
    repaired = Repaired(fitted, names, left_out, [], Expected(prompt.tools, fitted.tools))
    repaired.expected.finds_markup = runs_locally and _may_call(fitted)
    if not quirks.is_anthropic:
        fitted.messages = remove_billing_line(prompt.messages)
    if prompt.output_format:
        _fit_format(repaired, prompt.output_format, quirks, is_engine=is_engine)
    if not quirks.forces_tools and (choice := fitted.tool_choice) and choice.mode in ("required", "named"):
        wanted_tool = f"the tool {choice.name}" if choice.name else "one of the tools"
        fitted.messages = [*fitted.messages, Message("user", [Text(f"Answer by calling {wanted_tool}.")])]
        fitted.tool_choice = ToolChoice("auto")
        left_out.append("tool_choice")
        repaired.made.append("forced_call")
    if is_engine and not (prompt.thinking or prompt.thinks_unasked):
        fitted.thinking = Thinking("none")
    asked, given = prompt.thinking, _fit_thinking(fitted, quirks)
    fitted.thinking = given
    if asked and given and given.named_effort() != asked.named_effort():
        left_out.append("reasoning")
        repaired.made.append("effort")
    if prompt.stop:
        _fit_stops(repaired, quirks, is_engine=is_engine)
    content = ContentRepair(quirks, native=native)
    fitted.messages = _fit_turns(content.fit(fitted.messages), quirks, is_plain=content.was_plain)
    if lacks_signed_reasoning(fitted, quirks, native=native):
        left_out.append("signed_reasoning")
    fitted.max_tokens = _fit_limit(prompt.max_tokens, quirks)
    if prompt.max_tokens and (fitted.max_tokens or 0) < prompt.max_tokens:
        repaired.made.append("output_limit")
    left_out += sorted(content.left_out)
    if content.made:
        repaired.made += sorted(content.made)
        fitted.source = None
    return repaired


def _may_call(prompt: Prompt) -> bool:
    return bool(prompt.tools) and not (prompt.tool_choice and prompt.tool_choice.mode == "none")


def _fit_format(repaired: Repaired, wanted: OutputFormat, quirks: Quirks, *, is_engine: bool) -> None:
    """Where a format would silence the tools, it is enforced only once the model has answered without it."""
    fitted, expected = repaired.prompt, repaired.expected
    expected.output_format = wanted
    is_enforced, may_call = _enforces(wanted, quirks), _may_call(fitted)
    waits_for_tools = may_call and not quirks.format_with_tools
    if not is_enforced:
        fitted.output_format = OutputFormat() if quirks.output_format == "object" else None
    elif wanted.schema and quirks.closes_schemas:
        fitted.output_format = replace(wanted, schema=repair_schema(wanted.schema, "closed"))
    if is_enforced and not waits_for_tools:
        return
    fitted.messages, fitted.source = _ask_for_json(fitted.messages, wanted, after_tools=may_call), None
    expected.is_format_asked = True
    repaired.made.append("json_retry" if quirks.final_answer else "json_prompt")
    if waits_for_tools and not quirks.final_answer:
        expected.checks_format, fitted.output_format = fitted.output_format is not None, None
    elif waits_for_tools:
        # An engine keeps its tools, and so its prompt cache. A hosted model would refuse them.
        fitted.tools, fitted.tool_choice = fitted.tools if is_engine else (), ToolChoice("auto")


def _fit_stops(repaired: Repaired, quirks: Quirks, *, is_engine: bool) -> None:
    """The gateway always looks for stop sequences. It keeps them from a server that would get them wrong."""
    fitted, expected = repaired.prompt, repaired.expected
    stops = [stop for stop in fitted.stop if stop]
    expected.stops = stops if can_watch(stops) else ()
    # With several choices, one could not be stopped without the others.
    expected.hangs_up = is_engine and "n" not in fitted.untranslatable
    may_think = quirks.thinking != "none" and fitted.thinking != Thinking("none")
    is_better_here = expected.stops and expected.hangs_up and (may_think or fitted.names_stop)
    if quirks.stops == "none" or (quirks.stops == "anywhere" and is_better_here):
        if stops and not expected.stops:
            raise too_many_stops()
        expected.keeps_stops, fitted.stop = True, []


def _fit_turns(messages: list[Message], quirks: Quirks, *, is_plain: bool) -> list[Message]:
    messages = fit_calls(pair_results(messages), quirks)
    if not quirks.parallel_calls:
        messages = split_calls(messages)
    if not (is_plain or quirks.media_in_results):
        messages = lift_media(messages)
    if not quirks.free_turns:
        messages = alternate_roles(messages, quirks)
    if quirks.user_first:
        messages = open_with_user(messages)
    if quirks.needs_user_turn and count_system(messages) == len(messages):
        messages = [replace(message, role="user") for message in messages]
    return fit_ending(messages, quirks)


def _fit_limit(asked: int | None, quirks: Quirks) -> int | None:
    if not (quirks.sends_limit or quirks.default_output_tokens):
        return None
    limit = quirks.default_output_tokens if asked is None else asked
    if not limit:
        return limit
    limit = max(limit, quirks.min_output_tokens)
    return min(limit, quirks.max_output_tokens or limit)


def _fit_thinking(prompt: Prompt, quirks: Quirks) -> Thinking | None:
    thinking = prompt.thinking
    if prompt.tools and not quirks.thinks_with_tools:
        if "none" in quirks.missing_efforts:
            message = "This model takes tools only on a Responses route, which its provider does not offer."
            raise UpstreamError("unfit", message, status=400)
        return Thinking("none")
    if thinking is None:
        return None
    if quirks.thinking == "adaptive" and thinking.budget:
        thinking = Thinking(thinking.named_effort())
    if thinking.named_effort() not in quirks.missing_efforts:
        return thinking
    effort = _nearest_effort(thinking.named_effort(), quirks.missing_efforts)
    return Thinking(effort, thinking.budget if effort else None)


def _nearest_effort(asked: str, missing: tuple[str, ...]) -> str:
    """Never "none", and of two as near, the one towards "high". Empty leaves it to the model."""
    at, high = EFFORTS.index(asked), EFFORTS.index("high")
    ranks = [rank for rank, effort in enumerate(EFFORTS) if effort not in (*missing, "none")]
    return EFFORTS[min(ranks, key=lambda rank: (abs(rank - at), abs(rank - high)))] if ranks else ""


def _enforces(wanted: OutputFormat, quirks: Quirks) -> bool:
    if wanted.schema is None:
        return quirks.json_mode and quirks.output_format != "none"
    return quirks.output_format == "schema"


def _ask_for_json(messages: list[Message], wanted: OutputFormat, *, after_tools: bool) -> list[Message]:
    """For an upstream that cannot enforce the format, asking is better than saying nothing."""
    opening = "First call any tools that you need. Then answer" if after_tools else "Answer"
    request = f"{opening} with one JSON object and nothing else."
    if wanted.schema is not None:
        request += f" It must match this JSON Schema: {encode(wanted.schema).decode()}"
    at = count_system(messages)
    return [*messages[:at], Message("system", [Text(request)]), *messages[at:]]
