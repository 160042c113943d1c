"""How the workers of one gateway find and ask one another: a private folder, with a socket for each."""

import contextlib
import fcntl
import logging
import os
import shutil
import socket
import stat
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from jan_api.errors import ConfigError

_TIMEOUT_SECONDS = 2
_CHECK_SECONDS = 0.5

T = TypeVar("T")
log = logging.getLogger("jan_api")


class WorkerRpc:
    """Lets one worker call a function in all of them, over the socket that each has in the run folder.

    Its thread also makes that folder again if a cleaner removes it, for all who keep files there.
    """

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / f"worker-{os.getpid()}.sock"
        self._functions: dict[str, Callable[..., object]] = {}
        self._closed = threading.Event()
        self._is_lost = False

    def offer(self, *functions: Callable[..., object]) -> None:
        """Adds to the functions of `listen`."""
        self._functions |= {function.__name__: function for function in functions}

    def listen(self, *functions: Callable[..., object]) -> None:
        """From now on other workers can call these, by their names. Arguments and results are JSON."""
        self.offer(*functions)
        threading.Thread(target=self._serve, args=(self._bind(),), name="worker-rpc", daemon=True).start()

    def call_all(self, name: str, shape: type[T], *arguments: object) -> list[T | None]:
        """Each worker's result, this one's first. None stands for a worker that stays silent."""
        own = self._answer(msgspec.json.encode([name, *arguments]))
        return [_decode(own, shape), *self.call_others(name, shape, *arguments)]

    def call_others(self, name: str, shape: type[T], *arguments: object) -> list[T | None]:
        question, deadline = msgspec.json.encode([name, *arguments]), time.monotonic() + _TIMEOUT_SECONDS
        with contextlib.ExitStack() as stack:
            # All are asked before any is heard, so they work at the same time.
            asked = [_send(stack, path, question) for path in self._others()]
            return [_decode(_hear(peer, deadline) if peer else None, shape) for peer in asked]

    def close(self) -> None:
        self._closed.set()
        # Closing a listener does not wake `accept` on every system. A connection does.
        with contextlib.ExitStack() as stack:
            _send(stack, self._path, b"")
        with contextlib.suppress(OSError):
            self._path.unlink()

    def _answer(self, question: bytes) -> bytes:
        name, *arguments = msgspec.json.decode(question)
        return msgspec.json.encode(self._functions[name](*arguments))

    def _others(self) -> list[Path]:
        # The folder may be someone else's by now.
        if self._is_lost:
            return []
        others = []
        for path in sorted(self._path.parent.glob("worker-*.sock")):
            if is_running(int(path.stem.removeprefix("worker-"))):
                others.append(path)
            else:
                # It was killed, and had no chance to tidy up.
                path.unlink(missing_ok=True)
        return [path for path in others if path != self._path]

    def _bind(self) -> socket.socket:
        self._path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self._path))
        listener.listen()
        listener.settimeout(_CHECK_SECONDS)
        return listener

    def _serve(self, listener: socket.socket) -> None:
        while not self._closed.is_set():
            if self._is_lost or not os.path.exists(self._path):
                listener = self._restore(listener)
            try:
                peer, _ = listener.accept()
            except TimeoutError:
                continue
            except OSError:
                # Out of file descriptors, for now.
                self._closed.wait(0.1)
                continue
            with peer:
                self._reply(peer)
        listener.close()

    def _restore(self, old: socket.socket) -> socket.socket:
        folder = self._path.parent
        try:
            _make_private(folder)
            listener = self._bind()
            keep_from_ageing(folder)
        except (OSError, ConfigError) as error:
            if not self._is_lost:
                log.error("The gateway's temporary folder was removed, and cannot be made again: %s", error)
            self._is_lost = True
            return old
        log.warning("Files in %s were removed, and have been made again.", folder)
        self._is_lost = False
        old.close()
        return listener

    def _reply(self, peer: socket.socket) -> None:
        try:
            if question := _hear(peer, time.monotonic() + _TIMEOUT_SECONDS):
                peer.sendall(self._answer(question))
        except OSError:
            return
        except Exception:
            log.exception("A question from another worker could not be answered.")


def _decode(answer: bytes | None, shape: type[T]) -> T | None:
    try:
        return msgspec.json.decode(answer or b"", type=shape)
    except msgspec.DecodeError:
        return None


def _send(stack: contextlib.ExitStack, path: Path, question: bytes) -> socket.socket | None:
    peer = stack.enter_context(socket.socket(socket.AF_UNIX))
    peer.settimeout(_TIMEOUT_SECONDS)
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


def owner_pid() -> int:
    """In a gunicorn worker, its master. Under any other server, this process."""
    return os.getppid() if os.environ.get("SERVER_SOFTWARE", "").startswith("gunicorn/") else os.getpid()


def run_folder(owner: int) -> Path:
    """In the temporary folder, because the path of a Unix socket has to be short."""
    folder = Path(tempfile.gettempdir(), f"jan-api-{os.getuid()}", str(owner))
    _make_private(folder)
    for leftover in folder.parent.iterdir():
        if leftover.name.isdigit() and int(leftover.name) != owner and not is_running(int(leftover.name)):
            shutil.rmtree(leftover, ignore_errors=True)
    return folder


def _make_private(folder: Path) -> None:
    parent = folder.parent
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = parent.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise ConfigError(f"{parent}: must be a folder that only you can open; remove it, or set TMPDIR")
    folder.mkdir(mode=0o700, exist_ok=True)


def keep_from_ageing(folder: Path) -> None:
    """systemd-tmpfiles deletes old files from the temporary folder, but not from one that is locked."""
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)


def is_running(pid: int) -> bool:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, 0)
        return True
    return False
