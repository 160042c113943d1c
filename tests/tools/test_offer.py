import pytest
from hypothesis import given
from hypothesis import strategies as st

from jan_api.config.schema import Tools
from jan_api.conversation import Tool
from jan_api.tools.offer import Origin, judge, make_offer


def listings(servers):
    return {server: tuple(Tool(name, "", {}) for name in names) for server, names in servers.items()}


@pytest.mark.parametrize(
    ("policy", "server", "tool", "verdict"),
    [
        ({}, "files", "read", "allow"),
        ({"allow": []}, "files", "read", "deny"),
        ({"allow": ["files/*"]}, "files", "read", "allow"),
        ({"allow": ["files/*"]}, "web", "files/read", "deny"),
        ({"allow": ["read*"]}, "reader", "delete", "deny"),
        ({"deny": ["Files/WRITE*"]}, "files", "write_file", "deny"),
        ({"deny": ["fs/delete"]}, "files", "fs/delete", "deny"),
        ({"ask": ["fs/delete"]}, "files", "fs/delete", "ask"),
        ({"deny": ["write"], "ask": ["*"]}, "files", "write", "deny"),
        ({"allow": ["read"], "ask": ["write"]}, "files", "write", "ask"),
    ],
)
def test_deny_wins_then_ask_then_allow(policy, server, tool, verdict):
    assert judge(Tools(**policy), Origin(server, tool)) == verdict


def test_only_names_that_clash_get_a_prefix():
    servers = listings({"my files": ["read", "list"], "web": ["read"]})
    assert [tool.name for tool in make_offer(Tools(), servers).tools] == [
        "my_files__read",
        "list",
        "web__read",
    ]
    offer = make_offer(Tools(deny=["web/*"]), servers)
    assert [tool.name for tool in offer.tools] == ["read", "list"]
    assert offer.origins["read"] == Origin("my files", "read")


@given(
    st.dictionaries(st.text("a_ ", max_size=2), st.sets(st.sampled_from(["a", "a_", "a__a", "___a", "__a"])))
)
def test_every_tool_has_a_name_of_its_own(servers):
    offer = make_offer(Tools(), listings(servers))
    reached = [offer.origins[tool.name] for tool in offer.tools]
    assert reached == [Origin(server, name) for server, names in servers.items() for name in names]
