"""Lets one worker put a question to the others, over a Unix socket that each keeps in the run folder."""

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from jan_api.gateway.run_folder import is_running

_PATIENCE_SECONDS = 2

log = logging.getLogger("jan_api")


class Peers:
    def __init__(self, run_dir: Path, answer: Callable[[bytes], bytes]) -> None:
        self._path = run_dir / f"worker-{os.getpid()}.sock"
        self._answer = answer
        self._closed = threading.Event()
        self._path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self._path))
        listener.listen()
        threading.Thread(target=self._serve, args=(listener,), name="peers", daemon=True).start()

    def ask(self, question: bytes) -> list[bytes | None]:
        """An answer from each other worker; None from one that is running but stays silent."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with contextlib.ExitStack() as stack:
            # All are asked before any is heard, so they work at the same time.
            asked = [_send(stack, path, question) for path in self._others()]
            return [_hear(peer, deadline) if peer else None for peer in asked]

    def close(self) -> None:
        self._closed.set()
        # Closing a listener does not wake `accept` on every system. A connection does.
        with contextlib.ExitStack() as stack:
            _send(stack, self._path, b"")
        self._path.unlink(missing_ok=True)

    def _others(self) -> list[Path]:
        others = []
        for path in sorted(self._path.parent.glob("worker-*.sock")):
            if is_running(int(path.stem.removeprefix("worker-"))):
                others.append(path)
            else:
                # It was killed, and had no chance to tidy up.
                path.unlink(missing_ok=True)
        return [path for path in others if path != self._path]

    def _serve(self, listener: socket.socket) -> None:
        with listener:
            while not self._closed.is_set():
                try:
                    peer, _ = listener.accept()
                except OSError:
                    # Out of file descriptors, for now.
                    self._closed.wait(0.1)
                    continue
                with peer:
                    self._reply(peer)

    def _reply(self, peer: socket.socket) -> None:
        try:
            if question := _hear(peer, time.monotonic() + _PATIENCE_SECONDS):
                peer.sendall(self._answer(question))
        except OSError:
            return
        except Exception:
            log.exception("A question from another worker could not be answered.")


def _send(stack: contextlib.ExitStack, path: Path, question: bytes) -> socket.socket | None:
    peer = stack.enter_context(socket.socket(socket.AF_UNIX))
    peer.settimeout(_PATIENCE_SECONDS)
    try:
        peer.connect(str(path))
        peer.sendall(question)
        peer.shutdown(socket.SHUT_WR)
    except OSError:
        return None
    return peer


def _hear(peer: socket.socket, deadline: float) -> bytes | None:
    peer.settimeout(max(deadline - time.monotonic(), 0.1))
    try:
        with peer.makefile("rb") as stream:
            return stream.read() or None
    except OSError:
        return None
