"""`pull`, `rm` and `serve --model REPO`, with the real huggingface_hub against a stand-in hub."""

import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from huggingface_hub import scan_cache_dir

from jan_api.cli import download
from tests.engines import scripted_llama
from tests.engines.files import write_gguf, write_projector
from tests.engines.stand_in_hub import Hub
from tests.support.tables import table
from tests.support.waiting import wait_until

REPO = "maker/Eye-GGUF"


@pytest.fixture
def hub(tmp_path):
    files = {
        name: write_gguf(tmp_path / "file", name=name).read_bytes()
        for name in (
            "eye-Q4_K_M.gguf",
            "Q8_0/eye-Q8_0-00001-of-00002.gguf",
            "Q8_0/eye-Q8_0-00002-of-00002.gguf",
        )
    }
    with Hub() as hub:
        hub.repos[REPO] = files | {"mmproj-F16.gguf": write_projector(tmp_path / "file").read_bytes()}
        hub.repos["maker/apple"] = {
            "config.json": b'{"max_position_embeddings": 99}',
            "model.safetensors": b"1",
        }
        yield hub


@pytest.fixture
def engine(tmp_path):
    return table("engines.llamacpp", command=scripted_llama.install(tmp_path))


def cache_of(home):
    return home.path / ".cache/huggingface/hub"


def cached(home):
    """As huggingface_hub sees them."""
    found = scan_cache_dir(cache_of(home))
    assert not found.warnings
    return sorted(file.file_name for repo in found.repos for it in repo.revisions for file in it.files)


def fetch_as_another_program(home, hub):
    script = f"import huggingface_hub as hub; hub.hf_hub_download('{REPO}', 'eye-Q4_K_M.gguf')"
    assert home.run(["python", "-c", script], env=hub.env).returncode == 0


def ids(gateway):
    return [model["id"] for model in gateway.get("/models").json()["data"]]


def test_pulled_models_are_served_at_once_and_rm_leaves_what_another_needs(start_gateway, hub, engine):
    gateway = start_gateway(engine)
    for name in (f"hf.co/{REPO.lower()}", f"{REPO}:q8_0", "maker/apple"):
        assert "is here" in gateway.cli("pull", name, env=hub.env).stdout
    assert ids(gateway) == [f"{REPO}:Q8_0", f"{REPO}:Q4_K_M", "maker/apple"]
    assert gateway.chat(f"{REPO}:Q8_0").ok
    assert len(hub.downloads) == 6

    assert "names several" in gateway.cli("rm", REPO).stderr
    for name in (f"{REPO}:Q4_K_M", "maker/apple"):
        assert gateway.cli("rm", name).returncode == 0
    assert ids(gateway) == [f"{REPO}:Q8_0"]
    assert "mmproj-F16.gguf" in cached(gateway.home)
    assert gateway.cli("rm", REPO).returncode == 0
    assert (ids(gateway), list(cache_of(gateway.home).iterdir())) == ([], [])


def test_a_model_answers_to_the_name_that_pulled_it_and_not_through_a_hosted_glob(
    start_gateway, upstream, hub, engine
):
    gateway = start_gateway(engine + upstream.provider(hosted=True) + '[aliases]\n"*" = "model"\n')
    assert gateway.cli("pull", REPO, env=hub.env).returncode == 0
    for name in (REPO, f"hf.co/{REPO}:latest", f"hf.co/{REPO}:Q4_K_M", f"{REPO}:Q4_K_M".lower()):
        assert gateway.chat(name).headers["x-jan-model"] == f"{REPO}:Q4_K_M"
    assert "Unloaded" in gateway.cli("unload", REPO).stdout


def test_rm_deletes_nothing_that_another_program_fetched(home, hub):
    fetch_as_another_program(home, hub)
    assert "not ours to delete" in home.cli("rm", f"{REPO}:Q4_K_M").stderr
    assert home.cli("pull", REPO, env=hub.env).returncode == 0
    assert [name for name, _ in hub.downloads] == ["eye-Q4_K_M.gguf", "mmproj-F16.gguf"]
    assert "was not fetched by this pull" in home.cli("rm", REPO).stderr
    assert cached(home) == ["eye-Q4_K_M.gguf"]


def test_rm_waits_for_a_pull_and_leaves_what_another_program_then_fetched(home, hub):
    hub.stalls["eye-Q4_K_M.gguf"] = 10
    command = [sys.executable, "-m", "jan_api", "pull", REPO]
    with subprocess.Popen(command, env=home.env | hub.env, stderr=subprocess.DEVNULL) as pull:
        try:
            wait_until(lambda: len(hub.downloads) == 2, "the pull to reach the weights")
            assert "A pull from that repo is running" in home.cli("rm", REPO).stderr
        finally:
            pull.send_signal(signal.SIGKILL)
    fetch_as_another_program(home, hub)
    assert home.cli("rm", REPO).returncode == 0
    assert cached(home) == ["eye-Q4_K_M.gguf"]
    assert len(list(cache_of(home).glob("*/blobs/*"))) == 1


def test_a_new_version_replaces_the_old_one_only_once_it_is_whole(start_gateway, hub):
    gateway = start_gateway()
    assert gateway.cli("pull", "Maker/Apple", env=hub.env).returncode == 0
    hub.repos["maker/apple"]["model.safetensors"], hub.is_damaging = b"22", True
    assert gateway.cli("pull", "maker/apple", env=hub.env).returncode == 1
    assert ids(gateway) == ["maker/apple"]
    hub.is_damaging = False
    assert gateway.cli("pull", "maker/apple", env=hub.env).returncode == 0
    assert (ids(gateway), cached(gateway.home)) == (["maker/apple"], ["config.json", "model.safetensors"])
    assert b"1" not in [path.read_bytes() for path in cache_of(gateway.home).glob("*/blobs/*")]


def test_another_revision_is_not_passed_off_as_main(home, hub):
    assert home.cli("pull", "hf.co/maker/apple/tree/v1", env=hub.env).returncode == 0
    assert not list(cache_of(home).glob("*/refs/main"))


def test_a_gated_repo_needs_a_token(home, hub):
    hub.gated.add(REPO)
    assert "accept its terms" in home.cli("pull", REPO, env=hub.env).stderr
    assert home.cli("pull", REPO, env=hub.env | {"HF_TOKEN": "hf_dummy"}).returncode == 0


def test_a_file_that_the_disk_cannot_name_is_an_error(home, hub):
    hub.repos[REPO] = {"x" * 300 + ".gguf": b"GGUF"}
    for _ in range(2):
        assert "could not be downloaded: [Errno" in home.cli("pull", REPO, env=hub.env).stderr
    assert home.cli("rm", REPO).returncode == 0


def test_serve_pulls_a_model_once_and_then_needs_no_network(start_gateway, home, hub, engine):
    for env in (hub.env, {}):
        gateway = start_gateway(engine, home=home, args=["--model", f"https://hf.co/{REPO}"], env=env)
        assert ids(gateway) == [f"{REPO}:Q4_K_M"]
        gateway.stop()


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        ("maker/none", {}, "answered 401; check the name"),
        ("llama3", {}, "write OWNER/NAME"),
        (REPO, {"claimed_size": 10**15}, "2,000,000.0 GB of disk"),
        (REPO, {"is_damaging": True}, "arrived damaged"),
    ],
)
def test_a_pull_that_cannot_work_says_why_and_keeps_no_file(home, hub, name, fault, cause):
    vars(hub).update(fault)
    result = home.cli("pull", name, env=hub.env)
    assert (result.returncode != 0, cause in result.stderr) == (True, True), result.stderr
    assert not [path for path in cache_of(home).glob("models--*/**/*") if path.is_file()]


def test_too_little_memory_and_no_mlx_are_named_before_the_download(monkeypatch, capsys):
    monkeypatch.setattr(download, "total_memory", lambda: 8 * 10**9)
    monkeypatch.setattr(download, "mlx_program", lambda _: SimpleNamespace(missing="not installed"))
    choice = SimpleNamespace(kind="mlx", repo="maker/apple")
    download.warn_first(SimpleNamespace(size=9 * 10**9, bytes_missing=lambda: 1, choice=choice))
    said = capsys.readouterr().err
    assert "It takes 9.0 GB and more for its context, and this machine has 8.0 GB" in said
    assert "which need MLX" in said


def test_a_cached_model_that_a_server_already_runs_is_left_to_it(start_gateway, start_upstream, home, engine):
    for name in ("eye-Q4_K_M", "eye-Q8_0"):
        write_gguf(cache_of(home) / f"models--maker--Eye-GGUF/snapshots/abc/{name}.gguf")
    upstream = start_upstream(models=[f"{REPO}:Q8_0"])
    gateway = start_gateway(engine + upstream.provider("box", kind="llama.cpp", models=[]), home=home)
    assert ids(gateway) == [f"{REPO}:Q8_0", f"{REPO}:Q4_K_M"]
    assert gateway.chat(f"{REPO}:Q8_0").headers["x-jan-model"] == f"box/{REPO}:Q8_0"
