"""A provider as routing sees it: whether it is local, and the facts of each of its models. No I/O."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from jan_api.config.schema import Kind, Model
from jan_api.dialects.ollama.upstream import OWN_ROUTES
from jan_api.routing.facts import ModelFacts
from jan_api.routing.kept_ids import KeptId
from jan_api.upstream.discovery import ServerInfo
from jan_api.upstream.listing import Listed
from jan_api.upstream.profiles import dialects_of, profile_of
from jan_api.upstream.provider import Upstream


class Server:
    """A provider, with what it had told us when the snapshot was taken."""

    def __init__(self, upstream: Upstream, info: ServerInfo, kept: Iterable[KeptId]) -> None:
        self.upstream = upstream
        self.info = info
        self.name = upstream.name
        self.named_models = upstream.provider.models
        self.kind: Kind = (info.engine if upstream.kind == "generic" else None) or upstream.kind
        hosted = upstream.provider.hosted
        # Until it answers, it is taken for what it was before the gateway started.
        own = (
            []
            if info.has_answered
            else [it for it in kept if (it.server, it.address) == (self.name, upstream.address)]
        )
        self._was_local = {entry.id for entry in own if entry.local}
        is_engine = bool(info.engine and info.is_private) or bool(self._was_local)
        self.is_local = is_engine if hosted is None else not hosted
        # Its ids must not slip to a hosted model. A name that does not resolve may be private too.
        self.is_private = info.is_private is not False if hosted is None else not hosted

    def runs_locally(self, model: str) -> bool:
        if self.info.engine != "ollama" and not self._was_local:
            return self.is_local
        # Ollama passes an id that it has not got to its cloud, if the id is spelt that way.
        listed = self.info.find(model)
        return self.is_local and (model in self._was_local or (listed is not None and not listed.is_remote))

    def facts_of(self, model: str, listed: Listed, settings: Model) -> ModelFacts:
        provider, is_local, details = self.upstream.provider, self.runs_locally(model), listed.details
        profile, dialects = profile_of(provider, self.kind, model), dialects_of(provider, self.kind)
        if is_local:
            profile = replace(profile, hosted_tools=False, format_with_tools=False)
        elif self.kind == "generic":
            # If there is a llama.cpp behind it after all, its first refusal will say so.
            profile = replace(profile, schemas="plain")
        for reported in (*listed.quirks, *details.quirks):
            profile = reported.apply(profile)
        # Few lists say so, but embedding and rerank models are named for what they do.
        is_embedding = any(word in model.lower() for word in ("embed", "rerank", "minilm"))
        is_embedding = listed.is_embedding or is_embedding
        if details.is_embedding is not None:
            is_embedding = details.is_embedding
        has_own_routes = self.kind == "ollama" and provider.dialect == "auto" and not self.info.lacks_own_api
        # Whoever says that all of its slots can be used at once knows more than the server tells.
        is_split = (provider.slots or 0) >= (details.slots or 0)
        return ModelFacts(
            id=model,
            is_local=is_local,
            dialects=dialects.spoken,
            possible_dialects=dialects.possible,
            spare_dialects=() if is_local else dialects.spare,
            context_window=settings.context_window or listed.context_window or details.context_window,
            max_output_tokens=settings.max_output_tokens or listed.max_output_tokens,
            is_embedding=is_embedding,
            slots=provider.slots or details.slots,
            shared_context=None if is_split or is_embedding else details.shared_context,
            own_routes=OWN_ROUTES if has_own_routes else {},
            windows=self.upstream.windows if has_own_routes and not listed.is_remote else None,
            profile=profile,
            settings=settings,
            listed_price=listed.price,
        )

    def listed_ids(self) -> list[str]:
        return [*self.info.models, *self.info.aliases]

    def has(self, model: str) -> bool:
        return model in self.named_models or self.info.find(model) is not None


def ids_to_keep(servers: Iterable[Server], engine_models: Iterable[str]) -> Iterator[KeptId]:
    yield from map(KeptId, engine_models)
    for server in servers:
        if server.is_private and (server.info.is_private or server.is_local):
            for model in (*server.named_models, *server.listed_ids()):
                is_listed = server.info.find(model) is not None
                yield KeptId(
                    model, server.name, server.upstream.address, server.runs_locally(model), is_listed
                )
