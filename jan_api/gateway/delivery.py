"""Decides when an answer's headers go out, and keeps a stream alive and well-formed from then on."""

import errno
import logging
import time
from collections.abc import Callable, Iterator

from jan_api.errors import GatewayError
from jan_api.events import TICK_SECONDS, Flow
from jan_api.gateway.dispatch import Dispatch
from jan_api.sse import COMMENT
from jan_api.wire import too_deep

log = logging.getLogger("jan_api")
# Claude Code and Codex give up after 300 s without a byte.
HOLD_SECONDS = 200.0


def explain(error: Exception) -> GatewayError:
    if isinstance(error, GatewayError):
        error.let_go_of_frames()
        return error
    if isinstance(error, RecursionError):
        return too_deep()
    log.error("A request failed unexpectedly", exc_info=error)
    return GatewayError(500, "The gateway failed unexpectedly; its log has the details.")


class Delivery:
    """One streamed answer on its way to the client, with keep-alives in its silences.

    `release` frees the call's slots before the last bytes go out, so the client's next call finds them.
    """

    def __init__(
        self, dispatch: Dispatch, flow: Flow[bytes], release: Callable[[], None], *, comments: bool
    ) -> None:
        self._dispatch = dispatch
        self._flow = flow
        self._release = release
        self._comments = comments

    def start(self) -> bytes | Iterator[bytes]:
        """Waits for the first real output, so that an error before it still has its own status."""
        call = self._dispatch.call
        try:
            while not (first := next(self._flow)):
                if call.elapsed() >= HOLD_SECONDS and self._dispatch.sends_events:
                    # While it is queued the headers name no member, so any may still answer.
                    call.overdue = not call.is_queued
                    return self._stream(self._keep_alive(HOLD_SECONDS), call.clock)
        except StopIteration as stop:
            whole: bytes = stop.value
            return whole
        return self._stream(first, time.monotonic())

    def _stream(self, first: bytes, last_output: float) -> Iterator[bytes]:
        call, flow = self._dispatch.call, self._flow
        last_write = time.monotonic()
        try:
            yield first
            while True:
                data = next(flow)
                now = time.monotonic()
                if data:
                    last_output = last_write = now
                    call.overdue = False
                    yield data
                elif now - last_write >= TICK_SECONDS * 0.9 and self._dispatch.sends_events:
                    last_write = now
                    yield self._keep_alive(now - last_output)
        except StopIteration as stop:
            last = stop.value
        except Exception as error:
            failure = explain(error)
            call.fail(failure)
            last = self._dispatch.writer.error(failure) if self._dispatch.sends_events else None
        self._release()
        if last is None:
            # Sound has no place for an error, so the body is left unfinished, which every client notices.
            raise ConnectionResetError(errno.ECONNRESET, call.failure)
        yield last

    def _keep_alive(self, silent_seconds: float) -> bytes:
        frames = self._dispatch.writer.keep_alive(silent_seconds if self._dispatch.is_translating else 0)
        # A blank line is no event to any client, and still keeps a proxy from timing out.
        return b"\n" if frames == COMMENT and not self._comments else frames
