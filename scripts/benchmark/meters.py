"""What a program costs, with all its descendants."""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

import psutil

MEGABYTE = 1e6
_IS_LINUX = sys.platform == "linux"


def _cpu_seconds(process: psutil.Process) -> float:
    if _IS_LINUX:
        # The id that clock_getcpuclockid(3) gives. It counts nanoseconds, where /proc counts 10 ms ticks.
        return time.clock_gettime(~process.pid << 3 | 2)
    return float(sum(process.cpu_times()[:2]))


@dataclass
class Growth:
    megabytes: float = 0.0


class Meter:
    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)

    def processes(self) -> list[psutil.Process]:
        return [self._root, *self._root.children(recursive=True)]

    def cpu_clock(self) -> Callable[[], float]:
        """Reads the CPU seconds of the processes that are there now. Finding them again would be slow."""
        processes = self.processes()
        return lambda: sum(map(_cpu_seconds, processes))

    def megabytes(self) -> float:
        """PSS, which counts a shared page once. Other systems have only RSS."""
        sizes = (p.memory_full_info().pss if _IS_LINUX else p.memory_info().rss for p in self.processes())
        return sum(sizes) / MEGABYTE

    def resident_megabytes(self) -> float:
        """Unlike PSS, this does not change when other programs come to share the same libraries."""
        return _resident(self.processes()) / MEGABYTE

    def threads(self) -> int:
        return sum(process.num_threads() for process in self.processes())

    def open_files(self) -> int:
        return sum(process.num_fds() for process in self.processes())

    def listening_port(self) -> int | None:
        connections = self._root.net_connections("tcp")
        return next((found.laddr.port for found in connections if found.status == psutil.CONN_LISTEN), None)

    def remote_ports(self) -> list[int]:
        """One for each TCP connection that is still held open."""
        connections = (found for process in self.processes() for found in process.net_connections("tcp"))
        return [connection.raddr.port for connection in connections if connection.raddr]

    @contextlib.asynccontextmanager
    async def watching_growth(self) -> AsyncIterator[Growth]:
        """How far RSS rises above where it began."""
        processes, growth = self.processes(), Growth()
        start = _resident(processes)

        async def watch() -> None:
            while True:
                await asyncio.sleep(0.002)
                growth.megabytes = max(growth.megabytes, (_resident(processes) - start) / MEGABYTE)

        watcher = asyncio.create_task(watch())
        try:
            yield growth
        finally:
            watcher.cancel()


def _resident(processes: Sequence[psutil.Process]) -> int:
    return sum(process.memory_info().rss for process in processes)
