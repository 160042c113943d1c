"""The framing of an HTTP/1.1 response, as bytes arrive. No I/O.

http.client cannot be read again after a timeout, and hands over one chunk at a time. A relay needs short
waits between which it can send keep-alives, and everything that has arrived in one piece.
"""

import re
from http.client import HTTPException

_MAX_HEAD_BYTES = 256 * 1024
_MAX_SIZE_LINE = 4096
_STATUS_LINE = re.compile(r"HTTP/1\.([01]) +(\d{3})")
_HEAD_END = re.compile(rb"\n\r?\n")


class Head:
    def __init__(self, text: str) -> None:
        first, *lines = text.split("\n")
        if not (found := _STATUS_LINE.match(first)):
            raise HTTPException("bad status line")
        self.status = int(found[2])
        pairs = (line.partition(":") for line in lines)
        headers = self.headers = {name.lower(): value.strip() for name, _, value in pairs}
        self.is_chunked = headers.get("transfer-encoding", "").lower() == "chunked"
        declared = "0" if self.status in (204, 304) else headers.get("content-length", "")
        self.length = int(declared) if declared.isdecimal() and not self.is_chunked else None
        is_closing = found[1] == "0" or "close" in headers.get("connection", "").lower()
        self.is_reusable = not is_closing and (self.is_chunked or self.length is not None)


def split_head(data: bytes) -> tuple[Head | None, bytes]:
    """The head, once it is whole, and the bytes after it. Interim heads such as 103 are passed over."""
    while end := _HEAD_END.search(data):
        head, data = Head(data[: end.start()].decode("latin-1")), data[end.end() :]
        if head.status >= 200:
            return head, data
    if len(data) > _MAX_HEAD_BYTES:
        raise HTTPException("endless head")
    return None, data


class Unchunker:
    def __init__(self) -> None:
        self.has_ended = False
        self._partial_line = b""
        # What is left of the current chunk, and of the line end that follows it.
        self._left = 0
        self._in_trailer = False

    def feed(self, data: bytes) -> bytes:
        if not (self._left or self._partial_line or self._in_trailer):
            # A live stream sends one whole chunk at a time.
            line, _, rest = data.partition(b"\r\n")
            if len(rest) > 2 and line == b"%x" % (len(rest) - 2):
                return rest[:-2]
        return self._feed_any(data)

    def _feed_any(self, data: bytes) -> bytes:
        if self._partial_line:
            data, self._partial_line = self._partial_line + data, b""
        pieces = []
        at, size, length = 0, self._left, len(data)
        while True:
            if size > 2:
                pieces.append(data[at : at + size - 2])
            at += size
            if at >= length or self.has_ended:
                break
            if (end := data.find(b"\n", at)) < 0:
                self._partial_line = data[at:]
                if length - at > _MAX_SIZE_LINE:
                    raise HTTPException("endless chunk size")
                break
            line, at = data[at:end], end + 1
            try:
                size = 0 if self._in_trailer else int(line, 16)
            except ValueError:
                size = int(line.partition(b";")[0], 16)
            if size > 0:
                size += 2
            elif size < 0:
                raise ValueError("negative chunk size")
            else:
                self.has_ended, self._in_trailer = self._in_trailer and not line.strip(), True
        self._left = at - length if at > length else 0
        return b"".join(pieces)
