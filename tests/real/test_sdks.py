"""The official SDKs, with real models on real llama-servers."""

import numpy as np
import openai
import pytest

from tests.support import kit
from tests.support.answers import Answer, Use
from tests.support.tables import table

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SUM = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOO_LONG = [{"role": "user", "content": "Count with me: one two three. " * 400}]


@pytest.fixture(scope="module")
def gateway(start_module_llama, start_module_gateway):
    adding = Answer(reasoning="This needs the tool.", calls=[Use("add", {"a": 2, "b": 3})])
    smol = start_module_llama(kit.gguf("smol"), "--ctx-size", 1024, "--temp", 0, name="smol")
    others = [
        start_module_llama(kit.gguf("minilm"), "--embeddings", name="minilm"),
        start_module_llama(kit.gguf("rerank"), "--reranking", name="rerank"),
        start_module_llama(kit.puppet(adding, Answer("The sum is 5 ✓")), name="puppet"),
    ]
    return start_module_gateway(
        table("server", api_key="the-key-of-the-operator")
        + smol.provider()
        + table("providers.unnamed", base_url=smol.url)
        + "".join(server.provider(f"for-{server.name}") for server in others)
    )


# Of no named kind, the same server is tried on its own Messages route.
on_both_kinds = pytest.mark.parametrize("model", ["smol", "unnamed/smol"])


@on_both_kinds
def test_chat(gateway, model):
    request = {"model": model, "messages": QUESTION, "max_tokens": 12}
    whole = gateway.openai().chat.completions.create(**request)
    chunks = list(gateway.openai().chat.completions.create(**request, stream=True))

    pieces = [chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content]
    assert "Paris" in whole.choices[0].message.content
    assert len(pieces) > 3 and "Paris" in "".join(pieces)
    assert whole.usage.prompt_tokens > 10 and 0 < whole.usage.completion_tokens <= 12


@on_both_kinds
def test_messages(gateway, model):
    messages = gateway.anthropic().messages
    whole = messages.create(model=model, messages=QUESTION, max_tokens=12)
    with messages.stream(model=model, messages=QUESTION, max_tokens=12) as stream:
        pieces = list(stream.text_stream)
        streamed = stream.get_final_message()
    counted = messages.count_tokens(model=model, messages=QUESTION)

    assert len(pieces) > 3
    for message in (whole, streamed):
        assert "Paris" in message.content[0].text
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted.input_tokens


def test_responses(gateway):
    responses = gateway.openai().responses
    whole = responses.create(model="smol", input=QUESTION, max_output_tokens=200)
    with responses.stream(model="smol", input=QUESTION, max_output_tokens=200) as stream:
        pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()

    assert "Paris" in whole.output_text
    assert "Paris" in streamed.output_text == "".join(pieces)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions(gateway):
    request = {"model": "smol", "prompt": "one, two, three, four,", "max_tokens": 4}
    assert "five" in gateway.openai().completions.create(**request).choices[0].text
    chunks = gateway.openai().completions.create(**request, stream=True)
    assert "five" in "".join(chunk.choices[0].text for chunk in chunks)


def test_embeddings_put_like_things_together(gateway):
    reply = gateway.openai().embeddings.create(model="minilm", input=["a cat", "a kitten", "tax law"])

    cat, kitten, law = (np.array(item.embedding) for item in reply.data)
    assert len(cat) == 384
    assert cat @ kitten > 0.7 and cat @ law < 0.3


def test_rerank_puts_the_answer_first(gateway):
    documents = ["Bananas are yellow.", "Paris is the capital of France.", "Rust has a borrow checker."]
    reply = gateway.post(
        "/v1/rerank", {"model": "rerank", "query": QUESTION[0]["content"], "documents": documents}
    )

    assert [result["index"] for result in reply.json()["results"]][:1] == [1]


def test_both_sdks_list_the_models_with_their_real_window(gateway):
    expected = {"smol", "unnamed/smol", "minilm", "rerank", "puppet"}
    assert {model.id for model in gateway.openai().models.list()} == expected
    assert {model.id for model in gateway.anthropic().models.list()} == expected
    assert gateway.anthropic().models.retrieve("unnamed/smol").max_input_tokens == 1024


def test_a_tool_turn_in_chat(gateway):
    request = {
        "model": "puppet",
        "tools": [{"type": "function", "function": {"name": "add", "parameters": SUM}}],
    }
    first = gateway.openai().chat.completions.create(**request, messages=QUESTION).choices[0].message
    (call,) = first.tool_calls
    history = [*QUESTION, first, {"role": "tool", "tool_call_id": call.id, "content": "5"}]
    second = gateway.openai().chat.completions.create(**request, messages=history).choices[0].message

    assert (call.function.name, call.function.arguments) == ("add", '{"a": 2, "b": 3}')
    assert second.content == "The sum is 5 ✓"


def test_a_tool_turn_in_messages(gateway):
    request = {"model": "puppet", "max_tokens": 200, "tools": [{"name": "add", "input_schema": SUM}]}
    with gateway.anthropic().messages.stream(**request, messages=QUESTION) as stream:
        first = stream.get_final_message()
    call = first.content[-1]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "5"}
    history = [
        *QUESTION,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = gateway.anthropic().messages.create(**request, messages=history)

    assert (first.stop_reason, call.name, call.input) == ("tool_use", "add", {"a": 2, "b": 3})
    assert second.content[0].text == "The sum is 5 ✓"


def test_an_overflow_has_the_code_that_openai_clients_know(gateway):
    with pytest.raises(openai.BadRequestError) as raised:
        gateway.openai().chat.completions.create(model="smol", messages=TOO_LONG)
    assert raised.value.code == "context_length_exceeded"


def test_a_group_carries_on_when_its_first_server_is_killed(start_llama, start_gateway):
    first, second = (start_llama(kit.gguf("smol"), "--ctx-size", 1024, "--temp", 0) for _ in range(2))
    members = first.provider("first", models=[]) + second.provider("second", models=[])
    gateway = start_gateway(members + table("groups.pair", members=["first/model", "second/model"]))

    def ask():
        reply = gateway.chat("group/pair", messages=QUESTION, max_tokens=12)
        assert "Paris" in reply.json()["choices"][0]["message"]["content"]
        return reply.headers["x-jan-model"]

    assert ask() == "first/model"
    endless = {"max_tokens": 900, "stream": True, "extra_body": {"ignore_eos": True}}
    stream = gateway.openai().chat.completions.create(model="group/pair", messages=QUESTION, **endless)
    next(stream)
    first.kill()
    with pytest.raises(openai.APIError) as raised:
        list(stream)
    assert raised.value.body["message"]
    assert [ask(), ask()] == ["second/model"] * 2
