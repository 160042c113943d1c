"""The repairs on a real llama-server, with real clients."""

import asyncio
import math
from typing import Literal

import agents
import openai
import pydantic
import pytest

from tests.real.test_agents import turns
from tests.repairs.test_answers import Way, log_line
from tests.support import kit
from tests.support.agents import project_folder, run_agent
from tests.support.answers import Answer, Use
from tests.support.gateway import HI
from tests.support.tables import table
from tests.tools.rig import McpServer

CUES = {
    "Stop": Answer(
        "Here it is. END Then a good deal more of it.", reasoning="I should finish with END today."
    ),
}


@pytest.fixture(scope="module")
def gateway(start_module_llama, start_module_gateway):
    puppet = kit.puppet(
        Answer(calls=[Use("weather", {"city": "Oslo"})]), Answer('{"sky": "cloudy"}'), cues=CUES
    )
    embedder = start_module_llama(kit.gguf("minilm"), "--embeddings", name="minilm")
    return start_module_gateway(start_module_llama(puppet).provider() + embedder.provider("embedder"))


class Forecast(pydantic.BaseModel):
    sky: Literal["cloudy", "clear"]


def test_the_agents_sdk_calls_its_tool_and_gets_its_output_type(gateway):
    asked = []

    @agents.function_tool
    def weather(city: str) -> str:
        asked.append(city)
        return "cloudy"

    async def run(prompt):
        async with openai.AsyncOpenAI(base_url=gateway.url, api_key="unused", max_retries=0) as client:
            model = agents.OpenAIResponsesModel("model", client)
            agent = agents.Agent("forecaster", model=model, tools=[weather], output_type=Forecast)
            result = await agents.Runner.run(
                agent, prompt, run_config=agents.RunConfig(tracing_disabled=True)
            )
            return result.final_output

    assert (asyncio.run(run("How is Oslo?")), asked) == (Forecast(sky="cloudy"), ["Oslo"])


@pytest.mark.parametrize("stream", [True, False])
def test_an_answer_beside_tools_that_misses_the_schema_is_asked_for_again(stream, start_llama, start_gateway):
    llama = start_llama(kit.gguf("smol"), "--chat-template-file", kit.chat_templates() / "qwen2_5.jinja")
    gateway = start_gateway(llama.provider("llama-chat"))
    schema = Forecast.model_json_schema() | {"additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "sky", "schema": schema}}
    way = Way(gateway, "chat", "chat", stream)
    seen = way.ask("llama", "tools", response_format=wanted, temperature=0, max_tokens=40)
    assert Forecast.model_validate_json(seen.text)
    assert "json_retry" in log_line(gateway, way.response)


def test_the_tool_loop_runs_a_repaired_call(tmp_path, start_llama, start_gateway):
    markup = '<tool_call>{"name": "Add", "arguments": {"a": "2", "b": 3.0}}</tool_call>'
    llama = start_llama(kit.puppet(Answer(markup), Answer("The sum is five.")), "--skip-chat-parsing")
    server = McpServer(tmp_path, "stdio")
    config = table("server", api_key="operator") + table("tools.servers.test", **server.settings)
    gateway = start_gateway(config + llama.provider())

    response = gateway.post("/orchestrations", {"model": "model", "messages": HI})

    assert response.json()["choices"][0]["message"]["content"] == "The sum is five."
    assert " repairs=call_markup,tool_name,argument_types" in log_line(gateway, response)


def test_a_message_starts_with_the_engines_own_count(gateway):
    start, *_, last, _ = gateway.anthropic().messages.create(
        model="model", messages=HI, max_tokens=2, stream=True
    )
    counts = [it.input_tokens + (it.cache_read_input_tokens or 0) for it in (start.message.usage, last.usage)]
    assert counts[0] == counts[1]


def test_a_stop_sequence_in_the_reasoning_does_not_end_the_answer(gateway):
    asked = {"model": "model", "messages": [{"role": "user", "content": "Stop"}], "max_tokens": 2000}
    whole = gateway.openai().chat.completions.create(**asked)
    chat = gateway.openai().chat.completions.create(**asked, stop=["END"])
    thinking = {"type": "enabled", "budget_tokens": 1024}
    message = gateway.anthropic().messages.create(**asked, stop_sequences=["END"], thinking=thinking)

    assert chat.choices[0].message.content == message.content[-1].text == "Here it is. "
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "END")
    assert chat.usage.prompt_tokens == whole.usage.prompt_tokens


def test_embeddings_have_their_dimensions_and_a_long_input_is_named(gateway):
    create = gateway.openai().embeddings.create
    whole, short = (
        create(model="minilm", input="A cat", **it).data[0].embedding for it in ({}, {"dimensions": 128})
    )
    assert short == pytest.approx([value / math.hypot(*whole[:128]) for value in whole[:128]], abs=1e-6)
    with pytest.raises(openai.BadRequestError, match=r"`input\[1\]` is too long: 602 tokens > 512"):
        create(model="minilm", input=["information " * 400, "a " * 600, "A cat"])
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        create(model="minilm", input=[[32, 8415]])


@pytest.mark.parametrize("dialect", ["auto", "anthropic"])
def test_a_messages_client_turns_thinking_off_by_not_asking_for_it(dialect, start_llama, start_gateway):
    llama = start_llama(
        kit.gguf("smol"), "--chat-template-file", kit.chat_templates() / "qwen3_5_think.jinja"
    )
    create = start_gateway(llama.provider(dialect=dialect)).anthropic().messages.create
    asked = {"model": "model", "messages": HI, "max_tokens": 4, "extra_body": {"temperature": 0}}
    assert [block.type for block in create(**asked).content] == ["text"]
    assert [block.type for block in create(**asked, thinking={"type": "adaptive"}).content] == ["thinking"]


@pytest.mark.parametrize(
    ("agent", "call"),
    [
        ("claude", '{"name": "bash", "arguments": {"command": "cp a.txt b.txt", "timeout": "9000"}}'),
        (
            "codex",
            '{"name": "exec_command", "arguments": {"cmd": "cp a.txt b.txt", "yield_time_ms": 2000.0}}',
        ),
    ],
)
def test_an_agent_runs_a_repaired_call_and_keeps_the_cache(agent, call, start_llama, start_gateway):
    # Without its parser, the server leaves the call in the text, and holds it to no grammar.
    puppet = kit.puppet(Answer(f"<tool_call>{call}</tool_call>"), Answer("The copy is made."))
    gateway = start_gateway(start_llama(puppet, "--skip-chat-parsing").provider())
    (project_folder(gateway) / "a.txt").write_text("marzipan")

    assert "The copy is made." in run_agent(gateway, agent, "Copy it.")

    assert (project_folder(gateway) / "b.txt").read_text() == "marzipan"
    first, second = turns(gateway, 2)
    assert second["cached_tokens"] >= first["input_tokens"]
