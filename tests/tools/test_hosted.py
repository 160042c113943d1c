"""Hosted tools that the gateway serves, beside a client's own: real SDKs, two workers, a real MCP server."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import anthropic
import pytest
from openai.types.responses import Response

from tests.access.clients import KEYED, add_key
from tests.dialects.clients import MESSAGES_EVENT, RESPONSES_EVENT
from tests.support.answers import Answer, Use
from tests.support.gateway import HI
from tests.support.replies import error, read_events
from tests.support.tables import table
from tests.support.waiting import wait_until
from tests.tools.rig import search_config
from tests.tools.search_server import PAGES
from tests.tools.test_mending import SCRIPT

URLS = [url for _, url, _ in PAGES]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
WEB = {"type": "web_search"}
MCP = {"type": "mcp", "server_label": "web", "require_approval": "never"}
CLOCK = {"name": "clock", "input_schema": {"type": "object"}}
CLOCK_FUNCTION = {"type": "function", "name": "clock", "parameters": {"type": "object"}}
each_mode = pytest.mark.parametrize("stream", [False, True])


def search(query, id=None):
    return Use("web_search", {"query": query}, id or f"call_{query}")


class Stage:
    def __init__(self, gateway, upstream, vendor, journal):
        self.gateway, self.upstream, self.vendor, self._journal = gateway, upstream, vendor, journal

    def reset(self):
        self.upstream.reset()
        self.vendor.reset()
        self._journal.write_text("")
        return self

    @property
    def journal(self):
        return sorted(self._journal.read_text().splitlines())

    @property
    def offered(self):
        return [tool["function"]["name"] for tool in self.upstream.last.json.get("tools", ())]

    def post(self, path, key=None, **fields):
        ask = {"messages": HI, "max_tokens": 99} if path == "/messages" else {"input": HI}
        return self.gateway.post(path, {"model": "model", **ask, **fields}, key=key)

    def message(self, stream=False, **fields):
        client, fields = (
            self.gateway.anthropic(),
            {"model": "model", "max_tokens": 99, "messages": HI} | fields,
        )
        if not stream:
            return anthropic.types.Message.model_validate(client.messages.create(**fields).to_dict())
        with client.messages.stream(**fields) as events:
            return events.get_final_message()

    def respond(self, stream=False, key=None, **fields):
        """The response as JSON, once the SDK's types have accepted all of it."""
        reply = self.post("/responses", key, stream=stream, **fields)
        assert reply.ok, reply.text
        if not stream:
            return Response.model_validate(reply.json()) and reply.json()
        events = read_events(reply.content)
        assert [RESPONSES_EVENT.validate_python(it).sequence_number for it in events] == [*range(len(events))]
        done = [it["item"] for it in events if it["type"] == "response.output_item.done"]
        assert done == events[-1]["response"]["output"]
        return events[-1]["response"]

    def assert_each_prompt_extends_the_last(self):
        bodies = [request.json for request in self.upstream.requests]
        for earlier, later in pairwise(bodies):
            assert later["messages"][: len(earlier["messages"])] == earlier["messages"]
            assert later["tools"] == earlier["tools"]

    def last_turn(self):
        """The ids of the model's last calls, and the results that follow them."""
        messages = self.upstream.last.json["messages"]
        at = max(at for at, it in enumerate(messages) if it.get("tool_calls"))
        results = {it["tool_call_id"]: it["content"] for it in messages[at + 1 :] if it["role"] == "tool"}
        assert list(results) == [call["id"] for call in messages[at]["tool_calls"]]
        return results


@pytest.fixture(scope="module")
def _stage(start_module_gateway, start_module_upstream, tmp_path_factory):
    upstream, vendor = start_module_upstream(), start_module_upstream("all")
    journal = tmp_path_factory.mktemp("web")
    toml = (
        search_config(journal / "calls", ask=["order"])
        + table("tools.servers.gone", command="false")
        + upstream.provider(kind="vllm")
        + vendor.provider("anthropic", kind="anthropic", models=["claude"])
        + vendor.provider("openai", kind="openai", models=["gpt"])
        + table("groups.both", members=["claude", "model"])
    )
    return Stage(start_module_gateway(toml, args=["--workers", "2"]), upstream, vendor, journal / "calls")


@pytest.fixture
def stage(_stage):
    return _stage.reset()


def kinds(response):
    return [item["type"] for item in response["output"] if item["type"] != "reasoning"]


@each_mode
def test_a_messages_client_gets_the_search_and_its_sources(stage, stream):
    stage.upstream.queue(Answer("I will look.", [search("quince")]), Answer("Membrillo."))
    message = stage.message(stream, tools=[SEARCH], tool_choice={"type": "tool", "name": "web_search"})

    before, use, result, after = message.content
    assert (before.text, use.input, after.text) == ("I will look.", {"query": "quince"}, "Membrillo.")
    assert (result.tool_use_id, [(it.title, it.url) for it in result.content]) == (
        use.id,
        [it[:2] for it in PAGES],
    )
    assert (message.stop_reason, message.usage.server_tool_use.web_search_requests) == ("end_turn", 1)
    assert (message.usage.input_tokens, stage.journal, stage.offered) == (22, ["quince"], ["web_search"])
    assert "It is called membrillo." in stage.last_turn()["call_quince"]


@each_mode
def test_a_responses_client_gets_the_search_and_citations(stage, stream):
    stage.upstream.queue(Answer(calls=[search("quince")]), Answer(f"See {URLS[1]}."))
    response = stage.respond(stream, tools=[WEB], tool_choice={"type": "web_search_preview"})

    call, message = response["output"][0], response["output"][-1]
    assert (kinds(response), call["status"]) == (["web_search_call", "message"], "completed")
    assert (call["action"]["query"], [it["url"] for it in call["action"]["sources"]]) == ("quince", URLS)
    assert [(it["url"], it["title"]) for it in message["content"][0]["annotations"]] == [
        (URLS[1], PAGES[1][0])
    ]


@each_mode
def test_a_messages_client_gets_citations_and_anthropic_never_does(stage, stream):
    stage.upstream.queue(
        Answer(calls=[search("a")]), Answer(f"See [it]({URLS[1]}), {URLS[1]} and https://c.example.")
    )
    said = stage.message(stream, tools=[SEARCH]).to_dict()["content"]
    assert [(it["title"], it["url"]) for it in said[-1]["citations"]] == [PAGES[1][:2]]

    del said[1]["content"][0]
    assert stage.post(
        "/messages", model="claude", messages=[*HI, {"role": "assistant", "content": said}, *HI]
    ).ok
    sent = json.dumps(stage.vendor.last.json)
    assert "no longer at hand" in sent and not any(it in sent for it in ("encrypted_", "srvtoolu"))


@each_mode
def test_claude_codes_search_is_made_whatever_the_model_does(stage, stream):
    order = [{"role": "user", "content": "Perform a web search for the query: quince"}]
    options = {
        "system": "Search.",
        "messages": order,
        "tools": [SEARCH | {"allowed_domains": ["food.example"]}],
    }
    use, result, _ = stage.message(stream, tool_choice={"type": "auto"}, **options).content
    assert (use.input, [it.url for it in result.content]) == ({"query": "quince"}, URLS[:1])
    assert len(stage.upstream.requests) == 1 and "membrillo" in "".join(stage.last_turn().values())

    assert len(stage.message(stream, tool_choice={"type": "none"}, **options).content) == 1
    assert stage.journal == ["quince site:food.example"]


def test_codex_can_search_apart_from_a_model(stage):
    def ask(key, **commands):
        settings = {"filters": {"blocked_domains": ["shop.example"]}}
        return stage.gateway.post("/alpha/search", {"commands": commands, "settings": settings}, key=key)

    key = add_key(stage.gateway, "codex")
    queries = [{"q": "a"}, {"q": "b", "domains": ["wiki.example"]}, {"q": "fail"}]
    _, a, b, failed = (
        ask(key, search_query=queries, open=[{"ref_id": URLS[0]}]).json()["output"].split("Results for")
    )
    assert "membrillo" in a and "cheap" not in a and "autumn" in b and "membrillo" not in b
    assert "ERROR" in failed and "Only `search_query`" in failed
    assert "`commands.search_query[0].q`" in ask(key, search_query=[{}]).text
    assert "over 8" in ask(key, search_query=queries * 3).text
    assert ask(add_key(stage.gateway, "secret", "--local-only"), search_query=queries).status_code == 403
    assert stage.journal == ["a", "b site:wiki.example", "fail"]

    def recorded():
        return [
            row for row in stage.gateway.get("/status/data").json()["recent"] if row["key_name"] == "codex"
        ]

    assert [(row["route"], row["tool_calls"]) for row in wait_until(recorded)] == [("/alpha/search", 3)]


def mixed_turns():
    calls = [search("b"), Use("clock", id="call_clock"), search("fail")]
    return (
        Answer("First.", [search("a")], "Hm."),
        Answer("Then.", calls, "So."),
        Answer("Done."),
        Answer("Bye."),
    )


def check_mixed_turns(stage):
    results = stage.last_turn()
    assert list(results) == ["call_b", "call_clock", "call_fail"]
    assert "membrillo" in results["call_b"] and results["call_clock"] == "noon"
    assert results["call_fail"].startswith("ERROR")
    assert (stage.journal, len(stage.upstream.requests)) == (["a", "b", "fail"], 4)
    stage.assert_each_prompt_extends_the_last()


@each_mode
def test_a_mixed_turn_in_messages(stage, stream):
    stage.upstream.queue(*mixed_turns())
    first = stage.message(stream, tools=[SEARCH, CLOCK])
    assert (first.stop_reason, first.content[-1].content.error_code) == ("tool_use", "unavailable")
    assert (first.usage.input_tokens, first.usage.output_tokens) == (11, 14)
    (use,) = [block for block in first.content if block.type == "tool_use"]

    result = {"type": "tool_result", "tool_use_id": use.id, "content": "noon"}
    history = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = stage.message(stream, tools=[SEARCH, CLOCK], messages=history)
    stage.message(
        tools=[SEARCH, CLOCK], messages=[*history, {"role": "assistant", "content": second.content}, *HI]
    )
    check_mixed_turns(stage)


@pytest.mark.parametrize("way", ["whole", "streamed", "previous", "references"])
def test_a_mixed_turn_in_responses(stage, way):
    stage.upstream.queue(*mixed_turns())
    options = {"tools": [WEB, CLOCK_FUNCTION], "store": way in ("previous", "references")}
    history, more = [], HI
    for answer in ([{"type": "function_call_output", "call_id": "call_clock", "output": "noon"}], HI, []):
        response = stage.respond(way == "streamed", input=history + more, **options)
        if way == "previous":
            options["previous_response_id"] = response["id"]
        elif way == "references":
            history += more + [{"type": "item_reference", "id": it["id"]} for it in response["output"]]
        else:
            history += more + response["output"]
        more = answer
    check_mixed_turns(stage)


def test_results_reach_no_other_key_and_a_damaged_token_is_refused(stage):
    stage.upstream.queue(Answer(calls=[search("a"), Use("clock")]))
    call, token, _ = stage.respond(tools=[WEB, CLOCK_FUNCTION])["output"]
    other = add_key(stage.gateway, "other")

    stage.respond(key=other, input=[*HI, call, *HI], tools=[WEB])
    assert "membrillo" not in json.dumps(stage.upstream.last.json)
    reference = {"type": "item_reference", "id": token["id"]}
    assert stage.post("/responses", other, input=[*HI, call, reference]).status_code == 400
    token["encrypted_content"] = token["encrypted_content"][:-9]
    assert "is damaged" in stage.post("/responses", input=[*HI, call, token]).text


def test_a_vendors_own_search_is_relayed_and_gets_our_earlier_ones_as_plain_calls(stage):
    stage.upstream.queue(*[Answer(calls=[search("a")]), Answer("Found.")] * 2)
    said = stage.post("/messages", tools=[SEARCH]).json()["content"]
    output = stage.respond(tools=[WEB])["output"]

    history = [*HI, {"role": "assistant", "content": said}, *HI]
    assert stage.post("/messages", model="claude", tools=[SEARCH], messages=history).ok
    assert stage.post("/responses", model="gpt", tools=[WEB], input=[*HI, *output, *HI]).ok
    assert [it.json["tools"] for it in stage.vendor.requests] == [[SEARCH], [WEB]]
    for sent in (json.dumps(it.json) for it in stage.vendor.requests):
        assert "membrillo" in sent and not any(
            it in sent for it in ("jancall", "srvtoolu", "web_search_call")
        )


def test_a_group_with_one_member_that_cannot_search_has_ours(stage):
    stage.vendor.queue(Answer(calls=[search("a")]), Answer("Found."))
    assert stage.message(model="group/both", tools=[SEARCH]).content[1].content[0].url == URLS[0]
    assert "input_schema" in stage.vendor.last.json["tools"][0]


def test_domain_filters_hold_for_the_model_and_the_client(stage):
    stage.upstream.queue(*[Answer(calls=[search("a")]), Answer("Found.")] * 2)
    message = stage.message(tools=[SEARCH | {"blocked_domains": ["food.example"]}])
    assert [it.url for it in message.content[1].content] == URLS[1:]
    assert "membrillo" not in stage.last_turn()["call_a"]

    response = stage.respond(tools=[WEB | {"filters": {"allowed_domains": ["wiki.example"]}}])
    assert [it["url"] for it in response["output"][0]["action"]["sources"]] == [URLS[1]]
    assert "autumn" in (seen := stage.last_turn()["call_a"]) and "cheap" not in seen
    assert stage.journal == ["a", "a site:wiki.example"]


def test_past_its_limit_a_search_is_not_run_and_the_model_has_to_answer(stage):
    stage.upstream.queue(*[Answer(calls=[search("a")]), Answer(calls=[search("b")]), Answer("Enough.")] * 2)
    events = read_events(stage.post("/messages", tools=[SEARCH | {"max_uses": 1}], stream=True).content)
    blocks = [MESSAGES_EVENT.validate_python(it).content_block for it in events if "content_block" in it]
    assert (blocks[3].content.error_code, stage.journal, stage.offered) == ("max_uses_exceeded", ["a"], [])

    reply = stage.post("/responses", tools=[WEB, CLOCK_FUNCTION], max_tool_calls=1)
    assert [it["status"] for it in reply.json()["output"] if "action" in it] == ["completed", "failed"]
    assert (stage.offered, reply.headers.get("x-jan-dropped")) == (["clock"], None)


def test_the_last_turn_has_no_search(stage):
    stage.upstream.queue(Answer(calls=[search("a")]), Answer("Enough."))
    for most in (2, 1):
        tools = [SEARCH, {"type": "web_fetch_20250910", "name": "web_fetch"}]
        assert stage.post("/messages", tools=tools, max_turns=most).ok
        assert stage.offered == []


def test_a_tool_that_anthropic_defines_is_still_the_clients(stage):
    stage.vendor.queue(Answer(calls=[Use("bash", {"command": "ls"})]))
    message = stage.message(model="group/both", tools=[SEARCH, {"type": "bash_20250124", "name": "bash"}])
    assert (message.stop_reason, message.content[0].name) == ("tool_use", "bash")


def test_a_choice_of_allowed_tools_tells_servers_apart(stage):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "mcp", "server_label": "web"}]}
    assert stage.post("/responses", tools=[MCP, MCP | {"server_label": "gone"}, WEB], tool_choice=choice).ok
    assert stage.offered == ["find", "price", "order"]


def test_an_answer_in_json_has_the_searches_but_no_earlier_remarks(stage):
    stage.upstream.queue(Answer("Let me see.", [search("a")]), Answer('{"a": 1}'))
    response = stage.respond(True, tools=[WEB], text={"format": {"type": "json_object"}})
    assert kinds(response) == ["web_search_call", "message"]
    assert response["output"][-1]["content"][0]["text"] == '{"a": 1}'


def test_a_clients_tool_keeps_its_name(stage):
    stage.upstream.queue(Answer(calls=[search("a")]))
    response = stage.respond(tools=[WEB, CLOCK_FUNCTION | {"name": "web_search"}])
    assert (kinds(response), stage.offered) == (["function_call"], ["web_search", "web__web_search"])


def test_any_key_may_search_and_gets_no_other_tool_by_it(stage):
    key = add_key(stage.gateway, "plain")
    stage.upstream.queue(Answer(calls=[Use("price", {"fruit": "fig"}), search("a")]), Answer("Done."))
    response = stage.respond(key=key, tools=[WEB])
    assert [run["outcome"] for run in response["jan_tool_calls"]] == ["unknown", "ok"]
    assert (kinds(response), stage.journal) == (["web_search_call", "message"], ["a"])
    assert stage.post("/responses", key, tools=[WEB, MCP]).status_code == 403

    stage.respond(key=add_key(stage.gateway, "narrow", "--tool", "web/price"), tools=[WEB, MCP])
    assert stage.offered == ["price", "web_search"]


def test_a_local_only_key_never_searches(stage):
    key = add_key(stage.gateway, "private", "--local-only", "--tools")
    assert "local-only" in stage.post("/messages", key, tools=[SEARCH]).json()["error"]["message"]
    reply = stage.post("/responses", key, tools=[WEB, MCP])
    assert (reply.headers["x-jan-dropped"], stage.offered) == ("web_search", ["price", "order"])
    listing = stage.gateway.post("/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}, key=key)
    assert [tool["name"] for tool in listing.json()["result"]["tools"]] == ["price", "order"]
    assert stage.gateway.get("/models/model", key=key).json()["web_search"] == []


def test_a_failure_after_a_search_is_not_to_be_retried(stage):
    stage.upstream.queue(Answer(calls=[search("a")]), error(400, "No."))
    assert stage.post("/messages", tools=[SEARCH]).headers["x-should-retry"] == "false"


@each_mode
def test_the_mcp_tool_names_one_of_our_servers(stage, stream):
    calls = [Use("price", {"fruit": "fig"}, "call_1"), Use("price", {}, "call_2")]
    stage.upstream.queue(Answer(calls=calls), Answer("Three."))
    tools = [MCP | {"allowed_tools": {"read_only": True}}]
    response = stage.respond(stream, tools=tools, tool_choice={"type": "mcp", "server_label": "web"})

    listing, good, _, bad, *_ = response["output"]
    assert ([it["name"] for it in listing["tools"]], stage.offered) == (["price"], ["price"])
    assert (good["server_label"], good["name"], good["output"]) == ("web", "price", "3 doubloons")
    assert (bad["status"], bad["output"], stage.journal) == ("failed", None, ["price fig"])
    assert kinds(stage.respond(stream, tools=tools, input=[*HI, *response["output"], *HI])) == ["message"]
    stage.assert_each_prompt_extends_the_last()


@each_mode
def test_a_client_approves_calls_unless_it_says_never(stage, stream):
    calls = [Use("price", {"fruit": it}, f"call_{it}") for it in ("fig", "nut")] + [
        Use("find", {"terms": "a"})
    ]
    stage.upstream.queue(Answer(calls=calls), Answer("Three."), Answer("Bye."))
    tools = [MCP | {"require_approval": {"never": {"tool_names": ["find"]}}}]
    output = stage.respond(stream, tools=tools)["output"]
    questions = [it["id"] for it in output if it["type"] == "mcp_approval_request"]
    assert stage.journal == ["a"]

    answers = [
        {"type": "mcp_approval_response", "approval_request_id": id, "approve": approve}
        for id, approve in zip(questions, (True, False), strict=True)
    ]
    history = [*HI, *output, *answers]
    second = stage.respond(stream, tools=tools, input=history)
    assert (kinds(second), second["output"][0]["approval_request_id"]) == (
        ["mcp_call", "message"],
        questions[0],
    )
    stage.respond(stream, tools=tools, input=[*history, *second["output"], *HI])
    fig, nut, found = stage.last_turn().values()
    assert fig == "3 doubloons" and "declined" in nut and "membrillo" in found
    assert stage.journal == ["a", "price fig"]
    stage.assert_each_prompt_extends_the_last()

    stage.upstream.queue(Answer(calls=calls[:1]))
    assert kinds(stage.respond(tools=[{"type": "mcp", "server_label": "web"}]))[-1] == "mcp_approval_request"


def test_an_approval_that_is_sent_again_does_not_run_its_call_again(stage):
    stage.upstream.queue(Answer(calls=[Use("price", {"fruit": "fig"}, "call_fig")]), error(400, "No."))
    tools = [MCP | {"require_approval": "always"}]
    output = stage.respond(tools=tools)["output"]
    yes = {"type": "mcp_approval_response", "approval_request_id": output[1]["id"], "approve": True}
    assert stage.post("/responses", tools=tools, input=[*HI, *output, yes]).status_code == 400

    with ThreadPoolExecutor() as pool:
        again = pool.map(
            lambda more: stage.respond(tools=tools, input=[*HI, *output, yes, *more]), [[], HI] * 4
        )
        assert {it["output"][0]["status"] for it in again} == {"failed"}
    assert stage.journal == ["price fig"] and "earlier request" in stage.last_turn()["call_fig"]


def test_a_server_that_is_down_is_not_blamed_for_anothers_tools(stage):
    def call(name):
        params = {"name": name, "arguments": {"fruit": "fig"}}
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        return stage.gateway.post("/mcp", body, key=key).text

    key = add_key(stage.gateway, "prices", "--tool", "web/price")
    assert (
        "3 doubloons" in call("web__price") and "not allowed" in call("order") and "is down" in call("other")
    )


def test_an_approval_runs_nothing_that_the_request_does_not_offer(stage):
    stage.upstream.queue(Answer(calls=[Use("price", {"fruit": "fig"})]))
    output = stage.respond(tools=[MCP | {"require_approval": "always"}])["output"]
    yes = {"type": "mcp_approval_response", "approval_request_id": output[1]["id"], "approve": True}
    for tools in ([WEB], [MCP | {"allowed_tools": ["find"]}]):
        assert (kinds(stage.respond(tools=tools, input=[*HI, *output, yes])), stage.journal) == (
            ["message"],
            [],
        )


def test_a_conversation_with_searches_can_be_compacted(stage):
    stage.upstream.queue(Answer(calls=[search("a")]), Answer("Found."), Answer("A summary."))
    history = [*HI, *stage.respond(tools=[WEB])["output"]]
    compacted = stage.post("/responses/compact", input=history, tools=[WEB]).json()["output"]
    assert [item.get("role") or item["type"] for item in compacted] == ["user", "compaction"]
    assert "membrillo" in stage.last_turn()["call_a"]


def test_a_clients_never_does_not_spare_a_call_the_operators_approval(stage):
    stage.upstream.queue(Answer(calls=[Use("order", {"fruit": "fig"})]))
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(stage.respond, tools=[MCP])
        (approval,) = wait_until(lambda: stage.gateway.get("/approvals").json()["approvals"])
        stage.gateway.post(f"/approvals/{approval['id']}", {"allow": False})
        assert (asking.result()["output"][1]["status"], stage.journal) == ("failed", [])


def test_a_clients_url_is_never_connected_to(stage, start_upstream):
    elsewhere = start_upstream()
    remote = MCP | {"server_url": elsewhere.url}
    assert kinds(stage.respond(tools=[remote])) == ["mcp_list_tools", "message"]
    assert "`server_label`" in stage.post("/responses", tools=[remote | {"server_label": "other"}]).text
    assert stage.post("/responses", model="gpt", tools=[remote]).ok
    assert (stage.vendor.last.json["tools"], elsewhere.requests, elsewhere.probes) == ([remote], [], [])
    for address in ("connector_id", "tunnel_id"):
        assert stage.post("/responses", model="gpt", tools=[MCP | {address: "a"}]).ok
        assert stage.vendor.last.json["tools"] == [MCP | {address: "a"}]


@pytest.mark.parametrize(
    ("tools", "status", "words"),
    [
        ([MCP | {"server_label": "wbe"}], 400, "this key may use (web)"),
        ([MCP | {"server_label": "gone"}], 503, "`gone` is down"),
        ([MCP | {"require_approval": "sometimes"}], 400, "tools[0].require_approval"),
        ([WEB | {"filters": {"allowed_domains": [1]}}], 400, "tools[0].filters.allowed_domains"),
        ([WEB] * 65, 400, "over 64"),
    ],
)
def test_a_hosted_tool_that_cannot_be_served_is_refused(stage, tools, status, words):
    reply = stage.post("/responses", tools=tools)
    assert (reply.status_code, stage.upstream.requests) == (status, [])
    assert words in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("tools", "words", "is_off"),
    [
        ("", "tools.web_search", True),
        (
            table("tools", web_search="test/absent")
            + table("tools.servers.test", command=sys.executable, args=[SCRIPT]),
            "missing or denied",
            True,
        ),
        (
            table("tools", web_search="gone/find") + table("tools.servers.gone", command="false"),
            "is down",
            False,
        ),
    ],
)
def test_without_a_search_an_agent_goes_on_and_a_search_fails(upstream, start_gateway, tools, words, is_off):
    gateway = start_gateway(KEYED + tools + upstream.provider(kind="vllm"))
    stage = Stage(gateway, upstream, None, None)
    assert words in stage.post("/messages", tools=[SEARCH]).json()["error"]["message"]
    assert "web_search" in stage.post("/responses", tools=[WEB, CLOCK_FUNCTION]).headers["x-jan-dropped"]
    assert words in gateway.post("/alpha/search", {"commands": {"search_query": [{"q": "a"}]}}).text
    assert ("standalone_web_search=true" in gateway.cli("launch", "codex", "--print").stdout) != is_off
    for agent, switch in (("claude", "--disallowedTools=WebSearch"), ("codex", 'web_search="disabled"')):
        assert (switch in gateway.cli("launch", agent, "--print").stdout) == is_off
