import pytest

from jan_api.upstream.pool import Pool


@pytest.mark.parametrize("host", ["192.168.1.5", "100.101.2.3", "studio.local", "host.docker.internal"])
def test_a_nearby_host_is_never_addressed_through_a_proxy(host, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    assert Pool(f"http://{host}/v1").target("/models") == "/v1/models"
    assert Pool("http://far.invalid/v1").target("/models") == "http://far.invalid/v1/models"
