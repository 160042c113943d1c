"""Anthropic Messages, spoken by clients and by upstreams."""

from collections.abc import Mapping

from msgspec.structs import replace

from jan_api.conversation import Block, Json, Media, Prompt, Text, Thinking, ToolResult
from jan_api.dialects.decoding import CallIds, Decoder
from jan_api.dialects.dialect import Dialect
from jan_api.dialects.messages import read_request, shapes, write_request
from jan_api.dialects.messages.read_answer import MessagesReader
from jan_api.dialects.messages.relay import MessagesRelay
from jan_api.dialects.messages.write_answer import MessagesWriter
from jan_api.dialects.messages.write_request import resumes_without_thinking
from jan_api.errors import GatewayError
from jan_api.quirks import Quirks
from jan_api.wire import Fields, add_missing, read_values

_VERSION = "2023-06-01"
_BETA = "anthropic-beta"
_OAUTH_PREFIX = "sk-ant-oat"
_OAUTH_BETA = "oauth-2025-04-20"


class Messages(Dialect):
    """Anthropic's API: its codecs, its headers, and what it demands of a request whoever serves it."""

    name = "messages"
    vendor = "Anthropic"
    path = "/messages"
    read_fields = frozenset(
        {"messages", "system", "max_tokens", "stop_sequences", "thinking", "output_config", "output_format"}
    )
    tool_fields = ("tools", "mcp_servers")
    passed_headers = ("anthropic-version", _BETA)
    history_fields = ("system", "messages")
    thinking_fields = ("thinking",)

    read_request = staticmethod(read_request.read_request)
    writer = MessagesWriter
    write_history = staticmethod(write_request.write_history)
    write_tools = staticmethod(write_request.write_tools)
    write_settings = staticmethod(write_request.write_settings)
    reader = MessagesReader
    relay_repairs = ("calls",)

    def write_error(self, error: GatewayError, request_id: str) -> Json:
        return shapes.write_error(error) | {"request_id": request_id}

    def key_headers(self, key: str | None, quirks: Quirks) -> dict[str, str]:
        if key and key.startswith(_OAUTH_PREFIX):
            return {"anthropic-version": _VERSION, _BETA: _OAUTH_BETA} | super().key_headers(key, quirks)
        headers = {"anthropic-version": _VERSION} | ({"x-api-key": key} if key else {})
        # Other servers of this API differ on which of the two headers they read.
        return headers if quirks.is_anthropic else headers | super().key_headers(key, quirks)

    def add_headers(self, own: dict[str, str], passed: Mapping[str, str]) -> dict[str, str]:
        headers = {**own, **passed}
        if _BETA in own:
            headers[_BETA] = ",".join(
                dict.fromkeys(f"{own[_BETA]},{headers[_BETA]}".replace(" ", "").split(","))
            )
        return headers

    def fit_quirks(self, quirks: Quirks, *, native: bool) -> Quirks:
        return replace(
            quirks,
            call_id_pattern=r"[A-Za-z0-9_-]+",
            limit_field="max_tokens",
            default_output_tokens=32_000,
            blank_text=False,
            json_mode=False,
            missing_efforts=(*quirks.missing_efforts, "minimal", "ultra"),
            cache_key_field="",
            needs_cache_mark=False,
            checks_signatures=True,
            encrypts_reasoning=False,
            media_in_results=not quirks.is_local,
            needs_user_turn=not native,
            free_turns=quirks.free_turns and native,
            closes_schemas=quirks.is_anthropic and not native,
        )

    def carries(self, prompt: Prompt, quirks: Quirks) -> bool:
        if not quirks.is_partial:
            return True
        if prompt.output_format or any(tool.hosted for tool in prompt.tools):
            return False
        return all(_is_basic(block) for message in prompt.messages for block in message.blocks)

    def relay(
        self, ids: CallIds, fields: Fields, *, is_conversation: bool, assembles: bool
    ) -> Decoder[bytes]:
        return MessagesRelay(ids)

    def edit(self, fields: Fields, original: Prompt, fitted: Prompt, quirks: Quirks) -> Json:
        if fitted.output_format != original.output_format:
            fields = _without_format(fields)
        body = super().edit(fields, original, fitted, quirks)
        if "thinking" in body and fitted.thinking == Thinking("none"):
            off = write_request.turn_thinking_off(quirks)
            body |= {"thinking": off["thinking"]} if quirks.thinking_off else {}
            add_missing(body, off)
        return body

    def edit_settings(self, original: Prompt, fitted: Prompt, settings: Prompt, quirks: Quirks) -> list[str]:
        thinking = original.thinking
        if fitted.output_format != original.output_format:
            settings.output_format = fitted.output_format
        if thinking is None:
            return []
        if thinking.effort != "none":
            # A default must not make the request one that the API refuses.
            settings.sampling = {}
        if fitted.thinking == thinking and not _refuses_thinking(thinking, fitted, quirks):
            return []
        settings.thinking, settings.output_format = fitted.thinking, fitted.output_format
        # The API refuses `context_management` that edits thinking in a request that has none.
        return ["thinking", "output_config", "context_management"]

    def lost_in_edit(self, fields: Fields, body: Json) -> list[str]:
        return ["context_management"] if "context_management" in fields.keys() - body.keys() else []


def _without_format(fields: Fields) -> Json:
    kept: Json = {name: raw for name, raw in fields.items() if name not in ("output_format", "output_config")}
    config = read_values(fields, "output_config").get("output_config") or {}
    config.pop("format", None)
    return kept | {"output_config": config} if config else kept


def _is_basic(block: Block) -> bool:
    """What llama-server's own /messages route reads. Its chat route takes or refuses the rest."""
    if type(block) is ToolResult:
        return all(type(part) is Text for part in block.content)
    return type(block) is not Media or block.kind == "image"


def _refuses_thinking(thinking: Thinking, fitted: Prompt, quirks: Quirks) -> bool:
    if quirks.thinking == "none":
        return True
    if thinking.effort == "none":
        return False
    if thinking.budget is None:
        return quirks.thinking == "budget"
    was_lowered = fitted.max_tokens == quirks.max_output_tokens
    is_past_limit = was_lowered and thinking.budget >= (fitted.max_tokens or 0)
    return is_past_limit or (quirks.is_anthropic and resumes_without_thinking(fitted))


MESSAGES = Messages()
