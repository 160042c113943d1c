"""Damaged requests go through a real gateway: its readers, its repairs and the writers for each upstream."""

import itertools
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.json import encode

from jan_api.config.schema import Kind
from scripts.benchmark import replies
from scripts.benchmark.client import Connection, Request
from scripts.benchmark.prompts import MODEL
from scripts.benchmark.rig import ANTHROPIC_MODEL
from tests.endurance.mutations import PLAIN_VALUES, mutated, places, replaced
from tests.endurance.samples import SAMPLES

KINDS = get_args(Kind)
each_route = pytest.mark.parametrize("route", SAMPLES)


@pytest.fixture(scope="module")
def send(run, rig):
    """Sends a body to a model of each kind, and gives the statuses. None may be the server's fault."""
    providers = (
        rig.provider(f"p{n}", kind, "", "/strict") + f'kind = "{kind}"\n' for n, kind in enumerate(KINDS)
    )
    ours = run(rig.start_ours("".join(providers)))

    async def ask(route, body, model):
        exchange = await connection.ask(Request(route, encode({"model": model} | body)))
        _, error = replies.read(exchange)
        assert exchange.status in (200, 400) and (exchange.status == 400) == bool(error), (model, error)
        return exchange.status

    with Connection(ours.address) as connection:
        yield lambda route, body, models=KINDS: [run(ask(route, body, model)) for model in models]
    ours.service.finish()


@each_route
def test_the_samples_are_valid(send, route):
    assert send(route, SAMPLES[route], (MODEL, ANTHROPIC_MODEL)) == [200, 200]


@each_route
def test_every_single_change_is_served_or_refused(send, route):
    sample, kinds, statuses = SAMPLES[route], itertools.cycle(KINDS), set()
    for (path, _), value in itertools.product(places(sample), PLAIN_VALUES):
        statuses.update(send(route, replaced(sample, path, value), ("anthropic", next(kinds))))
    assert statuses == {200, 400}


@each_route
@given(data=st.data())
def test_several_changes_are_served_or_refused(send, route, data):
    assert len(send(route, data.draw(mutated(SAMPLES[route], SAMPLES)))) == len(KINDS)
