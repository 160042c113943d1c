"""Holds each key to its requests per minute, tokens per day and concurrency."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from jan_api.access.keys import Caller
from jan_api.access.memory_counts import MemoryCounts
from jan_api.access.quota import Release
from jan_api.config.schema import Server
from jan_api.errors import GatewayError

if TYPE_CHECKING:
    from jan_api.access.redis_counts import RedisCounts


class Limits:
    """`tokens_today` reads the usage log. It is asked when counting starts, so a restart resets nothing."""

    def __init__(self, server: Server, tokens_today: Callable[[str], int]) -> None:
        self._local = MemoryCounts(tokens_today)
        self._shared: RedisCounts | None = None
        if server.redis_url:
            from jan_api.access import redis_counts

            self._shared = redis_counts.RedisCounts(server.redis_url, tokens_today)

    def admit(self, caller: Caller, several_workers: bool) -> Release | None:
        """Raises a 429 or 503, or charges one call. Call the result once, when that call has ended."""
        if not caller.tokens_per_day:
            # The key may be added again with a daily limit, and only the usage log will know of this call.
            (self._shared or self._local).forget_tokens(caller.name)
        if not (caller.rpm or caller.tokens_per_day or caller.concurrency):
            return None
        if self._shared:
            return self._shared.admit(caller)
        if several_workers:
            raise GatewayError(
                503,
                f"The key `{caller.name}` has limits, which several workers can only keep through Redis. "
                "Ask the operator to set `server.redis_url`, or to run one worker.",
                code="limits_unavailable",
                should_retry=False,
            )
        return self._local.admit(caller)

    def problem(self) -> str | None:
        return self._shared.problem if self._shared else None

    def close(self) -> None:
        if self._shared:
            self._shared.close()
