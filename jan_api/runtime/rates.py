"""A model's price, and what an answer costs at it."""

import math
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from jan_api.events import Usage
from jan_api.money import MOST_TOKENS


class Rates(Struct, frozen=True, array_like=True):
    """In billionths of a dollar, for one token of each kind, one web search, and one request."""

    input: float
    output: float
    cached: float
    cache_write: float
    cache_write_long: float
    search: float = 0
    request: float = 0
    # They hold for a prompt of more tokens than this.
    above: int = 0


class Price(Struct, frozen=True):
    """What a model costs, and whose figure that is."""

    source: Literal["config", "public", ""]
    # The rates for the longest prompts come first.
    tiers: tuple[Rates, ...]
    # What takes its place for a request with some setting, by names such as "service_tier=priority".
    variants: dict[str, "Price"] = {}

    @property
    def is_free(self) -> bool:
        return self.tiers == FREE.tiers

    def of(self, usage: Usage) -> int:
        """Counts come from upstreams, so parts that exceed their whole are cut down to it."""
        if usage.parts:
            # Each run has its own prompt, and two short ones must not add up to the rate for a long one.
            own, aside = usage.parts
            own = replace(own, cache_written_long=usage.cache_written_long, searches=usage.searches)
            return self.of(own) + self.of(aside)
        tokens = _plausible(usage.input)
        cached = min(_plausible(usage.cached), tokens)
        written = min(_plausible(usage.cache_written), tokens - cached)
        long = min(_plausible(usage.cache_written_long), written)
        rates = self._rates_for(tokens)
        return round(
            (tokens - cached - written) * rates.input
            + cached * rates.cached
            + (written - long) * rates.cache_write
            + long * rates.cache_write_long
            + _plausible(usage.output) * rates.output
            + _plausible(usage.searches) * rates.search
            + rates.request
        )

    def at_most(self, input_tokens: int, output_tokens: int) -> int:
        rates = self._rates_for(input_tokens)
        dearest = max(rates.input, rates.cache_write, rates.cache_write_long)
        return math.ceil(
            input_tokens * dearest + min(output_tokens, MOST_TOKENS) * rates.output + rates.request
        )

    def _rates_for(self, input_tokens: int) -> Rates:
        for rates in self.tiers:
            if input_tokens > rates.above:
                break
        return rates


FREE = Price("", (Rates(0, 0, 0, 0, 0),))


def _plausible(count: int) -> int:
    return count if 0 <= count < MOST_TOKENS else 0
