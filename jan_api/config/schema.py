"""The tables of the config file. After loading, paths are absolute and key chains are merged."""

from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from msgspec import Meta, Struct, field

from jan_api.money import MOST_USD

Kind = Literal[
    "generic",
    "llama.cpp", "mlx", "ollama", "vllm", "sglang", "lmstudio",
    "openai", "azure", "anthropic", "gemini", "deepseek", "mistral", "openrouter", "groq", "xai",
]  # fmt: skip
Count = Annotated[int, Meta(gt=0)]
Seconds = Annotated[float, Meta(gt=0, le=86_400)]
Usd = Annotated[float, Meta(ge=0, le=MOST_USD)]
# 0 is never.
IdleSeconds = Annotated[float, Meta(ge=0)]


class Table(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    pass


class Server(Table, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65_535)] = 1337
    prefix: str = "/v1"
    api_key: str | None = None
    allow_anonymous: bool = False
    trusted_hosts: list[str] = []
    data_dir: Path = field(default_factory=lambda: platformdirs.user_data_path("jan-api"))
    jan_data_dir: Path | None = None
    max_body_mb: Annotated[float, Meta(gt=0, le=4096)] = 64
    max_requests: Count = 512
    redis_url: str | None = None
    drain_timeout: Seconds = 60
    comment_heartbeats: bool = True
    # How many of the latest calls keep their bodies in memory.
    capture: Annotated[int, Meta(ge=0, le=10_000)] = 0


class Provider(Table, frozen=True, kw_only=True):
    base_url: str
    api_key: str | None = None
    api_keys: list[str] = []
    models: list[str] = []
    # None: implied by a well-known base_url, or recognised from its list of models, else generic.
    kind: Kind | None = None
    dialect: Literal["auto", "openai", "anthropic", "responses"] = "auto"
    # None: local if it is a known engine at a private address.
    hosted: bool | None = None
    # Calls at once, for each model. None: what the server reports, else no limit.
    slots: Count | None = None
    # For a UTC month, over all keys.
    budget: Usd | None = None
    headers: dict[str, str] = {}
    drop_fields: list[str] = []
    first_token_timeout: Seconds | None = None
    idle_timeout: Seconds = 120


class LlamaCppEngine(Table, frozen=True, kw_only=True):
    models_dir: Path | None = None
    # Further GGUF files, or folders of them.
    models: list[Path] = []
    # None: llama-server from PATH, else the one that Jan bundles.
    command: str | None = None
    args: list[str] = []
    unload_after: IdleSeconds = 1800


class MlxEngine(Table, frozen=True, kw_only=True):
    # Hugging Face repos or safetensors folders.
    models: list[str] = []
    args: list[str] = []
    unload_after: IdleSeconds = 1800


class Engines(Table, frozen=True, kw_only=True):
    llamacpp: LlamaCppEngine | None = None
    mlx: MlxEngine | None = None


class Group(Table, frozen=True, kw_only=True):
    members: Annotated[list[str], Meta(min_length=1)]
    strategy: Literal["order", "round_robin", "least_busy"] = "order"
    # Seconds in the queue after which a later member may serve. None is never.
    spill_after: Annotated[float, Meta(ge=0, le=86_400)] | None = None


class Alias(Table, frozen=True, kw_only=True):
    model: str
    defaults: dict[str, Any] = {}


class TokenPrices(Table, frozen=True, kw_only=True):
    """For a million tokens."""

    input: Usd
    output: Usd
    # None: the same as `input`.
    cached: Usd | None = None
    cache_write: Usd | None = None


class Model(Table, frozen=True, kw_only=True):
    defaults: dict[str, Any] = {}
    context_window: Count | None = None
    max_output_tokens: Count | None = None
    # None: find out from the upstream's answer.
    vision: bool | None = None
    prefill: bool | None = None
    # None: the public price, or nothing for a local model.
    price: TokenPrices | None = None
    # For a managed engine; these win over the engine's own.
    args: list[str] = []


class ToolServer(Table, frozen=True, kw_only=True):
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: Path | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    # None: stdio for a command; for a url, whichever of the other two the server speaks.
    type: Literal["stdio", "http", "sse"] | None = None
    timeout: Seconds | None = None


class Tools(Table, frozen=True, kw_only=True):
    enabled: bool = False
    allow: list[str] = field(default_factory=lambda: ["*"])
    deny: list[str] = []
    ask: list[str] = []
    timeout: Seconds = 30
    mcp_config: Path | None = None
    # SERVER/TOOL
    web_search: str | None = None
    servers: dict[str, ToolServer] = {}


class Config(Table, frozen=True, kw_only=True):
    """One version of the whole file. Nothing writes it, and a reload makes a new one."""

    server: Server = field(default_factory=Server)
    providers: dict[str, Provider] = {}
    engines: Engines = field(default_factory=Engines)
    groups: dict[str, Group] = {}
    aliases: dict[str, Alias | str] = {}
    models: dict[str, Model] = {}
    tools: Tools = field(default_factory=Tools)

    def follow(self, name: str) -> str:
        """What an exact alias leads to; any other name as it is."""
        alias = self.aliases.get(name, name)
        return alias.model if isinstance(alias, Alias) else alias
