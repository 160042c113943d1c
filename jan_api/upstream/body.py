"""Reads an upstream's response as it arrives.

http.client hands over one HTTP chunk at a time, and cannot be read again after a timeout. A relay
needs everything that has arrived in one piece, and short waits between which it can send keep-alives.
"""

import http.client
import socket

_READ_BYTES = 64 * 1024
_MAX_LINE = 4096


class Inbox:
    """The bytes that have arrived on a socket. It is also the file that http.client reads a head from."""

    def __init__(self, sock: socket.socket) -> None:
        self.data = b""
        self.has_ended = False
        self._sock = sock
        # Keeps the descriptor open when http.client closes the socket on `Connection: close`.
        self._hold = sock.makefile("rb", buffering=0)

    def receive(self) -> bool:
        """False if the socket's timeout passed first."""
        try:
            data = self._sock.recv(_READ_BYTES)
        except TimeoutError:
            return False
        self.data += data
        self.has_ended = not data
        return True

    def skip_interim_heads(self) -> bool:
        """Whether the real head has begun. http.client would take `103 Early Hints` for the answer."""
        while self.data.startswith(b"HTTP/1.1 1"):
            while self.readline(_MAX_LINE).strip():
                pass
        return bool(self.data) or self.has_ended

    def take(self) -> bytes:
        data, self.data = self.data, b""
        return data

    def makefile(self, mode: str) -> "Inbox":
        return self

    def readline(self, limit: int) -> bytes:
        while (
            (end := self.data.find(b"\n", 0, limit) + 1) == 0
            and len(self.data) < limit
            and not self.has_ended
        ):
            if not self.receive():
                raise TimeoutError
        line, self.data = self.data[: end or limit], self.data[end or limit :]
        return line

    def flush(self) -> None:
        pass

    def close(self) -> None:
        """http.client is done with the head; the body is still ours to read."""

    def release(self) -> None:
        self._hold.close()


class Unchunker:
    def __init__(self) -> None:
        self.has_ended = False
        self._partial_line = b""
        # What is left of the current chunk, and of the line end that follows it.
        self._left = 0
        self._in_trailer = False

    def feed(self, data: bytes) -> bytes:
        data, self._partial_line = self._partial_line + data, b""
        pieces = []
        at, left = 0, self._left
        while not self.has_ended:
            if left:
                pieces.append(data[at : at + max(left - 2, 0)])
                at += left
                left = max(at - len(data), 0)
                if left:
                    break
            end = data.find(b"\n", at)
            if end < 0:
                self._partial_line = data[at:]
                if len(self._partial_line) > _MAX_LINE:
                    raise http.client.LineTooLong("chunk size")
                break
            line, at = data[at:end], end + 1
            if self._in_trailer:
                self.has_ended = not line.strip()
            elif size := _read_size(line):
                left = size + 2
            else:
                self._in_trailer = True
        self._left = left
        return b"".join(pieces)


def _read_size(line: bytes) -> int:
    try:
        size = int(line.partition(b";")[0], 16)
    except ValueError:
        size = -1
    if size < 0:
        raise http.client.HTTPException("bad chunk size")
    return size
