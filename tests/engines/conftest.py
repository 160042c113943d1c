import pytest


@pytest.fixture(autouse=True)
def scratch_environment(home, monkeypatch):
    for name in ("JAN_DATA_FOLDER", "HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in home.env.items():
        monkeypatch.setenv(name, value)
