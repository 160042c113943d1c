"""The private folder through which the workers of one gateway find each other."""

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
from pathlib import Path

from jan_api.errors import ConfigError


def owner_pid() -> int:
    """In a gunicorn worker, its master. Under any other server, this process."""
    return os.getppid() if os.environ.get("SERVER_SOFTWARE", "").startswith("gunicorn/") else os.getpid()


def run_folder(owner: int) -> Path:
    """In the temporary folder, because the path of a Unix socket has to be short."""
    parent = Path(tempfile.gettempdir(), f"jan-api-{os.getuid()}")
    parent.mkdir(mode=0o700, exist_ok=True)
    found = parent.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise ConfigError(f"{parent}: must be a folder that only you can open; remove it, or set TMPDIR")
    for leftover in parent.iterdir():
        if leftover.name.isdigit() and not is_running(int(leftover.name)):
            shutil.rmtree(leftover, ignore_errors=True)
    folder = parent / str(owner)
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def keep_from_ageing(folder: Path) -> None:
    """systemd-tmpfiles deletes old files from the temporary folder, but not from one that is locked."""
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)


def is_running(pid: int) -> bool:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, 0)
        return True
    return False
