import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import fork_server
from tests.support.gateway import Gateway
from tests.support.home import Home
from tests.support.llama import LlamaServer
from tests.support.upstream import Upstream

_REAL_TESTS = Path(__file__).parent / "real"
_LEFT_OUT = pytest.StashKey[int]()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.register_profile("thorough", settings.get_profile("seeded"), derandomize=False, max_examples=5000)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--real", action="store_true", help="also run long tests, and those with real programs")


def pytest_configure(config):
    config.addinivalue_line("markers", "real: needs real programs, or takes long; runs only with --real")
    fork_server.is_enabled = not config.getoption("--real")
    # A shell's background job ignores Ctrl-C, and the programs that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if _REAL_TESTS in item.path.parents:
            item.add_marker("real")
    if not config.getoption("--real"):
        real = [item for item in items if item.get_closest_marker("real")]
        items[:] = [item for item in items if not item.get_closest_marker("real")]
        config.hook.pytest_deselected(items=real)
        config.stash[_LEFT_OUT] = len(real)


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("--real") and (count := config.stash.get(_LEFT_OUT, "The")):
        terminalreporter.write_line(
            f"{count} tests that are long, or need real programs, were left out; --real runs them."
        )


@pytest.fixture
def home(tmp_path_factory):
    return Home(tmp_path_factory.mktemp("home"))


def _upstreams():
    started = []

    def start(*args, **options):
        started.append(Upstream(*args, **options))
        return started[-1]

    yield start
    for upstream in started:
        upstream.close()
    if crashes := [crash for upstream in started for crash in upstream.crashes]:
        raise crashes[0]


def _gateways(tmp_path_factory):
    with ExitStack() as cleanup:

        def start(toml="", *, home=None, wait=True, **options):
            gateway = Gateway(home or Home(tmp_path_factory.mktemp("home")), toml, **options)
            cleanup.callback(gateway.finish)
            if wait:
                gateway.wait_for_workers()
            return gateway

        yield start


def _llama_servers(tmp_path_factory):
    with ExitStack() as cleanup:

        def start(model, *args, **options):
            server = LlamaServer(Home(tmp_path_factory.mktemp("llama")), model, *args, **options)
            cleanup.callback(server.kill)
            server.wait_until(server.is_ready, "the model to load")
            return server

        yield start


@pytest.fixture
def start_llama(tmp_path_factory):
    yield from _llama_servers(tmp_path_factory)


@pytest.fixture(scope="module")
def start_module_llama(tmp_path_factory):
    yield from _llama_servers(tmp_path_factory)


@pytest.fixture
def start_upstream():
    yield from _upstreams()


@pytest.fixture(scope="module")
def start_module_upstream():
    yield from _upstreams()


@pytest.fixture
def upstream(start_upstream):
    return start_upstream()


@pytest.fixture
def start_gateway(tmp_path_factory, start_upstream):
    """Depends on the upstreams so that they outlive the gateway."""
    yield from _gateways(tmp_path_factory)


@pytest.fixture(scope="module")
def start_module_gateway(tmp_path_factory, start_module_upstream):
    yield from _gateways(tmp_path_factory)
