"""Has glibc give freed memory back. Left alone it keeps each thread's peak, which adds up after a burst."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


class Heap:
    """Make it before any thread starts. With another C library it does nothing."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        if self._libc:
            # Threads allocate under the interpreter's lock, so more arenas would gain nothing.
            self._libc.mallopt(_M_ARENA_MAX, 1)
            # Between our own trims, an agent's request reuses the pages of the one before it.
            self._libc.mallopt(_M_MMAP_THRESHOLD, 2 * 2**20)
            self._libc.mallopt(_M_TRIM_THRESHOLD, 8 * 2**20)

    def trim(self) -> None:
        if self._libc:
            self._libc.malloc_trim(0)
