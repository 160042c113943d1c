"""The gateway's side of a stdio server's process: the lifeline, and what the server says on stderr."""

import os
import re
import secrets
import sys
import threading
from collections.abc import Iterable
from pathlib import Path

from jan_api.config.schema import ToolServer

_KEPT_BYTES = 8192
_ERROR_LINE = re.compile(r"error\b", re.IGNORECASE)


class Child:
    """Whatever `command_line` starts ends soon after `close`, or after the death of this process."""

    def __init__(self, run_dir: Path) -> None:
        self._fifo = run_dir / f"mcp-{secrets.token_hex(6)}"
        os.mkfifo(self._fifo, 0o600)
        self._lifeline = os.open(self._fifo, os.O_RDWR)
        reading, writing = os.pipe()
        self.stderr = os.fdopen(writing, "w")
        self._said = b""
        self._listener = threading.Thread(
            target=self._listen, args=(reading,), name="mcp-stderr", daemon=True
        )
        self._listener.start()

    def command_line(self, server: ToolServer, variables: Iterable[str]) -> list[str]:
        tether = [sys.executable, "-I", "-S", str(Path(__file__).with_name("tether.py"))]
        command = os.path.expanduser(server.command or "")
        return [*tether, str(self._fifo), "=".join(variables), command, *server.args]

    def close(self) -> None:
        self.stderr.close()
        os.close(self._lifeline)
        self._fifo.unlink(missing_ok=True)
        self._listener.join(timeout=1)

    def last_words(self) -> str:
        """Only for a server that failed to start: once it has had calls, its stderr may quote them."""
        lines = [line.strip() for line in self._said.decode(errors="replace").splitlines() if line.strip()]
        return " | ".join([line for line in lines if _ERROR_LINE.search(line)][:3] or lines[-1:])

    def _listen(self, pipe: int) -> None:
        while chunk := os.read(pipe, 65_536):
            self._said = (self._said + chunk)[-_KEPT_BYTES:]
        os.close(pipe)
