"""Everything that the engines can serve under a config. Taking it starts nothing."""

import os
from dataclasses import dataclass
from pathlib import Path

from jan_api.config.schema import Config, LlamaCppEngine, MlxEngine
from jan_api.engines.gguf_models import add_gguf_models
from jan_api.engines.jan_folder import find_jan_folder
from jan_api.engines.jan_models import add_jan_models
from jan_api.engines.mlx_models import add_mlx_model
from jan_api.engines.plan import EngineKind, ModelSpec, Plan, Program
from jan_api.engines.programs import llama_program, mlx_program
from jan_api.engines.survey import Survey


@dataclass(frozen=True)
class Inventory:
    survey: Survey
    # Only of the engines that are configured, or that have a model or a problem.
    programs: dict[EngineKind, Program]

    @property
    def models(self) -> dict[str, ModelSpec]:
        return self.survey.models

    def plan(self) -> Plan:
        return Plan(self.models, self.programs)

    def models_of(self, kind: EngineKind) -> list[ModelSpec]:
        return [model for model in self.models.values() if model.kind == kind]

    def problems_of(self, kind: EngineKind) -> list[str]:
        problems = [problem for owner, problem in self.survey.problems if owner == kind]
        missing = self.programs[kind].missing
        return [missing, *problems] if missing else problems

    def problems(self) -> list[str]:
        return [problem for kind in self.programs for problem in self.problems_of(kind)]


def take_inventory(config: Config) -> Inventory:
    llama, mlx = config.engines.llamacpp or LlamaCppEngine(), config.engines.mlx or MlxEngine()
    survey = Survey()
    for location in mlx.models:
        add_mlx_model(survey, location)
    for path in filter(None, [*llama.models, llama.models_dir]):
        add_gguf_models(survey, path, llama.args)
    if jan_folder := find_jan_folder(config.server.jan_data_dir):
        add_jan_models(survey, jan_folder, llama.args)

    in_use = {model.kind for model in survey.models.values()} | {kind for kind, _ in survey.problems}
    programs: dict[EngineKind, Program] = {}
    if config.engines.llamacpp or "llama.cpp" in in_use:
        programs["llama.cpp"] = llama_program(llama, jan_folder)
        if programs["llama.cpp"].missing:
            # Whoever installs it, as the message says to, need not restart the gateway.
            for folder in os.get_exec_path():
                survey.watch(Path(folder, os.path.expanduser(llama.command or "llama-server")))
    if config.engines.mlx or "mlx" in in_use:
        programs["mlx"] = mlx_program(mlx)
    return Inventory(survey, programs)
