"""What the two places that count a key's use have in common: the periods, and the refusals."""

import math
import time
from collections.abc import Callable

from jan_api.access.keys import Caller
from jan_api.errors import GatewayError

MINUTE = 60
DAY = 86_400
# Ends an admitted call, given the tokens that it used.
Release = Callable[[int], None]


def today() -> int:
    """The number of the UTC day."""
    return int(time.time() // DAY)


def out_of_tokens(caller: Caller) -> GatewayError:
    return GatewayError(
        429,
        f"The key `{caller.name}` has used its {caller.tokens_per_day:,} tokens for today. "
        "The count starts again at 00:00 UTC.",
        code="rate_limit_exceeded",
        retry_after=math.ceil(DAY - time.time() % DAY),
        should_retry=False,
    )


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
