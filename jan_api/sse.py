"""Server-sent events, framed on bytes so that a read may end anywhere, even inside a character."""

import codecs

from jan_api.errors import UpstreamError
from jan_api.outline import has_more_values
from jan_api.wire import encode

MAX_FRAME_BYTES = 16 * 2**20
# More than a request may have, since logprobs take some 200 values for each token.
MAX_ANSWER_VALUES = 4_000_000
COMMENT = b": keep-alive\n\n"


class Framer:
    """Frames come out whole, with LF line ends, and without the blank line that ended them."""

    def __init__(self) -> None:
        self._pending = bytearray()
        self._after_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        if not data:
            return []
        after_cr, self._after_cr = self._after_cr, data[-1] == 13
        if after_cr:
            data = data.removeprefix(b"\n")
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        pending = self._pending
        if pending:
            # Only new bytes are searched, which keeps a long frame in many reads linear.
            if b"\n\n" not in pending[-1:] + data:
                pending += data
                if len(pending) > MAX_FRAME_BYTES:
                    raise UpstreamError("down", f"sent an event of over {MAX_FRAME_BYTES >> 20} MB")
                return []
            data = bytes(pending) + data
            pending.clear()
        frames = data.split(b"\n\n")
        pending += frames.pop()
        if len(data) > MAX_ANSWER_VALUES:
            for frame in frames:
                check_answer(frame)
        return frames


def check_answer(data: bytes, *, has_vectors: bool = False) -> None:
    """Refuses JSON that would take long to parse. The numbers of vectors are never parsed."""
    if has_more_values(data, MAX_ANSWER_VALUES, b"[{" if has_vectors else b",[{"):
        raise UpstreamError("down", f"sent an answer of over {MAX_ANSWER_VALUES:,} JSON values")


def data_of(frame: bytes) -> bytes:
    """Empty for a comment, or any other frame with no data."""
    name, _, rest = frame.partition(b"\n")
    if name[:6] == b"event:" and rest[:6] == b"data: " and 10 not in rest:
        return rest[6:]
    lines = frame.removeprefix(codecs.BOM_UTF8).split(b"\n")
    return b"\n".join([line[5:].removeprefix(b" ") for line in lines if line[:5] == b"data:"])


def data_frame(value: object) -> bytes:
    return b"data: %b\n\n" % encode(value)


def event_frame(event: dict[str, object]) -> bytes:
    """A frame that is named after the event's `type`."""
    return b"event: %b\ndata: %b\n\n" % (str(event["type"]).encode(), encode(event))


def relayed_frame(name: str, data: bytes) -> bytes:
    """A frame for JSON as an upstream wrote it, which may have been on several lines."""
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data.replace(b"\n", b" "))
