"""Moves an upstream's answer through a decoder, holding it back until the model has really said something."""

from collections.abc import Callable
from typing import TypeVar

from jan_api.call import Call
from jan_api.dialects.decoding import Decoder, ReportedError
from jan_api.errors import UpstreamError
from jan_api.sse import Framer
from jan_api.upstream.failover import Flow
from jan_api.upstream.failures import classify
from jan_api.upstream.provider import Upstream
from jan_api.upstream.transport import Transfer

T = TypeVar("T")
R = TypeVar("R")
MAX_ANSWER_BYTES = 64 * 2**20
# 2,048 vectors of 3,072 floats come to 130 MB.
MAX_EMBEDDINGS_BYTES = 512 * 2**20


def is_event_stream(transfer: Transfer) -> bool:
    return "event-stream" in transfer.headers.get("content-type", "").lower()


class Pump:
    def __init__(self, transfer: Transfer, upstream: Upstream, call: Call) -> None:
        self._transfer = transfer
        self._upstream = upstream
        self._call = call

    def run(self, decoder: Decoder[T], write: Callable[[list[T]], R], *, live: bool) -> Flow[R]:
        """Without `live` nothing is written before the end, so any failure can still be failed over."""
        has_written = False
        try:
            if is_event_stream(self._transfer):
                for _ in self._feed(decoder, live):
                    if live and decoder.has_output and decoder.items:
                        has_written = True
                        yield write(_take(decoder))
                    else:
                        yield None
            else:
                limit = MAX_EMBEDDINGS_BYTES if self._call.route == "/embeddings" else MAX_ANSWER_BYTES
                decoder.feed_whole((yield from self._transfer.read_all(limit)))
                self._note_output()
        except (ReportedError, UpstreamError) as error:
            failure = (
                classify(200, self._upstream.redact(error.body))
                if isinstance(error, ReportedError)
                else error
            )
            if has_written and decoder.items:
                yield write(_take(decoder))
            failure.too_late = has_written
            raise failure from None
        decoder.finish()
        return write(_take(decoder))

    def _feed(self, decoder: Decoder[T], live: bool) -> Flow[None]:
        transfer, framer, held = self._transfer, Framer(), 0
        idle_timeout = self._upstream.provider.idle_timeout
        while not decoder.is_done:
            try:
                data = transfer.read()
            except UpstreamError:
                if not decoder.is_complete:
                    raise
                break
            if data == b"":
                break
            if data:
                decoder.feed(framer.feed(data))
                if not (live and decoder.has_output) and (held := held + len(data)) > MAX_ANSWER_BYTES:
                    raise UpstreamError("down", f"sent an answer of over {MAX_ANSWER_BYTES >> 20} MB")
                if decoder.has_output:
                    self._note_output()
            if not decoder.is_done:
                yield None
                if data and decoder.has_output:
                    transfer.allow(idle_timeout)
        if not decoder.is_complete:
            raise UpstreamError("down", "ended its stream before the answer was complete")
        transfer.drain()
        return None

    def _note_output(self) -> None:
        if self._call.first_token_seconds is None:
            self._call.first_token_seconds = self._call.elapsed()


def _take(decoder: Decoder[T]) -> list[T]:
    items = decoder.items.copy()
    decoder.items.clear()
    return items
