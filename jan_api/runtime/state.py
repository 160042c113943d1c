"""Everything that one worker keeps between requests."""

import logging
import threading
from collections.abc import Callable, Generator
from contextlib import ExitStack

from jan_api.access.keys import Keyring
from jan_api.access.limits import Limits
from jan_api.access.quota import Account, key_budget, provider_budget
from jan_api.access.trust import Trust
from jan_api.call import Call
from jan_api.config.schema import Config, Provider
from jan_api.config.source import ConfigSource
from jan_api.engines.local import LocalEngines
from jan_api.engines.protocol import ModelAddress
from jan_api.money import Budget
from jan_api.routing.catalog import Catalog
from jan_api.routing.facts import Target
from jan_api.routing.kept_ids import KeptIds
from jan_api.routing.queue import Queue
from jan_api.runtime.capture import Capture
from jan_api.runtime.open_calls import OpenCalls
from jan_api.runtime.prices import Prices
from jan_api.runtime.reloading import LastGood, Reloader
from jan_api.runtime.response_store import ResponseStore
from jan_api.runtime.signatures import SignatureCache
from jan_api.runtime.worker_rpc import WorkerRpc, keep_from_ageing, owner_pid, run_folder
from jan_api.telemetry.recorder import Recorder
from jan_api.telemetry.usage_log import Spender
from jan_api.tools.toolbox import Toolbox
from jan_api.upstream.provider import Upstream

log = logging.getLogger("jan_api")
_ROUND_SECONDS = 0.25


class Runtime:
    """One worker's parts, from its start to its exit.

    Request threads only read its attributes. A reload replaces some of them, on the watcher's thread, so a
    call holds on to the catalog that it began with.
    """

    def __init__(self, source: ConfigSource, last_good: LastGood) -> None:
        self._last_good = last_good
        previous, key_required = last_good.load()
        self.reloader = Reloader(source, previous)
        config = self.config = self.reloader.config
        self.draining = False
        self.run_dir = run_folder(owner_pid())
        keep_from_ageing(self.run_dir)
        self.calls = OpenCalls()
        self.signatures = SignatureCache()
        self.trust = Trust(config.server.trusted_hosts)
        self.keyring = Keyring(config.server)
        self.keyring.required |= key_required
        self._remember()
        self.recorder = Recorder(config.server.data_dir, self.run_dir)
        self.limits = Limits(config.server, self._spent_since)
        self.prices = Prices()
        self.capture = Capture(config)
        self.queue = Queue(self.limits.shared)
        self.engines = LocalEngines(config, self.run_dir, owner_pid())
        self.toolbox = Toolbox(config.tools, self.run_dir)
        self.catalog = Catalog(
            config, self.engines.models, kept_ids=KeptIds(config.server.data_dir), rescan=self.engines.rescan
        )
        self.rpc = WorkerRpc(self.run_dir)
        self.responses = ResponseStore(self.rpc)
        self._engine_upstreams: dict[str, tuple[ModelAddress, Upstream]] = {}
        self._faults: dict[str, str] = {}
        self._closed = threading.Event()
        # The guards have a thread of their own, so that a slow reload cannot delay a revocation.
        self._watch({"key file": self._review_keys, "clients": self.calls.cancel_abandoned})
        self._watch({"providers": lambda: self.catalog.poll()})
        self._watch(
            {
                "config file": lambda: self.reloader.poll(self._apply),
                "mcpServers file": self.toolbox.poll,
                "model folders": self.engines.poll,
            }
        )

    def is_ready(self) -> bool:
        return not self.draining and (self.engines.has_usable_model() or self.catalog.has_usable_provider())

    def problems(self) -> list[str]:
        """This worker's notices for the operator."""
        access = filter(None, [self.keyring.problem, self.limits.problem()])
        parts = (self.recorder, self.catalog, self.toolbox)
        found = [problem for part in parts for problem in part.problems()]
        return [*self.reloader.problems, *self._faults.copy().values(), *access, *found]

    def budgets(self) -> list[Budget]:
        """Those of the providers, and then of the keys. With Redis, what all gateways have spent of them."""
        budgets = [provider_budget(name, it.budget) for name, it in self.config.providers.items()]
        budgets += map(key_budget, self.keyring.clients())
        return [self.limits.describe(budget) for budget in budgets if budget]

    def limited(self) -> list[str]:
        """The keys and providers that several workers can count only through Redis."""
        providers = [name for name, it in self.config.providers.items() if it.budget is not None]
        return [*self.keyring.limited_keys(), *providers]

    def locate(self, target: Target, call: Call) -> Generator[None, None, tuple[Upstream, str]]:
        """The server behind a target and the id to send it, once a managed engine has loaded the model."""
        if target.upstream:
            return target.upstream, target.facts.id
        address = yield from self.engines.acquire(target.name, call)
        known = self._engine_upstreams.get(target.name)
        if known is None or known[0] != address:
            provider = Provider(
                base_url=address.base_url,
                api_keys=[address.api_key],
                kind="mlx" if target.owned_by == "mlx" else "llama.cpp",
            )
            known = self._engine_upstreams[target.name] = address, Upstream(target.name, provider)
        return known[1], address.model

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            for part in (self.toolbox, self.engines, self.limits, self.rpc, self.recorder):
                part.close()

    def _watch(self, jobs: dict[str, Callable[[], None]]) -> None:
        """Runs each job four times a second. One that fails costs a notice, and never the other jobs."""

        def repeat() -> None:
            while not self._closed.wait(_ROUND_SECONDS):
                for subject, job in jobs.items():
                    try:
                        job()
                        self._faults.pop(subject, None)
                    except Exception:
                        if subject not in self._faults:
                            log.exception("Watching the %s failed, and will be tried again", subject)
                        self._faults[subject] = f"The gateway cannot follow the {subject}; its log says why."

        threading.Thread(target=repeat, name="watcher", daemon=True).start()

    def _spent_since(self, account: Account, midnight: int) -> int:
        spender = Spender(account.kind, account.owner, counts_money=account.unit != "tokens")
        return self.recorder.spent_since(spender, midnight)

    def _review_keys(self) -> None:
        self.keyring.refresh()
        self.calls.review_permits()

    def _apply(self, config: Config) -> None:
        # An ExitStack runs every step even if one fails, and the last that is added first: the guards.
        with ExitStack() as steps:
            steps.callback(self._replace_catalog, config)
            steps.callback(self.capture.reconfigure, config)
            steps.callback(self.engines.reconfigure, config)
            steps.callback(self.toolbox.reconfigure, config.tools)
            self.keyring.reconfigure(config.server)
            self.trust = Trust(config.server.trusted_hosts)
        self._remember()

    def _replace_catalog(self, config: Config) -> None:
        self.catalog, self.config = Catalog(config, self.engines.models, self.catalog), config

    def _remember(self) -> None:
        self._last_good.save(self.config, key_required=self.keyring.required)
