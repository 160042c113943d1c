"""Ollama's own Python client and command line, through the gateway to llama-server."""

import json
import math

import ollama
import pytest

from tests.support import kit
from tests.support.agents import run_client
from tests.support.answers import Answer, Use
from tests.support.gateway import HI
from tests.support.tables import table

CALL = Answer(reasoning="The weather tool knows that.", calls=[Use("weather", {"city": "Oslo"})])
DONE = Answer("It is raining there at the moment.")
BRIEF = {"temperature": 0, "num_predict": 12}


@pytest.fixture(scope="module")
def gateway(start_module_gateway):
    models = [kit.gguf("smol"), kit.gguf("minilm"), kit.puppet(CALL, DONE)]
    engine = table("engines.llamacpp", models=models, command=kit.llama_server(), args=["-t", "1"])
    return start_module_gateway(engine + table("models.smol", defaults={"max_tokens": 24, "temperature": 0}))


@pytest.fixture
def client(gateway):
    with ollama.Client(gateway.root, trust_env=False) as client:
        yield client


def cli(gateway, *args):
    return run_client(gateway, "ollama", [kit.ollama(), *args], {"OLLAMA_HOST": gateway.root})


def weather(city: str):
    """Tells the weather in a city."""


def test_the_client_lists_and_shows(client):
    assert {it.model for it in client.list().models} == {"smol", "minilm", "puppet"}
    shown = client.show("smol:latest")
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 8192
    assert ("tools" in shown.capabilities, "vision" in shown.capabilities) == (False, False)
    assert "tools" in client.show("puppet").capabilities
    assert client.show("minilm").capabilities == ["embedding"]


def test_the_client_chats_and_generates(gateway, client):
    expected = gateway.chat("smol", max_tokens=12).json()["choices"][0]["message"]["content"]
    chunks = list(client.chat("smol", HI, options=BRIEF, stream=True))
    assert "".join(chunk.message.content for chunk in chunks) == expected
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert chunks[-1].eval_count > 0 < chunks[-1].prompt_eval_count
    assert client.generate("smol:latest", "Hi", options=BRIEF).response == expected

    raw = {"model": "smol", "prompt": "One, two, three,", "raw": True, "options": BRIEF}
    whole = client.generate(**raw)
    assert (whole.response[:6], whole.done_reason, whole.eval_count) == (" four,", "length", 12)
    assert "".join(chunk.response for chunk in client.generate(**raw, stream=True)) == whole.response


def test_a_format_binds_the_answer(client):
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
    assert json.loads(client.chat("smol", HI, format=schema).message.content)["city"] in ("Oslo", "Lima")


def test_the_client_finishes_a_tool_turn(client):
    first = client.chat("puppet", HI, tools=[weather], think=True).message
    assert (first.thinking, first.tool_calls[0].function.arguments) == (CALL.reasoning, {"city": "Oslo"})
    messages = [*HI, first, {"role": "tool", "tool_name": "weather", "content": "Rain"}]
    assert client.chat("puppet", messages, tools=[weather]).message.content == DONE.text


def test_a_template_without_tools_is_refused_them(client):
    with pytest.raises(ollama.ResponseError, match="without tool support"):
        client.chat("smol", HI, tools=[weather])


def test_the_client_embeds(client):
    cat, kitten, tax = client.embed("minilm", ["cat", "kitten", "tax law"]).embeddings
    assert math.dist(cat, kitten) < math.dist(cat, tax)
    assert math.dist(client.embeddings("minilm", "cat").embedding, cat) < 0.01
    assert len(client.embed("minilm", "cat", dimensions=64).embeddings[0]) == 64


def test_the_command_line_lists_chats_embeds_and_stops(gateway, client):
    assert {line.split()[0] for line in cli(gateway, "list").splitlines()[1:]} == {"smol", "minilm", "puppet"}
    assert "8192" in cli(gateway, "show", "smol")
    assert "Paris" in cli(gateway, "run", "smol", "What is the capital of France?")
    assert len(json.loads(cli(gateway, "run", "minilm", "cat"))) == 384
    assert "smol" in cli(gateway, "ps")
    cli(gateway, "stop", "smol")
    assert "smol" not in {it.model for it in client.ps().models}


def test_the_command_line_is_told_that_it_cannot_pull(gateway):
    result = gateway.home.run([kit.ollama(), "run", "other", "Hi"], env={"OLLAMA_HOST": gateway.root})
    assert (result.returncode, "jan-api pull" in result.stderr) == (1, True)


def test_the_command_line_is_told_that_it_lacks_a_key(start_gateway):
    gateway = start_gateway(table("server", api_key="the-key-of-the-operator"))
    result = gateway.home.run([kit.ollama(), "run", "model", "Hi"], env={"OLLAMA_HOST": gateway.root})
    assert (result.returncode, "needs an API key" in result.stderr) == (1, True)
