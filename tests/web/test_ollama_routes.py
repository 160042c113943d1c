"""Ollama's routes, on upstreams that know nothing of Ollama."""

import json

import ollama
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jan_api.dialects.ollama.write_answer import ChatWriter
from tests.support.answers import Answer, Use
from tests.support.gateway import HI
from tests.support.replies import CUT, DONE, error, sse
from tests.support.tables import table

KEY = "the-key-of-the-operator"
TOOLS = [{"type": "function", "function": {"name": it, "parameters": {"type": "object"}}} for it in "ab"]
JPEG = "/9j/4AAQSkZJRgABAQAA"


@pytest.fixture(scope="module")
def shared(start_module_upstream, start_module_gateway):
    box, cloud = start_module_upstream(models=["qwen"]), start_module_upstream("anthropic", ["claude"])
    config = table("server", api_key=KEY) + box.provider("box", hosted=False)
    config += cloud.provider("cloud", dialect="anthropic", hosted=True)
    config += table("models.qwen", context_window=40960)
    gateway = start_module_gateway(
        config + '[aliases]\n"*" = "claude"\n' + table("groups.g", members=["qwen"])
    )
    added = gateway.cli("keys", "add", "private", "--local-only").stdout
    return gateway, box, cloud, next(word for word in added.split() if len(word) > 30)


@pytest.fixture
def gateway(shared):
    shared[1].reset()
    shared[2].reset()
    return shared[0]


@pytest.fixture
def box(shared, gateway):
    return shared[1]


@pytest.fixture
def cloud(shared, gateway):
    return shared[2]


@pytest.fixture
def client(gateway):
    with ollama.Client(gateway.root, headers={"authorization": f"Bearer {KEY}"}, trust_env=False) as client:
        yield client


def read_lines(reply):
    assert reply.headers["content-type"] == "application/x-ndjson"
    return [json.loads(line) for line in reply.content.splitlines()]


@pytest.mark.parametrize("model", ["qwen", "claude"])
def test_an_answer_streams_by_default_with_its_thinking_and_whole_calls(gateway, box, cloud, model):
    for upstream in (box, cloud):
        upstream.queue(Answer("Let me see.", [Use("a", '{"x":\n1}'), Use("b")], "Hm."))
    *chunks, last = read_lines(gateway.post("/api/chat", {"model": model, "messages": HI, "tools": TOOLS}))
    messages = [chunk["message"] for chunk in chunks]
    assert ["".join(it.get(name, "") for it in messages) for name in ("thinking", "content")] == [
        "Hm.",
        "Let me see.",
    ]
    assert [call["function"] for it in messages for call in it.get("tool_calls", ())] == [
        {"index": 0, "name": "a", "arguments": {"x": 1}},
        {"index": 1, "name": "b", "arguments": {}},
    ]
    assert (last["done"], last["done_reason"], last["prompt_eval_count"], last["eval_count"]) == (
        True,
        "stop",
        11,
        7,
    )


def test_results_without_ids_find_their_calls(client, box):
    calls = [{"function": {"name": name, "arguments": {"n": n}}} for n, name in enumerate("aba")]
    results = [
        {"role": "tool", "content": "1", "tool_name": "b"},
        *({"role": "tool", "content": it} for it in "02"),
    ]
    client.chat("qwen", [*HI, {"role": "assistant", "tool_calls": calls}, *results], tools=TOOLS)
    _, assistant, *sent = box.last.json["messages"]
    answers = {result["tool_call_id"]: result["content"] for result in sent}
    assert [answers[call["id"]] for call in assistant["tool_calls"]] == ["0", "1", "2"]


def test_thinking_as_a_message_of_its_own_joins_its_answer(gateway, box):
    said = [("developer", "Be brief."), ("user", "Hi"), ("thinking", "Hm."), ("assistant", "Hello")]
    said += [("user", "And?"), ("thinking", "Stopped here"), ("user", "Well?")]
    messages = [{"role": role, "content": text} for role, text in said]
    assert gateway.post("/api/chat", {"model": "qwen", "messages": messages}).ok
    system, _, answer, *rest = box.last.json["messages"]
    assert (system["role"], answer["content"], answer["reasoning_content"]) == ("system", "Hello", "Hm.")
    assert {message["role"] for message in rest} == {"user"}


def test_the_window_is_shown_in_both_places_where_apps_look(client):
    shown = client.show("qwen")
    assert (shown.modelinfo["gateway.context_length"], shown.parameters) == (40960, "num_ctx 40960")


def test_settings_and_images_are_translated_and_the_rest_is_named(gateway, box):
    options = {"temperature": 0, "num_predict": 9, "stop": ["END"], "seed": -1, "num_ctx": 8192}
    body = {"model": "qwen", "prompt": "Hi", "system": "Be brief.", "images": [JPEG], "stream": False}
    box.queue(Answer("{}"))
    reply = gateway.post(
        "/api/generate", body | {"options": options, "keep_alive": "5m", "think": "low", "format": "json"}
    )
    sent = box.last.json
    assert (sent["temperature"], sent["max_tokens"], sent["stop"], "seed" in sent) == (0, 9, ["END"], False)
    assert (sent["reasoning_effort"], sent["response_format"]) == ("low", {"type": "json_object"})
    assert sent["messages"][1]["content"][0]["image_url"]["url"] == f"data:image/jpeg;base64,{JPEG}"
    assert (reply.json()["response"], reply.headers["x-jan-dropped"]) == ("{}", "keep_alive,options.num_ctx")


def test_a_call_that_was_cut_off_is_never_completed(client, box):
    box.queue(Answer(calls=[Use("a", '{"x": "ha')], finish="length"), Answer(calls=[Use("a", '{"x": "ha')]))
    answer = client.chat("qwen", HI, tools=TOOLS)
    assert (answer.message.tool_calls, answer.done_reason) == (None, "length")
    with pytest.raises(ollama.ResponseError, match="not a JSON object"):
        list(client.chat("qwen", HI, tools=TOOLS, stream=True))


def test_a_keep_alive_is_an_empty_piece_of_the_answer():
    piece = ollama.ChatResponse.model_validate_json(ChatWriter("qwen", {}, None).keep_alive(5))
    assert (piece.message.content, piece.done) == ("", False)


@pytest.mark.parametrize(
    "end", [[{"choices": [{"index": 0, "text": "", "finish_reason": "length"}]}, DONE], [CUT]]
)
def test_a_raw_prompt_is_a_completion(gateway, box, end):
    box.queue(sse([{"choices": [{"index": 0, "text": "b"}]}, 0.1, *end]))
    reply = gateway.post("/api/generate", {"model": "qwen", "prompt": "a", "raw": True})
    first, *_, last = read_lines(reply)
    assert (box.last.route, box.last.json["prompt"], "raw" in box.last.json) == ("/completions", "a", False)
    assert (first["response"], reply.headers["x-jan-model"]) == ("b", "box/qwen")
    assert "error" in last if end == [CUT] else last["done_reason"] == "length"


def test_embeddings_come_in_the_order_of_their_texts(client, box):
    box.queue({"data": [{"index": 1, "embedding": [2.0]}, {"index": 0, "embedding": [1.0]}]})
    assert client.embed("qwen", ["a", "b"]).embeddings == [[1.0], [2.0]]
    assert box.last.json == {"model": "qwen", "input": ["a", "b"]}
    assert client.embed("qwen", []).embeddings == []


@pytest.mark.parametrize("name", ["qwen:latest", "box/qwen:latest", "group/g:latest", "box:latest"])
def test_a_local_name_with_the_usual_tag_stays_local(client, box, cloud, name):
    assert client.chat(name, HI).model == name
    assert (box.last.json["model"], cloud.requests) == ("qwen", [])


def test_a_keys_rights_hold_on_every_route(shared, gateway, cloud):
    body, key = {"model": "claude:latest", "messages": HI, "prompt": "Hi", "input": "Hi"}, shared[3]
    for route in ("chat", "generate", "embed", "embeddings", "show"):
        assert gateway.post(f"/api/{route}", body, key=key).status_code == 403
        assert gateway.post(f"/api/{route}", body, key="").status_code == 401
    assert gateway.post("/api/generate", body | {"raw": True}, key=key).status_code == 403
    assert gateway.post("/api/generate", {"model": "qwen", "keep_alive": 0}, key=key).status_code == 403
    assert [it["model"] for it in gateway.get("/api/tags", key=key).json()["models"]] == ["qwen", "group/g"]
    assert not cloud.requests


def test_hosted_models_are_marked_as_remote(gateway):
    tags = gateway.get("/api/tags").json()["models"]
    assert [tag["name"] for tag in tags if tag.get("remote_host")] == ["claude"]


def test_a_request_with_nothing_to_answer_calls_no_model(client, box):
    assert (client.chat("qwen", []).done_reason, client.generate("qwen").done_reason) == ("load", "load")
    assert not box.requests


@pytest.mark.parametrize("route", ["pull", "push", "create", "copy", "delete", "blobs/sha256:00"])
def test_no_client_changes_the_models(gateway, box, route):
    reply = gateway.request(
        "DELETE" if route == "delete" else "POST", f"/api/{route}", json={"model": "qwen"}
    )
    assert (reply.status_code in (403, 404), type(reply.json()["error"]), box.requests) == (True, str, [])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"images": ["photos/cat.png"]}, "`images[0]`"),
        ({"template": "{{ .Prompt }}"}, "`template`"),
        ({"context": [1]}, "`context`"),
        ({"think": "hard"}, "`think`"),
        ({"format": "yaml"}, "`format`"),
        ({"options": {"top_k": "many"}}, "`options.top_k`"),
        ({"raw": True, "system": "Be brief."}, "`system`"),
        ({"model": None}, "`model`"),
    ],
)
def test_a_bad_request_names_its_field(gateway, fields, named):
    reply = gateway.post("/api/generate", {"model": "qwen", "prompt": "Hi"} | fields)
    assert (reply.status_code, named in reply.json()["error"]) == (400, True)


def test_an_upstreams_error_comes_in_ollamas_envelope(gateway, box):
    box.queue(error(400, "That is no way to ask."))
    assert gateway.post("/api/chat", {"model": "qwen", "messages": HI}).json() == {
        "error": "That is no way to ask."
    }


NAMES = st.sampled_from(
    (
        *("messages", "role", "content", "images", "tool_calls", "function", "name", "arguments", "tools"),
        *("options", "format", "think", "raw", "suffix", "prompt", "input", "dimensions", "stream", "stop"),
        *("seed", "keep_alive", "tool_name", "user", "assistant", "tool"),
    )
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 1) | NAMES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=150)
@given(
    route=st.sampled_from(["chat", "generate", "embed", "embeddings"]),
    odd=st.dictionaries(NAMES, VALUES, max_size=2),
)
def test_no_request_is_a_fault_of_the_gateways(shared, route, odd):
    body = {"model": "claude", "messages": HI, "prompt": "Hi", "input": "Hi"} | odd
    assert shared[0].post(f"/api/{route}", body).status_code in (200, 400)
