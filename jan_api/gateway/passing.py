"""Passes on an answer that the gateway has no need to understand, such as sound, and reads its usage."""

from contextlib import suppress

import msgspec
from msgspec import Struct

from jan_api.call import Call
from jan_api.dialects.chat.shapes import WireUsage
from jan_api.dialects.decoding import ReportedError, estimate_tokens, malformed
from jan_api.errors import UpstreamError
from jan_api.events import Flow, Usage
from jan_api.gateway.request import ClientRequest
from jan_api.gateway.tokens import estimate_input
from jan_api.http_client import HttpExchange, HttpFailure
from jan_api.sse import Framer, check_answer, data_of
from jan_api.upstream.provider import Upstream
from jan_api.upstream.refusals import classify


class _Usage(WireUsage):
    """With the names that the routes for sound and images use."""

    input_tokens: int | None = None
    output_tokens: int | None = None


class _Piece(Struct):
    """A whole answer, or one event of a stream. The last three are llama-server's own."""

    error: str | dict[str, msgspec.Raw] | None = None
    usage: _Usage | None = None
    content: str | None = None
    tokens_evaluated: int = 0
    tokens_predicted: int = 0

    def read_usage(self) -> Usage | None:
        if self.usage and (self.usage.input_tokens or self.usage.output_tokens):
            return Usage(self.usage.input_tokens or 0, self.usage.output_tokens or 0, cost=self.usage.nanos())
        if self.usage:
            return self.usage.read()
        return Usage(self.tokens_evaluated, self.tokens_predicted) if self.tokens_evaluated else None


# llama-server answers several prompts with an array.
_PIECES = msgspec.json.Decoder(_Piece | list[_Piece])


class PassedAnswer:
    """The body of one accepted request, on its way to the client unchanged.

    JSON goes whole and events go one by one, so that an error among them is noticed. Anything else goes as
    it arrives.
    """

    def __init__(
        self, request: ClientRequest, exchange: HttpExchange, upstream: Upstream, call: Call
    ) -> None:
        self.content_type = exchange.headers.get("content-type", "application/octet-stream")
        self._is_html = "html" in self.content_type.lower()
        if self._is_html:
            self.content_type = "text/plain; charset=utf-8"
        self.has_events = "event-stream" in self.content_type.lower()
        self.has_output = False
        self.reported: Usage | None = None
        self._request = request
        self._exchange = exchange
        self._upstream = upstream
        self._call = call
        self._events = 0
        self._text_tokens = 0.0

    def read(self) -> Flow[bytes]:
        try:
            if self._is_html:
                return (yield from self._read_transcript())
            if "json" not in self.content_type.lower():
                return (yield from self._stream())
            body = yield from self._exchange.read_all(self._request.endpoint.max_answer_bytes)
            check_answer(body, has_vectors=True)
            self._inspect(body)
            self._note_output()
            return body
        except ReportedError as error:
            failure = classify(200, self._upstream.redact(error.body))
        except UpstreamError as error:
            failure = error
        failure.too_late = self.has_output
        raise failure

    def usage(self) -> Usage:
        """A client can have llama-server leave out its counts, as llama.vim does. Then they are estimated."""
        output = max(self._events, round(self._text_tokens)) if self._request.endpoint.generates else 0
        return self.reported or Usage(estimate_input(self._request), output)

    def _read_transcript(self) -> Flow[bytes]:
        """whisper.cpp labels its plain text as HTML. A real page is an answer to a path that is unknown."""
        body = yield from self._exchange.read_all(self._request.endpoint.max_answer_bytes)
        if not self._request.endpoint.takes_form or body.lstrip().startswith(b"<"):
            raise malformed()
        self._note_output()
        return body

    def _stream(self) -> Flow[bytes]:
        framer = Framer()
        while (data := self._exchange.read()) != b"":
            if data and self.has_events:
                data = b"".join(self._check(frame) for frame in framer.feed(data))
            if data and not self.has_output:
                self._note_output()
            yield data or None
        # The last event may lack its blank line. A transcript of silence is empty.
        last = b"".join(map(self._check, filter(None, framer.feed(b"\n\n")))) if self.has_events else b""
        if not (last or self.has_output or self.content_type.startswith("text/plain")):
            raise HttpFailure("closed")
        self.has_output = True
        return last

    def _check(self, frame: bytes) -> bytes:
        """A comment is left out, since it is no output and we send our own."""
        if not (data := data_of(frame)):
            return b""
        self._inspect(data)
        self._events += 1
        return frame + b"\n\n"

    def _inspect(self, data: bytes) -> None:
        with suppress(ValueError, RecursionError):
            found = _PIECES.decode(data)
            pieces = found if isinstance(found, list) else [found]
            if any(piece.error for piece in pieces):
                raise ReportedError(data)
            self._text_tokens += sum(estimate_tokens(piece.content or "") for piece in pieces)
            if counts := [usage for piece in pieces if (usage := piece.read_usage())]:
                self.reported = sum(counts[1:], counts[0])

    def _note_output(self) -> None:
        self.has_output = True
        self._exchange.allow(self._upstream.idle_timeout(is_engine=False), each_read=True)
        self._call.attempts[-1].first_output = self._call.elapsed()
