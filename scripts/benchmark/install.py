"""Installs the peers into a cache outside the repository."""

import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import Distribution
from pathlib import Path

import platformdirs

CACHE = platformdirs.user_cache_path("jan-api-bench")
VERSIONS = {
    "Portkey": "1.15.2",
    "claude-code-router": "2.0.0",
    "LiteLLM": "1.114.3",
    "TensorZero": "2026.6.0",
}
NODE_MAJOR = 22

_NPM_PACKAGES = {
    # Newer versions of these two adapters break Portkey's streams.
    "Portkey": ("@portkey-ai/gateway", "@hono/node-server@1.14.0", "@hono/node-ws@1.2.0"),
    "claude-code-router": ("@musistudio/claude-code-router",),
}


def folder_of(peer: str) -> Path:
    return CACHE / f"{peer.lower()}-{VERSIONS[peer]}"


def install(peer: str) -> None:
    folder = folder_of(peer)
    if (folder / "installed").exists():
        return
    print(f"Installing {peer} {VERSIONS[peer]} into {folder}", file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)
    if peer in _NPM_PACKAGES:
        _install_node()
        package, *pins = _NPM_PACKAGES[peer]
        flags = ("--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error")
        _run(["npm", "install", "--prefix", folder, *flags, f"{package}@{VERSIONS[peer]}", *pins])
    else:
        _run([sys.executable, "-m", "venv", folder])
        _pip_install(folder, f"{peer.lower()}=={VERSIONS[peer]}")
    if peer == "LiteLLM":
        _add_litellm_proxy(folder)
    (folder / "installed").touch()


def _pip_install(folder: Path, *requirements: str) -> None:
    _run([folder / "bin/pip", "install", "--quiet", "--disable-pip-version-check", *requirements])


def _add_litellm_proxy(folder: Path) -> None:
    """`litellm[proxy]` without its enterprise add-on, which has a commercial licence and is not needed."""
    (metadata,) = folder.glob("lib/python*/site-packages/litellm-*.dist-info")
    requirements = Distribution.at(metadata).requires or []
    proxy = [line for line in requirements if "extra == 'proxy'" in line and "enterprise" not in line]
    _pip_install(folder, *(re.sub(r"(;|and) extra == 'proxy'", "", line) for line in proxy))


def find_node() -> str:
    return shutil.which("node", path=CACHE / "node/bin") or shutil.which("node") or ""


def node_version() -> str:
    node = find_node()
    return subprocess.check_output([node, "--version"], text=True).strip().lstrip("v") if node else ""


def _install_node() -> None:
    """The peers are slower on an older Node.js, so one is only used when no newer one can be had."""
    is_recent = int(node_version().partition(".")[0] or 0) >= NODE_MAJOR
    if not is_recent and shutil.which("micromamba"):
        where = ("--prefix", CACHE / "node", "--channel", "conda-forge")
        _run(["micromamba", "create", "--yes", "--quiet", *where, f"nodejs={NODE_MAJOR}"])
    if not shutil.which("npm"):
        sys.exit("Portkey and claude-code-router need Node.js and npm. Install them, or pass --alone.")


def _run(command: Sequence[str | Path]) -> None:
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(f"This failed: {' '.join(map(str, command))}")
