"""Finds a model's price: the config's, else nothing for a local model, else the public one."""

import logging
import re
import subprocess
import threading
import time
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, Literal

import msgspec

from jan_api.config.schema import TokenPrices
from jan_api.engines.programs import python_module
from jan_api.money import NANOS_PER_USD
from jan_api.routing.facts import Target
from jan_api.runtime import price_table
from jan_api.runtime.price_table import PriceTable
from jan_api.runtime.rates import FREE, Price, Rates
from jan_api.upstream.provider import Upstream

log = logging.getLogger("jan_api")
_LOOKUP_SECONDS = 20
_RETRY_SECONDS = 30
_COMPACT_DATE = re.compile(r"-(20\d\d)(\d\d)(\d\d)(?=[-:]|$)")
_RULES: dict[str, Callable[[str, Any], object]] = {
    "equals": lambda id, text: id == text.lower(),
    "starts_with": lambda id, text: id.startswith(text.lower()),
    "ends_with": lambda id, text: id.endswith(text.lower()),
    "contains": lambda id, text: text.lower() in id,
    "regex": lambda id, pattern: re.search(pattern, id),
    "or_": lambda id, rules: any(_matches(id, rule) for rule in rules),
    "and_": lambda id, rules: all(_matches(id, rule) for rule in rules),
}


class Prices:
    """One worker's tables of public prices, from its start to its exit. Any thread may use it.

    A provider's table is read by the first call that needs it, and again when a price in it changes.
    Whole tables, because clients choose the ids, and must not be able to start a process with each.
    """

    def __init__(self) -> None:
        self._tables: dict[tuple[str, str], tuple[float | None, Callable[[str], Price | None]]] = {}
        self._lock = threading.Lock()

    def of(self, target: Target) -> Price | None:
        """None if it is unknown."""
        given = target.facts.settings.price
        return _convert(given, "config") if given else self.public(target)

    def public(self, target: Target) -> Price | None:
        facts, upstream = target.facts, target.upstream
        if facts.is_local or upstream is None:
            return FREE
        if facts.listed_price:
            return _convert(facts.listed_price, "public")
        if upstream.kind == "generic" and not upstream.base_url.startswith("https:"):
            return None
        if not (find := self._current(upstream)):
            with self._lock:
                find = self._current(upstream) or self._load(upstream)
        return find(facts.id)

    def _current(self, upstream: Upstream) -> Callable[[str], Price | None] | None:
        until, find = self._tables.get((upstream.base_url, upstream.kind), (None, None))
        return find if until is None or time.time() < until else None

    def _load(self, upstream: Upstream) -> Callable[[str], Price | None]:
        key, program = (upstream.base_url, upstream.kind), python_module(price_table.__name__)
        try:
            printed = subprocess.check_output(
                program.command,
                input=msgspec.json.encode(key),
                env=program.environment,
                timeout=_LOOKUP_SECONDS,
            )
            table = msgspec.json.decode(printed, type=PriceTable)
        except (OSError, subprocess.SubprocessError, msgspec.DecodeError) as error:
            log.warning(
                "The public prices of `%s` cannot be read, so they are unknown: %s", upstream.name, error
            )
            table = PriceTable(until=time.time() + _RETRY_SECONDS)
        find = lru_cache(maxsize=256)(partial(find_price, table))
        self._tables[key] = table.until, find
        return find


def find_price(table: PriceTable, model_id: str) -> Price | None:
    """By genai-prices' own rules. Gemini lists its ids under `models/`."""
    model_id = model_id.lower().removeprefix("models/")
    for spelling in (model_id, _COMPACT_DATE.sub(r"-\1-\2-\3", model_id)):
        for rule, price in table.models:
            if _matches(spelling, rule):
                return price
    return None


def _matches(model_id: str, rule: dict[str, Any]) -> bool:
    return all(_RULES[name](model_id, value) for name, value in rule.items())


@lru_cache(maxsize=1024)
def _convert(given: TokenPrices, source: Literal["config", "public"]) -> Price:
    cached, write = (given.input if it is None else it for it in (given.cached, given.cache_write))
    # Anthropic, which alone has hour-long writes, charges twice the input for them.
    long = max(write, 2 * given.input) if write > given.input else write
    per_million = (given.input, given.output, cached, write, long)
    fresh, output, cached, write, long = (usd * (NANOS_PER_USD // 10**6) for usd in per_million)
    return Price(source, (Rates(fresh, output, cached, write, long),))
