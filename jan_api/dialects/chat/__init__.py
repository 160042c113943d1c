"""OpenAI Chat Completions, spoken by clients and by upstreams."""

from msgspec import Raw
from msgspec.structs import replace

from jan_api.conversation import Json, Prompt, Thinking
from jan_api.dialects.chat import assembly, read_request, write_request
from jan_api.dialects.chat.read_answer import ChatReader
from jan_api.dialects.chat.relay import ChatRelay
from jan_api.dialects.chat.write_answer import ChatWriter, wants_usage
from jan_api.dialects.decoding import CallIds, Decoder
from jan_api.dialects.dialect import Dialect
from jan_api.quirks import Quirks
from jan_api.wire import Fields, present, read_value


class Chat(Dialect):
    """OpenAI's chat API, which every engine and most providers speak."""

    name = "chat"
    path = "/chat/completions"
    read_fields = frozenset(
        {"messages", "max_tokens", "max_completion_tokens", "stop", "n"}
        | {"parallel_tool_calls", "reasoning_effort", "response_format"}
    )
    tool_fields = ("tools", "functions", "web_search_options")
    history_fields = ("messages",)
    thinking_fields = ("thinking", "reasoning_effort", "chat_template_kwargs")

    read_request = staticmethod(read_request.read_request)
    writer = ChatWriter
    write_history = staticmethod(write_request.write_history)
    write_tools = staticmethod(write_request.write_tools)
    write_settings = staticmethod(write_request.write_settings)
    reader = ChatReader
    relay_repairs = ("calls", "text")
    assemble = staticmethod(assembly.assemble)

    def fit_quirks(self, quirks: Quirks, *, native: bool) -> Quirks:
        return replace(quirks, document_urls=quirks.document_urls and native, encrypts_reasoning=False)

    def carries(self, prompt: Prompt, quirks: Quirks) -> bool:
        if quirks.thinks_with_tools or not prompt.tools:
            return True
        return prompt.thinking == Thinking("none") and "none" not in quirks.missing_efforts

    def ask_for_stream(self, body: Json, quirks: Quirks) -> None:
        body["stream"] = True
        if "stream_options" not in quirks.dropped:
            asked = body.get("stream_options")
            options = read_value("stream_options", asked) if type(asked) is Raw else asked
            body["stream_options"] = (options if type(options) is dict else {}) | {"include_usage": True}

    def ask_for_counts(self, body: Json, *, at_start: bool, as_it_goes: bool) -> None:
        body |= present(return_progress=at_start or None, timings_per_token=as_it_goes or None)

    def relay(
        self, ids: CallIds, fields: Fields, *, is_conversation: bool, assembles: bool
    ) -> Decoder[bytes]:
        return ChatRelay(ids, wants_usage=assembles or wants_usage(fields), is_chat=is_conversation)

    def edit(self, fields: Fields, original: Prompt, fitted: Prompt, quirks: Quirks) -> Json:
        body = super().edit(fields, original, fitted, quirks)
        # A server that wants `reasoning` ignores or refuses the other name.
        if quirks.reasoning_field == "reasoning" and body["messages"] is fields["messages"]:
            sources = (message.source or {} for message in original.messages)
            if any("reasoning_content" in source for source in sources):
                body |= self.write_history(fitted, quirks)
        return body

    def edit_settings(self, original: Prompt, fitted: Prompt, settings: Prompt, quirks: Quirks) -> list[str]:
        stale = []
        if fitted.output_format != original.output_format:
            stale.append("response_format")
            settings.output_format = fitted.output_format
        # llama-server and MLX ignore an effort unless it is among the template's arguments.
        is_unread = quirks.thinking in ("none", "template")
        if original.thinking and (fitted.thinking != original.thinking or is_unread):
            stale += ["thinking", "reasoning_effort"]
            settings.thinking = fitted.thinking
        return stale


CHAT = Chat()
