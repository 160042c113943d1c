"""A worker's view of the models that this machine runs."""

from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from jan_api.call import Call
from jan_api.config.schema import Config
from jan_api.errors import UpstreamError


class LocalModel(Struct, frozen=True):
    id: str
    kind: Literal["llama.cpp", "mlx"]
    context_window: int | None
    embedding: bool


class Endpoint(Struct, frozen=True):
    base_url: str
    api_key: str | None
    model: str


class LocalEngines:
    def __init__(self, config: Config, run_dir: Path, owner_pid: int) -> None:
        self._models: dict[str, LocalModel] = {}

    def models(self) -> Mapping[str, LocalModel]:
        return self._models

    def acquire(self, model_id: str, call: Call) -> Generator[None, None, Endpoint]:
        yield
        raise UpstreamError("down", f"`{model_id}` is not a local model")

    def report_failure(self, model_id: str) -> None:
        pass

    def status(self) -> list[dict[str, Any]]:
        return []

    def reconfigure(self, config: Config) -> None:
        pass

    def close(self) -> None:
        pass
