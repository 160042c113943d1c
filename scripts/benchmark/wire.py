"""HTTP/1.1 framing for the load and the upstream. A full library would cost more than what is measured."""

from collections.abc import Iterable

LAST_CHUNK = b"0\r\n\r\n"
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def chunked(pieces: Iterable[bytes]) -> bytes:
    return b"".join([b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces])


def unchunked(body: bytes) -> bytes:
    pieces: list[bytes] = []
    position = 0
    while True:
        line_end = body.index(b"\r\n", position)
        size = int(body[position:line_end], 16)
        if not size:
            return b"".join(pieces)
        position = line_end + size + 4
        pieces.append(body[line_end + 2 : position - 2])


def response(
    status: int, body: bytes, more_headers: bytes = b"", content_type: bytes = b"application/json"
) -> bytes:
    head = b"HTTP/1.1 %d Scripted\r\nContent-Type: %s\r\nContent-Length: %d\r\n%s\r\n"
    return head % (status, content_type, len(body), more_headers) + body


def read_head(head: bytes) -> tuple[list[str], dict[str, str]]:
    """The words of the first line, and the headers under lower-case names."""
    first, *lines = head.decode("latin-1").rstrip().split("\r\n")
    fields = (line.partition(":") for line in lines)
    return first.split(" ", 2), {name.lower(): value.strip() for name, _, value in fields}
