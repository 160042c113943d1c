"""OpenAI Responses, spoken by clients and by upstreams."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from jan_api.conversation import Json, Prompt
from jan_api.dialects.decoding import CallIds, Decoder
from jan_api.dialects.dialect import Dialect
from jan_api.dialects.responses import read_request, write_request
from jan_api.dialects.responses.edit_request import can_relay, is_basic, mend_input
from jan_api.dialects.responses.read_answer import ResponsesReader
from jan_api.dialects.responses.relay import ResponsesRelay
from jan_api.dialects.responses.write_answer import ResponsesWriter, new_writer
from jan_api.dialects.writing import Writer, untranslatable
from jan_api.quirks import Quirks
from jan_api.wire import Fields, present, read_values

# The gateway itself keeps the conversation, and waits for the answer.
_SERVED_HERE = ("previous_response_id", "background", "background_options")
_FEWEST_OUTPUT_TOKENS = 16


class Responses(Dialect):
    """OpenAI's Responses API. An upstream is used without its store, since the gateway has one of its own."""

    name = "responses"
    path = "/responses"
    read_fields = frozenset(
        {"input", "instructions", "max_output_tokens", "parallel_tool_calls", "reasoning", "text", "include"}
        | {"previous_response_id"}
    )
    passed_headers = ("openai-beta",)
    history_fields = ("instructions", "input")
    thinking_fields = ("reasoning", "chat_template_kwargs")

    read_request = staticmethod(read_request.read_request)
    writer = staticmethod(new_writer)
    write_history = staticmethod(write_request.write_history)
    write_tools = staticmethod(write_request.write_tools)
    write_settings = staticmethod(write_request.write_settings)
    reader = ResponsesReader
    relay_repairs = ("calls",)

    def write_count(self, tokens: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": tokens}

    def unread_fields(self, fields: Fields) -> list[str]:
        has_verbosity = (read_values(fields, "text").get("text") or {}).get("verbosity")
        return super().unread_fields(fields) + (["text.verbosity"] if has_verbosity else [])

    def fit_quirks(self, quirks: Quirks, *, native: bool) -> Quirks:
        """What a model does with reasoning in chat says nothing of what it does here."""
        is_hosted = not quirks.is_local
        return replace(
            quirks,
            limit_field="max_output_tokens",
            min_output_tokens=_FEWEST_OUTPUT_TOKENS if is_hosted and not native else 0,
            call_id_pattern=r".{1,64}",
            prefill="none" if is_hosted else quirks.prefill,
            reasoning="require" if quirks.reasoning == "require" else "replay",
            encrypts_reasoning=quirks.encrypts_reasoning or is_hosted,
            thinks_with_tools=True,
            stops="none",
            media_in_results=quirks.free_turns,
        )

    def carries(self, prompt: Prompt, quirks: Quirks) -> bool:
        """A partial route is the server's chat route less some fields and tools, so that one is better."""
        return not quirks.is_partial and (not quirks.basic_responses or is_basic(prompt))

    def relays(self, prompt: Prompt, quirks: Quirks) -> bool:
        return can_relay(prompt, quirks)

    def relay(self, ids: CallIds, fields: Fields, *, is_conversation: bool, assembles: bool) -> Decoder[Any]:
        return ResponsesRelay(ids)

    def relay_writer(self, writer: Writer) -> Callable[[list[Any]], bytes]:
        assert isinstance(writer, ResponsesWriter)
        return writer.pass_on

    def edit(self, fields: Fields, original: Prompt, fitted: Prompt, quirks: Quirks) -> Json:
        """Either way the client's other fields stay. Only a relay keeps its items and tools as they came."""
        items = fitted.source
        if items is not None and can_relay(original, quirks):
            fitted = replace(
                fitted,
                messages=original.messages,
                tools=original.tools,
                tool_choice=original.tool_choice,
                output_format=original.output_format,
            )
            kept = _without_stale_settings(fields, original, fitted, quirks)
            if (mended := mend_input(items, quirks)) != items:
                kept["input"] = mended
        elif fitted.untranslatable:
            raise untranslatable(f"`{fitted.untranslatable[0]}`")
        else:
            kept = _without_stale_settings(fields, None, fitted, quirks)
            original = Prompt(self.name, [], tool_choice=original.tool_choice)
        body = super().edit(kept, original, fitted, quirks)
        _keep_stateless(body, fields, quirks)
        return body

    def edit_settings(self, original: Prompt, fitted: Prompt, settings: Prompt, quirks: Quirks) -> list[str]:
        if fitted.thinking != original.thinking:
            settings.thinking = fitted.thinking
        if fitted.output_format != original.output_format:
            settings.output_format = fitted.output_format
        return list(_SERVED_HERE)

    def lost_in_edit(self, fields: Fields, body: Json) -> list[str]:
        return ["background"] if read_values(fields, "background").get("background") else []


def _without_stale_settings(fields: Fields, relayed: Prompt | None, fitted: Prompt, quirks: Quirks) -> Json:
    """An effort or format that will be written anew goes, and whatever is beside it in its object stays."""
    kept: Json = dict(fields)
    asked = present(**read_values(fields, "reasoning", "text"))
    stale = {"reasoning": {"summary"} if "reasoning.summary" in quirks.dropped else set(), "text": set[str]()}
    if relayed is None or relayed.thinking != fitted.thinking:
        stale["reasoning"].add("effort")
    if relayed is None:
        stale["text"].add("format")
    for name, value in asked.items():
        kept[name] = {inner: it for inner, it in value.items() if inner not in stale[name]}
        if value and not kept[name]:
            del kept[name]
    if quirks.thinking in ("none", "template"):
        kept.pop("reasoning", None)
    return kept


def _keep_stateless(body: Json, fields: Fields, quirks: Quirks) -> None:
    """The upstream stores nothing, so the client needs the reasoning with which to go on."""
    asked = read_values(fields, "conversation", "include")
    if not asked.get("conversation"):
        body["store"] = False
    elif "store" not in fields:
        del body["store"]
    others = [name for name in asked.get("include") or () if name != write_request.ENCRYPTED_REASONING]
    if wanted := others + write_request.write_include(quirks):
        body["include"] = wanted
    else:
        body.pop("include", None)


RESPONSES = Responses()
