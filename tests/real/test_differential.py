"""Whatever a request gets from llama-server directly, it gets through the gateway too."""

import json
from collections import defaultdict

import pytest
import requests

from tests.support import kit
from tests.support.answers import Answer, Use
from tests.support.replies import read_events

SUM = Use("get-sum", {"a": 2, "b": 3})
CUES = {
    "Think": Answer("The answer is forty-two.", reasoning="Weighing it up slowly."),
    "Add": Answer(calls=[SUM], reasoning="A sum is wanted."),
    "Twice": Answer("Both at once.", [SUM, Use("get-sum", {"a": 40, "b": 51})]),
    "Object": Answer('{"city": "Zürich", "count": 17}'),
    "Markup": Answer("Close it with </think>, as in:\n```xml\n<function=get-sum>\n```\n<b>Done</b> 🎉"),
}
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
CITY = {"type": "object", "properties": {"city": {"type": "string"}, "count": {"type": "integer"}}}
FUNCTION = {"name": "get-sum", "description": "Adds.", "parameters": NUMBERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "c1", "type": "function", "function": {"name": SUM.name, "arguments": SUM.json}}
THINKING = {"type": "enabled", "budget_tokens": 1024}


def user(content):
    return {"role": "user", "content": content}


def chat(text="Hi", *more, **fields):
    return "/chat/completions", {"messages": [user(text), *more], **fields}


def message(text="Hi", *more, **fields):
    return "/messages", {"messages": [user(text), *more], "max_tokens": 2000, **fields}


def response(text="Hi", **fields):
    return "/responses", {"input": text, **fields}


def completion(prompt="<|answer_0|>", **fields):
    return "/completions", {"prompt": prompt, **fields}


_USE = {"type": "tool_use", "id": "c1", "name": SUM.name, "input": SUM.arguments}
_OWN_TOOLS = [{"name": SUM.name, "description": "Adds.", "input_schema": NUMBERS}]
_ITEMS = [
    user("Hi"),
    {"type": "function_call", "call_id": "c1", **CALL["function"]},
    {"type": "function_call_output", "call_id": "c1", "output": "5"},
]
_RESULT = {"role": "tool", "tool_call_id": "c1", "content": "5"}
# Each is sent both for a stream and for a whole answer.
GENERATED = {
    "chat": chat(),
    "chat-usage": chat(stream_options={"include_usage": True}),
    "chat-parts": chat([{"type": "text", "text": "Hi"}, {"type": "text", "text": "there"}]),
    "chat-system": chat(messages=[{"role": "system", "content": "Be brief."}, user("Hi")]),
    "chat-history": chat("Hi", {"role": "assistant", "content": "Ho", "reasoning_content": "Hm"}, user("So")),
    "chat-reasoning": chat("Think"),
    "chat-reasoning-inline": chat("Think", reasoning_format="none"),
    "chat-template-kwargs": chat("Think", chat_template_kwargs={"enable_thinking": False}),
    "chat-markup": chat("Markup", tools=TOOLS),
    "chat-limit": chat(max_tokens=2),
    "chat-new-limit": chat(max_completion_tokens=2),
    "chat-n-predict": chat(n_predict=2),
    "chat-stop": chat(stop=["friend"], stream_options={"include_usage": True}),
    "chat-stop-unmet": chat(stop="never"),
    "chat-choices": chat(n=2),
    "chat-choices-stop": chat(n=2, stop="friend"),
    "chat-logprobs": chat(logprobs=True, top_logprobs=1),
    "chat-probs": chat(n_probs=1, post_sampling_probs=True),
    "chat-sampling": chat(temperature=0.3, top_k=5, min_p=0.1, seed=7, dry_multiplier=0.1, verbose=True),
    "chat-logit-bias": chat(logit_bias={"100": -5}),
    "chat-grammar": chat(grammar='root ::= "y"'),
    "chat-json-object": chat("Object", response_format={"type": "json_object"}),
    "chat-json-schema": chat(
        "Object", response_format={"type": "json_schema", "json_schema": {"schema": CITY}}
    ),
    "chat-bare-schema": chat("Object", json_schema=CITY),
    "chat-timings": chat(timings_per_token=True),
    "chat-progress": chat(return_progress=True),
    "chat-no-cache": chat(cache_prompt=False, id_slot=0),
    "chat-call": chat("Add", tools=TOOLS),
    "chat-calls": chat("Twice", tools=TOOLS, parallel_tool_calls=True),
    "chat-required": chat("Add", tools=TOOLS, tool_choice="required"),
    "chat-cut-call": chat("Add", tools=TOOLS, max_tokens=13),
    "chat-result": chat("Hi", {"role": "assistant", "tool_calls": [CALL]}, _RESULT, tools=TOOLS),
    "messages": message(),
    "messages-system": message(system=[{"type": "text", "text": "Be brief."}]),
    "messages-thinking": message("Think", thinking=THINKING),
    "messages-limit": message(max_tokens=2),
    "messages-stop": message(stop_sequences=["friend"]),
    "messages-call": message("Add", tools=_OWN_TOOLS, thinking=THINKING),
    "messages-result": message(
        "Hi",
        {"role": "assistant", "content": [_USE]},
        user([{"type": "tool_result", "tool_use_id": "c1", "content": "5"}]),
        tools=_OWN_TOOLS,
    ),
    "responses": response(),
    "responses-instructions": response(instructions="Be brief."),
    "responses-reasoning": response("Think"),
    "responses-call": response("Add", tools=[{"type": "function", "strict": True, **FUNCTION}]),
    "responses-result": response(_ITEMS),
    "completions": completion(),
    "completions-stop": completion(stop=["friend"], max_tokens=9),
    "completions-logprobs": completion(logprobs=1),
    "completions-progress": completion(return_progress=True),
    "completions-tokens": completion([100, 200], max_tokens=1),
    "completions-batch": completion(["<|answer_0|>", "<|answer_1|>"]),
}
SHAPES = {
    **{f"{name}-whole": shape for name, shape in GENERATED.items()},
    **{f"{name}-stream": (path, body | {"stream": True}) for name, (path, body) in GENERATED.items()},
    "chat-logprobs-beside-tools": chat("Add", tools=TOOLS, logprobs=True, top_logprobs=1),
    "count": ("/messages/count_tokens", {"messages": [user("Hi")], "tools": _OWN_TOOLS}),
    "embeddings": ("/embeddings", {"model": "minilm", "input": "A cat"}),
    "embeddings-batch": ("/embeddings", {"model": "minilm", "input": ["A cat", "Tax law"]}),
    "embeddings-base64": ("/embeddings", {"model": "minilm", "input": "A cat", "encoding_format": "base64"}),
    "embeddings-raw": ("/embeddings", {"model": "minilm", "input": "A cat", "embd_normalize": -1}),
    "rerank": ("/rerank", {"model": "rerank", "query": "pet", "documents": ["tax", "cat"]}),
    "rerank-top": ("/rerank", {"model": "rerank", "query": "pet", "documents": ["tax", "cat"], "top_n": 1}),
}
# These differ from one request to the next, so they only have to be there.
_OWN_TO_A_CALL = ("id", "_id", "created", "_at", "_ms", "_second", "signature", "encrypted_content")
# The gateway says these in the words of the API's own vendor.
_IN_OTHER_WORDS = {
    b'"stop_reason":"end_turn","stop_sequence":"': b'"stop_reason":"stop_sequence","stop_sequence":"',
    b"response.reasoning_text.delta": b"response.reasoning_summary_text.delta",
}
_PIECES = ("content", "arguments", "text", "thinking", "partial_json", "delta")


@pytest.fixture(scope="module")
def stage(start_module_llama, start_module_gateway):
    puppet = kit.puppet(Answer("Hello, my good friend of old."), Answer("The sum is five."), cues=CUES)
    servers = {
        "model": start_module_llama(puppet, "--parallel", 2, "--ctx-size", 4096),
        "minilm": start_module_llama(kit.gguf("minilm"), "--embeddings", name="minilm"),
        "rerank": start_module_llama(kit.gguf("rerank"), "--reranking", name="rerank"),
    }
    return servers, start_module_gateway("".join(it.provider(f"{name}-box") for name, it in servers.items()))


def facts(answer):
    """The values at each path, with the pieces of a text joined. Events of one type share their paths."""
    assert answer.status_code == 200, answer.text
    is_stream = "event-stream" in answer.headers["content-type"]
    found, body = defaultdict(list), answer.content
    for theirs, ours in _IN_OTHER_WORDS.items():
        body = body.replace(theirs, ours)
    for event in read_events(body) if is_stream else [json.loads(body)]:
        _collect(event, event.get("type", "") if is_stream and event != "[DONE]" else "", found)
    return found


def _collect(value, path, found):
    if isinstance(value, dict):
        for name, item in value.items():
            _collect(item, f"{path}.{name}", found)
    elif isinstance(value, list):
        for item in value:
            kind = item.get("type", item.get("index", "")) if isinstance(item, dict) else ""
            _collect(item, f"{path}[{kind}]", found)
    elif value not in (None, ""):
        found[path].append(value)


def lost(direct, through):
    def differs(path, values, others):
        if path.endswith(_OWN_TO_A_CALL):
            return not others
        if path.endswith(_PIECES):
            return "".join(values) != "".join(others)
        return not {*map(json.dumps, values)} <= {*map(json.dumps, others)}

    return {path: (it, through[path]) for path, it in direct.items() if differs(path, it, through[path])}


@pytest.mark.parametrize("name", SHAPES)
def test_nothing_is_lost(name, stage):
    (servers, gateway), (path, body) = stage, SHAPES[name]
    body = {"model": "model", **body}
    # The first fills the prompt cache, so that the other two count the same tokens as cached.
    *_, direct = (requests.post(servers[body["model"]].url + path, json=body, timeout=60) for _ in range(2))
    through = gateway.post(path, body)
    assert lost(facts(direct), facts(through)) == {}
    assert "x-jan-dropped" not in through.headers
