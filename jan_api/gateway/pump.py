"""Moves an upstream's answer through a decoder, holding it back until the model has really said something."""

from collections.abc import Callable, Generator
from typing import TypeVar

from jan_api.call import Call
from jan_api.dialects.decoding import Decoder, ReportedError
from jan_api.errors import UpstreamError
from jan_api.gateway.attempt import Accepted
from jan_api.sse import Framer
from jan_api.upstream.failover import Flow
from jan_api.upstream.failures import classify
from jan_api.upstream.transport import Transfer

T = TypeVar("T")
R = TypeVar("R")
MAX_ANSWER_BYTES = 64 * 2**20
# 2,048 vectors of 3,072 floats come to 130 MB.
MAX_EMBEDDINGS_BYTES = 512 * 2**20


def is_event_stream(transfer: Transfer) -> bool:
    return "event-stream" in transfer.headers.get("content-type", "").lower()


def pump(
    accepted: Accepted, call: Call, decoder: Decoder[T], write: Callable[[list[T]], R], *, live: bool
) -> Flow[R]:
    """Without `live` nothing is written before the end, so any failure can still be failed over."""
    transfer, items = accepted.transfer, decoder.items
    has_written = False
    try:
        if not is_event_stream(transfer):
            limit = MAX_EMBEDDINGS_BYTES if call.route == "/embeddings" else MAX_ANSWER_BYTES
            decoder.feed_whole((yield from transfer.read_all(limit)))
            _note_output(accepted, call)
        else:
            framer = Framer()
            yield from _hold(accepted, call, decoder, framer, live)
            while not decoder.is_done:
                written = write(items) if items else None
                has_written = True
                items.clear()
                yield written
                if _feed(transfer, framer, decoder) == b"":
                    break
            if not decoder.is_complete:
                raise UpstreamError("down", "ended its stream before the answer was complete")
            transfer.drain()
    except (ReportedError, UpstreamError) as error:
        failure = (
            error if isinstance(error, UpstreamError) else classify(200, accepted.upstream.redact(error.body))
        )
        if has_written and items:
            yield write(items)
        failure.too_late = has_written
        raise failure from None
    decoder.finish()
    return write(items)


def _hold(
    accepted: Accepted, call: Call, decoder: Decoder[T], framer: Framer, live: bool
) -> Generator[None, None, None]:
    """Reads until there is something to send on, or else to the end."""
    held, had_output = 0, False
    while (data := _feed(accepted.transfer, framer, decoder)) != b"":
        if decoder.has_output and not had_output:
            had_output = True
            _note_output(accepted, call)
        if decoder.is_done or (live and had_output):
            return
        if (held := held + len(data or b"")) > MAX_ANSWER_BYTES:
            raise UpstreamError("down", f"sent an answer of over {MAX_ANSWER_BYTES >> 20} MB")
        yield None
    decoder.is_done = True


def _feed(transfer: Transfer, framer: Framer, decoder: Decoder[T]) -> bytes | None:
    """Passes one read to the decoder. Once the stop reason is in, a break counts as the end."""
    try:
        data = transfer.read()
    except UpstreamError:
        if not decoder.is_complete:
            raise
        return b""
    if data:
        decoder.feed(framer.feed(data))
    return data


def _note_output(accepted: Accepted, call: Call) -> None:
    accepted.transfer.allow(accepted.upstream.provider.idle_timeout, each_read=True)
    if call.first_token_seconds is None:
        call.first_token_seconds = call.elapsed()
