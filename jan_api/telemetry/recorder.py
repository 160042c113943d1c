"""Where every finished request goes: to the log, and for a model call to the usage log and the metrics."""

import contextlib
import logging
import sqlite3
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from jan_api.call import Call
from jan_api.log import log_problem
from jan_api.telemetry.metrics import SharedCounts
from jan_api.telemetry.request_log import write_lines
from jan_api.telemetry.row import Finished, Row, row_of
from jan_api.telemetry.usage_log import Spender, UsageWriter, open_for_reading, spent_since, usage_path

# An open status page asks for this all day, which would bury every other line.
_POLLED_ROUTE = "/status/data"
Item = TypeVar("Item")

_CAPACITY = 20_000
_BATCH = 2_000
_IDLE_SECONDS = 600
_CLOSE_SECONDS = 3

log = logging.getLogger("jan_api")


class Recorder:
    """One worker's way to the request log, the usage log and the metrics, from its start to its exit.

    Request threads hand it their calls. Each destination is written by a thread of its own, so one that
    stalls holds up neither requests nor the other two.
    """

    def __init__(self, data_dir: Path, run_dir: Path) -> None:
        self.usage_path = usage_path(data_dir)
        self.counts = SharedCounts(run_dir)
        self._writer = UsageWriter(self.usage_path)
        # A write to SQLite delays the request that it meets, so those are as rare as their promises allow.
        self._lines = Backlog("The request log", write_lines, delay=0.1)
        self._rows = Backlog(f"The usage log {self.usage_path}", self._writer.write, delay=0.7)
        self._uncounted = Backlog(f"The metrics file in {run_dir}", self.counts.add, delay=2)

    def record(self, call: Call) -> None:
        if call.route == _POLLED_ROUTE and call.status == 200:
            return
        row = row_of(call, call.duration_seconds)
        finished = Finished(row, call.method, call.attempts, call.tool_runs, call.all_dropped())
        self._lines.add(finished)
        if call.is_model_call:
            self._rows.add(row)
            self._uncounted.add(finished)

    def spent_since(self, spender: Spender, midnight: int) -> int:
        """Saved or not. Raises OSError if the usage log cannot be read."""
        # These first, or a row that is saved meanwhile would be in neither place.
        waiting = self.unsaved()
        try:
            with contextlib.closing(open_for_reading(self.usage_path, timeout=1)) as db:
                return spent_since(db, spender, midnight, waiting)
        except (OSError, sqlite3.Error) as error:
            raise OSError(f"the usage log {self.usage_path} cannot be read: {error}") from None

    def unsaved(self) -> list[Row]:
        return self._rows.unwritten()

    def flush_metrics(self) -> None:
        self._uncounted.flush()

    def problems(self) -> list[str]:
        found = (log_problem(), self._lines.problem(), self._rows.problem(), self._uncounted.problem())
        return [problem for problem in found if problem]

    def close(self) -> None:
        self._rows.close()
        self._uncounted.close()
        self._lines.close()
        self._writer.close()


class Backlog(Generic[Item]):
    """A queue with a thread of its own, which takes slow writes off the threads that `add` to it.

    Until it is closed, it hands items to `write` in batches, `delay` seconds after the first arrives.
    A batch that cannot be written is kept and tried again; past the capacity, new items are counted as lost.
    `write` also gets an empty batch at the start and when idle, for its upkeep,
    and after `delay` if it returns True to say that some of that is left.
    """

    def __init__(self, title: str, write: Callable[[list[Item]], bool | None], delay: float) -> None:
        self._title = title
        self._write = write
        self._delay = delay
        self._items: deque[Item] = deque()
        self._batch: list[Item] = []
        self._failures = 0
        self._error = ""
        self._lost = 0
        self._writing = threading.Lock()
        self._due = threading.Event()
        self._closed = threading.Event()
        self._due.set()
        self._thread = threading.Thread(target=self._run, name=title, daemon=True)
        self._thread.start()

    def add(self, item: Item) -> None:
        if len(self._items) < _CAPACITY:
            self._items.append(item)
        else:
            self._lost += 1
        if not self._due.is_set():
            self._due.set()

    def unwritten(self) -> list[Item]:
        return [*self._batch, *self._items.copy()]

    def problem(self) -> str | None:
        lost = f" {self._lost} entries were lost." if self._lost else ""
        if self._error:
            return f"{self._title} cannot be written: {self._error}. Requests are still served.{lost}"
        return f"{self._title} fell behind earlier.{lost}" if lost else None

    def flush(self) -> bool:
        """Writes what has been added so far, and says whether that worked."""
        with self._writing:
            try:
                for _ in range(len(self._items) // _BATCH + 1):
                    self._write_batch()
            # Whatever it is, it must reach the status page, and not end this thread.
            except Exception as error:
                self._note_failure(error)
                return False
            if self._error:
                log.info("%s is being written again.", self._title)
            self._failures, self._error = 0, ""
            return True

    def close(self) -> None:
        self._closed.set()
        self._due.set()
        self._thread.join(_CLOSE_SECONDS)

    def _write_batch(self) -> None:
        room = _BATCH - len(self._batch)
        self._batch += [self._items.popleft() for _ in range(min(room, len(self._items)))]
        if self._write(self._batch):
            self._due.set()
        self._batch = []

    def _note_failure(self, error: Exception) -> None:
        self._failures += 1
        # One failure is no news: workers that start together race to create the same file.
        if self._failures > 1 and self._error != str(error):
            self._error = str(error)
            log.warning("%s", self.problem())

    def _run(self) -> None:
        while not self._closed.is_set():
            self._due.wait(_IDLE_SECONDS)
            self._closed.wait(self._delay)
            self._due.clear()
            if not self.flush() or self._items:
                self._due.set()
        if not self.flush() and (left := len(self.unwritten())):
            log.error("%s could not be written before the exit, so %d entries are lost.", self._title, left)
