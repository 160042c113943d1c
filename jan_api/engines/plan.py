"""What the engines are to serve, and what workers and the keeper tell each other about it."""

from typing import Literal

from msgspec import Struct

EngineKind = Literal["llama.cpp", "mlx"]


class EngineFailure(Exception):
    """An engine or a model cannot run. The text gives the cause, in the engine's words where it has any."""


class ModelSpec(Struct, frozen=True, kw_only=True):
    id: str
    kind: EngineKind
    # A GGUF file, a safetensors folder or a Hugging Face repo.
    location: str
    # Foreseen from the model's files; the engine has the last word once it has loaded them.
    context_window: int | None = None
    embedding: bool = False
    # llama-server's options for this model, by their long names.
    options: dict[str, str] = {}


class Program(Struct, frozen=True):
    command: list[str]
    environment: dict[str, str] = {}
    # Why it cannot be run, and how to install it.
    missing: str | None = None


class Plan(Struct, frozen=True, tag=True):
    models: dict[str, ModelSpec]
    programs: dict[EngineKind, Program]


class Load(Struct, frozen=True, tag=True):
    """Asks for a model to be checked, and started if need be. The answer is an `Outcome`."""

    model_id: str


class Endpoint(Struct, frozen=True):
    base_url: str
    api_key: str | None
    model: str
    # Of the process that holds the model, so that the endpoint differs after any restart.
    pid: int


class Outcome(Struct, frozen=True, tag=True):
    model_id: str
    endpoint: Endpoint | None = None
    problem: str = ""


class Condition(Struct, frozen=True):
    state: Literal["unloaded", "loading", "loaded", "failed"] = "unloaded"
    problem: str | None = None
    endpoint: Endpoint | None = None
    context_window: int | None = None


class Report(Struct, frozen=True, tag=True):
    """Sent to every worker on each change. Models that nobody has asked for are left out."""

    router: Condition = Condition()
    models: dict[str, Condition] = {}
