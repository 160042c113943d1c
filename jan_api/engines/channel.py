"""The connection between a worker and the keeper: one JSON message a line, over a Unix socket."""

import contextlib
import socket
import threading
from collections.abc import Iterator

import msgspec

from jan_api.engines.plan import Load, Outcome, Plan, Report

Message = Plan | Load | Outcome | Report


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        """A broken connection shows as the end of `receive`."""
        with self._sending, contextlib.suppress(OSError):
            self._connection.sendall(msgspec.json.encode(message) + b"\n")

    def receive(self) -> Iterator[Message]:
        decoder = msgspec.json.Decoder(Message)
        with contextlib.suppress(OSError), self._connection, self._connection.makefile("rb") as lines:
            yield from (decoder.decode(line) for line in lines if line.endswith(b"\n"))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
