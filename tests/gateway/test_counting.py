import pytest

from tests.support.gateway import HI
from tests.support.replies import error, raw
from tests.support.tables import table

ROUTE = "/messages/count_tokens"
BILLING = {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1; cc_entrypoint=cli;"}


def count(gateway, model="model", **fields):
    return gateway.post(f"/v1{ROUTE}?beta=true", {"model": model, "messages": HI, **fields}).json()[
        "input_tokens"
    ]


@pytest.mark.parametrize(
    ("kind", "keeps_billing"), [("generic", False), ("llama.cpp", False), ("anthropic", True)]
)
def test_the_upstreams_own_count_is_used(start_upstream, start_gateway, kind, keeps_billing):
    upstream = start_upstream("both")
    upstream.on(ROUTE, {"input_tokens": 728})
    gateway = start_gateway(upstream.provider(kind=kind))
    assert count(gateway, system=[BILLING, {"type": "text", "text": "Be brief."}]) == 728
    assert (b"billing" in upstream.last.body) == keeps_billing
    assert "max_tokens" not in upstream.last.json


def test_the_estimate_covers_system_tools_and_messages_and_runs_no_model(upstream, start_gateway):
    gateway = start_gateway(upstream.provider())
    prose = "The quick brown fox jumps over the lazy dog. " * 100
    tool = {"name": "t", "description": prose, "input_schema": {"type": "object"}}
    for fields in ({"system": prose}, {"tools": [tool]}, {"messages": [{"role": "user", "content": prose}]}):
        assert 900 < count(gateway, **fields) < 1400
    assert [request.route for request in upstream.requests] == [ROUTE]


def test_a_failed_count_is_not_held_against_the_member(start_upstream, start_gateway):
    first, second = start_upstream("both"), start_upstream("both")
    gateway = start_gateway(
        first.provider("a") + second.provider("b") + table("groups.g", members=["a/m", "b/m"])
    )
    for fault in (error(500), raw("{}"), error(401), error(404)):
        first.on(ROUTE, fault)
        assert count(gateway, "group/g") > 0
    assert gateway.chat("group/g").headers["x-jan-model"] == "a/m"
