"""Which models there are, kept up to date from the config, the upstreams' lists and the managed engines."""

import difflib
import heapq
from collections.abc import Callable, Mapping

from jan_api.config.rules import GROUP_PREFIX, linked_names
from jan_api.config.schema import Config
from jan_api.conversation import Json
from jan_api.errors import GatewayError
from jan_api.upstream.discovery import Discovery
from jan_api.upstream.health import Health
from jan_api.upstream.names import LOCAL_KINDS, EngineModel, Names
from jan_api.upstream.provider import Upstream
from jan_api.upstream.targets import ListedModel, Route

MayUse = Callable[[str], bool]
_STALE_SECONDS = 60.0
_STALE_LOCAL_SECONDS = 5.0
_MISS_SECONDS = 0.05


class Catalog:
    def __init__(
        self,
        config: Config,
        engine_models: Callable[[], Mapping[str, EngineModel]],
        previous: "Catalog | None" = None,
    ) -> None:
        self.health = Health()
        self.upstreams = {name: Upstream(name, provider) for name, provider in config.providers.items()}
        self._config = config
        self._engine_models = engine_models
        self._version = 0
        self._snapshot: tuple[int, Names] | None = None
        self._lists = {name: Discovery(upstream, self._forget) for name, upstream in self.upstreams.items()}
        if previous:
            self._inherit_lists(previous)
        unlisted = {name: self._lists[name] for name, it in config.providers.items() if not it.models}
        local = [name for name, it in self.upstreams.items() if it.kind in LOCAL_KINDS]
        self._local = [unlisted[name] for name in local if name in unlisted]
        linked = linked_names(config)
        # An alias or group that names one of these providers needs its list, to know its first model.
        self._linked = [found for name, found in unlisted.items() if name in linked]
        self._watched = dict.fromkeys(unlisted.values(), _STALE_SECONDS)
        # A local server's list also has its context window, so it is read even when `models` is given.
        self._watched |= {self._lists[name]: _STALE_LOCAL_SECONDS for name in local}
        for found in unlisted.values():
            found.refresh(0)

    def resolve(self, name: str, may_use: MayUse | None = None) -> Route:
        for found in self._local:
            # Until a local list is in, one of its ids could be mistaken for `provider/model` or a glob.
            if not found.has_tried and not found.models:
                found.wait()
            found.refresh(_STALE_LOCAL_SECONDS)
        route = self._names().resolve(name)
        if route is None or route.absent:
            self._update(self._lists_that_may_have(name, route))
            route = self._names().resolve(name)
        if route is None:
            raise self._unknown(name, may_use)
        if may_use and not route.is_open_to(may_use):
            message = f"This key may not use the model `{name}`; GET /models lists those that it may."
            raise GatewayError(
                403, message, code="model_not_allowed", param="model", reason="model not allowed for this key"
            )
        return route

    def listing(self, may_use: MayUse | None = None, *, fresh: bool = False) -> list[ListedModel]:
        """With `fresh`, waits briefly for the lists that are out of date."""
        self._update(self._watched, wait=fresh)
        listed = self._names().listing
        return [model for model, route in listed if not may_use or route.is_open_to(may_use)]

    def first_local_model(self) -> str | None:
        self._update(dict.fromkeys(self._local, _STALE_LOCAL_SECONDS))
        local = (model for model, _ in self._names().listing if model.owned_by in LOCAL_KINDS)
        return next((model.id for model in local if not model.is_embedding), None)

    def has_usable_model(self) -> bool:
        self._update(
            {
                found: _STALE_LOCAL_SECONDS / 5 if found.failure else age
                for found, age in self._watched.items()
            },
            wait=False,
        )
        return bool(self._engine_models()) or any(map(self._is_usable, self.upstreams.values()))

    def status(self) -> list[Json]:
        rows = []
        for name, upstream in self.upstreams.items():
            found = self._lists[name]
            state, problem = self.health.describe(name)
            if state == "unknown" and found.has_tried:
                state, problem = ("down", found.failure.reason) if found.failure else ("up", None)
            row = {"name": name, "kind": upstream.kind, "state": state, "problem": problem}
            rows.append(
                row
                | {
                    "models": len(upstream.provider.models or found.models),
                    "in_flight": self.health.busy(name),
                }
            )
        return rows

    def _is_usable(self, upstream: Upstream) -> bool:
        found = self._lists[upstream.name]
        if upstream.provider.models:
            return True
        # A server without a list of models can still be reached as `provider/model`.
        return found.failure.answered == 404 if found.failure else bool(found.models)

    def _inherit_lists(self, previous: "Catalog") -> None:
        for name, old in previous.upstreams.items():
            if name in self.upstreams and old.provider.base_url == self.upstreams[name].provider.base_url:
                self._lists[name].models = previous._lists[name].models

    def _lists_that_may_have(self, name: str, route: Route | None) -> dict[Discovery, float]:
        """Each with the age at which to read it again. A group that can answer asks for little."""
        empty = [found for found in (*self._local, *self._linked) if not found.models]
        if route and route.targets:
            return dict.fromkeys(empty, _STALE_LOCAL_SECONDS)
        named = [self._lists[name]] if name in self._lists else []
        return dict.fromkeys((*self._local, *empty, *named), _MISS_SECONDS)

    def _update(self, ages: dict[Discovery, float], *, wait: bool = True) -> None:
        for found, age in ages.items():
            found.refresh(min(age, _STALE_LOCAL_SECONDS) if found.failure else age)
        for found in ages if wait else ():
            found.wait()

    def _forget(self) -> None:
        self._version += 1

    def _names(self) -> Names:
        snapshot, version, engine_models = self._snapshot, self._version, self._engine_models()
        if snapshot is None or snapshot[0] != version or snapshot[1].engine_models is not engine_models:
            found = {name: discovery.models for name, discovery in self._lists.items()}
            snapshot = self._snapshot = (version, Names(self._config, self.upstreams, found, engine_models))
        return snapshot[1]

    def _unknown(self, name: str, may_use: MayUse | None) -> GatewayError:
        if not self._names().listing:
            self._update(self._watched)
        ids = [model.id for model in self.listing(may_use)]
        if name.startswith(GROUP_PREFIX):
            groups = ", ".join(it for it in ids if it.startswith(GROUP_PREFIX)) or "none"
            return GatewayError(
                400, f"There is no group `{name}`. Groups: {groups}.", param="model", reason="unknown group"
            )
        failures = {it: f"{it}: {found.failure.reason}" for it, found in self._lists.items() if found.failure}
        if not self._names().listing:
            return no_models(list(failures.values()))
        # A key that is limited to some models is not told what stands behind a name.
        meant = name if may_use else self._config.aliases.get(name, name)
        problem = f"There is no model `{meant}`" + (
            f", which `{name}` is an alias of" if meant != name else ""
        )
        if meant in failures and not may_use:
            problem += f" ({failures[meant]})"
        nearest = ", ".join(_nearest(meant, ids))
        message = f"{problem}. Nearest: {nearest or 'none'}. GET /models lists them all."
        return GatewayError(404, message, code="model_not_found", param="model", reason="unknown model")


def _nearest(name: str, ids: list[str]) -> list[str]:
    """difflib is slow, so it ranks only the ids that share the most pairs of letters with the name."""
    name = name[:100].lower()
    pairs = {name[at : at + 2] for at in range(len(name) - 1)}
    likely = heapq.nlargest(20, ids, key=lambda it: sum(map(it.lower().__contains__, pairs)))
    return heapq.nlargest(3, likely, key=lambda it: difflib.SequenceMatcher(None, name, it.lower()).ratio())


def no_models(details: list[str]) -> GatewayError:
    fix = "Add one with `jan-api serve --model FILE.gguf` or a [providers] table, or run `jan-api check`."
    return GatewayError(
        503, " ".join(["No models are available.", *(f"{it}." for it in details), fix]), details=details
    )
