"""Ollama's API. These dialects serve its clients; `upstream.py` has the way to an Ollama upstream."""

from jan_api.conversation import Json
from jan_api.dialects.dialect import Dialect
from jan_api.dialects.ollama import read_request
from jan_api.dialects.ollama.shapes import NAME, STREAM_TYPE
from jan_api.dialects.ollama.write_answer import ChatWriter, GenerateWriter
from jan_api.errors import GatewayError
from jan_api.wire import Fields

_SETTINGS = frozenset({"format", "think", "options", "logprobs", "top_logprobs"})


class _Ollama(Dialect):
    name = NAME
    vendor = "Ollama"
    stream_type = STREAM_TYPE

    def write_error(self, error: GatewayError, request_id: str) -> Json:
        return {"error": error.message}

    def unread_fields(self, fields: Fields) -> list[str]:
        return super().unread_fields(fields) + read_request.unread_options(fields)


class OllamaChat(_Ollama):
    path = "/api/chat"
    read_fields = _SETTINGS | {"messages"}
    read_request = staticmethod(read_request.read_chat)
    writer = ChatWriter


class OllamaGenerate(_Ollama):
    """A conversation of one turn."""

    path = "/api/generate"
    read_fields = _SETTINGS | {"prompt", "system", "images", "suffix", "template", "context"}
    read_request = staticmethod(read_request.read_generate)
    writer = GenerateWriter


OLLAMA = OllamaChat()
OLLAMA_GENERATE = OllamaGenerate()
