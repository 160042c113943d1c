"""How each agent is pointed at the gateway for one run, without touching its own settings."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

KEY_VARIABLE = "JAN_API_CLIENT_KEY"
_PROVIDER = "jan-api"
# As long as the gateway waits for a local model's first token.
_TIMEOUT_MS = 1_800_000
_MOST_OUTPUT_TOKENS = 32_000


@dataclass(frozen=True)
class Connection:
    root: str
    prefix: str
    model: str
    # Claude Code's opus, sonnet and haiku.
    tiers: Mapping[str, str]
    context_window: int | None
    max_output_tokens: int | None
    # The APIs in which a request for web search would be served.
    searches_in: tuple[str, ...]

    @property
    def output_tokens(self) -> int | None:
        """Agents keep this much of the window free, so a large share makes them compact at once."""
        share = self.context_window and min(max(self.context_window // 8, 1), _MOST_OUTPUT_TOKENS)
        return min(filter(None, (share, self.max_output_tokens)), default=None)


@dataclass(frozen=True)
class Settings:
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    # Variables that the user's own value overrides.
    defaults: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Agent:
    package: str
    configure: Callable[[Connection], Settings]
    key_variable: str = KEY_VARIABLE
    # Inherited variables that would send it elsewhere, or send the gateway another service's key.
    conflicts: tuple[str, ...] = ()


def _configure_claude(connection: Connection) -> Settings:
    tiers = {"fable": connection.tiers["opus"], **connection.tiers}
    env = {
        # It adds /v1 itself.
        "ANTHROPIC_BASE_URL": connection.root,
        # Without this one it ignores the context window.
        "ANTHROPIC_MODEL": connection.model,
        **{f"ANTHROPIC_DEFAULT_{tier.upper()}_MODEL": model for tier, model in tiers.items()},
        # Otherwise a URL or key in the `env` of its settings.json wins over ours.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
    }
    defaults = {
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(_TIMEOUT_MS),
        "API_TIMEOUT_MS": str(_TIMEOUT_MS),
    }
    if connection.context_window:
        env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(connection.context_window)
    else:
        # It would assume a million tokens for a model that it does not know.
        defaults["CLAUDE_CODE_DISABLE_1M_CONTEXT"] = "1"
    if connection.output_tokens:
        defaults["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = str(connection.output_tokens)
    # With a space, this option would also take the user's prompt for a tool's name.
    args = [] if "messages" in connection.searches_in else ["--disallowedTools=WebSearch"]
    return Settings(args, env, defaults)


def _configure_codex(connection: Connection) -> Settings:
    provider = f"model_providers.{_PROVIDER}"
    overrides = {
        "model": connection.model,
        "model_provider": _PROVIDER,
        f"{provider}.name": _PROVIDER,
        f"{provider}.base_url": connection.root + connection.prefix,
        f"{provider}.env_key": KEY_VARIABLE,
        f"{provider}.wire_api": "responses",
        f"{provider}.stream_idle_timeout_ms": _TIMEOUT_MS,
        # Under OpenAI's newer names, Codex has no search but this one.
        f"{provider}.supports_standalone_web_search": "standalone" in connection.searches_in,
        "model_context_window": connection.context_window,
        "web_search": None if "responses" in connection.searches_in else "disabled",
    }
    # A JSON string or number is also a TOML one.
    pairs = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in overrides.items() if value]
    return Settings(args=[part for pair in pairs for part in ("--config", pair)])


def _configure_pi(connection: Connection) -> Settings:
    model = {
        "id": connection.model,
        "name": connection.model,
        "reasoning": False,
        "input": ["text", "image"],
        "cost": dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0),
        # The fallbacks are pi's own.
        "contextWindow": connection.context_window or 128_000,
        "maxTokens": connection.output_tokens or 16_384,
    }
    provider = {
        "baseUrl": connection.root + connection.prefix,
        "api": "openai-completions",
        "apiKey": KEY_VARIABLE,
        "models": [model],
    }
    extension = Path(__file__).with_name("pi_extension.js")
    return Settings(
        args=["--extension", str(extension), "--provider", _PROVIDER, "--model", connection.model],
        env={"JAN_API_PI_PROVIDER": json.dumps(provider)},
    )


def _configure_opencode(connection: Connection) -> Settings:
    model: dict[str, object] = {
        "name": connection.model,
        "attachment": True,
        "modalities": {"input": ["text", "image"], "output": ["text"]},
    }
    if connection.context_window:
        model["limit"] = {"context": connection.context_window, "output": connection.output_tokens}
    provider = {
        "name": _PROVIDER,
        "npm": "@ai-sdk/openai-compatible",
        "env": [KEY_VARIABLE],
        "options": {"baseURL": connection.root + connection.prefix, "timeout": False},
        "models": {connection.model: model},
    }
    chosen = f"{_PROVIDER}/{connection.model}"
    settings = {
        "provider": {_PROVIDER: provider},
        "model": chosen,
        # For titles and summaries, which it might otherwise ask of a hosted model.
        "small_model": chosen,
        # So that no agent in the user's settings, and no fallback, takes the project elsewhere.
        "enabled_providers": [_PROVIDER],
    }
    # It would replace {env:NAME} or {file:PATH} in a model's name, before it reads the text as JSON.
    text = re.sub(r"\{(?=env:|file:)", r"\\u007b", json.dumps(settings))
    return Settings(env={"OPENCODE_CONFIG_CONTENT": text})


AGENTS = {
    "claude": Agent(
        "@anthropic-ai/claude-code",
        _configure_claude,
        key_variable="ANTHROPIC_AUTH_TOKEN",
        conflicts=(
            "ANTHROPIC_API_KEY",
            "ANTHROPIC_CUSTOM_HEADERS",
            "ANTHROPIC_SMALL_FAST_MODEL",
            "CLAUDE_CODE_OAUTH_TOKEN",
            "CLAUDE_CODE_SUBAGENT_MODEL",
            "CLAUDE_CODE_USE_ANTHROPIC_AWS",
            "CLAUDE_CODE_USE_BEDROCK",
            "CLAUDE_CODE_USE_FOUNDRY",
            "CLAUDE_CODE_USE_VERTEX",
        ),
    ),
    "codex": Agent("@openai/codex", _configure_codex),
    "opencode": Agent("opencode-ai", _configure_opencode),
    "pi": Agent("@mariozechner/pi-coding-agent", _configure_pi),
}
