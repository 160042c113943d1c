"""The one process that runs a gateway's engines. Workers come and go; it ends with their master."""

import contextlib
import signal
import socket
import sys
import threading
from pathlib import Path

import psutil

from jan_api.engines.channel import Channel
from jan_api.engines.fleet import Fleet
from jan_api.engines.plan import EngineFailure, Load, Outcome, Plan, Report
from jan_api.engines.processes import is_running
from jan_api.log import log_to_stderr

_ROUND_SECONDS = 0.2


class Keeper:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._fleet = Fleet(folder)
        self._workers: set[Channel] = set()
        self._report = Report()
        self._lock = threading.Lock()

    def run(self, listener: socket.socket, owner: psutil.Process) -> None:
        listener.settimeout(_ROUND_SECONDS)
        try:
            while is_running(owner) and self._folder.exists():
                with contextlib.suppress(TimeoutError):
                    worker = Channel(listener.accept()[0])
                    threading.Thread(target=self._serve, args=(worker,), daemon=True).start()
                self._publish()
        finally:
            self._fleet.follow(Plan({}, {}))

    def _serve(self, worker: Channel) -> None:
        with self._lock:
            self._workers.add(worker)
            worker.send(self._report)
        for message in worker.receive():
            if isinstance(message, Plan):
                self._fleet.follow(message)
            elif isinstance(message, Load):
                threading.Thread(target=self._load, args=(worker, message.model_id), daemon=True).start()
        with self._lock:
            self._workers.remove(worker)

    def _load(self, worker: Channel, model_id: str) -> None:
        try:
            outcome = Outcome(model_id, self._fleet.load(model_id))
        except EngineFailure as error:
            outcome = Outcome(model_id, problem=str(error))
        self._publish()
        worker.send(outcome)

    def _publish(self) -> None:
        with self._lock:
            report = self._fleet.inspect()
            if report != self._report:
                self._report = report
                for worker in self._workers:
                    worker.send(report)


def main() -> None:
    folder, owner_pid, listener_fd = sys.argv[1:]
    log_to_stderr()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with contextlib.suppress(psutil.NoSuchProcess):
        Keeper(Path(folder)).run(socket.socket(fileno=int(listener_fd)), psutil.Process(int(owner_pid)))


if __name__ == "__main__":
    main()
