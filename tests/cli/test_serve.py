import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import requests

from tests.engines import scripted_llama
from tests.engines.files import write_gguf
from tests.engines.processes import running
from tests.support.processes import free_port
from tests.support.tables import table
from tests.support.waiting import wait_until


@pytest.fixture
def engine(tmp_path):
    for name in ("good", "corrupt"):
        write_gguf(tmp_path / f"{name}.gguf")
    return table("engines.llamacpp", models_dir=tmp_path, command=scripted_llama.install(tmp_path))


def test_options_win_over_the_config_also_after_a_reload(start_gateway, upstream, tmp_path):
    port, model = free_port(), write_gguf(tmp_path / "mine.gguf")
    engine = table("engines.llamacpp", command=scripted_llama.install(tmp_path))
    gateway = start_gateway(engine, args=["--port", port, "--model", model], wait=False)
    gateway.root = f"http://127.0.0.1:{port}"
    gateway.wait_for("/health")
    gateway.write_config(engine + upstream.provider())
    wait_until(lambda: {model["id"] for model in gateway.get("/models").json()["data"]} == {"mine", "model"})


def test_a_model_without_its_engine_is_one_line_on_how_to_install_it(home, tmp_path):
    result = home.cli("serve", "--model", write_gguf(tmp_path / "m.gguf"), env={"PATH": str(tmp_path)})
    [line] = result.stderr.splitlines()
    assert result.returncode == 2
    assert "brew install llama.cpp" in line


def test_a_port_in_use_is_one_line(home, upstream):
    (home.path / "config.toml").touch()
    result = home.cli("serve", "--config", "config.toml", "--port", upstream.port)
    [line] = result.stderr.splitlines()
    assert result.returncode != 0
    assert str(upstream.port) in line


def test_the_client_hears_why_a_model_cannot_load(start_gateway, engine):
    reply = start_gateway(engine).chat("corrupt")
    assert reply.status_code == 502
    assert scripted_llama.REASON in reply.text


@pytest.mark.parametrize("how", [{"args": ["--workers", "2"]}, {"gunicorn": ["-w", "2", "--threads", "4"]}])
@pytest.mark.parametrize("kill", [os.kill, pytest.param(os.killpg, marks=pytest.mark.real)])
def test_one_engine_for_all_workers_and_none_after_sigkill(start_gateway, engine, how, kill):
    gateway = start_gateway(engine, **how)
    assert gateway.chat("good").ok
    [model] = running(gateway, "--alias good")
    [supervisor] = running(gateway, "engines.supervisor")
    supervisor.parent().kill()

    def serves_again():
        try:
            return gateway.get("/status/data").json()["workers"] == 2
        except requests.ConnectionError:
            return False

    wait_until(serves_again)
    assert running(gateway, "--alias good") == [model]
    kill(gateway.pid, signal.SIGKILL)
    assert gateway.survivors(grace=40) == []


def test_the_master_imports_neither_the_app_nor_requests_even_to_find_servers(home, upstream):
    upstream.on("/api/tags", {"models": []})
    script = f"""
import sys
from jan_api.cli import discovery, first_run, serve
from jan_api.server import entry
ollama = discovery.USUAL_SERVERS["ollama"]._replace(port={upstream.port})
print(*discovery.find_running_servers({{"it": ollama}}))
print(*{{"flask", "requests", "mcp"}} & set(sys.modules))
"""
    assert home.run([sys.executable, "-c", script]).stdout == "it\n\n"


@pytest.mark.parametrize(
    "args", ["--help", "--version", "serve --help", "check --help", "launch --help", "status --help"]
)
def test_help_loads_nothing_heavy(home, args):
    result = home.run([sys.executable, "-X", "importtime", "-m", "jan_api", *args.split()])
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "click" in imported
    assert not imported & {"flask", "gunicorn", "requests", "rich", "mcp", "yaml", "psutil"}


def test_it_stops_cleanly_when_its_temporary_folder_cannot_be_made_again(start_gateway, upstream):
    with tempfile.TemporaryDirectory() as folder:
        temporary = Path(folder, "t")
        temporary.mkdir()
        gateway = start_gateway(upstream.provider(), env={"TMPDIR": str(temporary)})
        temporary.rename(Path(folder, "gone"))
        temporary.touch()
        gateway.stop()
    assert "Traceback" not in gateway.log
