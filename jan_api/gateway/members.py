"""Finds the server behind a target, starting a managed engine if that is what it takes."""

from collections.abc import Callable, Generator
from typing import TypeVar

from jan_api.call import Call
from jan_api.config.schema import Provider
from jan_api.engines.local import LocalEngines
from jan_api.engines.plan import Endpoint
from jan_api.errors import UpstreamError
from jan_api.upstream.failover import Flow
from jan_api.upstream.provider import Upstream
from jan_api.upstream.targets import Target

T = TypeVar("T")
# Gets the upstream, and the model id to send it.
Ask = Callable[[Upstream, str], Flow[T]]


class Members:
    def __init__(self, engines: LocalEngines) -> None:
        self._engines = engines
        self._upstreams: dict[str, tuple[Endpoint, Upstream]] = {}

    def locate(self, target: Target, call: Call) -> Generator[None, None, tuple[Upstream, str]]:
        if target.upstream:
            return target.upstream, target.model
        endpoint = yield from self._engines.acquire(target.name, call)
        return self._upstream_at(endpoint, target), endpoint.model

    def ask(self, target: Target, call: Call, ask: Ask[T], *, is_alone: bool) -> Flow[T]:
        """With no other member to turn to, an engine that turns out to have crashed is asked once more."""
        if target.upstream:
            return ask(target.upstream, target.model)
        return self._ask_engine(target, call, ask, may_repeat=is_alone)

    def _ask_engine(self, target: Target, call: Call, ask: Ask[T], *, may_repeat: bool) -> Flow[T]:
        endpoint = yield from self._engines.acquire(target.name, call)
        try:
            return (yield from ask(self._upstream_at(endpoint, target), endpoint.model))
        except UpstreamError as failure:
            if failure.kind != "down":
                raise
            self._engines.report_failure(target.name)
            if failure.too_late or call.overdue or not may_repeat:
                raise
            if (yield from self._engines.acquire(target.name, call)) == endpoint:
                raise
            failure.let_go_of_frames()
        return (yield from self._ask_engine(target, call, ask, may_repeat=False))

    def _upstream_at(self, endpoint: Endpoint, target: Target) -> Upstream:
        known = self._upstreams.get(target.name)
        if known is None or known[0] != endpoint:
            provider = Provider(
                base_url=endpoint.base_url,
                api_keys=[endpoint.api_key] if endpoint.api_key else [],
                kind="mlx" if target.owned_by == "mlx" else "llama.cpp",
            )
            known = self._upstreams[target.name] = endpoint, Upstream(target.name, provider)
        return known[1]
