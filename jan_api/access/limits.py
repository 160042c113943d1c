"""Holds keys to their rates and concurrency, and keys and providers to their quotas."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from jan_api.access.keys import Caller
from jan_api.access.quota import (
    MINUTE,
    Account,
    AllReserved,
    Ledger,
    Quota,
    Release,
    Settle,
    all_spent,
    key_budget,
    token_quota,
    too_frequent,
    too_many_at_once,
    utc_day,
)
from jan_api.config.schema import Server
from jan_api.errors import GatewayError
from jan_api.money import Budget, to_usd

if TYPE_CHECKING:
    from jan_api.access.redis_counts import RedisCounts


class Limits:
    """One worker's counts, kept in its memory or shared through Redis. They outlive a reload.

    Request threads write them, each through its call's Permit.
    `spent_since` reads the usage log. It is asked when counting starts, so a restart resets nothing.
    """

    def __init__(self, server: Server, spent_since: Callable[[Account, int], int]) -> None:
        self._ledger = Ledger(spent_since)
        self.shared: RedisCounts | None = None
        if server.redis_url:
            from jan_api.access import redis_counts

            self.shared = redis_counts.RedisCounts(server.redis_url, self._ledger)
        self._counts = self.shared or MemoryCounts(self._ledger)

    def check_countable(self, holder: str, several_workers: bool) -> None:
        """For a key or a provider that has limits."""
        if several_workers and not self.shared:
            raise GatewayError(
                503,
                f"{holder} has limits, which several workers can only keep through Redis. "
                "Ask the operator to set `server.redis_url`, or to run one worker.",
                code="limits_unavailable",
                should_retry=False,
            )

    def admit(self, caller: Caller) -> Release | None:
        """Raises a 429 or 503, or counts one call. Call the result once, when that call has ended."""
        return self._counts.admit(caller) if caller.rpm or caller.concurrency else None

    def reserve(self, quota: Quota, amount: int) -> Settle:
        """Raises a 429 or 503, or sets aside what a call may spend. Call the result once, at its end."""
        self._ledger.open(quota)
        return self._counts.reserve(quota, min(amount, quota.limit))

    def book(self, account: Account, spent: int) -> None:
        """For what was spent without a reservation, which counts if a lifted limit comes back."""
        if spent and account in self._ledger:
            self._counts.book(account, spent)

    def describe(self, budget: Quota) -> Budget:
        account, spent = budget.account, self._spent(budget)
        return Budget(
            account.kind,
            account.owner,
            "day" if account.period is utc_day else "month",
            limit_usd=to_usd(budget.limit),
            spent_usd=None if spent is None else to_usd(spent),
            left_usd=None if spent is None else to_usd(max(budget.limit - spent, 0)),
            resets_at=account.period(time.time())[1],
        )

    def left_for(self, caller: Caller) -> dict[str, object]:
        """For GET /key."""
        budget, tokens = key_budget(caller), None
        if quota := token_quota(caller):
            spent = self._spent(quota)
            left = None if spent is None else max(quota.limit - spent, 0)
            tokens = {
                "limit": quota.limit,
                "spent": spent,
                "left": left,
                "resets_at": utc_day(time.time())[1],
            }
        return {"budget": budget and self.describe(budget), "tokens_per_day": tokens}

    def problem(self) -> str | None:
        return self.shared.problem if self.shared else None

    def close(self) -> None:
        if self.shared:
            self.shared.close()

    def _spent(self, quota: Quota) -> int | None:
        """In this period, without what is reserved. None while that cannot be found out."""
        try:
            self._ledger.open(quota)
            return self._counts.spent(quota.account)
        except GatewayError:
            return None


class MemoryCounts:
    """Each key's use, for a gateway without Redis. Request threads write it, until the worker exits."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._starts: defaultdict[str, deque[float]] = defaultdict(deque)
        self._in_flight: Counter[str] = Counter()
        self._reserved: Counter[Account] = Counter()
        self._lock = threading.Lock()

    def admit(self, caller: Caller) -> Release:
        with self._lock:
            if caller.concurrency and self._in_flight[caller.name] >= caller.concurrency:
                raise too_many_at_once(caller)
            if caller.rpm:
                starts, now = self._starts[caller.name], time.monotonic()
                while starts and starts[0] <= now - MINUTE:
                    starts.popleft()
                if len(starts) >= caller.rpm:
                    raise too_frequent(caller, starts[-caller.rpm] + MINUTE - now)
                starts.append(now)
            self._in_flight[caller.name] += 1
        return partial(self._release, caller.name)

    def reserve(self, quota: Quota, amount: int) -> Settle:
        with self._lock:
            left = quota.limit - self.spent(quota.account)
            if left <= 0:
                raise all_spent(quota)
            if left <= self._reserved[quota.account]:
                raise AllReserved(quota)
            self._reserved[quota.account] += amount
        return partial(self._settle, quota.account, amount)

    def book(self, account: Account, spent: int) -> None:
        self._ledger.book(account, spent)

    def spent(self, account: Account) -> int:
        balance = self._ledger.balance(account)
        return balance.logged + balance.booked

    def _release(self, name: str) -> None:
        with self._lock:
            self._in_flight[name] -= 1

    def _settle(self, account: Account, reserved: int, spent: int) -> None:
        with self._lock:
            self._ledger.book(account, spent)
            self._reserved[account] -= reserved
