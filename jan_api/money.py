"""Amounts of money. They are whole billionths of a US dollar, so that sums do not drift."""

from typing import Literal

from msgspec import Struct

NANOS_PER_USD = 10**9
# In billionths this has fifteen digits, which stay exact in Redis's scripts, whose numbers are floats.
MOST_USD = 1_000_000
# Counts come from upstreams. An absurd one must not overflow a sum and spoil every later report.
MOST_TOKENS = 2**31


def to_nanos(usd: float) -> int:
    return round(usd * NANOS_PER_USD)


def to_usd(nanos: int) -> float:
    return nanos / NANOS_PER_USD


def dollars(nanos: int) -> str:
    """For people: $1,204.50 or $0.0375, with enough places for three digits of a small amount."""
    places = min(max(12 - len(str(nanos)), 2), 9)
    whole, _, fraction = f"{to_usd(nanos):,.{places}f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"


def known_cost(nanos: int, unpriced_tokens: int) -> int | None:
    """Of a sum that may hold tokens without a price: its known part, unless that would read as free."""
    return None if unpriced_tokens and not nanos else nanos


def cost_in_words(nanos: int | None, *, is_partial: bool = False) -> str:
    if nanos is None:
        return "unknown"
    return f"{dollars(nanos)}+" if is_partial else dollars(nanos)


class Budget(Struct, frozen=True):
    """A key's or a provider's budget as it stands, for people and for JSON."""

    kind: Literal["key", "provider"]
    name: str
    per: Literal["day", "month"]
    limit_usd: float
    # None while Redis or the usage log cannot be read.
    spent_usd: float | None
    left_usd: float | None
    # In Unix time.
    resets_at: int
