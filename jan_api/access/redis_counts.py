"""Counts each key's use in Redis, for all workers and hosts. A call costs two round trips."""

import itertools
import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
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

log = logging.getLogger("jan_api")
_TIMEOUT_SECONDS = 1
# After a failure, calls are refused for this long without waiting for Redis again.
_PAUSE_SECONDS = 1
# A concurrency slot is a lease that its gateway keeps renewing, so a killed gateway's slots come back.
_LEASE_SECONDS = 15

# Every script starts by taking in this process's running total of tokens for the day. Unlike an increment,
# that can be sent twice, and it rebuilds the count in a Redis that has lost it.
# Times are Redis's own, in milliseconds, so that the gateways' clocks need not agree.
_PREAMBLE = f"""
local starts, slots, tokens = KEYS[1], KEYS[2], KEYS[3]
local process, logged, used, lease = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), ARGV[4]
local counts = redis.call('HMGET', tokens, 'total', process)
local known, reported = tonumber(counts[1] or 0), tonumber(counts[2] or 0)
local total = math.max(known + math.max(used - reported, 0), logged + used)
if total > known then
  redis.call('HSET', tokens, 'total', total, process, math.max(used, reported))
  redis.call('EXPIRE', tokens, {2 * quota.DAY})
end
local clock = redis.call('TIME')
local now, minute = clock[1] * 1000 + math.floor(clock[2] / 1000), {quota.MINUTE * 1000}
local function hold(slot)
  redis.call('ZADD', slots, now + lease, slot)
  redis.call('PEXPIRE', slots, lease)
end
"""
# All limits are checked before any is charged, so a refused call costs the key nothing.
_ADMIT = """
local slot, rpm, concurrency, budget = ARGV[5], tonumber(ARGV[6]), tonumber(ARGV[7]), tonumber(ARGV[8])
if budget > 0 and total >= budget then return {'tokens', 0} end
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
  redis.call('ZADD', starts, now, slot)
  redis.call('PEXPIRE', starts, minute)
end
if concurrency > 0 then hold(slot) end
return {'', 0}
"""
_SETTLE = "for index = 5, #ARGV do redis.call('ZREM', slots, ARGV[index]) end"
_RENEW = "for index = 5, #ARGV do hold(ARGV[index]) end"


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
        self.problem: str | None = None
        self._lock = threading.Lock()
        # By key name: the slots in use, and the slots that Redis has yet to hear have ended.
        self._held: dict[str, set[str]] = {}
        self._unsettled: dict[str, set[str]] = {}
        # By key name, for `_day`: what was counted here, and what else the usage log held when asked.
        self._day = quota.today()
        self._logged: dict[str, int] = {}
        self._used: Counter[str] = Counter()
        self._closed = threading.Event()
        self._keeper = threading.Thread(target=self._keep, name="redis-limits", daemon=True)
        self._keeper.start()

    def admit(self, caller: Caller) -> quota.Release:
        self._check_pause()
        name, slot = caller.name, f"{self._process}:{next(self._serials)}"
        limits = (caller.rpm or 0, caller.concurrency or 0, caller.tokens_per_day or 0)
        if caller.tokens_per_day and name not in self._logged:
            self._recall(name)
        try:
            reached, wait_ms = self._run(self._admit, name, (slot, *limits))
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

    def forget_tokens(self, name: str) -> None:
        with self._lock:
            self._logged.pop(name, None)

    def close(self) -> None:
        self._closed.set()
        self._keeper.join()
        self._redis.close()

    def _check_pause(self) -> None:
        if time.monotonic() < self._paused_until:
            raise _unavailable()

    def _recall(self, name: str) -> None:
        # Outside the lock, since it reads the disk.
        day, logged = quota.today(), self._tokens_today(name)
        with self._lock:
            is_today = self._turn_day() == day
            self._logged.setdefault(name, max(logged - self._used[name], 0) if is_today else 0)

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
        try:
            self._check_pause()
            self._run(self._settle, name, ended)
        except GatewayError:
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
                self._check_pause()
                self._run(self._renew, name, slots)
            finally:
                # The renewal may have brought back a slot that was released meanwhile.
                with self._lock:
                    ended = slots - self._held[name]
                if ended:
                    self._settle_later(name, ended)

    def _run(self, script: Script, name: str, arguments: Iterable[str | int]) -> Any:
        with self._lock:
            day, logged, used = self._turn_day(), self._logged.get(name, 0), self._used[name]
        keys = [f"jan-api:v1:{{{name}}}:{part}" for part in ("starts", "slots", f"tokens:{day}")]
        try:
            result = script(keys, (self._process, logged, used, self._lease_ms, *arguments))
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


def _unavailable() -> GatewayError:
    message = (
        "This key has limits, and the Redis server that counts them is not available. "
        "Try again shortly, or ask the operator to check `server.redis_url`."
    )
    return GatewayError(503, message, code="limits_unavailable", retry_after=2 * _PAUSE_SECONDS)
