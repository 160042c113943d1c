"""Finds the server behind a target, starting a managed engine if that is what it takes."""

from collections.abc import Generator

from jan_api.call import Call
from jan_api.config.schema import Provider
from jan_api.engines.local import LocalEngines
from jan_api.upstream.provider import Upstream
from jan_api.upstream.targets import Target


class Members:
    def __init__(self, engines: LocalEngines) -> None:
        self._engines = engines
        self._upstreams: dict[str, Upstream] = {}

    def locate(self, target: Target, call: Call) -> Generator[None, None, tuple[Upstream, str]]:
        """The upstream, and the model id to send it."""
        if target.upstream:
            return target.upstream, target.model
        endpoint = yield from self._engines.acquire(target.name, call)
        keys = [endpoint.api_key] if endpoint.api_key else []
        provider = Provider(
            base_url=endpoint.base_url, api_keys=keys, kind="mlx" if target.owned_by == "mlx" else "llama.cpp"
        )
        upstream = self._upstreams.get(target.name)
        # A restarted engine has a new port and key.
        if upstream is None or upstream.provider != provider:
            upstream = self._upstreams[target.name] = Upstream(target.name, provider)
        return upstream, endpoint.model

    def report_failure(self, target: Target) -> None:
        if target.upstream is None:
            self._engines.report_failure(target.name)
