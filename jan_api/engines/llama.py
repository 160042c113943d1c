"""llama-server, with one process for each loaded model."""

import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import msgspec

from jan_api.config.schema import Count
from jan_api.engines.child import Child
from jan_api.engines.programs import engine_environment
from jan_api.engines.protocol import ModelSpec, Program

_TRIAL_SECONDS = 60.0
# As variables, which a build ignores if it does not know them.
_SETTINGS = {
    "LLAMA_ARG_WEBUI": "0",
    "LLAMA_ARG_UI": "0",
    # To fit a graphics card it would shrink the window to 4,096 tokens, which no agent can use.
    "LLAMA_ARG_FIT_CTX": "32768",
}
_SWITCHES = ("embeddings", "reranking", "cont-batching")
# Newer builds put a time and a level before each line.
_LINE = re.compile(r"(?:[\d.]+ (?P<level>[DIWE]) )?(?P<text>.*)")
_TROUBLE = re.compile(r"error|failed|invalid|unable|cannot|couldn't|not found", re.IGNORECASE)
_SOURCE = re.compile(r"^(?!error)(srv +)?\w+: +")


class _Generation(msgspec.Struct, frozen=True):
    n_ctx: Count | None = None


class Props(msgspec.Struct):
    """llama-server's /props. Our MLX server answers in the same shape."""

    default_generation_settings: _Generation = _Generation()
    total_slots: Count | None = None
    modalities: dict[str, Any] = {}
    chat_template: str | None = None
    chat_template_tool_use: str | None = None
    chat_template_caps: dict[str, Any] = {}

    @property
    def templates(self) -> str:
        return "\n".join(filter(None, (self.chat_template, self.chat_template_tool_use)))


class LlamaServer(Child):
    """One llama-server with one model."""

    def __init__(self, program: Program, model: ModelSpec) -> None:
        self._troubles: list[str] = []
        # llama-server splits --alias at commas.
        name = model.id.replace(",", "%2C")
        executable, *shared = program.command
        command = [executable, *_flags(model.options), *shared, *model.args]
        command += ["--model", model.location, "--alias", name]
        super().__init__(command, program.environment | _SETTINGS, "LLAMA_API_KEY", name)

    def hear(self, line: str) -> None:
        if len(self._troubles) < 10 and (trouble := _trouble_in(line)):
            self._troubles.append(trouble)

    def complaint(self) -> str:
        return _first_of(self._troubles)


def try_llama(program: Program, model_args: Iterable[str] = ()) -> str | None:
    """Why llama-server cannot run with its args, if it cannot. This loads no model."""
    try:
        result = subprocess.run(
            [*program.command, *model_args, "--version"],
            env=engine_environment() | program.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            timeout=_TRIAL_SECONDS,
        )
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return f"{program.command[0]} cannot be run: {error}"
    if result.returncode == 0:
        return None
    return _first_of(map(_trouble_in, result.stdout.splitlines())) or f"it exited with {result.returncode}"


def _flags(options: Mapping[str, str]) -> Iterator[str]:
    for name, value in options.items():
        if name in _SWITCHES:
            yield f"--{name}" if value == "true" else f"--no-{name}"
        else:
            yield from (f"--{name}", value)


def _trouble_in(line: str) -> str:
    match = _LINE.match(line)
    assert match
    is_trouble = match["level"] == "E" if match["level"] else _TROUBLE.search(match["text"])
    return _SOURCE.sub("", match["text"].strip())[:300] if is_trouble else ""


def _first_of(troubles: Iterable[str]) -> str:
    """The first complaints name the cause; later ones only repeat that loading failed."""
    return "; ".join(islice(dict.fromkeys(filter(None, troubles)), 2))
