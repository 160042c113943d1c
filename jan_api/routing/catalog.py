"""Which models there are, kept up to date from the config, the upstreams' lists and the managed engines."""

import difflib
import heapq
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

from msgspec.structs import replace

from jan_api.config.rules import GROUP_PREFIX
from jan_api.config.schema import Config
from jan_api.conversation import Json
from jan_api.engines.local import LocalModel
from jan_api.errors import FieldError, GatewayError
from jan_api.http_client import HttpFailure
from jan_api.quirks import Lesson
from jan_api.routing.facts import Candidates, ListedModel, ModelFacts, Target
from jan_api.routing.health import Health
from jan_api.routing.kept_ids import FILE_NAME, KeptId, KeptIds
from jan_api.routing.names import BARE_KINDS, Names
from jan_api.routing.scheduler import Capacity
from jan_api.routing.servers import Server, ids_to_keep
from jan_api.upstream.discovery import Discovery
from jan_api.upstream.provider import Upstream

# After a name is not found, lists that are older than this are read again.
_MISS_SECONDS = 0.05
# A name that went to a hosted model this recently is sent there again without a look at the private lists.
_IN_USE_SECONDS = 5.0
_MAX_NAMES = 4096
_MAX_LESSONS = 64
_UNLIMITED = Capacity()


class Rights(Protocol):
    """What a key may use."""

    @property
    def local_only(self) -> bool: ...
    @property
    def model_filter(self) -> Callable[[str], bool] | None: ...


class Catalog:
    """The models under one config. A reload makes a new one, which inherits from the `previous` one."""

    def __init__(
        self,
        config: Config,
        engine_models: Callable[[], Mapping[str, LocalModel]],
        previous: "Catalog | None" = None,
        kept_ids: KeptIds | None = None,
        rescan: Callable[[], None] = lambda: None,
    ) -> None:
        self.health: Health = previous.health if previous else Health()
        self.kept_ids: KeptIds = previous.kept_ids if previous else kept_ids or KeptIds()
        self.upstreams = {name: Upstream(name, provider) for name, provider in config.providers.items()}
        # Has the managed engines look at their folders.
        self._rescan: Callable[[], None] = previous._rescan if previous else rescan
        self._config = config
        self._engine_models = engine_models
        self._version = 0
        self._snapshot: tuple[int, Names] | None = None
        self._in_use: dict[str, float] = {}
        self._lessons: dict[str, tuple[Lesson, ...]] = {}
        self._lists: dict[str, Discovery] = {
            name: Discovery(upstream, self._note_change) for name, upstream in self.upstreams.items()
        }
        if previous:
            self._inherit(previous)
        for found in self._lists.values():
            found.refresh(0)

    def resolve(self, name: str, rights: Rights | None = None) -> Candidates:
        if rights and rights.local_only:
            self._confirm_local()
        candidates = self.names().resolve(name)
        if candidates is None or candidates.absent or candidates.is_hosted:
            candidates = self._look_again(name, candidates, rights)
        if candidates is None:
            raise self._unknown(name, rights)
        if permitted := permitted_part(candidates, rights):
            return permitted
        problem = f"This key may not use the model `{name}`"
        if rights and rights.local_only and candidates.is_hosted:
            problem = f"This key is for local models only, and `{name}` is not known to be one"
        message = f"{problem}; GET /models lists those that it may use."
        raise GatewayError(
            403, message, code="model_not_allowed", param="model", reason="model not allowed for this key"
        )

    def listing(self, rights: Rights | None = None, *, fresh: bool = False) -> list[ListedModel]:
        """With `fresh`, waits briefly for the lists that are being read."""
        if fresh:
            self.wait_for_lists()
        if rights is None or not (rights.local_only or rights.model_filter):
            return [model for model, _ in self.names().listing]
        resolved = (
            (model.id, permitted_part(candidates, rights)) for model, candidates in self.names().listing
        )
        return [ListedModel.of(name, candidates) for name, candidates in resolved if candidates]

    def facts_of(self, target: Target) -> ModelFacts:
        """With what its answers and refusals have taught since the config was loaded."""
        lessons = self._lessons.get(target.name)
        return replace(target.facts, lessons=target.facts.lessons + lessons) if lessons else target.facts

    def capacity_of(self, target: Target) -> Capacity:
        """By the newest list, since its server may have come back with other slots while a call waited."""
        found, facts = self.names().resolve(target.name), target.facts
        for newest in found.targets if found else ():
            if newest.name == target.name:
                facts = newest.facts
        if not (facts.slots or facts.shared_context):
            return _UNLIMITED
        address = target.upstream.address if target.upstream else "localhost"
        # On another host, the same address is another server.
        host = socket.gethostname() if address.startswith(("localhost", "127.", "[::1]")) else ""
        return Capacity(facts.slots, facts.shared_context, f"{host} {address} {facts.id}")

    def is_unreachable(self, target: Target) -> bool:
        """Whether the newest evidence is a probe that got no answer at all."""
        name = target.upstream.name if target.upstream else ""
        is_silent = name in self._lists and isinstance(self._lists[name].failure, HttpFailure)
        return is_silent and self._judge(name)[0] == "down"

    def learn(self, target: Target, lessons: Iterable[Lesson]) -> None:
        # Clients choose the names and the conditions, so both have to be bounded.
        if len(self._lessons) >= _MAX_NAMES:
            self._lessons.clear()
        known = dict.fromkeys((*self._lessons.get(target.name, ()), *(it for it in lessons if it.lasts)))
        self._lessons[target.name] = tuple(known)[-_MAX_LESSONS:]

    def wait_for_lists(self) -> None:
        for found in self._lists.values():
            found.wait()

    def first_local_model(self) -> str | None:
        _await_first(self._private_lists())
        local = (model for model in self.listing() if model.owned_by in BARE_KINDS and not model.is_hosted)
        return next((model.id for model in local if not model.is_embedding), None)

    def only_llama_model(self, rights: Rights) -> str:
        """For a client that names no model: the one local llama-server model that its key may use."""
        _await_first(self._private_lists())
        names, found = self.names(), dict[str, str]()
        for model, whole in names.listing:
            candidates = permitted_part(whole, rights)
            if candidates and not (candidates.grant or model.is_hosted or model.is_embedding):
                first = candidates.targets[0]
                kind = names.servers[first.upstream.name].kind if first.upstream else first.owned_by
                if kind == "llama.cpp":
                    found.setdefault(first.facts.id, model.id)
        # Nobody has asked for those that were merely found in another program's folder.
        lying_about = {name for name, model in names.engine_models.items() if model.is_discovered}
        choices = [name for name in found.values() if name not in lying_about] or list(found.values())
        if len(choices) != 1:
            models = ", ".join(choices[:10]) or "none; GET /models lists the others"
            raise FieldError("model", f"is required unless llama.cpp has just one model. It has: {models}")
        return choices[0]

    def poll(self) -> None:
        """Starts the probes that are due. Called several times a second."""
        if self.kept_ids.refresh():
            self._version += 1
        for name, found in self._lists.items():
            outcome = self.health.latest(name)
            has_failed_since = bool(outcome and outcome.is_outage and outcome.at > found.checked_at)
            self.upstreams[name].client.close_idle()
            found.poll(is_suspect=has_failed_since or self._judge(name)[0] == "down")
        self.names()

    def has_usable_provider(self) -> bool:
        return any(map(self._is_usable, self.upstreams))

    def status(self) -> list[Json]:
        rows = []
        for name, server in self.names().servers.items():
            state, problem, checked_at = self._judge(name)
            rows.append(
                {
                    "name": name,
                    "kind": server.kind,
                    "hosted": not server.is_local,
                    "state": state,
                    "problem": problem,
                    "checked_at": checked_at,
                    "models": len(server.named_models or server.info.models),
                }
            )
        return rows

    def problems(self) -> Iterator[str]:
        """Notices for the operator. A name that is missing only because its server is down has none."""
        yield from self.kept_ids.problems()
        if not all(found.checked_at for found in self._lists.values()):
            return
        names = self.names()
        for label, members in self._links():
            for member in members:
                if not self._is_served(member, in_group=label.startswith("The group")):
                    kept, server = names.kept(member), member.partition("/")[0]
                    waits = [kept.server] if kept else [server, *names.waits_for(member)]
                    if not any(it in self._lists and self._judge(it)[0] == "down" for it in waits):
                        yield f"{label} names `{member}`, which is no model; run `jan-api check`."

    def names(self) -> Names:
        snapshot, version, engine_models = self._snapshot, self._version, self._engine_models()
        if snapshot is None or snapshot[0] != version or snapshot[1].engine_models is not engine_models:
            kept = self.kept_ids
            servers = {
                name: Server(it, self._lists[name].info, kept.entries) for name, it in self.upstreams.items()
            }
            kept.add(ids_to_keep(servers.values(), engine_models))
            names = Names(self._config, servers, engine_models, kept.entries, has_gaps=bool(kept.unreadable))
            snapshot = self._snapshot = (version, names)
        return snapshot[1]

    def _note_change(self) -> None:
        """Takes the snapshot at once, since that is what keeps the ids in a list that may change again."""
        self._version += 1
        self.names()

    def _inherit(self, previous: "Catalog") -> None:
        for name, old in previous.upstreams.items():
            old.client.close_idle(0)
            new = self.upstreams.get(name)
            if new and old.provider.base_url == new.provider.base_url:
                self._lists[name].inherit(previous._lists[name])
            if not new or old.provider != new.provider:
                self.health.forget(name)

    def _links(self) -> Iterator[tuple[str, list[str]]]:
        yield from ((f"The group `{name}`", group.members) for name, group in self._config.groups.items())
        yield from ((f"The alias `{name}`", [self._config.follow(name)]) for name in self._config.aliases)

    def _is_served(self, name: str, *, in_group: bool) -> bool:
        candidates = self.names().resolve(name)
        # In a group, a member is never matched against a glob.
        return candidates is not None and not (in_group and candidates.grant not in ("", name))

    def _private_lists(self) -> list[Discovery]:
        return [self._lists[name] for name, server in self.names().servers.items() if server.is_private]

    def _confirm_local(self) -> None:
        """Ollama can swap a model for one in its cloud at any moment."""
        private = self._private_lists()
        _await_first(private)
        _read_again([it for it in private if it.info.engine == "ollama"], _MISS_SECONDS)

    def _look_again(
        self, name: str, candidates: Candidates | None, rights: Rights | None
    ) -> Candidates | None:
        """A private server may have just begun to list this name, and then it must not go elsewhere."""
        if candidates is None or not candidates.targets or not permitted_part(candidates, rights):
            self._rescan()
            _await_first(self._lists.values())
            provider = self._config.follow(name).partition("/")[0]
            named = [self._lists[provider]] if provider in self._lists else []
            _read_again([*self._private_lists(), *named], _MISS_SECONDS)
            return self.names().resolve(name)
        now = time.monotonic()
        if now - self._in_use.get(name, float("-inf")) > _IN_USE_SECONDS:
            self._rescan()
            _await_first(self._lists.values() if candidates.absent else self._private_lists())
            own = candidates.targets[0].upstream if len(candidates.targets) == 1 else None
            _read_again([it for it in self._private_lists() if not own or it is not self._lists[own.name]], 0)
            candidates = self.names().resolve(name)
            if len(self._in_use) >= _MAX_NAMES:
                self._in_use.clear()
        self._in_use[name] = now
        return candidates

    def _judge(self, name: str) -> tuple[str, str | None, float]:
        """A provider's state, the reason for it, and the time of the evidence. The newest evidence wins."""
        found, outcome = self._lists[name], self.health.latest(name)
        failure = found.failure
        has_served = outcome is not None and outcome.problem is None
        if failure and not (has_served and outcome and outcome.at > found.checked_at):
            if failure.kind == "down":
                return "down", failure.reason, found.checked_at
            # A key can lack the right to list models, and still call those that the config names.
            if not has_served and failure.kind != "rate":
                may_call = self.upstreams[name].provider.models and not (outcome and outcome.is_key_refused)
                return "failing" if may_call else "down", failure.reason, found.checked_at
        if outcome and outcome.problem:
            if outcome.cools_until > time.monotonic():
                return "cooling", outcome.problem, max(outcome.at, found.checked_at)
            # A list that anyone may read says nothing of a key.
            if outcome.is_key_refused or outcome.at > found.checked_at:
                return "failing", outcome.problem, max(outcome.at, found.checked_at)
        checked_at = max(found.checked_at, outcome.at if outcome else 0)
        return "up" if checked_at else "unknown", None, checked_at

    def _is_usable(self, name: str) -> bool:
        found = self._lists[name]
        _await_first([found])
        # A server without a list of models can still be reached as `provider/model`.
        is_empty = found.info.has_list and not (found.info.models or self.upstreams[name].provider.models)
        return self._judge(name)[0] not in ("down", "unknown") and not is_empty

    def _unknown(self, name: str, rights: Rights | None) -> GatewayError:
        names, ids = self.names(), [model.id for model in self.listing(rights)]
        if name.startswith(GROUP_PREFIX):
            groups = ", ".join(it for it in ids if it.startswith(GROUP_PREFIX)) or "none"
            return GatewayError(
                400, f"There is no group `{name}`. Groups: {groups}.", param="model", reason="unknown group"
            )
        failures = {it: f"{it}: {found.failure.reason}" for it, found in self._lists.items() if found.failure}
        # A key that is limited to some models is not told what stands behind a name.
        is_limited = bool(rights and rights.model_filter)
        meant = name if is_limited else self._config.follow(name)
        if (kept := names.kept(meant)) and not is_limited:
            return _not_served(kept, failures.get(kept.server))
        if not names.listing:
            return no_models(list(failures.values()))
        problem = f"There is no model `{meant}`"
        if meant != name:
            problem += f", which `{name}` is an alias of"
        if meant in failures and not is_limited:
            problem += f" ({failures[meant]})"
        elif (silent := names.waits_for(meant)) and not is_limited:
            problem += (
                f". It is not sent to a hosted provider on a guess, because `{silent[0]}` has never "
                "listed its models and may have this one. Start that server, or put the id in the hosted "
                "provider's `models`"
            )
        nearest = ", ".join(_nearest(meant, ids))
        message = f"{problem}. Nearest: {nearest or 'none'}. GET /models lists them all."
        return GatewayError(404, message, code="model_not_found", param="model", reason="unknown model")


def permitted_part(candidates: Candidates, rights: Rights | None) -> Candidates | None:
    """The part of the candidates that this key may use."""
    if rights is None:
        return candidates
    permitted: Candidates | None = candidates
    if rights.local_only and candidates.is_hosted:
        permitted = candidates.only(lambda target: target.facts.is_local)
    may_use = rights.model_filter
    if permitted is None or may_use is None or (candidates.grant and may_use(candidates.grant)):
        return permitted
    allowed = permitted.only(lambda target: any(map(may_use, target.ids)))
    # Any server of a pool will do, but a group is used whole or not at all.
    is_whole = allowed and allowed.targets and (not candidates.group or allowed.targets == permitted.targets)
    return allowed if is_whole else None


def _await_first(lists: Iterable[Discovery]) -> None:
    for found in lists:
        if not found.checked_at:
            found.wait()


def _read_again(lists: list[Discovery], older_than: float) -> None:
    for found in lists:
        found.refresh(older_than)
    for found in lists:
        found.wait()


def _not_served(kept: KeptId, outage: str | None) -> GatewayError:
    home = f"`{kept.server}`" if kept.server else "a managed engine"
    message = (
        f"Nothing serves `{kept.id}` just now{f' ({outage})' if outage else ''}. It is an id of {home}, "
        "so it is never sent elsewhere. To release it, give it an alias, or delete its lines from "
        f"{FILE_NAME} in the gateway's data folder."
    )
    status = 503 if outage else 404
    return GatewayError(
        status, message, code="model_not_found", param="model", reason="local model not served"
    )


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
