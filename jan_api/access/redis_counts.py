"""Counts each key's use in Redis, for all workers and hosts. A call costs two round trips."""

import itertools
import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.commands.core import Script
from redis.retry import Retry

from jan_api.access import quota
from jan_api.access.keys import Caller
from jan_api.errors import GatewayError

_log = logging.getLogger("jan_api")
_TIMEOUT_SECONDS = 1
# After a failure, calls are refused for this long without waiting for Redis again.
_PAUSE_SECONDS = 1
# A concurrency slot is a lease that its gateway keeps renewing, so a killed gateway's slots come back.
_LEASE_SECONDS = 15

# Times are Redis's own, in milliseconds, so that the gateways' clocks need not agree.
_PREAMBLE = f"""
local starts, slots, tokens = KEYS[1], KEYS[2], KEYS[3]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local minute, two_days = {quota.MINUTE * 1000}, {2 * quota.DAY * 1000}
local function hold(slot, lease)
  redis.call('ZADD', slots, now + lease, slot)
  redis.call('PEXPIRE', slots, lease)
end
local function count(field) return tonumber(redis.call('HGET', tokens, field) or 0) end
"""
# All limits are checked before any is charged, so a refused call costs the key nothing.
_ADMIT = """
local rpm, concurrency, budget = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
if budget > 0 then
  if count('total') < tonumber(ARGV[4]) then
    redis.call('HSET', tokens, 'total', ARGV[4])
    redis.call('PEXPIRE', tokens, two_days)
  end
  if count('total') >= budget then return {'tokens', 0} end
end
if concurrency > 0 then
  redis.call('ZREMRANGEBYSCORE', slots, '-inf', now)
  if redis.call('ZCARD', slots) >= concurrency then return {'concurrency', 0} end
end
if rpm > 0 then
  redis.call('ZREMRANGEBYSCORE', starts, '-inf', now - minute)
  local excess = redis.call('ZCARD', starts) - rpm
  if excess >= 0 then
    return {'rpm', redis.call('ZRANGE', starts, excess, excess, 'WITHSCORES')[2] + minute - now}
  end
  redis.call('ZADD', starts, now, ARGV[5])
  redis.call('PEXPIRE', starts, minute)
end
if concurrency > 0 then hold(ARGV[5], ARGV[6]) end
return {'', 0}
"""
# A process reports its running total for the day, not an increment, so a repeated report is harmless.
_SETTLE = """
for index = 3, #ARGV do redis.call('ZREM', slots, ARGV[index]) end
local unreported = ARGV[2] - count(ARGV[1])
if unreported > 0 then
  redis.call('HINCRBY', tokens, 'total', unreported)
  redis.call('HSET', tokens, ARGV[1], ARGV[2])
  redis.call('PEXPIRE', tokens, two_days)
end
"""
_RENEW = "for index = 2, #ARGV do hold(ARGV[index], ARGV[1]) end"


class RedisCounts:
    def __init__(self, url: str, tokens_today: Callable[[str], int], lease: float = _LEASE_SECONDS) -> None:
        self._redis = redis.Redis.from_url(
            url,
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
            max_connections=2**31,  # The number of request threads is the real bound.
        )
        self._admit, self._settle, self._renew = (
            self._redis.register_script(_PREAMBLE + body) for body in (_ADMIT, _SETTLE, _RENEW)
        )
        self._tokens_today = tokens_today
        self._lease_ms = int(lease * 1000)
        self._process = secrets.token_hex(8)
        self._serials = itertools.count()
        self._paused_until = 0.0
        self._lock = threading.Lock()
        # By key name: the slots in use, and the slots that Redis has yet to hear have ended.
        self._held: dict[str, set[str]] = {}
        self._unsettled: dict[str, set[str]] = {}
        # By key name, for `_day`: what the usage log held at first sight, and what was used here since.
        self._day = quota.today()
        self._logged: dict[str, int] = {}
        self._used: Counter[str] = Counter()
        self._closed = threading.Event()
        self._keeper = threading.Thread(target=self._keep, name="redis-limits", daemon=True)
        self._keeper.start()

    def admit(self, caller: Caller) -> quota.Release:
        if time.monotonic() < self._paused_until:
            raise _unavailable()
        name, slot = caller.name, f"{self._process}:{next(self._serials)}"
        limits = (caller.rpm or 0, caller.concurrency or 0, caller.tokens_per_day or 0)
        day, logged = self._recall(name) if caller.tokens_per_day else (quota.today(), 0)
        try:
            reached, wait_ms = self._run(self._admit, name, day, (*limits, logged, slot, self._lease_ms))
        except GatewayError:
            # A Redis that was only slow will still hand out the slot.
            self._settle_later(name, {slot})
            raise
        if reached == b"tokens":
            raise quota.out_of_tokens(caller)
        if reached == b"concurrency":
            raise quota.too_many_at_once(caller)
        if reached == b"rpm":
            raise quota.too_frequent(caller, wait_ms / 1000)
        if caller.concurrency:
            with self._lock:
                self._held.setdefault(name, set()).add(slot)
        return partial(self._release, caller, slot)

    def close(self) -> None:
        self._closed.set()
        self._keeper.join()
        self._redis.close()

    def _recall(self, name: str) -> tuple[int, int]:
        """Today, and the least that the key has used on it: a new or emptied Redis does not reset it."""
        with self._lock:
            day, logged = self._turn_day(), self._logged.get(name)
        if logged is None:
            logged = self._tokens_today(name)
            with self._lock:
                if self._turn_day() == day:
                    logged = self._logged.setdefault(name, logged)
        return day, logged

    def _turn_day(self) -> int:
        if self._day != (day := quota.today()):
            self._day, self._logged, self._used = day, dict.fromkeys(self._logged, 0), Counter()
        return day

    def _release(self, caller: Caller, slot: str, tokens: int) -> None:
        if not (caller.concurrency or caller.tokens_per_day):
            return
        with self._lock:
            self._turn_day()
            if caller.tokens_per_day:
                self._used[caller.name] += tokens
            if caller.concurrency:
                self._held[caller.name].discard(slot)
        self._report(caller.name, {slot})

    def _report(self, name: str, ended: set[str]) -> None:
        with self._lock:
            day, used = self._day, self._used[name]
        if time.monotonic() >= self._paused_until:
            with suppress(GatewayError):
                self._run(self._settle, name, day, (self._process, used, *ended))
                return
        self._settle_later(name, ended)

    def _settle_later(self, name: str, ended: set[str]) -> None:
        with self._lock:
            self._unsettled.setdefault(name, set()).update(ended)

    def _keep(self) -> None:
        closing = False
        while not closing:
            closing = self._closed.wait(self._lease_ms / 1000 / 10)
            with suppress(GatewayError):
                self._renew_leases()
            with self._lock:
                unsettled, self._unsettled = self._unsettled, {}
            for name, ended in unsettled.items():
                self._report(name, ended)

    def _renew_leases(self) -> None:
        with self._lock:
            held = {name: set(slots) for name, slots in self._held.items() if slots}
        for name, slots in held.items():
            try:
                if time.monotonic() >= self._paused_until:
                    self._run(self._renew, name, self._day, (self._lease_ms, *slots))
            finally:
                # The renewal may have brought back a slot that was released meanwhile.
                with self._lock:
                    ended = slots - self._held[name]
                if ended:
                    self._settle_later(name, ended)

    def _run(self, script: Script, name: str, day: int, arguments: Sequence[str | int]) -> Any:
        keys = [f"jan-api:v1:{{{name}}}:{part}" for part in ("starts", "slots", f"tokens:{day}")]
        try:
            result = script(keys, arguments)
        except redis.RedisError as error:
            if not self._paused_until:
                _log.warning("Redis (server.redis_url) failed, so keys with limits are refused: %s", error)
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            raise _unavailable() from None
        if self._paused_until:
            self._paused_until = 0.0
            _log.info("Redis is back, and keys with limits are served again.")
        return result


def _unavailable() -> GatewayError:
    message = (
        "This key has limits, and the Redis server that counts them is not available. "
        "Try again shortly, or ask the operator to check `server.redis_url`."
    )
    return GatewayError(503, message, code="limits_unavailable", retry_after=2 * _PAUSE_SECONDS)
