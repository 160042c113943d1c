"""An amount against a limit in a period, and the refusals. Memory and Redis count by the same rule.

A call is admitted while what was spent, plus what calls in flight may still spend, is under the limit.
"""

import calendar
import math
import threading
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple

from jan_api.access.key_file import BudgetPeriod
from jan_api.access.keys import Caller
from jan_api.errors import GatewayError
from jan_api.money import dollars, to_nanos

MINUTE = 60
DAY = 86_400
# Gives the start and the end of the period that a moment is in, all in Unix time.
Period = Callable[[float], tuple[int, int]]
# Gives back a call's concurrency slot.
Release = Callable[[], None]
# Gives back a reservation, and books what was really spent.
Settle = Callable[[int], None]


def utc_day(moment: float) -> tuple[int, int]:
    start = int(moment // DAY) * DAY
    return start, start + DAY


def utc_month(moment: float) -> tuple[int, int]:
    year, month = time.gmtime(moment)[:2]
    start = calendar.timegm((year, month, 1, 0, 0, 0))
    return start, start + calendar.monthrange(year, month)[1] * DAY


PERIODS: dict[BudgetPeriod, Period] = {"day": utc_day, "month": utc_month}
_THIS_PERIOD = {"day": "today", "month": "this month"}


class Account(NamedTuple):
    """What is added up, in whole units. Its other fields name it in Redis, so each unit has one period."""

    owner: str
    unit: str
    period: Period
    kind: Literal["key", "provider"] = "key"


class Quota(NamedTuple):
    """A limit on an account, as the key or the config has it at the time of a reservation."""

    account: Account
    limit: int
    # For refusals: "The key `ci`", "3,000 tokens for today", and the error's code once all is spent.
    holder: str
    allowance: str
    code: str


def token_account(caller: Caller) -> Account:
    return Account(caller.name, "tokens", utc_day)


def token_quota(caller: Caller) -> Quota | None:
    if not (limit := caller.tokens_per_day):
        return None
    holder, allowance = f"The key `{caller.name}`", f"{limit:,} tokens for today"
    return Quota(token_account(caller), limit, holder, allowance, "rate_limit_exceeded")


def money_account(kind: Literal["key", "provider"], name: str, per: BudgetPeriod) -> Account:
    """It counts billionths of a dollar."""
    return Account(name, f"usd-{per}", PERIODS[per], kind)


def key_budget(caller: Caller) -> Quota | None:
    return None if caller.budget is None else _budget("key", caller.name, caller.per, caller.budget)


def provider_budget(name: str, usd: float | None) -> Quota | None:
    return None if usd is None else _budget("provider", name, "month", to_nanos(usd))


@lru_cache(maxsize=1024)
def _budget(kind: Literal["key", "provider"], name: str, per: BudgetPeriod, limit: int) -> Quota:
    allowance = f"budget of {dollars(limit)} for {_THIS_PERIOD[per]}"
    return Quota(
        money_account(kind, name, per), limit, f"The {kind} `{name}`", allowance, "insufficient_quota"
    )


class Balance(NamedTuple):
    start: int
    end: int
    # What the usage log held when the account was opened, and what this process has booked since.
    logged: int = 0
    booked: int = 0


class Ledger:
    """What this process knows to have been spent in the current period. Any thread may use it.

    An account is opened by its first limit. Until then nothing is booked, since the usage log has it all.
    `spent_since` reads that log, and raises OSError if it cannot.
    """

    def __init__(self, spent_since: Callable[[Account, int], int]) -> None:
        self._spent_since = spent_since
        self._balances: dict[Account, Balance] = {}
        self._lock = threading.Lock()

    def __contains__(self, account: Account) -> bool:
        return account in self._balances

    def open(self, quota: Quota) -> None:
        if (account := quota.account) in self:
            return
        start, end = account.period(time.time())
        try:
            logged = self._spent_since(account, start)
        except OSError as error:
            raise _spending_unknown(quota, error) from None
        with self._lock:
            self._balances.setdefault(account, Balance(start, end, logged))

    def book(self, account: Account, amount: int) -> None:
        with self._lock:
            balance = self.balance(account)
            self._balances[account] = balance._replace(booked=balance.booked + amount)

    def balance(self, account: Account) -> Balance:
        balance, now = self._balances[account], time.time()
        return balance if now < balance.end else Balance(*account.period(now))


class AllReserved(GatewayError):
    """Some of the quota is left, but calls in flight may spend it."""

    def __init__(self, quota: Quota) -> None:
        message = (
            f"{quota.holder} has calls under way that may use the rest of its {quota.allowance}. "
            "Try again when one has ended, or ask for shorter answers with `max_tokens`."
        )
        super().__init__(429, message, code="rate_limit_exceeded", retry_after=1, should_retry=True)


def all_spent(quota: Quota) -> GatewayError:
    now = time.time()
    _, end = quota.account.period(now)
    message = (
        f"{quota.holder} has used its {quota.allowance}. "
        f"The count starts again at {time.strftime('%H:%M UTC on %Y-%m-%d', time.gmtime(end))}."
    )
    return GatewayError(429, message, code=quota.code, retry_after=math.ceil(end - now), should_retry=False)


def _spending_unknown(quota: Quota, error: OSError) -> GatewayError:
    message = (
        f"{quota.holder} has a limit, and the usage log that says how much is left cannot be read. "
        "Try again shortly, or ask the operator to look at the status page."
    )
    return GatewayError(503, message, code="limits_unavailable", reason=str(error), retry_after=2)


def too_many_at_once(caller: Caller) -> GatewayError:
    message = (
        f"The key `{caller.name}` is at its concurrency limit of {caller.concurrency:,}. "
        "Try again when one of its calls has ended."
    )
    return GatewayError(429, message, code="rate_limit_exceeded", retry_after=1)


def too_frequent(caller: Caller, wait: float) -> GatewayError:
    seconds = max(1, math.ceil(wait))
    message = (
        f"The key `{caller.name}` is at its limit of {caller.rpm:,} requests per minute. "
        f"Try again in {seconds} s."
    )
    return GatewayError(429, message, code="rate_limit_exceeded", retry_after=seconds)
