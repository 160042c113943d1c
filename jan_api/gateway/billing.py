"""Holds each attempt to the budgets of its key and its provider, and gives it its cost."""

import math
from collections.abc import Iterator, Sequence

from jan_api.access.permit import Permit, names_other_models
from jan_api.access.quota import AllReserved, Quota, key_budget, provider_budget
from jan_api.call import Attempt
from jan_api.errors import GatewayError
from jan_api.events import Usage
from jan_api.gateway.request import ClientRequest
from jan_api.gateway.tokens import most_input, most_output
from jan_api.routing.facts import Target
from jan_api.runtime.price_table import MEDIA, PRICED_FIELDS
from jan_api.runtime.prices import Prices
from jan_api.runtime.rates import FREE, Price
from jan_api.wire import encode, read_values

_REFUSALS = ("insufficient_quota", "rate_limit_exceeded", "limits_unavailable")
# How long a call with nowhere else to go waits for others to give back what they have set aside.
_WAIT_SECONDS = 30


class PassedOver(GatewayError):
    """A budget keeps this member from the call. `refusal` is for the client, if no other member answers."""

    def __init__(self, refusal: GatewayError) -> None:
        super().__init__(refusal.status, refusal.message, reason=f"passed over: {refusal.reason}")
        self.refusal = refusal


class Bill:
    """The money of one attempt, from its start to its end. It belongs to the request's thread."""

    def __init__(self, request: ClientRequest, target: Target, permit: Permit, prices: Prices) -> None:
        endpoint = request.endpoint
        self._request = request
        self._target = target
        self._permit = permit
        self._prices = prices
        self._price = prices.of(target) if endpoint.takes_slot else FREE
        # Sound and images: a server may count no tokens for them, and they cannot be estimated.
        self._needs_count = endpoint.does == "pass" and not (endpoint.generates or target.facts.is_local)
        self._is_free = self._price is not None and self._price.is_free

    def hold(self, *, is_last: bool) -> Iterator[None]:
        """Raises PassedOver, or sets aside the most that the attempt may cost, until `pay`."""
        request, target = self._request, self._target
        if self._price is FREE or not (budgets := self._budgets()):
            return
        # A provider may fall back from a free model on a paid one that the request names.
        if self._is_free and (target.facts.is_local or not names_other_models(request.fields)):
            return
        if self._price is None or self._needs_count:
            raise PassedOver(self._cannot_count(budgets[0]))
        most = self._variant(self._price).at_most(most_input(request), most_output(request, target.facts))
        # It has its slot by now, and where those are few, it would keep another key's call waiting.
        seconds = _WAIT_SECONDS if is_last and not target.facts.slots else 0
        try:
            yield from self._permit.await_room(
                lambda: self._permit.hold(budgets, most), math.inf if request.is_turn else seconds
            )
        except GatewayError as refusal:
            # The call was cancelled while it waited.
            if refusal.code not in _REFUSALS:
                raise
            raise PassedOver(refusal) from None

    def pay(self, attempt: Attempt) -> None:
        usage, price, upstream = attempt.usage, self._price, self._target.upstream
        is_unknown = price is None or (self._needs_count and attempt.is_estimate and not self._is_free)
        if usage.cost is not None:
            attempt.cost, attempt.priced_by = usage.cost, "provider"
        elif is_unknown and (usage.input or usage.output or attempt.first_output):
            # Sums know an unknown cost by its tokens.
            attempt.cost, attempt.usage = None, usage if usage.input or usage.output else Usage(1)
        elif price and not self._is_free and (usage.input or usage.output):
            attempt.cost, attempt.priced_by = self._variant(price, attempt.dropped).of(usage), price.source
            # The config has no price for a search.
            if usage.searches and price.source == "config" and (public := self._prices.public(self._target)):
                attempt.cost += public.of(Usage(searches=usage.searches))
        self._permit.pay(upstream.name if upstream else "", attempt.cost or 0)

    def _budgets(self) -> list[Quota]:
        upstream = self._target.upstream
        providers = upstream and provider_budget(upstream.name, upstream.provider.budget)
        return [budget for budget in (key_budget(self._permit.caller), providers) if budget]

    def _variant(self, price: Price, dropped: Sequence[str] = ()) -> Price:
        if not price.variants:
            return price
        if self._needs_count:
            return price.variants.get(MEDIA, price)
        asked = self._target.facts.settings.defaults | read_values(self._request.fields, *PRICED_FIELDS)
        for name in PRICED_FIELDS:
            if (
                name in asked
                and name not in dropped
                and (variant := price.variants.get(f"{name}={asked[name]}"))
            ):
                return variant
        return price

    def _cannot_count(self, budget: Quota) -> GatewayError:
        name = self._target.name
        if self._needs_count:
            problem = f"what `{name}` charges for sound or images cannot be counted"
            way_out = "Use a local model, or a key and a provider that have no budget."
        else:
            problem = f"the price of `{name}` is unknown"
            way_out = (
                f"Ask the operator to add `price = {{ input = USD, output = USD }}`, for a million tokens, "
                f"under [models.{encode(name).decode()}] in the config."
            )
        reason = f"{budget.holder} has a budget, and {problem}."
        return GatewayError(
            403, f"{reason} {way_out}", code="price_unknown", param="model", reason=reason, should_retry=False
        )


def explain_passing_over(refusals: list[GatewayError], failure: GatewayError | None) -> GatewayError:
    """The client's error, once nothing is left. `failure` is that of any members that were asked."""
    # The client can do something about a prompt that is too long, or wait for a rate limit.
    if failure and failure.status < 500:
        return failure
    # One that may soon pass goes first, and a spent budget before an unknown price.
    refusal = min(refusals, key=lambda it: (not isinstance(it, AllReserved), -it.status))
    if failure is None:
        return refusal
    message, reason = f"{refusal.message} {failure.message}", f"{refusal.reason} {failure.reason}"
    return GatewayError(
        refusal.status, message, code=refusal.code, reason=reason, retry_after=failure.retry_after
    )
