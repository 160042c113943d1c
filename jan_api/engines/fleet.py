"""The engines that a plan calls for."""

import contextlib
import threading
from functools import partial
from pathlib import Path

from jan_api.engines.llama import LoadedModel, Router, RouterOutdated
from jan_api.engines.mlx import MlxServer
from jan_api.engines.plan import Condition, Endpoint, EngineFailure, ModelSpec, Plan, Report
from jan_api.engines.supervised import Retired, Running, Supervised


class Fleet:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._plan = Plan({}, {})
        self._router: Supervised[Router] | None = None
        self._models: dict[str, Supervised[Running]] = {}
        self._lock = threading.Lock()

    def follow(self, plan: Plan) -> None:
        """Stops only what the new plan changes, so that other models keep streaming."""
        with self._lock:
            old, self._plan = self._plan, plan
            outdated: list[Supervised[Running]] = [
                self._models.pop(model_id)
                for model_id in list(self._models)
                if _recipe(old, model_id) != _recipe(plan, model_id)
            ]
            program = plan.programs.get("llama.cpp")
            needed = program and not program.missing and self._llama_models()
            if self._router and not (needed and program == old.programs.get("llama.cpp")):
                outdated.insert(0, self._router)
                self._router = None
            if needed and not self._router:
                self._router = Supervised("llama-server", self._start_router, revive=True)
                self._router.ensure_soon()
            for supervised in outdated:
                supervised.retire()
        for supervised in outdated:
            supervised.stop()

    def load(self, model_id: str) -> Endpoint:
        """If the model's settings change meanwhile, it is loaded again under the new ones."""
        while True:
            with contextlib.suppress(Retired):
                return self._supervised(model_id).ensure().endpoint

    def _supervised(self, model_id: str) -> Supervised[Running]:
        with self._lock:
            model = self._plan.models.get(model_id)
            if model is None:
                raise EngineFailure(f"`{model_id}` is no longer among the local models")
            if model_id not in self._models:
                self._models[model_id] = self._supervise(model)
            return self._models[model_id]

    def inspect(self) -> Report:
        with self._lock:
            router, models = self._router, dict(self._models)
        for supervised in filter(None, [router, *models.values()]):
            supervised.tend()
        conditions = {model_id: supervised.condition() for model_id, supervised in models.items()}
        return Report(router.condition() if router else Condition(), conditions)

    def _supervise(self, model: ModelSpec) -> Supervised[Running]:
        name = f"Model `{model.id}`"
        if model.kind == "mlx":
            return Supervised(name, partial(MlxServer, self._plan.programs["mlx"], model), revive=True)
        # The router unloads a model to make room for another, so these come back only on demand.
        return Supervised(name, partial(self._load_in_router, model), revive=False)

    def _llama_models(self) -> list[ModelSpec]:
        return [model for model in self._plan.models.values() if model.kind == "llama.cpp"]

    def _start_router(self) -> Router:
        return Router(self._plan.programs["llama.cpp"], self._folder, self._llama_models())

    def _load_in_router(self, model: ModelSpec) -> LoadedModel:
        supervised = self._router
        if supervised is None:
            raise EngineFailure(self._plan.programs["llama.cpp"].missing)
        router = supervised.ensure()
        try:
            return router.load(model)
        except RouterOutdated:
            router.stop()
            return supervised.ensure().load(model)


def _recipe(plan: Plan, model_id: str) -> object:
    model = plan.models.get(model_id)
    return model and (model.location, model.options, plan.programs[model.kind])
