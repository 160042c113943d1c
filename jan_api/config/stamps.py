"""Tells when a file that the gateway follows has to be read again."""

from pathlib import Path

Stamp = tuple[int, ...] | None


def stamp_of(path: Path) -> Stamp:
    """Changes whenever the file, its owner or its mode does. None if it cannot be seen."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
