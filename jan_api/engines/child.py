"""An engine's process: it listens on loopback behind a key, and cannot outlive whoever started it."""

import contextlib
import http.client
import secrets
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from typing import IO, Any

import msgspec

from jan_api.engines.plan import Endpoint, EngineFailure, Program
from jan_api.engines.programs import engine_environment

POLL_SECONDS = 0.05
LOAD_SECONDS = 600.0
# The pipe closes when we exit, even by SIGKILL; the shell then kills its process group, engine included.
_GUARD = ["/bin/sh", "-c", "read line; kill -s KILL 0"]


class Child:
    def __init__(
        self, program: Program, args: Sequence[str], key_variable: str, on_line: Callable[[str], None]
    ) -> None:
        if program.missing:
            raise EngineFailure(program.missing)
        self._key = secrets.token_hex(24)
        self._port = _free_port()
        self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, env={}, process_group=0)
        try:
            self._process = subprocess.Popen(
                # Ours come last, so that they win over the user's.
                [*program.command, *args, "--host", "127.0.0.1", "--port", str(self._port)],
                env=engine_environment() | program.environment | {key_variable: self._key},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                process_group=self._guard.pid,
            )
        except (OSError, ValueError) as error:
            self._guard.communicate()
            raise EngineFailure(f"{program.command[0]} cannot be run: {error}") from None
        self.pid = self._process.pid
        self._stopping = threading.Lock()
        self._reader = threading.Thread(target=_relay, args=(self._process.stdout, on_line), daemon=True)
        self._reader.start()

    def endpoint(self, model: str) -> Endpoint:
        return Endpoint(f"http://127.0.0.1:{self._port}/v1", self._key, model, self.pid)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def is_ending(self) -> bool:
        """A process that dies drops its connections a moment before it is seen to have exited."""
        try:
            self.ask("/health", timeout=1)
        except EngineFailure:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
        return not self.is_alive()

    def ending(self) -> str:
        code = self._process.returncode or 0
        return (
            f"it was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"it exited with {code}"
        )

    def ask(self, path: str, body: object = None, timeout: float = 30) -> Any:
        """The JSON answer to a GET, or to a POST of `body`."""
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=timeout)
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        try:
            payload = None if body is None else msgspec.json.encode(body)
            connection.request("POST" if payload else "GET", path, payload, headers)
            reply = connection.getresponse()
            if reply.status != 200:
                raise EngineFailure(f"it answered {reply.status}: {reply.read(300).decode(errors='replace')}")
            return msgspec.json.decode(reply.read())
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise EngineFailure(f"it does not answer: {error}") from None
        finally:
            connection.close()

    def is_healthy(self) -> bool:
        try:
            self.ask("/health")
        except EngineFailure:
            return False
        return True

    def wait_until_healthy(self, is_overdue: Callable[[], bool]) -> bool:
        """If not, the process has been stopped, and all its output has been passed on."""
        while self.is_alive() and not is_overdue():
            if self.is_healthy():
                return True
            time.sleep(POLL_SECONDS)
        self.stop()
        return False

    def stop(self) -> None:
        with self._stopping:
            if self._guard.returncode is None:
                self._process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(2)
                self._process.kill()
                self._guard.communicate()
                self._process.wait()
                self._reader.join(2)


def _relay(output: IO[str], on_line: Callable[[str], None]) -> None:
    with output:
        for line in filter(None, map(str.strip, output)):
            on_line(line)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port
