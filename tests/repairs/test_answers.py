"""The repairs to answers as clients meet them: each client with each upstream dialect, streamed or not."""

import json
import sqlite3
import threading
from contextlib import closing
from dataclasses import dataclass
from itertools import product

import pytest

from tests.dialects.clients import CLIENTS, Seen, accumulate, see, validate
from tests.dialects.codecs import BY_NAME, on_wire
from tests.support.answers import Answer, Use, chunk
from tests.support.gateway import HI
from tests.support.replies import DONE, STALL, error, read_events, sse
from tests.support.tables import table
from tests.support.waiting import wait_until
from tests.tools.rig import McpServer

PROPERTIES = {"path": {"type": "string"}, "limit": {"type": "integer"}, "all": {"type": "boolean"}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["path"]}
RIGHT = {"path": "a b", "limit": 2000, "all": False}
WRONG = '{"path": "a b", "limit": 2000.0, "all": "false"}'
HERMES = f'<tool_call>\n{{"name": "read", "arguments": {WRONG}}}\n</tool_call>'
_SETTINGS = {"chat": "openai", "messages": "anthropic", "responses": "responses"}
_FUNCTION = {"name": "Read", "parameters": SCHEMA}
_FORMAT = {"name": "file", "schema": SCHEMA}
_FIELDS = {
    "chat": {
        "base": {"messages": HI, "stream_options": {"include_usage": True}},
        "tools": {"tools": [{"type": "function", "function": _FUNCTION}]},
        "format": {"response_format": {"type": "json_schema", "json_schema": _FORMAT}},
        "stop": {"stop": ["END"]},
    },
    "messages": {
        "base": {"messages": HI, "max_tokens": 99},
        "tools": {"tools": [{"name": "Read", "input_schema": SCHEMA}]},
        "format": {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        "stop": {"stop_sequences": ["END"]},
    },
    "responses": {
        "base": {"input": "Hi"},
        "tools": {"tools": [{"type": "function", **_FUNCTION}]},
        "format": {"text": {"format": {"type": "json_schema", **_FORMAT}}},
    },
}


@pytest.fixture(scope="module")
def _stage(start_module_gateway, start_module_upstream, tmp_path_factory):
    upstream, server = start_module_upstream("all"), McpServer(tmp_path_factory.mktemp("mcp"), "stdio")
    config = table("server", api_key="operator") + table("tools.servers.test", **server.settings)
    for name, dialect in _SETTINGS.items():
        config += upstream.provider(f"hosted-{name}", dialect=dialect, kind="openai", models=[])
        config += upstream.provider(f"local-{name}", dialect=dialect, kind="vllm", models=[])
    for kind in ("xai", "groq", "lmstudio", "mlx", "generic"):
        config += upstream.provider(kind, kind=kind, models=[])
    yield upstream, start_module_gateway(config)
    server.kill()


@pytest.fixture
def upstream(_stage):
    _stage[0].reset()
    return _stage[0]


@pytest.fixture
def gateway(_stage):
    return _stage[1]


@dataclass
class Way:
    gateway: object
    client: str
    dialect: str
    stream: bool
    response: object = None

    def reply(self, where, *parts, **fields):
        body = {"model": f"{where}-{self.dialect}/model", "stream": self.stream}
        for part in ("base", *parts):
            body |= _FIELDS[self.client][part]
        self.response = self.gateway.post(BY_NAME[self.client].path, body | fields)
        assert self.response.status_code == 200, self.response.text
        if self.stream:
            return accumulate(self.client, self.response.content)
        return (
            self.response.json()
            if self.client == self.dialect
            else validate(self.client, self.response.json())
        )

    def ask(self, where, *parts, **fields):
        return see(self.client, self.reply(where, *parts, **fields))


def _ways(clients):
    ways = {"-".join(map(str, way)): way for way in product(clients, CLIENTS, (True, False))}
    return pytest.mark.parametrize("way", ways.values(), ids=ways, indirect=True)


each_way, each_way_with_stops = _ways(CLIENTS), _ways(["chat", "messages"])


@pytest.fixture
def way(request, gateway):
    return Way(gateway, *request.param)


def log_line(gateway, response):
    wanted = f"{response.headers['x-request-id']} POST"
    return wait_until(lambda: [it for it in gateway.log.splitlines() if wanted in it], "the log line")[0]


@each_way
@pytest.mark.parametrize("where", ["hosted", "local"])
def test_a_call_gets_its_tools_name_and_types(way, where, upstream):
    upstream.queue(Answer("Reading.", [Use("read", WRONG), Use("Read", RIGHT)], "Which file?"))
    seen = way.ask(where, "tools")
    assert seen == Seen("Reading.", "Which file?", [("Read", RIGHT)] * 2, "tool_calls")
    assert type(seen.calls[0][1]["limit"]) is int
    assert b"2000.0" not in way.response.content


@pytest.mark.parametrize("dialect", CLIENTS)
def test_the_frames_of_a_valid_call_are_relayed_byte_for_byte(dialect, upstream, gateway):
    answer = Answer("Reading.", [Use("Read", '{ "limit": 20 ,  "path": "caf\\u00e9 b", "all": true }')])
    frames = {
        "chat": answer.chat_chunks,
        "messages": answer.message_events,
        "responses": answer.response_events,
    }
    upstream.queue(answer)
    (way := Way(gateway, dialect, dialect, True)).ask("hosted", "tools")
    # A snapshot of a response, and the last frame, are the gateway's own.
    sent = [it for it in frames[dialect]()[:-1] if "response" not in it]
    assert on_wire(sent) in way.response.content


@each_way
def test_markup_from_a_local_model_is_a_call(way, upstream):
    upstream.queue(Answer(f"Reading.\n{HERMES}"), Answer(HERMES))
    assert way.ask("local", "tools") == Seen("Reading.\n", "", [("Read", RIGHT)], "tool_calls")
    assert way.ask("hosted", "tools") == Seen(HERMES)


@each_way
def test_markup_that_ends_the_reasoning_is_a_call_if_nothing_follows(way, upstream):
    thought = f"I need the file.\n{HERMES}"
    upstream.queue(Answer(reasoning=thought), Answer("No need.", reasoning=thought))
    assert way.ask("local", "tools") == Seen("", thought, [("Read", RIGHT)], "tool_calls")
    assert way.ask("local", "tools") == Seen("No need.", thought)


@each_way
def test_markup_beside_a_real_call_is_text(way, upstream):
    upstream.queue(Answer(HERMES, [Use("Read", RIGHT)]))
    assert way.ask("local", "tools") == Seen(HERMES, "", [("Read", RIGHT)], "tool_calls")


def test_text_is_not_held_back_while_a_call_is(upstream, gateway):
    seen = threading.Event()
    opening = Answer("Reading.", [Use("Read", '{"limit": "2')]).chat_chunks()[:-3]
    upstream.queue(sse([*opening, seen, chunk(finish="length"), DONE]))
    body = {"model": "local-chat/model", "stream": True, "messages": HI, **_FIELDS["chat"]["tools"]}
    with gateway.post("/chat/completions", body, stream=True) as response:
        frames = []
        for line in response.iter_lines(1):
            frames.append(line)
            if b"Reading." in line:
                seen.set()
    assert see("chat", accumulate("chat", b"\n".join(frames))).calls == [("Read", '{"limit": "2')]


@each_way_with_stops
def test_a_stop_sequence_applies_to_the_answer_alone(way, upstream):
    upstream.queue(Answer("So it is. END And more.", [Use("Read", RIGHT)], "I will say END at the END."))
    reply = way.reply("local", "stop", "tools")
    assert see(way.client, reply) == Seen("So it is. ", "I will say END at the END.")
    assert b"END" not in upstream.last.body
    if way.client == "messages":
        assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "END")


@pytest.mark.parametrize("stream", [True, False])
def test_an_engine_is_not_left_to_run_past_a_stop_sequence(stream, upstream, gateway):
    upstream.queue(sse([*map(chunk, ["<think>END?</think>", "One E", "ND two"]), STALL]))
    seen = Way(gateway, "chat", "chat", stream).ask("local", "stop")
    assert seen == Seen("One ", "END?")
    assert min(seen.usage[0], seen.usage[2]) > 0
    assert upstream.last.left.wait(30)


def test_an_engine_keeps_the_stop_sequences_where_it_cannot_get_them_wrong(upstream, gateway):
    for fields in ({"reasoning_effort": "none"}, {"n": 2}):
        assert gateway.chat("local-chat/model", stop="END", **fields).ok
        assert upstream.last.json["stop"] == "END"


def test_a_provider_that_refuses_stop_sequences_is_not_sent_them(upstream, gateway):
    refusal = error(400, "Unsupported parameter: 'stop' is not supported with this model.")
    upstream.queue(Answer("One END two"), refusal, Answer("One END two"))
    for model in ("xai/model", "generic/refuses-stop"):
        reply = gateway.chat(model, stop=["END"]).json()
        assert (reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]) == ("One ", 7)
        assert "stop" not in upstream.last.json
    assert "at most 100 stop sequences" in gateway.chat("xai/model", stop=["a"] * 101).text


def has_format(request):
    return not request.json.keys().isdisjoint({"response_format", "output_config", "text"})


@each_way
def test_tools_come_first_and_the_schema_binds_the_final_answer(way, upstream):
    final = json.dumps(RIGHT)
    upstream.queue(Answer(calls=[Use("Read", RIGHT)]), Answer(f"```json\n{final}\n```"))
    upstream.queue(Answer("It is a b.", reasoning="First try."), Answer(final))

    assert way.ask("local", "tools", "format").calls == [("Read", RIGHT)]
    assert way.ask("local", "tools", "format") == Seen(final)
    assert way.ask("local", "tools", "format") == Seen(final)

    assert [*map(has_format, upstream.requests)] == [False, False, False, True]
    first, second = (request.json for request in upstream.requests[2:])
    for name in (*BY_NAME[way.dialect].history_fields, "tools"):
        assert first.get(name) == second.get(name)


def test_a_hosted_model_gets_tools_and_schema_together_unless_it_would_refuse(upstream, gateway):
    fields = _FIELDS["chat"]["tools"] | _FIELDS["chat"]["format"]
    upstream.queue(Answer("{}"), Answer("{}"), Answer("{}"))
    assert gateway.chat("hosted-chat/model", **fields).ok
    assert gateway.chat("groq/model", **fields).ok
    sent = [("tools" in request.json, has_format(request)) for request in upstream.requests]
    assert sent == [(True, True), (True, False), (False, True)]


@pytest.mark.parametrize("kind", ["lmstudio", "mlx"])
@pytest.mark.parametrize("stream", [True, False])
def test_json_that_could_only_be_asked_for_comes_plain(kind, stream, upstream, gateway):
    upstream.queue(Answer('<think>Easy.</think>\n```json\n{"a": 1}\n```'))
    fields = {"model": f"{kind}/model", "response_format": {"type": "json_object"}}
    assert Way(gateway, "chat", "chat", stream).ask("", **fields) == Seen('{"a": 1}', "Easy.")
    assert not has_format(upstream.last)


def test_a_local_model_thinks_for_a_messages_client_only_when_asked(upstream, gateway):
    way = Way(gateway, "messages", "chat", False)
    way.ask("local")
    assert "x-jan-dropped" not in way.response.headers
    way.ask("local", output_config={"effort": "low"})
    way.ask("hosted")
    gateway.chat("local-chat/model")
    assert [request.json.get("reasoning_effort") for request in upstream.requests] == [
        "none",
        "low",
        None,
        None,
    ]


def test_timings_reach_a_client_that_did_not_ask_for_usage(upstream, gateway):
    *chunks, usage, _ = Answer("Hello").chat_chunks()
    upstream.queue(sse([*chunks, 0.05, usage | {"timings": {"predicted_n": 7}}, DONE]))
    *events, _ = read_events(gateway.chat("local-chat/model", stream=True).content)
    assert events[-1]["timings"] == {"predicted_n": 7}
    assert all(event["choices"] and "usage" not in event for event in events)


def test_progress_reaches_a_client_during_the_prefill(upstream, gateway):
    seen = threading.Event()
    progress = chunk({"role": "assistant"}, prompt_progress={"total": 9, "cache": 0, "processed": 2})
    upstream.queue(sse([progress, seen, *Answer("Hello").chat_chunks()]))
    body = {"model": "local-chat/model", "stream": True, "messages": HI, "return_progress": True}
    with gateway.post("/chat/completions", body, stream=True) as response:
        lines = response.iter_lines(1)
        assert b'"processed"' in next(lines)
        seen.set()
        assert b"Hello" in b"".join(lines)


def test_the_tool_loop_runs_repaired_calls_and_each_repair_can_be_seen(upstream, gateway):
    markup = '<tool_call>{"name": "Add", "arguments": {"a": "2", "b": 3.0}}</tool_call>'
    upstream.queue(Answer(markup), Answer("It is 5."))

    response = gateway.post("/orchestrations", {"model": "mlx/model", "messages": HI})

    *_, asked, result = upstream.last.json["messages"]
    assert asked["tool_calls"][0]["function"] == {"name": "add", "arguments": '{"a": 2, "b": 3}'}
    assert result["content"] == "5"
    kinds = "call_markup,tool_name,argument_types"
    assert f" repairs={kinds}" in log_line(gateway, response)

    def attempts():
        with closing(sqlite3.connect(gateway.data_dir / "usage.sqlite3")) as db:
            query = "SELECT repairs FROM attempts WHERE id = ? ORDER BY number"
            return db.execute(query, [response.headers["x-request-id"]]).fetchall()

    assert wait_until(attempts, "the usage log") == [(kinds,), ("",)]
    series = 'jan_api_repairs_total{kind="call_markup",model="mlx/model"} 1.0'
    wait_until(lambda: series in gateway.get("/metrics").text, "the metric")
