"""The cost that some providers add to the usage of any dialect."""

from typing import Any, TypeGuard

from msgspec import Struct

from jan_api.money import to_nanos

_TICKS_PER_USD = 10**10
# No one answer costs this much, and an absurd figure must not use up a budget or overflow a sum.
_MOST_USD = 10_000


class ReportedCost(Struct, gc=False, kw_only=True):
    """No API defines these fields, so a value of another type is ignored and spoils no answer."""

    # OpenRouter's, in dollars. Perplexity has an object here.
    cost: Any = None
    # With the user's own key for the model's vendor, `cost` is only OpenRouter's fee.
    is_byok: Any = None
    cost_details: Any = None
    # xAI's.
    cost_in_usd_ticks: Any = None

    def nanos(self) -> int | None:
        usd = self.cost.get("total_cost") if type(self.cost) is dict else self.cost
        if type(self.cost_in_usd_ticks) is int and self.cost_in_usd_ticks.bit_length() < 64:
            usd = self.cost_in_usd_ticks / _TICKS_PER_USD
        if not _is_cost(usd):
            return None
        if self.is_byok is not True:
            return to_nanos(usd)
        vendors = (
            self.cost_details.get("upstream_inference_cost") if type(self.cost_details) is dict else None
        )
        return to_nanos(usd + vendors) if _is_cost(vendors) else None


def _is_cost(usd: Any) -> TypeGuard[float]:
    return type(usd) in (int, float) and bool(0 <= usd <= _MOST_USD)
