"""Replies that we write carry every field that their vendor's schema requires."""

import json

import anthropic.types
import pytest

from jan_api.conversation import Reasoning, Text, ToolCall
from jan_api.errors import ContextOverflow, GatewayError
from jan_api.events import BlockEnd, BlockStart, Delta, Finish, Start
from tests.dialects.clients import CLIENTS, RESPONSES_EVENT, Seen, accumulate, see, validate
from tests.dialects.codecs import deliver, on_wire, writer
from tests.dialects.histories import EMPTY
from tests.support.answers import Answer, Use
from tests.support.replies import read_events

ANSWER = Answer("Hi", [Use("read")], "Hm.")
# `ResponseResource.required` in the Open Responses specification.
RESPONSE_FIELDS = {
    *("id", "object", "created_at", "completed_at", "status", "incomplete_details", "model"),
    *("previous_response_id", "instructions", "output", "error", "tools", "tool_choice", "truncation"),
    *("parallel_tool_calls", "text", "top_p", "presence_penalty", "frequency_penalty", "top_logprobs"),
    *("temperature", "reasoning", "usage", "max_output_tokens", "max_tool_calls", "store", "background"),
    *("service_tier", "metadata", "safety_identifier", "prompt_cache_key"),
}


def written(client, *, stream, **request):
    dialect, steps = (
        ("messages", ANSWER.message_events()) if client == "chat" else ("chat", ANSWER.chat_chunks())
    )
    sent = deliver(client, on_wire(steps), stream=stream, dialect=dialect, request=request)
    return read_events(sent) if stream else json.loads(sent)


def test_a_chat_completion_has_logprobs_refusal_and_the_model_that_was_asked_for():
    reply = written("chat", stream=False)
    (choice,) = reply["choices"]
    assert (reply["model"], choice["logprobs"], choice["message"]["refusal"]) == ("asked", None, None)
    *chunks, usage, done = written("chat", stream=True)
    assert all(
        chunk["choices"][0].keys() == {"index", "delta", "logprobs", "finish_reason"} for chunk in chunks
    )
    assert (usage["choices"], usage["usage"]["total_tokens"], done) == ([], 18, "[DONE]")


def test_a_chat_stream_has_no_usage_chunk_unless_asked():
    assert all(chunk["choices"] for chunk in written("chat", stream=True, stream_options=None)[:-1])


def test_a_message_has_every_field_of_the_sdks_types():
    reply, (start, *_, end, _) = written("messages", stream=False), written("messages", stream=True)
    for message in (reply, start["message"]):
        assert message.keys() == anthropic.types.Message.model_fields.keys()
        assert message["usage"].keys() == anthropic.types.Usage.model_fields.keys()
        assert message["model"] == "asked"
    assert end["usage"].keys() == anthropic.types.MessageDeltaUsage.model_fields.keys()
    assert end["delta"].keys() == anthropic.types.raw_message_delta_event.Delta.model_fields.keys()
    assert reply["content"][1] == {"type": "text", "text": "Hi", "citations": None}


def test_every_response_object_has_the_31_fields_of_open_responses():
    streamed = [event["response"] for event in written("responses", stream=True) if "response" in event]
    assert len(RESPONSE_FIELDS) == 31
    assert [it.keys() for it in (*streamed, written("responses", stream=False))] == [RESPONSE_FIELDS] * 4


def test_a_response_repeats_its_request_with_the_required_fields_filled_in():
    reply = written(
        "responses",
        stream=False,
        temperature=0.2,
        top_p=None,
        metadata={"run": "ci"},
        reasoning={"summary": "auto"},
        tools=[{"type": "function", "name": "read"}],
        tool_choice={"type": "allowed_tools", "tools": [{"type": "function", "name": "read"}]},
        text={"verbosity": None, "format": {"type": "json_schema", "schema": EMPTY, "strict": None}},
    )
    validate("responses", reply)
    assert (reply["temperature"], reply["top_p"], reply["metadata"]) == (0.2, 1, {"run": "ci"})
    assert (reply["reasoning"], reply["tool_choice"]["mode"]) == ({"effort": None, "summary": "auto"}, "auto")
    assert reply["tools"] == [
        {"type": "function", "name": "read"} | dict.fromkeys(("description", "parameters", "strict"))
    ]
    wanted = {"type": "json_schema", "name": "output", "description": None, "schema": EMPTY, "strict": False}
    assert reply["text"] == {"format": wanted}


@pytest.mark.parametrize("silent_seconds", [5, 500])
@pytest.mark.parametrize("client", CLIENTS)
def test_keep_alives_at_any_point_leave_the_reply_as_it_is(client, silent_seconds):
    blocks = [(Reasoning(), "Hm."), (Text(""), "Hi"), (ToolCall("a", "read"), '{"n":1}')]
    events = [event for block, said in blocks for event in (BlockStart(block), Delta(said), BlockEnd())]
    out = writer(client)
    stream = b"".join(
        out.keep_alive(silent_seconds) + out.stream([it]) for it in (Start(), *events, Finish("tool_calls"))
    )
    assert see(client, accumulate(client, stream)) == Seen("Hi", "Hm.", [("read", {"n": 1})], "tool_calls")


def test_each_client_gets_keep_alives_of_a_kind_that_it_counts():
    def kinds(client, silent_seconds):
        return [event["type"] for event in read_events(writer(client).keep_alive(silent_seconds))]

    assert writer("chat").keep_alive(500) == b": keep-alive\n\n"
    assert kinds("responses", 5) == ["response.created", "response.in_progress"]
    assert kinds("messages", 5) == ["ping"]
    assert kinds("messages", 500) == ["ping", "message_start", "content_block_start", "content_block_delta"]


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (GatewayError(502, "Cut.", code="its_own"), "server_error"),
        (GatewayError(429, "Slow down."), "rate_limit_exceeded"),
        (GatewayError(422, "No turns left.", code="max_turns_reached"), "invalid_prompt"),
    ],
)
def test_a_failed_response_keeps_its_finished_items_and_has_a_code_that_the_sdk_knows(error, code):
    out = writer("responses")
    events = read_events(
        out.stream([Start(), BlockStart(Text("")), Delta("Hi"), BlockEnd()]) + out.error(error)
    )
    *_, reported, failed = [RESPONSES_EVENT.validate_python(event) for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (reported.message, events[-2]["error"]["message"]) == (error.message, error.message)
    assert (failed.response.status, failed.response.error.code) == ("failed", code)
    assert failed.response.output_text == "Hi"


def test_an_overflow_in_a_response_stream_has_the_code_that_codex_looks_for():
    failed = read_events(writer("responses").error(ContextOverflow(9, 8)))[-1]
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
