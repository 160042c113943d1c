"""Hosted tools on llama-server: Claude Code, Codex and the Agents SDK, with a real MCP server behind them."""

import asyncio
import json
from itertools import pairwise

import agents
import openai
import pytest

from tests.real.test_agents import turns
from tests.support import kit
from tests.support.agents import run_agent, shell_call
from tests.support.answers import Answer, Use
from tests.support.tables import table
from tests.tools.rig import search_config

SEARCH = Use("web_search", {"query": "quince paste"})
FOUND = "The search has told me ✓"


@pytest.fixture
def start(start_llama, start_gateway, tmp_path):
    """Gives a gateway in front of a puppet, and a function that lists the calls to the MCP server."""

    def start(*answers, cues):
        journal = tmp_path / "calls"
        gateway = start_gateway(
            search_config(journal) + start_llama(kit.puppet(*answers, cues=cues)).provider()
        )
        return gateway, lambda: sorted(journal.read_text().splitlines())

    return start


def test_claude_code_answers_from_a_search(start):
    # Its search is a conversation of its own, and only the sources of that lead to the last answer.
    cues = {
        "called membrillo": Answer("Spaniards have a word for it: https://food.example/quince"),
        '"url":"https://food.example/quince"': Answer(FOUND),
    }
    gateway, calls = start(
        Answer(calls=[Use("WebSearch", {"query": "quince"})]), Answer("No luck."), cues=cues
    )
    options = ["--allowedTools=WebSearch"]
    assert FOUND in run_agent(gateway, "claude", "Look it up.", *options, env={"ENABLE_TOOL_SEARCH": "false"})
    assert calls() == ["quince"]
    assert {turn["key_name"] for turn in turns(gateway, 3)} == {"launch"}


def test_codex_answers_from_a_search_beside_its_own_tool_and_keeps_its_cache(start):
    both = Answer(calls=[shell_call("codex", "echo marzi$(echo pan)"), SEARCH])
    again = Answer(FOUND, [shell_call("codex", "echo nou$(echo gat)")])
    cues = {"called membrillo": again, "nougat": Answer("That is all ✓")}
    gateway, calls = start(both, Answer("No luck."), cues=cues)

    output = run_agent(gateway, "codex", "Look it up.")

    assert all(words in output for words in ("web search: quince paste", "marzipan", FOUND, "That is all ✓"))
    assert calls() == ["quince paste"]
    for earlier, later in pairwise(turns(gateway, 3)):
        assert later["cached_tokens"] >= earlier["input_tokens"] - 1


def test_codex_searches_under_one_of_openais_names(upstream, start_gateway, tmp_path):
    alias = '[aliases]\n"gpt-*" = "model"\n'
    gateway = start_gateway(search_config(tmp_path / "calls") + upstream.provider(kind="vllm") + alias)
    script = 'text(await tools.web__run({search_query: [{q: "quince"}]}))'
    upstream.queue(Answer(calls=[Use("exec", {"input": script})]))
    only = ["--config", 'tools.web_search.allowed_domains=["food.example"]']

    assert "web search: quince" in run_agent(
        gateway, "codex", "Go.", *only, options=["--model", "gpt-6.3-astra"]
    )
    seen = json.dumps(upstream.last.json["messages"][-1])
    assert "membrillo" in seen and "autumn" not in seen


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_without_the_setting_an_agent_is_offered_no_search(agent, upstream, start_gateway):
    gateway = start_gateway(
        table("server", api_key="the-key-of-the-operator") + upstream.provider(kind="vllm")
    )
    run_agent(gateway, agent, "Hello.", env={"ENABLE_TOOL_SEARCH": "false"})
    names = json.dumps([tool["function"]["name"] for tool in upstream.last.json["tools"]])
    assert ("Bash" in names or "exec_command" in names) and "WebSearch" not in names
    assert "dropped=web_search" not in gateway.log


@pytest.mark.parametrize(("streams", "approval"), [(False, "never"), (True, "always")])
def test_the_agents_sdk_uses_both_hosted_tools_beside_a_function(start, streams, approval):
    three = Answer(calls=[SEARCH, Use("clock"), Use("price", {"fruit": "quince"})])
    gateway, calls = start(three, Answer("No luck."), cues={"3 doubloons": Answer(FOUND)})
    ticks = []

    @agents.function_tool
    def clock() -> str:
        ticks.append(1)
        return "noon"

    config = {"type": "mcp", "server_label": "web", "require_approval": approval}
    server = agents.HostedMCPTool(config, on_approval_request=lambda _: {"approve": True})

    async def run():
        async with openai.AsyncOpenAI(base_url=gateway.url, api_key=gateway.key) as client:
            model = agents.OpenAIResponsesModel("model", client)
            agent = agents.Agent("cook", model=model, tools=[agents.WebSearchTool(), server, clock])
            options = {"run_config": agents.RunConfig(tracing_disabled=True)}
            if not streams:
                return await agents.Runner.run(agent, "Go.", **options)
            result = agents.Runner.run_streamed(agent, "Go.", **options)
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(run())
    assert (result.final_output, calls(), ticks) == (FOUND, ["price quince", "quince paste"], [1])
    assert {"web_search_call", "mcp_call", "function_call"} <= {
        it.get("type") for it in result.to_input_list()
    }
