"""A program that prints one provider's public prices, so that no worker has to hold genai-prices' 35 MB.

It reads the provider's base URL and kind as JSON, and prints a `PriceTable`. It uses no network.
"""

import dataclasses
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from jan_api.money import NANOS_PER_USD
from jan_api.runtime.rates import Price, Rates

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

# The variant for the routes whose tokens are sound or images.
MEDIA = "media"
# The request fields that have prices of their own.
PRICED_FIELDS = ("service_tier", "speed")
_PROVIDER_IDS = {"gemini": "google", "xai": "x-ai"}


class PriceTable(Struct):
    # In order, each with genai-prices' rule for the ids that it stands for. None is an unknown price.
    models: list[tuple[dict[str, Any], Price | None]] = []
    # When the first of these prices changes, in Unix time.
    until: float | None = None


def read_table(base_url: str, kind: str, now: datetime) -> PriceTable:
    models = _find_models(base_url, kind)
    changes = [change.timestamp() for model in models for change in _changes(model, now) if change > now]
    rows = [(dataclasses.asdict(model.match), _read_model(model, now)) for model in models]
    return PriceTable(rows, min(changes, default=None))


def _find_models(base_url: str, kind: str) -> "list[ModelInfo]":
    """The address counts first, since many vendors serve another's kind of API."""
    from genai_prices.data_snapshot import get_snapshot

    snapshot = get_snapshot()
    by_id = {provider.id: provider for provider in snapshot.providers}
    provider = by_id.get(_PROVIDER_IDS.get(kind, kind))
    with suppress(LookupError):
        provider = snapshot.find_provider(None, None, base_url)
    ids = [provider.id, *(provider.fallback_model_providers or ())] if provider else []
    return [model for id in ids for model in by_id[id].models]


def _changes(model: "ModelInfo", now: datetime) -> Iterator[datetime]:
    conditional = model.prices if isinstance(model.prices, list) else []
    for price in [*conditional, *(model.price_variants or ())]:
        for bound in vars(price.constraint).values() if price.constraint else ():
            if isinstance(bound, time):
                yield from (datetime.combine(now + timedelta(days), bound) for days in (-1, 0, 1))
            else:
                yield datetime.combine(bound, time(), UTC)


def _read_model(model: "ModelInfo", now: datetime) -> Price | None:
    standard = model.get_prices(now)
    # It is priced by the minute or the letter, or not at all.
    if standard.input_mtok is None:
        return None
    price, variants = _read_price(standard), {MEDIA: _read_price(standard, is_media=True)}
    for variant in model.price_variants or ():
        (name, value), *others = variant.when.items()
        if name in PRICED_FIELDS and not others:
            variants[f"{name}={value}"] = _read_price(model.get_prices(now, variant.when))
    return replace(price, variants={name: it for name, it in variants.items() if it != price})


def _read_price(prices: "ModelPrice", *, is_media: bool = False) -> Price:
    starts = {tier.start for value in vars(prices).values() for tier in getattr(value, "tiers", ())}
    return Price(
        "public", tuple(_read_rates(prices, it, is_media) for it in sorted({0, *starts}, reverse=True))
    )


def _read_rates(prices: "ModelPrice", above: int, is_media: bool) -> Rates:
    from genai_prices.types import calc_unit_price

    def rate(name: str, otherwise: float = 0, per: int = 10**6) -> float:
        price = getattr(prices, name)
        return otherwise if price is None else float(calc_unit_price(price, NANOS_PER_USD, above + 1, per))

    fresh, output = rate("input_mtok"), rate("output_mtok")
    if is_media:
        fresh, output = (
            rate("input_audio_mtok", fresh),
            rate("output_image_mtok", rate("output_audio_mtok", output)),
        )
    write = rate("cache_write_mtok", fresh)
    cache = rate("cache_read_mtok", fresh), write, rate("cache_write_1h_mtok", write)
    return Rates(
        fresh, output, *cache, rate("web_searches_kcount", per=1000), rate("requests_kcount", per=1000), above
    )


if __name__ == "__main__":
    _base_url, _kind = msgspec.json.decode(sys.stdin.buffer.read())
    sys.stdout.buffer.write(msgspec.json.encode(read_table(_base_url, _kind, datetime.now(UTC))))
