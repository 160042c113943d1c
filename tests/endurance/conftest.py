import asyncio

import pytest

from scripts.benchmark.rig import Rig


@pytest.fixture(scope="module")
def run():
    """Runs a coroutine of the benchmark's code to its end."""
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module")
def rig(run):
    started = run(Rig().__aenter__())
    yield started
    run(started.__aexit__())
