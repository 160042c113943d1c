"""A gateway whose `echo` tool needs approval, and readers of what it reports."""

import sys
from concurrent.futures import ThreadPoolExecutor

from prometheus_client.parser import text_string_to_metric_families

from tests.support.answers import Answer, Use
from tests.support.gateway import HI
from tests.support.home import REPOSITORY
from tests.support.tables import table
from tests.support.waiting import wait_until

OPERATOR = table("server", api_key="operator-secret")
ASKING = table("tools", ask=["echo"]) + table(
    "tools.servers.test", command=sys.executable, args=[str(REPOSITORY / "tests/tools/mcp_server.py")]
)


def add_key(gateway, name, *options):
    """Returns once every worker is likely to know the key."""
    key = gateway.cli("keys", "add", name, *options).stdout.strip()
    wait_until(lambda: all(gateway.get("/models", key=key).ok for _ in range(20)))
    return key


def in_background(function, *args, **options):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *args, **options)
    pool.shutdown(wait=False)
    return future


def ask_to_echo(gateway, upstream, arguments, key=None):
    """The future reply, and the approval that it waits for."""
    upstream.queue(Answer(calls=[Use("echo", arguments)]), Answer("Done."))
    reply = in_background(gateway.post, "/orchestrations", {"model": "model", "messages": HI}, key=key)
    (approval,) = wait_until(lambda: gateway.get("/approvals").json().get("approvals"), timeout=60)
    return reply, approval


def tool_result(upstream):
    return upstream.last.json["messages"][-1]["content"]


def status(gateway):
    return gateway.get("/status/data").json()


def metric(gateway, name, **labels):
    """The sum of the samples that have these labels."""
    families = text_string_to_metric_families(gateway.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"jan_api_{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())
