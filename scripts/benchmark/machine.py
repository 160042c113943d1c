"""The machine under a run: its cores, its network and its description."""

import contextlib
import os
import platform
import re
import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_UNSHARE = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


class Cores:
    """Gives the last core to the gateways. This process, and so the upstream, keeps the others."""

    def __init__(self) -> None:
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        self.are_pinned = len(cores) > 1
        self._load, self._gateway = cores[:-1], cores[-1:]
        self._move_to(self._load)

    @contextlib.contextmanager
    def for_gateway(self) -> Iterator[None]:
        """A program that is started inside stays on the gateways' core."""
        self._move_to(self._gateway)
        try:
            yield
        finally:
            self._move_to(self._load)

    def _move_to(self, cores: list[int]) -> None:
        if self.are_pinned:
            os.sched_setaffinity(0, cores)


def allow_many_sockets() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8192 if hard == resource.RLIM_INFINITY else min(8192, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def leave_the_network() -> None:
    """Starts this command again where there is only loopback, since Portkey listens on every interface."""
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] == ["lo"]:
        return
    if sys.platform != "linux" or subprocess.run([*_UNSHARE, "true"]).returncode:
        sys.exit(
            "The peers run only in a network namespace, which needs Linux with `unshare`, `ip` and "
            "user namespaces. Pass --alone to measure jan-api without them."
        )
    os.execvp(_UNSHARE[0], [*_UNSHARE, sys.executable, *sys.orig_argv[1:]])


def describe_hardware() -> str:
    if sys.platform == "darwin":
        processor = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    else:
        named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        processor = named[1] if named else platform.machine()
    memory = psutil.virtual_memory().total / 2**30
    system = f"{platform.system()} {platform.release().partition('-')[0]} on {platform.machine()}"
    return f"{processor}, {os.cpu_count()} cores, {memory:.0f} GiB, {system}"
