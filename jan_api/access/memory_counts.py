"""Counts each key's use in this process."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial

from jan_api.access import quota
from jan_api.access.keys import Caller


class _Use:
    def __init__(self) -> None:
        self.starts: deque[float] = deque()
        self.in_flight = 0
        # None until the usage log has been asked what the key has used today.
        self.day: int | None = None
        self.tokens = 0

    def add_tokens(self, tokens: int) -> int:
        """Returns today's total."""
        if self.day != (day := quota.today()):
            self.day, self.tokens = day, 0
        self.tokens += tokens
        return self.tokens


class MemoryCounts:
    def __init__(self, tokens_today: Callable[[str], int]) -> None:
        self._tokens_today = tokens_today
        self._uses: defaultdict[str, _Use] = defaultdict(_Use)
        self._lock = threading.Lock()

    def admit(self, caller: Caller) -> quota.Release:
        with self._lock:
            use = self._uses[caller.name]
        if caller.tokens_per_day and use.day is None:
            self._recall(use, caller.name)
        with self._lock:
            if caller.tokens_per_day and use.add_tokens(0) >= caller.tokens_per_day:
                raise quota.out_of_tokens(caller)
            if caller.concurrency and use.in_flight >= caller.concurrency:
                raise quota.too_many_at_once(caller)
            if caller.rpm:
                now = time.monotonic()
                while use.starts and use.starts[0] <= now - quota.MINUTE:
                    use.starts.popleft()
                if len(use.starts) >= caller.rpm:
                    raise quota.too_frequent(caller, use.starts[-caller.rpm] + quota.MINUTE - now)
                use.starts.append(now)
            use.in_flight += 1
        return partial(self._release, use)

    def forget_tokens(self, name: str) -> None:
        if use := self._uses.get(name):
            with self._lock:
                use.day = None

    def _recall(self, use: _Use, name: str) -> None:
        # Outside the lock, since it reads the disk.
        day, tokens = quota.today(), self._tokens_today(name)
        with self._lock:
            if use.day is None:
                use.day, use.tokens = day, tokens

    def _release(self, use: _Use, tokens: int) -> None:
        with self._lock:
            use.in_flight -= 1
            if use.day is not None:
                use.add_tokens(tokens)
