"""Holds one model call to its key: to its rights, to its limits, and to the model that was checked."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import msgspec
from msgspec import Raw, Struct

from jan_api.access.keys import ANONYMOUS, Caller, Keyring
from jan_api.access.limits import Limits
from jan_api.access.quota import (
    PERIODS,
    Account,
    AllReserved,
    Quota,
    Release,
    Settle,
    money_account,
    token_account,
    token_quota,
)
from jan_api.call import Call
from jan_api.errors import GatewayError

_POLL_SECONDS = 0.25
_KEY_ENDED = "key stopped working"
# Works out the most tokens that a request to a model may take. Only a key with a daily limit pays for that.
MostTokens = Callable[[], int]
# OpenRouter and Anthropic fall back on the models that the last two list.
_NAMING_MODELS = frozenset({"model", "models", "fallbacks"})


class Permit:
    """One call's key, rights and share of the limits, from the end of its upload to its last byte.

    It belongs to the request's thread, except that the worker's watcher calls `review`.
    """

    def __init__(
        self, call: Call, presented: Sequence[str], keyring: Keyring, limits: Limits, *, several_workers: bool
    ) -> None:
        self._call = call
        self._presented = presented
        self._keyring = keyring
        self._limits = limits
        self._several_workers = several_workers
        self._release: Release | None = None
        self._settle: Settle | None = None
        self._booked = 0
        # What is set aside of each budget for the attempt that is under way.
        self._held: dict[Account, Settle] = {}
        # Asked again, since the key may have changed while the body came in.
        self.caller = self._admitted_as = self._identify()
        # Says why a key that was edited may not go on with this call, if it may not.
        self.objection: Callable[[Caller], str | None] | None = None

    def review(self) -> None:
        """Ends the call if its key would no longer be allowed to make it."""
        try:
            caller = self.caller = self._identify()
        except GatewayError as refusal:
            message = f"The call was ended, as its key stopped working. {refusal.message}"
            cause = GatewayError(401, message, code=refusal.code, reason=_KEY_ENDED, should_retry=False)
            self._call.cancel(cause)
            return
        was_edited = caller != self._admitted_as
        if was_edited and self.objection and (why := self.objection(caller)):
            message = f"The key `{caller.name}` was changed during this call, and {why}."
            self._call.cancel(GatewayError(403, message, code="key_changed", should_retry=False))

    def admit(self, most_tokens: MostTokens) -> None:
        """Raises a 429 or 503. The rate comes last, as it alone cannot be given back by `close`."""
        self._reserve(most_tokens)
        self._release = self._limits.admit(self.caller)

    def admit_without_model(self) -> None:
        """For a call of a tool, which spends nothing."""
        self._check_countable()
        self._release = self._limits.admit(self.caller)

    def await_turn(self, most_tokens: MostTokens) -> Iterator[None]:
        """Admits one turn of a tool loop."""
        self.settle()
        yield from self.await_room(lambda: self._reserve(most_tokens))

    def await_room(self, reserve: Callable[[], None], seconds: float = math.inf) -> Iterator[None]:
        """Waits for what other calls have set aside. A turn never gives up: a retry would rerun its tools."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                reserve()
            except AllReserved:
                if time.monotonic() >= deadline:
                    raise
                yield None
            else:
                return
            time.sleep(_POLL_SECONDS)
            self._call.raise_if_cancelled()

    def settle(self) -> None:
        """Gives the reservation back, and books what the call has spent so far."""
        if settle := self._settle:
            self._settle = None
            settle(self._newly_spent())

    def hold(self, budgets: Sequence[Quota], most: int) -> None:
        """Raises a 429 or 503, or sets aside of every budget what one attempt may cost, until `pay`."""
        try:
            for budget in budgets:
                self._limits.check_countable(budget.holder, self._several_workers)
                self._held[budget.account] = self._limits.reserve(budget, most)
        except GatewayError:
            self.pay("", 0)
            raise

    def pay(self, provider: str, cost: int) -> None:
        """Books an attempt's cost, also where there is no budget just now, since one may come back."""
        held, self._held = self._held, {}
        for settle in held.values():
            settle(cost)
        if cost:
            accounts = [money_account("key", self.caller.name, per) for per in PERIODS]
            for account in (*accounts, money_account("provider", provider, "month")):
                if account not in held:
                    self._limits.book(account, cost)

    def close(self) -> None:
        self.settle()
        self._limits.book(token_account(self.caller), self._newly_spent())
        if self._release:
            self._release()

    def _identify(self) -> Caller:
        # A call that was let in before the first key was set up may finish. It runs no tools.
        if self._call.key_name == ANONYMOUS.name:
            return ANONYMOUS
        return self._keyring.find(self._presented)

    def _check_countable(self) -> None:
        if self.caller.has_limits:
            self._limits.check_countable(f"The key `{self.caller.name}`", self._several_workers)

    def _reserve(self, most_tokens: MostTokens) -> None:
        self._check_countable()
        if quota := token_quota(self.caller):
            self._settle = self._limits.reserve(quota, most_tokens())

    def _newly_spent(self) -> int:
        usage = self._call.usage
        spent = max(usage.input + usage.output - self._booked, 0)
        self._booked += spent
        return spent


class _Tool(Struct):
    """Some hosted tools, such as Anthropic's advisor, run a model of the caller's choice."""

    model: object = None


_TOOLS = msgspec.json.Decoder(list[_Tool])


def names_other_models(fields: dict[str, Raw]) -> bool:
    """Whether these request fields could make an upstream run some other model than the one in `model`."""
    try:
        return bool(remove_other_models(dict(fields)))
    except GatewayError:
        return True


def remove_other_models(fields: dict[str, Raw]) -> list[str]:
    """For a key with rules on models, which cannot judge an upstream's own ids. Says what was removed.

    Fallbacks are removed and not refused, since a client may send them unasked.
    """
    if "tools" in fields:
        with suppress(msgspec.ValidationError):
            if any(tool.model for tool in _TOOLS.decode(fields["tools"])):
                message = (
                    "This key is kept to some models, so it may not use a tool that has its own `model`."
                )
                raise GatewayError(403, message, code="model_not_allowed", param="tools")
    # Servers written in Go, such as Ollama, read `Model` as `model`.
    found = [name for name in fields if name != "model" and name.casefold() in _NAMING_MODELS]
    for name in found:
        del fields[name]
    return sorted({name.casefold() for name in found})
