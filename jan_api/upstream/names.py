"""The rules that turn a model's name into targets, over one snapshot of what is known. No I/O."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Protocol

from msgspec.structs import asdict, replace

from jan_api.config.rules import GROUP_PREFIX, is_glob
from jan_api.config.schema import Config, Model
from jan_api.upstream.discovery import TokenLimits
from jan_api.upstream.provider import Upstream
from jan_api.upstream.targets import ListedModel, Route, Target

# These kinds serve what they have under its bare id, and the first wins.
LOCAL_KINDS = ("mlx", "llama.cpp")
_MAX_REMEMBERED = 4096


class EngineModel(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def context_window(self) -> int | None: ...
    @property
    def embedding(self) -> bool: ...


class Names:
    def __init__(
        self,
        config: Config,
        upstreams: dict[str, Upstream],
        found: dict[str, dict[str, TokenLimits]],
        engine_models: Mapping[str, EngineModel],
    ) -> None:
        self.engine_models = engine_models
        self._config = config
        self._upstreams = upstreams
        self._found = found
        self._globs = list(filter(is_glob, config.aliases))
        self._routes: dict[str, Route] = {}
        # Bare id to the name of its provider, or to None for a managed engine.
        self._owners: dict[str, str | None] = {}
        for name, provider in config.providers.items():
            self._claim(provider.models, name)
        for kind in LOCAL_KINDS:
            self._claim([name for name, model in engine_models.items() if model.kind == kind], None)
            for name, upstream in upstreams.items():
                if upstream.kind == kind and not upstream.provider.models:
                    self._claim(list(found[name]), name)

    def resolve(self, name: str) -> Route | None:
        if (route := self._routes.get(name)) is None and (route := self._resolve(name, ())):
            if len(self._routes) >= _MAX_REMEMBERED:
                self._routes.clear()
            self._routes[name] = route
        return route

    @cached_property
    def listing(self) -> list[tuple[ListedModel, Route]]:
        names = list(self._owners)
        for name, upstream in self._upstreams.items():
            if not upstream.provider.models:
                names += [f"{name}/{model}" for model in self._found[name] if self._owners.get(model) != name]
        names += [f"{GROUP_PREFIX}{name}" for name in self._config.groups]
        names += [alias for alias in self._config.aliases if alias not in self._globs]
        routes = {name: self._resolve(name, ()) for name in names}
        listed = [(ListedModel.of(name, route), route) for name, route in routes.items() if route]
        order = ("llama.cpp", "mlx", "remote", "group")
        return sorted(
            listed, key=lambda entry: (entry[0].id in self._config.aliases, order.index(entry[0].owned_by))
        )

    def _claim(self, models: list[str], owner: str | None) -> None:
        for model in models:
            self._owners.setdefault(model, owner)

    def _resolve(self, name: str, path: tuple[str, ...]) -> Route | None:
        """`path` holds the aliases and groups already passed, since a glob can match its own target."""
        if name in self._config.aliases and name not in path:
            return self._follow(name, path)
        if name.startswith(GROUP_PREFIX) and name.removeprefix(GROUP_PREFIX) in self._config.groups:
            return None if name in path else self._resolve_group(name, path)
        if target := self._find_target(name):
            return Route((target,))
        # A provider whose list is not in yet must not lose its requests to a glob.
        if name.startswith(GROUP_PREFIX) or name in self._upstreams:
            return None
        pattern = next((it for it in self._globs if it not in path and fnmatchcase(name, it)), None)
        return self._follow(pattern, path) if pattern else None

    def _follow(self, alias: str, path: tuple[str, ...]) -> Route | None:
        route = self._resolve(self._config.aliases[alias], (*path, alias))
        return route and replace(route, grant=alias)

    def _resolve_group(self, name: str, path: tuple[str, ...]) -> Route:
        group = self._config.groups[name.removeprefix(GROUP_PREFIX)]
        # A member that is absent must not fall to a catch-all alias.
        routes = {member: self._resolve(member, (*path, name, *self._globs)) for member in group.members}
        members = tuple(route for route in routes.values() if route)
        targets = {target.name: target for route in members for target in route.targets}
        absent = (it for member, route in routes.items() for it in (route.absent if route else [member]))
        return Route(
            tuple(targets.values()), name, name, group.strategy, tuple(dict.fromkeys(absent)), members
        )

    def _find_target(self, name: str) -> Target | None:
        if name in self._owners:
            owner = self._owners[name]
            return self._engine_target(name) if owner is None else self._provider_target(owner, name)
        provider, slash, model = name.partition("/")
        if provider not in self._upstreams:
            return None
        if not slash:
            model = next(iter(self._config.providers[provider].models or self._found[provider]), "")
        return self._provider_target(provider, model) if model else None

    def _settings(self, *ids: str) -> Model:
        """Where a model has a table under each of its ids, they add up, and the first id's wins."""
        merged = Model()
        for table in filter(None, map(self._config.models.get, reversed(ids))):
            given = {name: value for name, value in asdict(table).items() if value is not None}
            merged = replace(merged, **given | {"defaults": merged.defaults | table.defaults})
        return merged

    def _engine_target(self, name: str) -> Target:
        model, settings = self.engine_models[name], self._settings(name)
        return Target(
            name=name,
            model=name,
            upstream=None,
            owned_by=model.kind,
            ids=(name,),
            label=name,
            settings=settings,
            context_window=settings.context_window or model.context_window,
            max_output_tokens=settings.max_output_tokens,
            is_embedding=model.embedding,
        )

    def _provider_target(self, provider: str, model: str) -> Target:
        upstream, name = self._upstreams[provider], f"{provider}/{model}"
        is_owner = self._owners.get(model, "") == provider
        # A table under the bare id applies unless that id belongs to some other model.
        settings = self._settings(name, *([model] if is_owner or model not in self._owners else []))
        limits = self._found[provider].get(model)
        is_known = limits or model in upstream.provider.models or name in self._config.models
        limits = limits or TokenLimits()
        return Target(
            name=name,
            model=model,
            upstream=upstream,
            owned_by=upstream.kind if upstream.kind in LOCAL_KINDS else "remote",
            # An engine's model may have the very id that `provider/model` spells.
            ids=(*([name] if name not in self._owners else []), *([model] if is_owner else [])),
            # A provider's list does not say, but embedding and rerank models are named for what they do.
            is_embedding=any(word in model.lower() for word in ("embed", "rerank", "minilm")),
            label=name if is_known else f"{provider}/*",
            settings=settings,
            context_window=settings.context_window or limits.context_window,
            max_output_tokens=settings.max_output_tokens or limits.max_output_tokens,
        )
