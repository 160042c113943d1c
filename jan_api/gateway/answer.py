"""Reads an upstream's answer, and relays or translates it."""

from collections.abc import Callable, Generator
from typing import Any

from msgspec.structs import replace

from jan_api.call import Call
from jan_api.conversation import call_ids
from jan_api.dialects.chat.relay import PlainRelay
from jan_api.dialects.decoding import CallIds, Decoder, ReportedError, malformed, restore_names
from jan_api.dialects.rewrite import Rewrite
from jan_api.dialects.writing import Writer
from jan_api.errors import UpstreamError
from jan_api.events import Event, Flow, Usage, collect
from jan_api.gateway.plan import MissedFormat, Plan
from jan_api.gateway.request import ClientRequest
from jan_api.gateway.tokens import estimate_input
from jan_api.http_client import HttpExchange, HttpFailure
from jan_api.repairs.answer import AnswerRepair
from jan_api.repairs.vectors import fit_dimensions
from jan_api.sse import Framer, check_answer
from jan_api.upstream.provider import Upstream
from jan_api.upstream.refusals import classify
from jan_api.wire import encode

Write = Callable[[list[Any]], Any]
# A smaller request takes less memory than freeing it early is worth.
_LARGE_REQUEST_BYTES = 256 * 1024


class Answer:
    """The body of one accepted request, on its way through a decoder and a writer.

    Nothing is written until the model has really said something, so until then a failure can fail over.
    """

    def __init__(
        self,
        request: ClientRequest,
        plan: Plan,
        writer: Writer,
        exchange: HttpExchange,
        upstream: Upstream,
        call: Call,
    ) -> None:
        self._request = request
        self._plan = plan
        self._exchange = exchange
        self._upstream = upstream
        self._call = call
        self._has_begun = self._has_hung_up = False
        content_type = exchange.headers.get("content-type", "").lower()
        self._is_stream = (plan.rewrite.stream_type if plan.rewrite else "event-stream") in content_type
        expected = plan.expected
        # These are of use only if their JSON is whole and right, so they can be asked for again to their end.
        is_held = expected.checks_format or (request.is_turn and expected.output_format is not None)
        self._is_live = request.stream and not is_held
        can_assemble = self._is_stream and plan.dialect.assemble is not None
        is_own = plan.dialect is request.endpoint.dialect and not request.is_turn
        if is_own and plan.prompt:
            is_own = plan.dialect.relays(plan.prompt, plan.quirks) and plan.dialect.can_repair_relayed(
                expected
            )
        self.is_translated = not (is_own and (self._is_stream == request.stream or can_assemble))
        ids = self._ids = CallIds(call_ids(request.prompt.messages) if request.prompt else set())
        self.decoder, self._write = (
            self._translator(ids, writer) if self.is_translated else self._relay(ids, writer)
        )
        call.attempts[-1].repairs += plan.repairs
        self._repair = AnswerRepair(expected, call.attempts[-1].repairs)
        self.decoder.use(self._repair)

    def read(self) -> Flow[Any]:
        decoder, items, write = self.decoder, self.decoder.items, self._write
        has_written = False
        try:
            if not self._is_stream:
                yield from self._read_whole()
            else:
                framer = self._plan.rewrite or Framer()
                yield from self._hold(framer)
                while not decoder.is_done:
                    written = write(items) if items else None
                    if not has_written:
                        has_written = True
                        self._let_go_of_request()
                    items.clear()
                    yield written
                    if self._feed(framer) == b"":
                        break
                if not decoder.is_complete:
                    raise HttpFailure("closed")
                if not self._has_hung_up:
                    self._exchange.drain()
        except (ReportedError, UpstreamError) as error:
            failure = (
                error
                if isinstance(error, UpstreamError)
                else classify(200, self._upstream.redact(error.body))
            )
            if has_written and items:
                yield write(items)
            failure.too_late = has_written
            raise failure from None
        decoder.finish()
        if self._ids.has_replaced:
            self._repair.note("call_id")
        if self._repair.misses_format:
            raise MissedFormat
        return write(items)

    def usage(self) -> Usage:
        """An answer that ends early is still counted, or hanging up would be a way around a token limit."""
        decoder = self.decoder
        if decoder.usage is None:
            return Usage(estimate_input(self._request), decoder.pieces)
        if decoder.is_complete:
            return decoder.usage
        return replace(decoder.usage, output=max(decoder.usage.output, decoder.pieces))

    def _translator(self, ids: CallIds, writer: Writer) -> tuple[Decoder[Any], Write]:
        request = self._request
        if request.prompt is None:
            raise malformed()
        reader = self._plan.dialect.reader(ids, self._plan.names, estimate_input(request))
        reader.hold_to(self._plan.prompt or request.prompt, self._plan.quirks)
        if request.is_turn:
            return reader, list
        return reader, writer.stream if request.stream else lambda events: write_whole(writer, events)

    def _relay(self, ids: CallIds, writer: Writer) -> tuple[Decoder[Any], Write]:
        request, dialect, names = self._request, self._plan.dialect, self._plan.names
        assemble = dialect.assemble if self._is_stream and not request.stream else None
        if not request.endpoint.generates:
            if assemble:
                raise malformed()
            return PlainRelay(), self._write_vectors if request.dimensions else b"".join
        relay = dialect.relay(
            ids, request.fields, is_conversation=request.prompt is not None, assembles=bool(assemble)
        )
        if assemble:
            return relay, lambda frames: restore_names(encode(assemble(frames)), names)
        write = dialect.relay_writer(writer)
        if names:
            return relay, lambda frames: restore_names(write(frames), names)
        return relay, write

    def _write_vectors(self, items: list[bytes]) -> bytes:
        assert self._request.dimensions
        if (fitted := fit_dimensions(items[0], self._request.dimensions)) is not items[0]:
            self._repair.note("dimensions")
        return fitted

    def _read_whole(self) -> Generator[None, None, None]:
        endpoint = self._request.endpoint
        body = yield from self._exchange.read_all(endpoint.max_answer_bytes)
        check_answer(body, has_vectors=not endpoint.generates)
        self.decoder.feed_whole(self._plan.rewrite.read_whole(body) if self._plan.rewrite else body)
        self._note_output()

    def _let_go_of_request(self) -> None:
        """No other member can take over now. Only the tool loop and a compaction need the prompt again."""
        request = self._request
        is_needed = request.is_turn or (request.prompt and request.prompt.compacts)
        if not is_needed and request.size() > _LARGE_REQUEST_BYTES:
            self._plan.body, self._plan.prompt = b"", None
            request.let_go(estimate_input(request))

    def _hold(self, framer: Framer | Rewrite) -> Generator[None, None, None]:
        """Reads until there is something to send on, or else to the end."""
        decoder, limit = self.decoder, self._request.endpoint.max_answer_bytes
        held = 0
        while (data := self._feed(framer)) != b"":
            if decoder.is_done or (self._is_live and (decoder.has_output or decoder.shows_progress)):
                return
            if (held := held + len(data or b"")) > limit:
                raise UpstreamError("down", f"sent an answer of over {limit >> 20} MB")
            yield None
        decoder.is_done = True

    def _feed(self, framer: Framer | Rewrite) -> bytes | None:
        """Passes one read to the decoder. Once the stop reason is in, a break counts as the end."""
        try:
            data = self._exchange.read()
        except UpstreamError:
            if not self.decoder.is_complete:
                raise
            return b""
        if data:
            decoder = self.decoder
            if self._plan.expected.hangs_up:
                self._feed_until_stop(framer.feed(data))
            else:
                decoder.feed(framer.feed(data))
            if decoder.has_output and not self._has_begun:
                self._note_output()
        return data

    def _feed_until_stop(self, frames: list[bytes]) -> None:
        """One at a time, so that the usage does not depend on how many came in the same read."""
        for frame in frames:
            self.decoder.feed([frame])
            if self._repair.is_stopped and not self.decoder.is_complete:
                self._has_hung_up = True
                self.decoder.hang_up(self.usage())
                return

    def _note_output(self) -> None:
        self._has_begun = True
        seconds = self._upstream.idle_timeout(is_engine=self._plan.quirks.is_local)
        self._exchange.allow(seconds, each_read=True)
        self._call.attempts[-1].first_output = self._call.elapsed()


def write_whole(writer: Writer, events: list[Event]) -> bytes:
    return encode(writer.reply(collect(events)))
