import pytest

from jan_api.errors import FieldError, UpstreamError
from tests.dialects.codecs import send
from tests.dialects.histories import EMPTY, Result, calls, named_choice, request, text, tool, user

LONG = "mcp__server__" + "x" * 52
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
TOOL_FIELDS = {"tools", "tool_choice", "parallel_tool_calls"}


def names(sent):
    return [entry.get("function", entry)["name"] for entry in sent["tools"]]


def deferred(name):
    return tool("messages", name, defer_loading=True)


def test_a_tool_is_translated_and_its_schema_repaired_for_both_kinds_of_upstream(client):
    body = request(client, tools=[tool(client, schema={}, description="Reads.")])
    assert send(client, body)["tools"] == [tool("chat", description="Reads.")]
    assert send(client, body, "anthropic")["tools"] == [tool("messages", description="Reads.")]


def test_a_repaired_tool_keeps_its_unknown_fields_only_in_its_own_dialect():
    extra = {"input_examples": [{}], "cache_control": {"type": "ephemeral"}, "eager_input_streaming": True}
    body = request("messages", tools=[tool("messages", schema={"type": "object"}, **extra)])
    assert send("messages", body, "anthropic")["tools"] == [tool("messages", **extra)]
    assert send("messages", body)["tools"] == [tool("chat")]


@pytest.mark.parametrize("kind", ["mlx", "anthropic"])
def test_an_empty_list_of_tools_goes_along_with_the_choice(client, kind):
    choice = {"type": "auto"} if client == "messages" else "auto"
    sent = send(client, request(client, tools=[], tool_choice=choice, parallel_tool_calls=True), kind)
    assert TOOL_FIELDS.isdisjoint(sent.body)


@pytest.mark.parametrize("kind", ["openai", "anthropic"])
def test_a_long_name_is_shortened_alike_in_tools_history_and_choice(client, kind):
    tools = [tool(client, name) for name in (LONG, LONG + "y", LONG[:64])]
    turns = [user("Hi"), calls("a", name=LONG), Result("a")]
    sent = send(client, request(client, *turns, tools=tools, tool_choice=named_choice(client, LONG)), kind)
    short, other, unchanged = names(sent)
    assert (len(short), len(other), unchanged) == (64, 64, LONG[:64])
    assert sent.names == {short: LONG, other: LONG + "y"}
    assert LONG.encode() not in sent.raw and sent.raw.count(short.encode()) == 3


@pytest.mark.parametrize(("openai", "anthropic"), [("auto", "auto"), ("required", "any"), ("none", "none")])
def test_each_tool_choice_is_translated(client, openai, anthropic):
    choice = {"type": anthropic} if client == "messages" else openai
    body = request(client, tools=[tool(client)], tool_choice=choice)
    assert send(client, body)["tool_choice"] == openai
    assert send(client, body, "anthropic")["tool_choice"] == {"type": anthropic}


def test_one_call_at_a_time_is_translated_both_ways():
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    body = request("messages", tools=[tool("messages")], tool_choice=choice)
    assert send("messages", body)["parallel_tool_calls"] is False
    body = request("chat", tools=[tool("chat")], parallel_tool_calls=False)
    assert send("chat", body, "anthropic")["tool_choice"] == choice


def test_a_named_choice_becomes_the_only_tool_where_names_are_not_supported(client):
    body = request(
        client, tools=[tool(client, "read"), tool(client, "list")], tool_choice=named_choice(client, "list")
    )
    sent = send(client, body, "llama.cpp")
    assert (names(sent), sent["tool_choice"]) == (["list"], "required")
    assert send(client, body, "openai")["tool_choice"] == named_choice("chat", "list")
    assert send(client, body, "anthropic")["tool_choice"] == named_choice("messages", "list")


def test_a_choice_of_a_tool_that_is_not_offered_is_refused(client):
    with pytest.raises(FieldError, match="`tool_choice` names a tool that is not in `tools`"):
        send(client, request(client, tools=[tool(client)], tool_choice=named_choice(client, "gone")))


def test_an_engine_that_ignores_the_choice_none_gets_no_tools():
    sent = send("chat", request("chat", tools=[tool("chat")], tool_choice="none"), "llama.cpp")
    assert TOOL_FIELDS.isdisjoint(sent.body)


def test_a_hosted_tool_passes_to_its_vendor():
    assert send("messages", request("messages", tools=[WEB_SEARCH]), "anthropic")["tools"] == [WEB_SEARCH]


@pytest.mark.parametrize(("kind", "dialect"), [("generic", "chat"), ("llama.cpp", "messages")])
def test_a_hosted_tool_is_refused_alone_or_chosen_and_left_out_beside_others(kind, dialect):
    both = [WEB_SEARCH, tool("messages")]
    for fields in (
        {"tools": both[:1]},
        {"tools": both, "tool_choice": named_choice("messages", "web_search")},
    ):
        with pytest.raises(UpstreamError, match="`web_search_20250305` is run by its vendor") as refusal:
            send("messages", request("messages", **fields), kind, dialect=dialect)
        assert refusal.value.status == 400
    sent = send("messages", request("messages", tools=both), kind, dialect=dialect)
    assert (names(sent), sent.dropped) == (["read"], ["web_search_20250305"])


def test_a_deferred_tool_is_hidden_until_a_search_has_found_it():
    tools = [tool("messages", "ToolSearch"), deferred(LONG), deferred("DeferredToolPlaceholder")]
    assert names(send("messages", request("messages", tools=tools))) == ["ToolSearch"]
    found = Result("a", [{"type": "tool_reference", "tool_name": LONG}])
    body = request("messages", user("Hi"), calls("a", name="ToolSearch"), found, tools=tools)

    sent = send("messages", body)
    _, short = names(sent)
    assert sent["messages"][2]["content"] == f"The tool {short} is now available."

    sent = send("messages", body, dialect="messages")
    assert sent["tools"][1] == {"name": short, "input_schema": EMPTY}
    assert sent["messages"][2]["content"][0]["content"] == [text(f"The tool {short} is now available.")]

    sent = send("messages", body, "anthropic")
    assert sent["tools"] == [tools[0], deferred(short), tools[2]]
    assert sent["messages"][2]["content"][0]["content"] == [{"type": "tool_reference", "tool_name": short}]


def test_deferred_tools_are_all_offered_when_nothing_could_load_them():
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    body = request("messages", tools=[hosted, tool("messages", "search_files"), deferred("later")])
    assert names(send("messages", body)) == ["search_files", "later"]


def test_a_strict_tool_gets_a_schema_that_anthropic_can_enforce():
    schema = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 9}}}
    (sent,) = send("chat", request("chat", tools=[tool("chat", schema=schema, strict=True)]), "anthropic")[
        "tools"
    ]
    assert sent["strict"] is True and sent["input_schema"]["additionalProperties"] is False
    assert sent["input_schema"]["properties"]["n"] == {"type": "integer", "description": "(maximum: 9)"}
