"""A gateway with priced, unpriced and free models, for the tests of costs, budgets and traces."""

import itertools

from tests.access.clients import KEYED, add_key
from tests.support.tables import table
from tests.support.waiting import wait_until

PRICE = {"input": 3.0, "output": 15.0, "cached": 0.3, "cache_write": 3.75}
_NAMES = (f"key-{number}" for number in itertools.count())


def config(cloud, box, server="", **provider):
    """`paid` and `claude` have PRICE, `unpriced` and `gratis` are hosted too, and `free` is local."""
    return "".join(
        [
            KEYED + server,
            cloud.provider("cloud", dialect="openai", models=["paid", "unpriced", "gratis"], **provider),
            cloud.provider("anthropic", dialect="anthropic", models=["claude"]),
            box.provider("box", dialect="openai", models=["free"], hosted=False),
            table("models.paid", price=PRICE),
            table("models.gratis", price={"input": 0, "output": 0}),
            table("models.claude", price=PRICE),
            table("groups.paid-first", members=["paid", "free"]),
            table("groups.free-first", members=["free", "paid"]),
        ]
    )


def new_key(gateway, *options):
    return add_key(gateway, next(_NAMES), *options)


def trace_of(gateway, reply):
    """Once the call has been recorded, which is just after its client has the answer."""

    def ended():
        found = gateway.get(f"/status/trace/{reply.headers['x-request-id']}")
        return found.ok and not found.json()["in_flight"] and found.json()

    return wait_until(ended, "the call to be recorded")


def budget_of(gateway, key):
    return gateway.get("/key", key=key).json()["budget"]
