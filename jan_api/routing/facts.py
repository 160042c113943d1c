"""What is known of each model, and what a model's name resolves to."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from jan_api.config.schema import Model, TokenPrices
from jan_api.conversation import Prompt
from jan_api.dialects.dialect import Dialect
from jan_api.dialects.rewrite import Rewrite
from jan_api.quirks import Lesson, Quirks
from jan_api.upstream.provider import Upstream
from jan_api.upstream.windows import LoadedWindows, choose_window


class ModelFacts(Struct, frozen=True, kw_only=True):
    """All that `plan` may know about one model.

    The config wins over what a refusal taught, which wins over what the server reports, which wins over
    the profile of its kind.
    """

    # The id to send.
    id: str
    is_local: bool = False
    # Those that it speaks, the best first; those that it may; and those to try when no other will do.
    dialects: tuple[Dialect, ...]
    possible_dialects: tuple[Dialect, ...] = ()
    spare_dialects: tuple[Dialect, ...] = ()
    context_window: int | None = None
    max_output_tokens: int | None = None
    is_embedding: bool = False
    # The calls that it runs at once, and the tokens that those share, if they do. None is no limit.
    slots: int | None = None
    shared_context: int | None = None
    # The server's own routes, which are called in place of these of OpenAI's.
    own_routes: Mapping[str, type[Rewrite]] = {}
    # For a server that loads the model with the window that a request names.
    windows: LoadedWindows | None = None
    # Its kind's quirks, with what the server reports of this model: sight, tools, efforts, parameters.
    profile: Quirks = Quirks()
    lessons: tuple[Lesson, ...] = ()
    settings: Model = Model()
    # What the provider's own list of models asks for it.
    listed_price: TokenPrices | None = None

    def quirks(self, dialect: Dialect, prompt: Prompt | None, *, native: bool) -> Quirks:
        """How it behaves for this prompt in this dialect."""
        quirks, settings = dialect.fit_quirks(self.profile, native=native), self.settings
        if cap := self.max_output_tokens:
            default = quirks.default_output_tokens and cap
            quirks = replace(quirks, max_output_tokens=cap, default_output_tokens=default)
        for lesson in self.lessons:
            if lesson.holds_for(dialect.name, prompt):
                quirks = lesson.apply(quirks)
        if settings.vision is not None:
            quirks = replace(quirks, vision=settings.vision)
        if settings.prefill is False:
            quirks = replace(quirks, prefill="none")
        elif settings.prefill and quirks.prefill == "none":
            quirks = replace(quirks, prefill="plain")
        return quirks

    def rewrite_for(self, path: str, quirks: Quirks) -> Rewrite | None:
        """What carries a request to the server's own route, if one stands in for this path."""
        if path not in self.own_routes:
            return None
        if self.windows is None:
            return self.own_routes[path](quirks, lambda need: None)
        return self.own_routes[path](
            quirks, partial(choose_window, quirks, self.windows.of(self.id), self.context_window)
        )

    def takes(self, needs: Iterable[str]) -> bool:
        """Whether it is not known to lack any of these quirks, such as "vision"."""
        quirks = self.quirks(self.dialects[0], None, native=False)
        return all(getattr(quirks, need) for need in needs)


class Target(Struct, frozen=True, eq=False, kw_only=True):
    """One model on one server. A managed engine's model gets its `upstream` only once it is loaded."""

    # As in x-jan-model: `provider/model`, or the id of an engine's model.
    name: str
    upstream: Upstream | None
    facts: ModelFacts
    owned_by: str
    # Every id that names this model directly.
    ids: tuple[str, ...]
    # For metrics: a name from the config or from the upstream, never the client's.
    label: str


class Candidates(Struct, frozen=True):
    """The targets that may answer under one name: a single model, a pool or a group."""

    targets: tuple[Target, ...]
    # The alias (its pattern, for a glob) or group that the client's name matched, if any.
    grant: str = ""
    group: str = ""
    strategy: str = "order"
    # Members of the group, or of a group within it, that name no model just now.
    absent: tuple[str, ...] = ()
    # The members of a group or pool, since one that is a group keeps its strategy.
    members: tuple["Candidates", ...] = ()
    # In an `order` group, the seconds in the queue after which a later member may serve. None is never.
    spill_after: float | None = None

    @property
    def is_hosted(self) -> bool:
        """Whether any of its targets is."""
        return not all(target.facts.is_local for target in self.targets)

    @property
    def can_fail_over(self) -> bool:
        """Now or later, since a group's absent members may come."""
        return bool(self.group) or len(self.targets) != 1

    def only(self, keeps: Callable[[Target], bool]) -> "Candidates | None":
        """Without the other targets. None if that leaves nothing, not even an absent member."""
        targets = tuple(filter(keeps, self.targets))
        if not (targets or self.absent):
            return None
        members = tuple(filter(None, (member.only(keeps) for member in self.members)))
        return replace(self, targets=targets, members=members)


class ListedModel(Struct, frozen=True):
    """One entry of GET /models."""

    id: str
    owned_by: str
    context_window: int | None
    max_output_tokens: int | None
    is_embedding: bool
    # A group, or an alias of one, none of whose members names a model just now.
    is_empty: bool
    # A prompt sent under this name may reach a hosted model.
    is_hosted: bool

    @classmethod
    def of(cls, name: str, candidates: Candidates) -> "ListedModel":
        """Any member may answer, so the smallest limits are the ones that hold."""
        facts = [target.facts for target in candidates.targets]
        return cls(
            name,
            owned_by="group" if candidates.group else candidates.targets[0].owned_by,
            context_window=min((it.context_window for it in facts if it.context_window), default=None),
            max_output_tokens=min(
                (it.max_output_tokens for it in facts if it.max_output_tokens), default=None
            ),
            is_embedding=any(it.is_embedding for it in facts),
            is_empty=not facts,
            is_hosted=candidates.is_hosted,
        )
