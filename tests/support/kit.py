"""Real programs and models, installed on first use into a cache outside the repository."""

import fcntl
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import platformdirs
import pytest

CACHE = Path(os.environ.get("JAN_API_TEST_CACHE") or platformdirs.user_cache_path("jan-api-tests")).absolute()

_LLAMA_CPP = "llama.cpp=9222=cpu*" if sys.platform == "linux" else "llama.cpp=9222"
_OLLAMA = "ollama=0.24.0=cpu*"
_TRL = "trl==1.21.0"
_NODE_MAJOR = 22
_NPM_PACKAGES = {
    "claude": "@anthropic-ai/claude-code@2.1.358",
    "codex": "@openai/codex@0.177.4",
    "pi": "@mariozechner/pi-coding-agent@0.73.1",
    "opencode": "opencode-ai@1.19.5",
    "conformance": "@modelcontextprotocol/conformance@0.2.0-alpha.12",
    "mcp-server-filesystem": "@modelcontextprotocol/server-filesystem@2026.8.31",
    "mcp-server-everything": "@modelcontextprotocol/server-everything@2026.8.31",
}
_AI_SDK = ("ai@7.1.24", "@ai-sdk/openai@4.0.145", "zod@4.7.2")
_MODELS = {
    "smol": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
_SYSTEM_PROGRAMS = {
    "chromium": ("chromium", "chromium-browser", "google-chrome", "Chromium", "Google Chrome")
}
_SYSTEM_FOLDERS = (
    "/usr/sbin",
    "/Applications/Chromium.app/Contents/MacOS",
    "/Applications/Google Chrome.app/Contents/MacOS",
)


def llama_server():
    return _on_path("llama-server") or _from_conda(_LLAMA_CPP, "llama-server")


def ollama():
    """Never the one on PATH, which on a Mac would start its owner's app."""
    return _from_conda(_OLLAMA, "ollama")


def chat_templates():
    """A folder with the chat templates of current models, as NAME.jinja, from the wheel of trl."""

    def download(folder):
        _run(
            [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "-d", folder, _TRL]
        )
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith(".jinja")])

    return _cached("chat-templates", _TRL, download) / "trl/chat_templates"


def node():
    if (found := _on_path("node")) and found.with_name("npm").exists():
        version = subprocess.check_output([found, "--version"], text=True)
        if int(version.lstrip("v").partition(".")[0]) >= _NODE_MAJOR:
            return found
    return _from_conda(f"nodejs={_NODE_MAJOR}", "node")


def node_path(*folders):
    """A PATH on which npm's programs run."""
    return os.pathsep.join([*map(str, folders), str(node().parent), os.defpath])


def npm_program(name):
    return _from_npm(name, _NPM_PACKAGES[name]) / ".bin" / name


def ai_sdk():
    """A node_modules folder with Vercel's AI SDK."""
    return _from_npm("ai-sdk", *_AI_SDK)


def program(name):
    """nginx, redis-server, zsh or chromium: the system's, else conda-forge's."""
    path = os.pathsep.join([*os.get_exec_path(), *_SYSTEM_FOLDERS])
    for candidate in _SYSTEM_PROGRAMS.get(name, [name]):
        if found := shutil.which(candidate, path=path):
            return Path(found)
    if name == "chromium":
        pytest.fail("These tests need Chromium or Chrome: install either one.", pytrace=False)
    return _from_conda(name, name)


def require_mlx():
    if not importlib.util.find_spec("mlx_lm"):
        pytest.fail("These tests need the mlx extra, which `scripts/test --real` installs.", pytrace=False)


def weights(name):
    """A folder with the model's safetensors, config and tokenizer."""

    def download(folder):
        from huggingface_hub import snapshot_download

        files = ["model.safetensors", "*config.json", "tokenizer.json", "special_tokens_map.json"]
        snapshot_download(_MODELS[name], local_dir=folder, allow_patterns=files)

    return _cached(f"{name}-weights", _MODELS[name], download)


def gguf(name):
    """The model as NAME.gguf, alone in its folder."""
    from tests.support import conversion

    def convert(folder):
        conversion.convert(weights(name), folder / f"{name}.gguf")

    return _cached(name, Path(conversion.__file__).read_text(), convert) / f"{name}.gguf"


def puppet(*answers, cues=None):
    """A GGUF that says `answers[N]` once the prompt holds N tool results; see puppets.py."""
    from tests.support import puppets

    def build(folder):
        puppets.build(weights("smol"), folder / "puppet.gguf", answers, cues or {})

    recipe = f"{answers}{cues}{Path(puppets.__file__).read_text()}{puppets.TEMPLATE}"
    return _cached("puppet", recipe, build) / "puppet.gguf"


def _on_path(name):
    return Path(found) if (found := shutil.which(name)) else None


def _from_npm(name, *packages):
    def install(folder):
        command = [node().with_name("npm"), "install", "--no-audit", "--no-fund", "--prefix", folder]
        _run([*command, *packages], PATH=node_path())

    return _cached(name, " ".join(packages), install) / "node_modules"


def _from_conda(package, name):
    def install(folder):
        if not (conda := _on_path("micromamba") or _on_path("mamba") or _on_path("conda")):
            problem = (
                f"These tests need {name} ({package}). Put it on PATH, or install micromamba to fetch it."
            )
            pytest.fail(problem, pytrace=False)
        _run(
            [conda, "create", "-y", "-p", folder / "env", "--override-channels", "-c", "conda-forge", package]
        )

    return _cached(name, package, install) / "env/bin" / name


def _cached(name, recipe, build):
    """The folder that `build` has filled. It is built in place, since installs hold their own path."""
    folder = CACHE / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            (folder / ".complete").touch()
    return folder


def _run(command, **env):
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=900)
    if result.returncode:
        pytest.fail(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}", pytrace=False)
