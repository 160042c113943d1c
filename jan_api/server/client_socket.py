"""A client's socket that gives up on a client who stalls, however it spreads its bytes."""

import errno
import select
import socket
import struct

from jan_api.clock import clock

TIMEOUT_SECONDS = 7.0
# A sender earns more time at this rate, so a slow upload is fine and a trickle is not.
_SLOWEST_BYTES_PER_SECOND = 4096
# A reader's system makes room in large steps, so one that has proved slow but alive gets longer.
_SLOW_READER_SECONDS = 60.0
_RETRY_SECONDS = 1.0
# Copying a larger body costs more than sending its head apart.
_MOST_JOINED_BYTES = 64 * 1024
# The end of a chunked body, for which a client that has its answer need not stay.
_LAST_CHUNK = b"0\r\n\r\n"
# Arithmetic on the enum itself runs Python code.
_DONT_WAIT = int(socket.MSG_DONTWAIT)


class ClientSocket(socket.socket):
    """One client's connection, used by the one thread that is serving it.

    gunicorn's worker sets no timeout on headers, bodies or writes.
    """

    # What is left of the time that the current request may keep us waiting.
    read_timeout = TIMEOUT_SECONDS
    write_timeout = TIMEOUT_SECONDS
    # A part of an answer could not be sent.
    is_cut = False
    # gunicorn sends a head and its body one after the other. While this is b"", the head waits here.
    head: bytes | None = None

    def recv(self, size: int, flags: int = 0) -> bytes:
        while True:
            try:
                data = super().recv(size, flags | _DONT_WAIT)
            except BlockingIOError:
                if self.read_timeout <= 0:
                    raise self._give_up() from None
                began = clock.now()
                self.is_ready(select.POLLIN, self.read_timeout)
                self.read_timeout -= clock.now() - began
            else:
                earned = len(data) / _SLOWEST_BYTES_PER_SECOND
                self.read_timeout = min(self.read_timeout + earned, TIMEOUT_SECONDS)
                return data

    def sendall(self, data: bytes) -> None:  # type: ignore[override]
        if self.head is not None:
            if not self.head:
                self.head = data
                return
            if len(data) > _MOST_JOINED_BYTES:
                self.flush()
            else:
                data, self.head = self.head + data, None
        try:
            if (sent := self._send_some(data)) < len(data):
                self._send_slowly(memoryview(data)[sent:])
        except OSError:
            self.is_cut = data != _LAST_CHUNK
            raise

    def flush(self) -> None:
        """Sends a head that no body followed."""
        head, self.head = self.head, None
        if head:
            self.sendall(head)

    def is_ready(self, event: int, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self, event)
        return bool(poller.poll(max(seconds, 0) * 1000))

    def _send_some(self, data: bytes | memoryview) -> int:
        try:
            return self.send(data, _DONT_WAIT)
        except BlockingIOError:
            return 0

    def _send_slowly(self, rest: memoryview) -> None:
        """`poll` waits until a third of the buffer is free, so only a write shows slow progress."""
        blocked_at = progress_at = clock.now()
        while rest:
            self.is_ready(select.POLLOUT, _RETRY_SECONDS)
            if sent := self._send_some(rest):
                rest, progress_at = rest[sent:], clock.now()
                # At first the buffers grow, even for a client that reads nothing.
                if progress_at - blocked_at > 2 * _RETRY_SECONDS:
                    self.write_timeout = _SLOW_READER_SECONDS
            elif clock.now() - progress_at >= self.write_timeout:
                # Closing then resets the connection, and the kernel drops what the client never read.
                self.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                raise self._give_up()

    def _give_up(self) -> OSError:
        self.read_timeout = 0
        # gunicorn takes this one error number as routine, and logs no traceback.
        return ConnectionResetError(errno.ECONNRESET, "The client stalled")
