"""jan-api as users get it: from a wheel, a clone or a git URL, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from urllib.parse import urljoin

import pytest

from tests.support.home import REPOSITORY
from tests.support.upstream import GREETING


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """A repository with the files of this one as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("origin")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY)
    for name in names.split("\0"):
        if (REPOSITORY / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--message", "Snapshot"]):
        run("git", *command, cwd=folder)
    return folder


def install(requirement, folder):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", requirement)
    return [folder / "bin/jan-api"]


def assert_serves(gateway):
    assert gateway.chat().json()["choices"][0]["message"]["content"] == GREETING
    assert "/chat/completions" in gateway.get("/openapi.json").text
    for page in ("/", "/status"):
        assets = re.findall(r'(?:src|href)="([^"]+\.(?:js|css))"', gateway.get(page).text)
        assert assets and all(gateway.get(urljoin(page, asset)).ok for asset in assets)
    # These run without the packages that only the tests need.
    for command in (
        ["check"],
        ["status"],
        ["models"],
        ["keys", "list"],
        ["usage"],
        ["launch", "pi", "--print"],
    ):
        result = gateway.home.run([gateway.process.args[0], *command], env=gateway.env)
        assert result.returncode == 0, result.stdout + result.stderr


def test_a_wheel_holds_the_whole_package_and_serves(origin, tmp_path, upstream, start_gateway):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, origin)
    (wheel,) = tmp_path.glob("*.whl")

    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == set(run("git", "ls-files", "jan_api", cwd=origin).splitlines())
    assert_serves(start_gateway(upstream.provider(), program=install(wheel, tmp_path / "venv")))


@pytest.mark.parametrize("installer", ["uv tool", "pipx"])
def test_the_readmes_installers_give_a_command_that_serves(
    origin, tmp_path, upstream, start_gateway, installer
):
    folders = {"UV_TOOL_DIR": "tools", "UV_CACHE_DIR": "cache", "PIPX_HOME": "pipx", "PIPX_MAN_DIR": "man"}
    folders |= {"UV_TOOL_BIN_DIR": "bin", "PIPX_BIN_DIR": "bin"}
    env = os.environ | {name: str(tmp_path / folder) for name, folder in folders.items()}
    source = "." if installer == "uv tool" else f"git+{origin.as_uri()}"
    command = [*installer.split(), "install", "--python", sys.executable, source]
    run(sys.executable, "-m", *command, env=env, cwd=origin)
    assert_serves(start_gateway(upstream.provider(), program=[tmp_path / "bin/jan-api"]))
