"""Ollama is called on its own routes. It is played here; tests/real has the real one."""

import json

import pytest

from jan_api.config.schema import Config, Provider
from jan_api.routing.catalog import Catalog
from jan_api.upstream import discovery
from tests.support.gateway import HI
from tests.support.ollama import lines, play_ollama, says
from tests.support.replies import CUT, json_reply, read_events
from tests.support.tables import table
from tests.support.waiting import wait_until

MODELS = {
    "full": (131_072, "completion", "tools", "vision", "thinking"),
    "plain": (131_072, "completion"),
    "tight": (131_072, "completion"),
    "big:1b-cloud": (0,),
}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
PNG = "iVBORw0KGgoAAAAN"
IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}


@pytest.fixture(scope="module")
def shared(start_module_upstream, start_module_gateway):
    upstream = start_module_upstream()
    play_ollama(upstream, **MODELS)
    upstream.models[-1]["id"] = "big:1b-cloud"
    defaults = table('models."plain"', defaults={"keep_alive": "1h", "num_gpu": 0, "repeat_penalty": 1.2})
    gateway = start_module_gateway(upstream.provider("ollama", models=[]) + defaults)
    wait_until(lambda: gateway.get("/models/tight").json().get("context_window"), "the details")
    return gateway, upstream


@pytest.fixture
def gateway(shared):
    return shared[0]


@pytest.fixture
def ollama(shared):
    shared[1].requests.clear()
    return shared[1]


def test_a_whole_conversation_is_written_in_ollamas_shape(gateway, ollama):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "What is this?"}, IMAGE]},
        {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "2"},
    ]
    ollama.queue(says({"thinking": "So."}, "Two"))
    reply = gateway.chat("full", messages=messages, tools=TOOLS, reasoning_effort="xhigh", seed=0, odd=1)
    sent = ollama.last.json
    assert (ollama.last.path, sent["truncate"], sent["shift"], sent["think"]) == (
        "/api/chat",
        False,
        False,
        "high",
    )
    assert sent["options"] == {"seed": 0, "num_ctx": 16_384}
    assert sent["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is this?", "images": [PNG]},
        {
            "role": "assistant",
            "content": "",
            "thinking": "Hm.",
            "tool_calls": [{"id": "c1", "function": {"index": 0, "name": "add", "arguments": {"a": 1}}}],
        },
        {"role": "tool", "content": "2", "tool_name": "add", "tool_call_id": "c1"},
    ]
    message = reply.json()["choices"][0]["message"]
    assert (message["content"], message["reasoning"], reply.json()["usage"]["total_tokens"]) == (
        "Two",
        "So.",
        18,
    )
    assert reply.headers["x-jan-dropped"] == "reasoning,odd"


def test_what_a_model_lacks_is_left_out_at_the_first_try_and_its_defaults_arrive(gateway, ollama):
    ollama.queue(says("Hello"))
    earlier = [{"role": "user", "content": [IMAGE]}, {"role": "assistant", "content": "I see."}]
    reply = gateway.chat("plain", messages=earlier + HI, reasoning_effort="low")
    (sent,) = (request.json for request in ollama.requests)
    assert ("think" in sent, "images" in sent["messages"][0], sent["keep_alive"]) == (False, False, "1h")
    assert (sent["options"]["num_gpu"], sent["options"]["repeat_penalty"]) == (0, 1.2)
    assert set(reply.headers["x-jan-dropped"].split(",")) == {"image", "reasoning"}


def test_an_ollama_clients_own_options_reach_ollama(gateway, ollama):
    ollama.queue(says("Hello"), json_reply({"response": "x", "done": True}))
    options = {"num_ctx": 20_000, "num_predict": 5, "typical_p": 0.5}
    reply = gateway.post("/api/chat", {"model": "full", "messages": HI, "options": options, "keep_alive": -1})
    assert (ollama.last.json["options"], ollama.last.json["keep_alive"]) == (options, -1)
    assert "x-jan-dropped" not in reply.headers
    assert gateway.post("/api/generate", {"model": "full", "prompt": "a", "raw": True, "stream": False}).ok
    assert (ollama.last.path, ollama.last.json["raw"]) == ("/api/generate", True)


def test_a_cloud_model_is_given_no_window_and_is_not_asked_about(gateway, ollama):
    ollama.queue(says("Hello"))
    assert gateway.chat("ollama/big:1b-cloud").ok
    assert ollama.last.json["options"] == {}
    assert gateway.get("/models/ollama/big:1b-cloud").json()["hosted"]


def test_where_memory_is_short_none_is_spent_on_room_for_the_answer(gateway, ollama):
    ollama.queue(json_reply({"error": "model requires more system memory (9 GiB)"}, 500), says("Hello"))
    assert gateway.chat("tight", max_tokens=32_000).ok
    assert [request.json["options"]["num_ctx"] for request in ollama.requests] == [32_768, 4096]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"n": 2}, "`n`"),
        ({"logit_bias": {"1": 5}}, "`logit_bias`"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "`tool_choice`"),
        ({"messages": [{"role": "user", "content": [IMAGE | {"image_url": "https://x.example/a"}]}]}, "URL"),
    ],
)
def test_what_ollama_would_ignore_is_refused(gateway, ollama, fields, named):
    reply = gateway.chat("full", **fields)
    assert (reply.status_code, named in reply.json()["error"]["message"], ollama.requests) == (400, True, [])


@pytest.mark.parametrize("stream", [False, True])
def test_a_required_call_that_does_not_come_is_an_error(gateway, ollama, stream):
    ollama.queue(says("I would rather not."))
    reply = gateway.chat("full", tools=TOOLS, tool_choice="required", stream=stream)
    assert (reply.status_code, "`tool_choice`" in reply.json()["error"]["message"]) == (400, True)


def test_lines_may_be_cut_anywhere(gateway, ollama):
    first, last = {"message": {"content": "né"}, "done": False}, {"done": True}
    wire = f"{json.dumps(first, ensure_ascii=False)}\r\n\n{json.dumps(last)}\n".encode()
    ollama.queue(lines(*(wire[at : at + 1] for at in range(len(wire)))))
    events = read_events(gateway.chat("full", stream=True).content)
    assert (events[0]["choices"][0]["delta"]["content"], events[-1]) == ("né", "[DONE]")


@pytest.mark.parametrize("end", [CUT, b"", b"{broken\n", {"error": "the runner stopped"}])
def test_a_stream_that_breaks_off_ends_in_an_error(gateway, ollama, end):
    ollama.queue(lines({"message": {"content": "Half"}, "done": False}, 0.2, end))
    assert "error" in read_events(gateway.chat("full", stream=True).content)[-1]


def test_details_are_asked_for_once_for_each_version_of_a_model(upstream, monkeypatch):
    monkeypatch.setattr(discovery, "_PRIVATE_SECONDS", (0.01, 5))
    play_ollama(upstream, one=(8192, "completion"))
    upstream.on("/api/ps", {"models": [{"name": "one:latest", "context_length": 6000}]})
    catalog = Catalog(Config(providers={"box": Provider(base_url=upstream.url)}), dict)
    wait_until(lambda: catalog.poll() or len(upstream.probes) > 12, "several probes")
    assert (len(upstream.requests), catalog.upstreams["box"].windows.of("one")) == (1, 6000)
    upstream.on("/api/tags", {"models": [{"name": "one:latest", "digest": "new"}]})
    wait_until(lambda: catalog.poll() or len(upstream.requests) == 2, "the new details")


def test_check_judges_its_models_and_warns_where_only_v1_is_used(upstream, home):
    def check(**settings):
        config = upstream.provider(models=[], **settings) + table("models.capped", context_window=8000)
        (home.path / "config.toml").write_text(config)
        return " ".join(home.cli("check", "--config", "config.toml").stdout.split())

    able = (65_536, "completion", "tools")
    play_ollama(upstream, good=able, capped=able, plain=(65_536, "completion"))
    said = check()
    assert "up/good:latest ok context of 65,536" in said
    assert "up/capped:latest warning a context of 8,000" in said
    assert "up/plain:latest warning its chat template has no tool support" in said
    assert "cuts a long prompt" in check(dialect="openai")
