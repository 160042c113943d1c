"""Counts each key's use in Redis, so that several workers and hosts share one limit."""

import itertools
import logging
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import redis
from redis.backoff import NoBackoff
from redis.commands.core import Script
from redis.retry import Retry

from jan_api.access.keys import Caller
from jan_api.access.quota import (
    DAY,
    MINUTE,
    Account,
    AllReserved,
    Ledger,
    Quota,
    Release,
    Settle,
    all_spent,
    too_frequent,
    too_many_at_once,
)
from jan_api.errors import GatewayError

log = logging.getLogger("jan_api")
_TIMEOUT_SECONDS = 1
# After a failure, calls are refused for this long without waiting for Redis again.
_PAUSE_SECONDS = 1
_LEASE_SECONDS = 15

# Every script works on one sorted set of leases, each scored by its end.
# Times are Redis's own, in milliseconds, so that the gateways' clocks need not agree.
_LEASES = """
local leases, lease_ms, lease = KEYS[1], ARGV[1], ARGV[2]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
redis.call('ZREMRANGEBYSCORE', leases, '-inf', now)
local function hold(name)
  redis.call('ZADD', leases, now + lease_ms, name)
  redis.call('PEXPIRE', leases, lease_ms)
end
"""
_RENEW = "for index = 2, #ARGV do hold(ARGV[index]) end"
_RELEASE = "redis.call('ZREM', leases, lease)"
# Both limits are checked before either is charged, so a refused call costs the key nothing.
_ADMIT = f"""
local starts, rpm, concurrency, minute = KEYS[2], tonumber(ARGV[3]), tonumber(ARGV[4]), {MINUTE * 1000}
if concurrency > 0 and redis.call('ZCARD', leases) >= concurrency then return {{'concurrency', 0}} end
if rpm > 0 then
  redis.call('ZREMRANGEBYSCORE', starts, '-inf', now - minute)
  local excess = redis.call('ZCARD', starts) - rpm
  if excess >= 0 then
    return {{'rpm', redis.call('ZRANGE', starts, excess, excess, 'WITHSCORES')[2] + minute - now}}
  end
  redis.call('ZADD', starts, now, lease)
  redis.call('PEXPIRE', starts, minute)
end
if concurrency > 0 then hold(lease) end
return {{'', 0}}
"""
# Takes in this process's running total for the period. Unlike an increment, that can be sent twice,
# and it rebuilds the count in a Redis that has lost it.
_TOTAL = """
local sums, process, logged, booked = KEYS[2], ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5])
local counts = redis.call('HMGET', sums, 'total', process)
local known, reported = tonumber(counts[1] or 0), tonumber(counts[2] or 0)
local total = math.max(known + math.max(booked - reported, 0), logged + booked)
if total > known then
  redis.call('HSET', sums, 'total', total, process, math.max(booked, reported))
  redis.call('EXPIRE', sums, ARGV[6])
end
"""
# The name of a reservation ends in its amount.
_RESERVE = """
local left = tonumber(ARGV[7]) - total
if left <= 0 then return 'spent' end
for _, name in ipairs(redis.call('ZRANGE', leases, 0, -1)) do left = left - string.match(name, ':(%d+)$') end
if left <= 0 then return 'reserved' end
hold(lease)
return ''
"""
# A gateway that finds no slot leaves a claim, so that the one which frees a slot cannot always take it again.
_TAKE_SLOT = """
local claims, process, slots, share = KEYS[2], ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5])
local entries, ahead = redis.call('HGETALL', claims), 0
for index = 1, #entries, 2 do
  local its_share, ends = string.match(entries[index + 1], '(.+):(.+)')
  local is_better = tonumber(ends) > now and tonumber(its_share) < share
  if is_better and entries[index] ~= process then ahead = ahead + 1 end
end
if redis.call('ZCARD', leases) + ahead >= slots then
  redis.call('HSET', claims, process, ARGV[5] .. ':' .. string.format('%d', now + 100))
  redis.call('PEXPIRE', claims, 100)
  return 0
end
redis.call('HDEL', claims, process)
hold(lease)
return 1
"""


class _Lease(NamedTuple):
    """A concurrency slot, or with `account` a reservation. It runs out soon unless its gateway renews it."""

    key: str
    name: str
    account: Account | None = None


class RedisCounts:
    """One worker's part in the counts that Redis holds, from the worker's start to its exit.

    Request threads take and end leases. A thread of its own renews them, and repeats what went unheard.
    """

    def __init__(self, url: str, ledger: Ledger, lease: float = _LEASE_SECONDS) -> None:
        self._redis = redis.Redis.from_url(
            url,
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
            max_connections=2**31,  # The number of request threads is the real bound.
        )
        self._renew, self._admit, self._release, self._reserve, self._settle = (
            self._redis.register_script(_LEASES + body)
            for body in (_RENEW, _ADMIT, _RELEASE, _TOTAL + _RESERVE, _TOTAL + _RELEASE)
        )
        self._spent = self._redis.register_script(_LEASES + _TOTAL + "return total")
        self._take_slot = self._redis.register_script(_LEASES + _TAKE_SLOT)
        self._ledger = ledger
        self._lease_ms = int(lease * 1000)
        self._process = secrets.token_hex(8)
        self._serials = itertools.count()
        self._paused_until = 0.0
        self.problem: str | None = None
        self._lock = threading.Lock()
        # The leases in use, and those that Redis has yet to hear have ended.
        self._held: set[_Lease] = set()
        self._unreported: set[_Lease] = set()
        self._closed = threading.Event()
        self._renewer = threading.Thread(target=self._renew_and_report, name="redis-limits", daemon=True)
        self._renewer.start()

    def admit(self, caller: Caller) -> Release:
        self._check_pause()
        slot = _Lease(_key(caller.name, "slots"), f"{self._process}:{next(self._serials)}")
        keys = (slot.key, _key(caller.name, "starts"))
        try:
            reached, wait_ms = self._run(
                self._admit, keys, slot.name, caller.rpm or 0, caller.concurrency or 0
            )
        except GatewayError:
            # A Redis that was only slow will still hand out the lease.
            self._report_later(slot)
            raise
        if reached == b"concurrency":
            raise too_many_at_once(caller)
        if reached == b"rpm":
            raise too_frequent(caller, wait_ms / 1000)
        if not caller.concurrency:
            return lambda: None
        self._hold(slot)
        return partial(self._end, slot)

    def reserve(self, quota: Quota, amount: int) -> Settle:
        self._check_pause()
        reservation = _reservation(quota.account, f"{self._process}:{next(self._serials)}:{amount}")
        try:
            verdict = self._run_with_total(self._reserve, reservation, quota.limit)
        except GatewayError:
            self._report_later(reservation)
            raise
        if verdict == b"spent":
            raise all_spent(quota)
        if verdict == b"reserved":
            raise AllReserved(quota)
        self._hold(reservation)
        return partial(self._end, reservation)

    def take_slot(self, server: str, slots: int, share: float) -> Release | None:
        """One of a model's slots, unless all are held or claimed by keys that have had a smaller `share`.

        While Redis is down each gateway counts alone, which at worst makes calls wait in the engine.
        """
        slot = _Lease(_key(f"model {server}", "slots"), f"{self._process}:{next(self._serials)}")
        try:
            self._check_pause()
            keys = (slot.key, _key(f"model {server}", "claims"))
            if not self._run(self._take_slot, keys, slot.name, self._process, slots, round(share * 1000)):
                return None
        except GatewayError:
            self._report_later(slot)
            return lambda: None
        self._hold(slot)
        return partial(self._end, slot)

    def book(self, account: Account, spent: int) -> None:
        """A key without limits never waits for Redis."""
        self._ledger.book(account, spent)
        self._report_later(_reservation(account, ""))

    def spent(self, account: Account) -> int:
        self._check_pause()
        return int(self._run_with_total(self._spent, _reservation(account, "")))

    def close(self) -> None:
        self._closed.set()
        self._renewer.join()
        self._redis.close()

    def _check_pause(self) -> None:
        if time.monotonic() < self._paused_until:
            raise _unavailable()

    def _hold(self, lease: _Lease) -> None:
        with self._lock:
            self._held.add(lease)

    def _end(self, lease: _Lease, spent: int = 0) -> None:
        if lease.account:
            self._ledger.book(lease.account, spent)
        with self._lock:
            self._held.discard(lease)
        self._report(lease)

    def _report(self, ended: _Lease) -> None:
        try:
            self._check_pause()
            if ended.account:
                self._run_with_total(self._settle, ended)
            else:
                self._run(self._release, [ended.key], ended.name)
        except GatewayError:
            self._report_later(ended)

    def _report_later(self, ended: _Lease) -> None:
        with self._lock:
            self._unreported.add(ended)

    def _renew_and_report(self) -> None:
        closing = False
        while not closing:
            closing = self._closed.wait(self._lease_ms / 1000 / 10)
            with self._lock:
                held = set(self._held)
            with suppress(GatewayError):
                self._renew_leases(held)
            with self._lock:
                # The renewal may have brought back a lease that ended meanwhile.
                unreported, self._unreported = self._unreported | (held - self._held), set()
            for ended in unreported:
                self._report(ended)

    def _renew_leases(self, leases: set[_Lease]) -> None:
        names = defaultdict(list)
        for lease in leases:
            names[lease.key].append(lease.name)
        for key in names:
            self._check_pause()
            self._run(self._renew, [key], *names[key])

    def _run_with_total(self, script: Script, reservation: _Lease, *arguments: int) -> Any:
        account = reservation.account
        assert account
        start, end, logged, booked = self._ledger.balance(account)
        keys = (reservation.key, _account_key(account, str(start // DAY)))
        total = (self._process, logged, booked, end - start + DAY)
        return self._run(script, keys, reservation.name, *total, *arguments)

    def _run(self, script: Script, keys: Sequence[str], *arguments: str | int) -> Any:
        try:
            result = script(keys, (self._lease_ms, *arguments))
        except redis.RedisError as error:
            if not self.problem:
                self.problem = f"Redis (server.redis_url) failed, so keys with limits are refused: {error}"
                log.warning("%s", self.problem)
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            raise _unavailable() from None
        if self.problem:
            self.problem, self._paused_until = None, 0.0
            log.info("Redis is back, and keys with limits are served again.")
        return result


def _key(owner: str, part: str) -> str:
    """During an upgrade, two releases share these names."""
    return f"jan-api:v1:{{{owner}}}:{part}"


def _account_key(account: Account, part: str) -> str:
    # No key's name has a space.
    owner = account.owner if account.kind == "key" else f"{account.kind} {account.owner}"
    return _key(owner, f"{account.unit}:{part}")


def _reservation(account: Account, name: str) -> _Lease:
    return _Lease(_account_key(account, "reserved"), name, account)


def _unavailable() -> GatewayError:
    message = (
        "This key or provider has limits, and the Redis server that counts them is not available. "
        "Try again shortly, or ask the operator to check `server.redis_url`."
    )
    return GatewayError(503, message, code="limits_unavailable", retry_after=2 * _PAUSE_SECONDS)
