"""The table of dialects: which codec does what."""

from collections.abc import Callable
from typing import NamedTuple

from jan_api.conversation import DialectName, Json, Prompt
from jan_api.dialects.chat import read_request as chat_in
from jan_api.dialects.chat import write_request as chat_out
from jan_api.dialects.chat.read_answer import ChatReader
from jan_api.dialects.chat.write_answer import ChatWriter
from jan_api.dialects.decoding import CallIds
from jan_api.dialects.messages import read_request as messages_in
from jan_api.dialects.messages import write_request as messages_out
from jan_api.dialects.messages.read_answer import MessagesReader
from jan_api.dialects.messages.shapes import write_error
from jan_api.dialects.messages.write_answer import MessagesWriter
from jan_api.dialects.responses import read_request as responses_in
from jan_api.dialects.responses.write_answer import ResponsesWriter
from jan_api.dialects.translating import EventReader
from jan_api.dialects.writing import Writer, openai_error
from jan_api.errors import GatewayError
from jan_api.quirks import Quirks
from jan_api.wire import Fields


class ClientDialect(NamedTuple):
    read_request: Callable[[Fields], Prompt]
    writer: Callable[[str, Fields, Prompt | None], Writer]
    write_error: Callable[[GatewayError], Json]


class UpstreamDialect(NamedTuple):
    path: str
    write_history: Callable[[Prompt, Quirks], Json]
    write_tools: Callable[[Prompt], Json]
    write_settings: Callable[[Prompt, Quirks], Json]
    reader: Callable[[CallIds, dict[str, str], int], EventReader]


CLIENT_DIALECTS: dict[DialectName, ClientDialect] = {
    "chat": ClientDialect(chat_in.read_request, ChatWriter, openai_error),
    "messages": ClientDialect(messages_in.read_request, MessagesWriter, write_error),
    "responses": ClientDialect(responses_in.read_request, ResponsesWriter, openai_error),
}
UPSTREAM_DIALECTS: dict[DialectName, UpstreamDialect] = {
    "chat": UpstreamDialect(
        "/chat/completions", chat_out.write_history, chat_out.write_tools, chat_out.write_settings, ChatReader
    ),
    "messages": UpstreamDialect(
        "/messages",
        messages_out.write_history,
        messages_out.write_tools,
        messages_out.write_settings,
        MessagesReader,
    ),
}
