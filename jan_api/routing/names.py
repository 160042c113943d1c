"""The rules that turn a model's name into targets, over one snapshot of what is known. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property

from msgspec.structs import asdict, replace

from jan_api.config.rules import GROUP_PREFIX, is_glob
from jan_api.config.schema import Alias, Config, Model
from jan_api.conversation import Json
from jan_api.dialects.chat import CHAT
from jan_api.dialects.dialect import LIMIT_FIELDS
from jan_api.engines.hub import read_hub_name
from jan_api.engines.local import LocalModel
from jan_api.routing.facts import Candidates, ListedModel, ModelFacts, Target
from jan_api.routing.kept_ids import KeptId
from jan_api.routing.servers import Server
from jan_api.upstream.listing import Listed
from jan_api.upstream.profiles import PROFILES
from jan_api.upstream.templates import read_template

# The models of these kinds are shown under their bare ids, and are tried in this order.
BARE_KINDS = ("mlx", "llama.cpp")
# Clients of Ollama add this to a name that has no tag.
_USUAL_TAG = ":latest"
_MAX_REMEMBERED = 4096
# Stands for a managed engine where a provider's name is expected.
_MANAGED = ""


class Names:
    """Every name that resolves, as of one moment. Any thread may read it; a change makes a new one.

    A prompt reaches a hosted model only by a name that was plainly meant for it. So an id in `kept` is never
    split, and never matches a glob that leads to one. With `has_gaps`, `kept` may be incomplete.
    """

    def __init__(
        self,
        config: Config,
        servers: dict[str, Server],
        engine_models: Mapping[str, LocalModel],
        kept: Iterable[KeptId],
        *,
        has_gaps: bool = False,
    ) -> None:
        self.engine_models = engine_models
        self.servers = servers
        self._config = config
        self._has_gaps = has_gaps
        self._globs = list(filter(is_glob, config.aliases))
        self._resolved: dict[str, Candidates] = {}
        self._index_kept(kept)
        # For each bare id: the local servers that have it, and the hosted provider that would like it.
        self._pools: dict[str, list[str]] = defaultdict(list)
        self._owners: dict[str, str] = {}
        # The bare ids that /models shows.
        self._shown: dict[str, None] = {}
        self._claim_ids()

    def resolve(self, name: str) -> Candidates | None:
        if (found := self._resolved.get(name)) is None and (found := self._resolve(name, ())):
            if len(self._resolved) >= _MAX_REMEMBERED:
                self._resolved.clear()
            self._resolved[name] = found
        return found

    def kept(self, name: str) -> KeptId | None:
        return self._kept.get(_fold(name))

    def waits_for(self, name: str) -> list[str]:
        """The servers that have never been listed, if they alone keep this name from a hosted model."""
        is_held = name.partition("/")[0] in self.servers or any(map(_is_catch_all, self._globs))
        return self._unlisted if is_held else []

    def displaced(self) -> Iterator[tuple[str, str, KeptId]]:
        """Each provider and entry of its `models` that a private id beats, and that id."""
        for server in self.servers.values():
            for model in server.named_models:
                if (kept := self.kept(model)) and not self._may_own(server, model):
                    yield server.name, model, kept

    @cached_property
    def listing(self) -> list[tuple[ListedModel, Candidates]]:
        names = list(self._shown)
        for server in self.servers.values():
            if not server.named_models:
                is_bare = server.upstream.kind in BARE_KINDS
                models = (
                    it for it in server.info.models if not (is_bare and self._homes(it) == [server.name])
                )
                names += [f"{server.name}/{model}" for model in models]
        names += [f"{GROUP_PREFIX}{name}" for name in self._config.groups]
        names += [alias for alias in self._config.aliases if alias not in self._globs]
        resolved = {name: self._resolve(name, ()) for name in names}
        listed = [(ListedModel.of(name, found), found) for name, found in resolved.items() if found]
        order = ("llama.cpp", "mlx", "remote", "group")
        return sorted(
            listed, key=lambda entry: (entry[0].id in self._config.aliases, order.index(entry[0].owned_by))
        )

    def _index_kept(self, entries: Iterable[KeptId]) -> None:
        providers = [server.upstream for server in self.servers.values()]
        released = {(it.name, it.address) for it in providers if it.provider.hosted}
        entries = [entry for entry in entries if (entry.server, entry.address) not in released]
        # Where an id has been seen in both ways, the local one counts.
        entries.sort(key=lambda entry: (entry.local, entry.server, entry.id))
        self._kept = {_fold(entry.id): entry for entry in entries}
        self._kept_with_prefix = {_fold(f"{entry.server}/{entry.id}") for entry in entries}
        listed = {(entry.server, entry.address) for entry in entries if entry.listed}
        self._unlisted = [
            name
            for name, server in self.servers.items()
            if server.is_private
            and not (server.info.has_list or (server.info.has_answered and server.named_models))
            and (name, server.upstream.address) not in listed
        ]

    def _claim_ids(self) -> None:
        servers = list(self.servers.values())
        for server in sorted(servers, key=lambda it: not it.is_private):
            self._claim(server, server.named_models, shown=True)
        for kind in BARE_KINDS:
            for name, model in self.engine_models.items():
                if model.kind == kind and not model.is_discovered:
                    self._pools[name].append(_MANAGED)
                    self._shown[name] = None
            for server in servers:
                if server.upstream.kind == kind and not server.named_models:
                    self._claim(server, server.info.models, shown=True)
        for server in servers:
            if server.is_local and not server.named_models:
                self._claim(server, filter(server.runs_locally, server.listed_ids()), shown=False)
        # A file in another program's folder is not loaded a second time beside the server that runs it.
        for name in self.engine_models:
            if name not in self._pools:
                self._pools[name].append(_MANAGED)
                self._shown[name] = None

    def _claim(self, server: Server, models: Iterable[str], *, shown: bool) -> None:
        for model in models:
            if not server.runs_locally(model):
                if self._may_own(server, model):
                    self._owners.setdefault(model, server.name)
            elif server.name not in self._pools[model]:
                self._pools[model].append(server.name)
            if shown or (len(self._pools.get(model, ())) > 1 and model in server.info.models):
                self._shown[model] = None

    def _may_own(self, server: Server, model: str) -> bool:
        kept = self.kept(model)
        if server.runs_locally(model):
            return True
        if kept is None:
            return server.is_private or not self._has_gaps
        return server.is_private and not kept.local

    def _homes(self, model: str) -> list[str]:
        """The servers that a bare id leads to."""
        if model in self._owners and model not in self._pools:
            return [self._owners[model]]
        return self._pools.get(model, [])

    def _resolve(self, name: str, path: tuple[str, ...]) -> Candidates | None:
        """`path` holds the aliases and groups already passed, since a glob can match its own target."""
        bare = name.removesuffix(_USUAL_TAG)
        if bare != name and self._is_known(bare) and not self._is_known(name):
            name = bare
        if name in self._config.aliases and name not in path:
            return self._follow(name, path)
        if name.startswith(GROUP_PREFIX) and name.removeprefix(GROUP_PREFIX) in self._config.groups:
            return None if name in path else self._resolve_group(name, path)
        if name in self._pools:
            return self._resolve_pool(name)
        if name in self._owners:
            return Candidates((self._provider_target(self.servers[self._owners[name]], name),))
        if pulled := self._find_pulled(name):
            return self._match_glob(name, path, stays_local=True) or self._resolve_pool(pulled)
        if kept := self.kept(name):
            return self._match_glob(name, path, stays_local=True) or self._find_unclaimed(name, kept)
        # A provider whose list is not in yet must not lose its requests to a glob.
        if name.partition("/")[0] in self.servers:
            return self._split(name)
        if name.startswith(GROUP_PREFIX):
            return None
        return self._match_glob(name, path, stays_local=_fold(name) in self._kept_with_prefix)

    def _find_pulled(self, name: str) -> str | None:
        """The one managed model that `pull` or `rm` would take this name for, unless it is another's."""
        asked, kept = read_hub_name(name), self.kept(name)
        if (
            not asked
            or name.partition("/")[0] in self.servers
            or (kept and kept.id not in self.engine_models)
        ):
            return None
        found = [model for model in self.engine_models if asked.matches(model, "")]
        return found[0] if len(found) == 1 else None

    def _is_known(self, name: str) -> bool:
        """Whether it stands for something as it is, with no glob, even if nothing serves that just now."""
        provider, slash, model = name.partition("/")
        if provider in self.servers and (not slash or self.servers[provider].has(model)):
            return True
        is_group = name.startswith(GROUP_PREFIX) and name.removeprefix(GROUP_PREFIX) in self._config.groups
        is_kept = _fold(name) in self._kept or _fold(name) in self._kept_with_prefix
        return (
            is_group or is_kept or any(name in it for it in (self._config.aliases, self._pools, self._owners))
        )

    def _follow(self, alias: str, path: tuple[str, ...]) -> Candidates | None:
        name, entry = self._config.follow(alias), self._config.aliases[alias]
        provider, _, model = name.partition("/")
        found: Candidates | None
        if name == alias and provider in self.servers:
            found = Candidates((self._provider_target(self.servers[provider], model),))
        else:
            found = self._resolve(name, (*path, alias))
        if found and isinstance(entry, Alias):
            found = replace(found, targets=tuple(_with_defaults(it, entry.defaults) for it in found.targets))
        return found and replace(found, grant=alias)

    def _match_glob(self, name: str, path: tuple[str, ...], *, stays_local: bool) -> Candidates | None:
        for pattern in self._globs:
            if pattern in path or not any(
                fnmatchcase(it, pattern) for it in (name, name.removesuffix(_USUAL_TAG))
            ):
                continue
            found = self._follow(pattern, path)
            # A server that was never listed may have this id, unless the client's name fits a narrow glob.
            is_guess = bool(path) or _is_catch_all(pattern)
            may_be_local = stays_local or self._has_gaps or (is_guess and self._unlisted)
            if not (found and found.is_hosted and may_be_local):
                return found
        return None

    def _resolve_group(self, name: str, path: tuple[str, ...]) -> Candidates:
        group = self._config.groups[name.removeprefix(GROUP_PREFIX)]
        # A member that is absent must not fall to a catch-all alias.
        resolved = {member: self._resolve(member, (*path, name, *self._globs)) for member in group.members}
        members = tuple(found for found in resolved.values() if found)
        targets: dict[str, Target] = {}
        for found in members:
            # A model that is reached twice goes by the defaults of its first mention.
            targets |= {target.name: target for target in found.targets if target.name not in targets}
        absent = (it for member, found in resolved.items() for it in (found.absent if found else [member]))
        missing = tuple(dict.fromkeys(absent))
        return Candidates(
            tuple(targets.values()), name, name, group.strategy, missing, members, group.spill_after
        )

    def _resolve_pool(self, model: str) -> Candidates:
        targets = tuple(
            self._engine_target(model)
            if name == _MANAGED
            else self._provider_target(self.servers[name], model)
            for name in self._pools[model]
        )
        if len(targets) == 1:
            return Candidates(targets)
        return Candidates(targets, strategy="least_busy", members=tuple(Candidates((it,)) for it in targets))

    def _find_unclaimed(self, model: str, kept: KeptId) -> Candidates | None:
        """A private server that lists the id, though its provider does not serve bare ids."""
        for server in self.servers.values():
            if server.is_private and server.info.find(model):
                may_be_anothers = kept.local or self._unlisted or self._has_gaps
                if server.runs_locally(model) or not may_be_anothers:
                    return Candidates((self._provider_target(server, model),))
        return None

    def _split(self, name: str) -> Candidates | None:
        provider, slash, model = name.partition("/")
        server = self.servers[provider]
        if not slash:
            model = next(iter(server.named_models or server.info.models), "")
        if not model:
            return None
        if not server.has(model):
            if server.info.ignores_ids and not server.has(model.partition("@")[0]):
                return None
            others = [] if provider in self._unlisted else self._unlisted
            may_be_anothers = self._has_gaps or others
            if may_be_anothers and not server.runs_locally(model):
                return None
        return Candidates((self._provider_target(server, model),))

    def _settings(self, *ids: str) -> Model:
        """Where a model has a table under each of its ids, they add up, and the first id's wins."""
        merged = Model()
        for table in filter(None, map(self._config.models.get, reversed(ids))):
            given = {name: value for name, value in asdict(table).items() if value is not None}
            merged = replace(merged, **given | {"defaults": _overlay(merged.defaults, table.defaults)})
        return merged

    def _engine_target(self, name: str) -> Target:
        model, settings = self.engine_models[name], self._settings(name)
        profile = replace(PROFILES[model.kind], vision=model.vision)
        for reported in read_template(model.chat_template):
            profile = reported.apply(profile)
        facts = ModelFacts(
            id=name,
            is_local=True,
            dialects=(CHAT,),
            context_window=settings.context_window or model.context_window,
            max_output_tokens=settings.max_output_tokens,
            is_embedding=model.embedding,
            slots=model.slots,
            shared_context=model.shared_context,
            profile=profile,
            settings=settings,
        )
        return Target(name=name, upstream=None, facts=facts, owned_by=model.kind, ids=(name,), label=name)

    def _provider_target(self, server: Server, model: str) -> Target:
        name, homes = f"{server.name}/{model}", self._homes(model)
        is_home = server.name in homes
        # A table under the bare id applies unless that id belongs to some other model.
        settings = self._settings(name, *([model] if is_home or not homes else []))
        # Another model may have the very id that `provider/model` spells.
        ids = [] if name in self._pools or name in self._owners else [name]
        listed = server.info.find(model)
        if listed is None and server.info.ignores_ids and len(server.info.models) == 1:
            # Whatever the config calls it, this is the model that answers.
            ((true_id, listed),) = server.info.models.items()
            name = f"{server.name}/{true_id}"
        is_known = listed or model in server.named_models or name in self._config.models
        return Target(
            name=name,
            upstream=server.upstream,
            facts=server.facts_of(model, listed or Listed(), settings),
            owned_by=server.upstream.kind if server.upstream.kind in BARE_KINDS else "remote",
            ids=(*ids, model) if is_home else tuple(ids),
            label=name if is_known else f"{server.name}/*",
        )


def _with_defaults(target: Target, defaults: Json) -> Target:
    settings = target.facts.settings
    settings = replace(settings, defaults=_overlay(settings.defaults, defaults))
    return replace(target, facts=replace(target.facts, settings=settings))


def _overlay(defaults: Json, over: Json) -> Json:
    """The output limit has three names, and any of them replaces the others."""
    replaced = LIMIT_FIELDS if over.keys() & LIMIT_FIELDS else ()
    return {name: value for name, value in defaults.items() if name not in replaced} | over


def _fold(name: str) -> str:
    """An id that is typed in another case was still meant for the local model."""
    return name.strip().casefold()


def _is_catch_all(pattern: str) -> bool:
    return not any(character.isalnum() for character in pattern)
