"""Text, reasoning, endings and usage, from either kind of upstream to every client."""

import json

import pytest

from jan_api.dialects.decoding import ReportedError
from jan_api.errors import UpstreamError
from jan_api.events import Delta, Usage
from jan_api.sse import Framer
from tests.dialects.clients import Seen
from tests.dialects.codecs import (
    ESTIMATE,
    chat_stream,
    decode,
    deliver,
    fragment,
    on_wire,
    reader,
    relay,
    reply_for,
    seen_by,
)
from tests.support.answers import Answer, Use, chunk
from tests.support.replies import DONE, frame, read_events

FULL = Answer("It is 9 ☀.", [Use("read", {"path": "é"})], "Let me see.", input_tokens=1000, cached_tokens=900)
FORMS = {
    "chat-stream": ("chat", lambda answer: on_wire(answer.chat_chunks())),
    "chat-whole": ("chat", Answer.chat),
    "messages-stream": ("messages", lambda answer: on_wire(answer.message_events())),
    "messages-whole": ("messages", Answer.message),
}
each_form = pytest.mark.parametrize(("dialect", "form"), FORMS.values(), ids=FORMS)
each_decoder = pytest.mark.parametrize("make", [reader, relay])


def fed(decoder, steps):
    decoder.feed(Framer().feed(on_wire(steps)))
    return decoder


@each_form
def test_everything_arrives_and_cached_tokens_are_counted_once(seen, dialect, form):
    result = seen(form(FULL), dialect=dialect)
    assert result == Seen("It is 9 ☀.", "Let me see.", [("read", {"path": "é"})], "tool_calls")
    assert result.usage == (1000, 900, 7)


@each_form
def test_reasoning_alone_is_delivered_and_no_text_is_invented(seen, dialect, form):
    assert seen(form(Answer(reasoning="Only this.")), dialect=dialect) == Seen(reasoning="Only this.")


@each_form
def test_an_empty_answer_is_a_well_formed_one(seen, dialect, form):
    assert seen(form(Answer()), dialect=dialect) == Seen()


@pytest.mark.parametrize("client", ["messages", "responses"])
@pytest.mark.parametrize(
    "delta",
    [
        {"reasoning": "Hm."},
        {"reasoning": "Hm.", "reasoning_content": "Hm."},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"reasoning_details": [{"type": "reasoning.summary", "summary": "Hm."}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]},
    ],
)
def test_reasoning_is_read_under_each_of_its_names(client, delta):
    assert seen_by(client, chat_stream(delta, "Yes."), stream=True) == Seen("Yes.", "Hm.")


def test_a_think_tag_that_opens_the_answer_becomes_reasoning_wherever_it_is_split():
    text = '\n<think>a <b></think>\n\n{"x": "<think>"}'
    for cut in range(len(text)):
        result = seen_by(
            "messages", chat_stream(text[:cut], text[cut : cut + 2], text[cut + 2 :]), stream=False
        )
        assert result == Seen('{"x": "<think>"}', "a <b>")


@pytest.mark.parametrize(
    "text", ["Use <think>x</think>.", "<thin", " <b>", '<tool_call>{"name":"rm","arguments":{}}</tool_call>']
)
def test_other_markup_stays_text(seen, text):
    assert seen(chat_stream(*text)) == Seen(text)


def test_a_think_tag_that_never_closes_is_all_reasoning():
    result = seen_by("responses", chat_stream("<think>a </th", finish="length"), stream=True)
    assert result == Seen(reasoning="a </th", stop="length")


@pytest.mark.parametrize(
    ("finish", "chat", "messages"),
    [
        ("stop", "stop", "end_turn"),
        ("length", "length", "max_tokens"),
        ("eos", "stop", "end_turn"),
        ("content_filter", "content_filter", "refusal"),
    ],
)
def test_stop_reasons_are_ones_that_the_client_knows(finish, chat, messages):
    stream = chat_stream("Hi", finish=finish)
    assert seen_by("chat", stream, stream=True).stop == chat
    assert reply_for("messages", stream, stream=True)["stop_reason"] == messages


def test_a_stop_sequence_is_named_if_the_upstream_names_it():
    last = chunk(choices=[{"index": 0, "delta": {}, "finish_reason": "stop", "stop_reason": "END"}])
    reply = reply_for("messages", on_wire([chunk("Hi"), last]), stream=True)
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "END")


def test_half_an_emoji_waits_for_its_other_half(seen):
    stream = chat_stream(
        {"reasoning_content": "a\ud83d"},
        {"reasoning_content": "\ude00"},
        "b\ud83d",
        "\ude00\ud83d",
        "\ude01 \\ud83d",
        [fragment("say", '{"a":"\ud83d', id="a", index=0)],
        [fragment(None, '\ude02"}', index=0)],
    )
    assert seen(stream) == Seen("b😀😁 \\ud83d", "a😀", [("say", {"a": "😂"})], "tool_calls")


def test_half_an_emoji_from_a_messages_upstream_waits_too(seen):
    events = Answer("a b").message_events()
    events[2]["delta"]["text"], events[3]["delta"]["text"] = "a\ud83d", "\ude00b"
    assert seen(on_wire(events), dialect="messages") == Seen("a😀b")


def test_a_half_that_has_no_other_does_not_break_the_answer():
    assert seen_by("messages", chat_stream("a\ud83db", "\ude00"), stream=True) == Seen("a\ufffdb\ufffd")


def test_comments_and_data_without_a_space_are_read_by_the_rules_of_sse(seen):
    tight = b"id: 1\ndata:%b\r\n\r\n" % json.dumps(chunk("a\u2028b")).encode()
    spread = b"".join(b"data: %b\n" % line for line in json.dumps(chunk("c"), indent=1).encode().split(b"\n"))
    assert seen(chat_stream(b": keepalive 7/17\n\n", tight, b"data:  \n\n", spread + b"\n")) == Seen(
        "a\u2028bc"
    )


def test_no_comment_or_id_line_is_passed_on():
    sent = deliver("chat", chat_stream(b": ping\n\n", b"id: 7\n" + frame(chunk("a"))), stream=True)
    assert all(line.startswith(b"data: ") for line in sent.splitlines() if line) and b"ping" not in sent


@each_decoder
@pytest.mark.parametrize("dialect", ["chat", "messages"])
def test_a_stream_is_complete_from_its_stop_reason_and_not_before(make, dialect):
    steps = FULL.chat_chunks(usage=False) if dialect == "chat" else FULL.message_events()
    assert not fed(make(dialect), steps[:-2]).is_complete
    assert fed(make(dialect), steps[:-1]).is_complete


def test_a_stream_without_its_last_frame_is_given_one(seen):
    assert seen(on_wire([chunk("Hi"), chunk(finish="stop")])) == Seen("Hi")
    assert seen(on_wire(Answer("Hi").message_events()[:-1]), dialect="messages") == Seen("Hi")


@each_decoder
def test_a_preamble_is_not_output(make):
    assert not fed(make("chat"), [chunk({"role": "assistant", "content": ""}), chunk(choices=[])]).has_output
    assert not fed(make("messages"), [*Answer("Hi").message_events()[:2], {"type": "ping"}]).has_output
    assert not fed(make("chat"), [chunk({"role": "assistant"}), DONE]).is_complete


@each_decoder
@pytest.mark.parametrize(
    ("dialect", "failure"),
    [
        ("chat", {"error": {"message": "Out of memory."}}),
        ("chat", {"error": "Out of memory."}),
        ("chat", chunk(finish="error")),
        ("messages", {"type": "error", "error": {"type": "overloaded_error"}}),
    ],
)
def test_an_error_in_a_stream_is_raised(make, dialect, failure):
    opening = [chunk("Hi"), chunk("!")] if dialect == "chat" else Answer("Hi there").message_events()[:4]
    with pytest.raises(ReportedError):
        fed(make(dialect), [*opening, failure])


@each_decoder
@pytest.mark.parametrize("dialect", ["chat", "messages"])
@pytest.mark.parametrize("data", [b"<html>", b"[]", b'{"choices":1,"delta":1}', b'{"a":' + b"[" * 100_000])
def test_garbage_is_the_upstreams_failure(make, dialect, data):
    with pytest.raises(UpstreamError, match="not in its API's format"):
        fed(make(dialect), [b"data: %b\n\n" % data])
    with pytest.raises(UpstreamError, match="not in its API's format"):
        make(dialect).feed_whole(data)


def test_a_message_starts_with_an_estimate_and_ends_with_the_real_counts():
    start, *_, end, _ = read_events(deliver("messages", on_wire(FULL.chat_chunks()), stream=True))
    assert start["message"]["usage"]["input_tokens"] == ESTIMATE
    assert (end["usage"]["input_tokens"], end["usage"]["cache_read_input_tokens"]) == (100, 900)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"prompt_tokens": 10, "completion_tokens": 2, "prompt_cache_hit_tokens": 8}, Usage(10, 2, 8)),
        ({"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 50}, Usage(10, 40)),
        ({"completion_tokens": 2}, Usage(ESTIMATE, 2)),
        ({"prompt_tokens": 0, "completion_tokens": 0}, Usage(ESTIMATE, 3)),
        (None, Usage(ESTIMATE, 3)),
    ],
    ids=["deepseek", "gemini-thinking", "no-input", "zeros", "none"],
)
def test_usage_is_read_in_each_form_or_else_estimated(counts, expected):
    stream = chat_stream("a", "b", "c", chunk(choices=[], usage=counts))
    assert decode(reader("chat"), stream)[-1].usage == expected


@pytest.mark.parametrize(
    ("final", "expected"),
    [
        ({"input_tokens": 0}, Usage(50, 7)),
        ({"input_tokens": 0, "cache_read_input_tokens": 50}, Usage(50, 7, 50)),
        (
            {"input_tokens": 5, "cache_read_input_tokens": 30, "cache_creation_input_tokens": 20},
            Usage(55, 7, 30, 20),
        ),
    ],
)
def test_later_counts_of_a_message_replace_earlier_ones(final, expected):
    events = Answer("Hi", input_tokens=50).message_events()
    events[-2]["usage"] |= final
    assert decode(reader("messages"), on_wire(events))[-1].usage == expected


@each_decoder
@pytest.mark.parametrize("dialect", ["chat", "messages"])
def test_a_whole_answer_without_usage_is_measured_by_what_the_model_said(make, dialect):
    answer = Answer("word " * 76, [Use("write", {"text": "word " * 74})])
    body = (answer.chat() if dialect == "chat" else answer.message()) | {"usage": None, "padding": "x" * 9000}
    decode(decoder := make(dialect), body)
    assert 195 <= decoder.pieces <= 205


def test_each_token_is_passed_on_as_it_comes():
    decoder = fed(reader("chat"), [chunk("One")])
    assert decoder.items[-1] == Delta("One")
    assert fed(decoder, [chunk({"tool_calls": [fragment("f", '{"a', id="a", index=0)]})]).items[-1] == Delta(
        '{"a'
    )
