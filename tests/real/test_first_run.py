"""`scripts/run`, in a fresh copy of the project and an empty home."""

import json
import os
import re
import shlex
import shutil
import sys

import pytest
import requests

from jan_api.cli.discovery import USUAL_SERVERS
from jan_api.cli.first_run import STARTER_MODEL
from tests.support.home import REPOSITORY
from tests.support.processes import Service, free_port

# How this machine reaches its package index and Hugging Face.
_NETWORK = re.compile(
    r"PIP_.*|HF_HUB_.*TIMEOUT|HF_HUB_DISABLE_XET|HF_ENDPOINT|SSL_.*|.*_CA_BUNDLE|(?i:.*_proxy)"
)


@pytest.fixture
def clone(tmp_path):
    """In this copy the usual ports of other servers are free ones, so that the real ones are never probed."""
    clone = tmp_path / "my clone"
    shutil.copytree(REPOSITORY, clone, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info"))
    discovery = clone / "jan_api/cli/discovery.py"
    text, ports = re.subn(r"(?<=UsualServer\()\d+", lambda _: str(free_port()), discovery.read_text())
    assert ports == len(USUAL_SERVERS)
    discovery.write_text(text)
    yield clone
    shutil.rmtree(clone)


def test_a_bare_machine_gets_a_real_answer(clone, home):
    network = {name: value for name, value in os.environ.items() if _NETWORK.fullmatch(name)}
    env = {"HOME": str(home.path), "PATH": os.defpath, "PYTHON": os.path.realpath(sys.executable), **network}
    command = [clone / "scripts/run", "--port", free_port()]
    run = Service(command, home.path / "run.log", env=env, cwd=home.path)
    try:
        run.wait_for_log("curl", timeout=900)
        for words in (STARTER_MODEL, "choose a better model", "Installing MLX", "Downloading"):
            assert words in run.log
        _, url, _, body = shlex.split(re.search("curl .*", run.log)[0])
        reply = requests.post(url, data=body, timeout=300).json()
        assert re.search(r"(?i)hello|help", reply["choices"][0]["message"]["content"]), json.dumps(reply)
        assert (run.stop(), run.survivors()) == (0, [])
    finally:
        run.kill()
        shutil.rmtree(home.path / ".cache", ignore_errors=True)
