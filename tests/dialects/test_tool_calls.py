"""Tool calls reach every client whole, however the upstream numbers, names and orders their pieces."""

import json

import pytest

from tests.dialects.clients import CLIENTS, Seen
from tests.dialects.codecs import chat_stream, deliver, fragment, on_wire, reply_for, seen_by
from tests.support.answers import Answer, Use, chunk
from tests.support.replies import DONE, read_events

TWO_CALLS = Seen(calls=[("read", {"path": "a"}), ("list", {"depth": 2})], stop="tool_calls")
ONE_CALL = Seen(calls=[("read", {"path": "a"})], stop="tool_calls")
READ, LIST = '{"path":"a"}', '{"depth":2}'


def test_without_indexes_a_new_id_opens_a_call_and_no_id_continues_it(seen):
    stream = chat_stream(
        [fragment("read", '{"path"', id="a")],
        [fragment(None, ':"a"}')],
        [fragment("list", '{"depth"', id="b")],
        [fragment(None, ":2}")],
    )
    result = seen(stream)
    assert (result, result.ids) == (TWO_CALLS, ["a", "b"])


@pytest.mark.parametrize("indexes", [(0, 0), (1, 2), (7, 3)])
def test_calls_are_numbered_from_zero_whatever_the_upstream_says(seen, indexes):
    first, second = indexes
    stream = chat_stream(
        [fragment("read", "", id="a", index=first)],
        [fragment(None, READ, index=first)],
        [fragment("list", "", id="b", index=second)],
        [fragment(None, LIST, index=second)],
    )
    assert seen(stream) == TWO_CALLS


def test_whole_calls_with_neither_index_nor_id_stay_apart(seen):
    result = seen(chat_stream([fragment("read", READ), fragment("read", READ)], [fragment("list", LIST)]))
    assert result.calls == [("read", {"path": "a"}), *TWO_CALLS.calls]
    assert len(set(result.ids)) == 3


def test_a_missing_id_is_minted_anew_for_each_reply(seen):
    stream = chat_stream([fragment("read", READ, index=0)])
    first, second = seen(stream), seen(stream)
    assert first == ONE_CALL
    assert first.ids[0].startswith("call_") and first.ids != second.ids


@pytest.mark.parametrize("dialect", ["chat", "messages"])
@pytest.mark.parametrize("is_whole", [True, False])
def test_an_id_that_the_conversation_or_the_reply_has_used_is_replaced(seen, dialect, is_whole):
    answer = Answer(calls=[Use("read", READ, id) for id in ("old", "new", "new")])
    forms = {"chat": (answer.chat_chunks, answer.chat), "messages": (answer.message_events, answer.message)}
    form = forms[dialect][is_whole]()
    result = seen(form if is_whole else on_wire(form), dialect=dialect, taken={"old"})
    assert result.calls == ONE_CALL.calls * 3
    assert result.ids[1] == "new" and len({"old", *result.ids}) == 4


def test_a_name_may_follow_the_id_and_the_first_arguments(seen):
    stream = chat_stream(
        [{"index": 0, "id": "a", "type": "function"}],
        [fragment(None, '{"path"', index=0)],
        [fragment("read", ':"a"}', index=0)],
    )
    result = seen(stream)
    assert (result, result.ids) == (ONE_CALL, ["a"])


@pytest.mark.parametrize(
    "repeated",
    [{"name": "", "id": ""}, {"name": "read", "id": "a", "type": "function"}, {"name": "read"}, {"id": "a"}],
)
def test_a_repeated_or_emptied_name_or_id_changes_nothing(seen, repeated):
    pieces = [[fragment(arguments=piece, index=0, **repeated)] for piece in ('{"path"', ':"a"', "}")]
    result = seen(chat_stream([fragment("read", "", id="a", index=0)], *pieces))
    assert (result, result.ids) == (ONE_CALL, ["a"])


def test_an_id_of_its_own_on_each_fragment_does_not_split_the_call(seen):
    pieces = [
        [fragment(None, piece, index=0, id=f"x{n}")] for n, piece in enumerate(('{"path"', "", ':"a"}'))
    ]
    assert seen(chat_stream([fragment("read", "", id="a", index=0)], *pieces)) == ONE_CALL


INTERLEAVED = chat_stream(
    [fragment("read", '{"path"', id="a", index=0)],
    [fragment("list", '{"depth"', id="b", index=1)],
    [fragment(None, ':"a"}', index=0)],
    [fragment(None, ":2}", index=1)],
)


def test_interleaved_fragments_land_on_their_own_calls(seen):
    assert seen(INTERLEAVED) == TWO_CALLS


def test_each_block_of_a_message_is_written_in_one_piece():
    events = read_events(deliver("messages", INTERLEAVED, stream=True))
    order = [(event["type"].removeprefix("content_block_"), event.get("index")) for event in events]
    blocks = [(step, index) for index in (0, 1) for step in ("start", "delta", "delta", "stop")]
    assert order == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


@pytest.mark.parametrize("stream", [True, False])
def test_blank_text_among_calls_opens_no_block(stream):
    answer = chat_stream(
        [fragment("read", '{"path"', id="a", index=0)],
        "",
        [fragment(None, ':"a"}', index=0)],
        "\n",
        [fragment("list", LIST, id="b", index=1)],
        "\n",
    )
    blocks = reply_for("messages", answer, stream=stream)["content"]
    assert [block["type"] for block in blocks] == ["tool_use", "tool_use"]


def test_text_and_reasoning_in_the_middle_of_a_call_wait_for_its_end(seen):
    stream = chat_stream(
        "Looking.",
        [fragment("read", '{"path"', id="a", index=0)],
        {"reasoning_content": "Hm."},
        " Still",
        [fragment(None, ':"a"}', index=0)],
        " looking.",
        [fragment("list", LIST, id="b", index=1)],
    )
    assert seen(stream) == Seen("Looking. Still looking.", "Hm.", TWO_CALLS.calls, "tool_calls")


def test_white_space_that_opens_text_after_a_call_is_kept(seen):
    stream = chat_stream("A", [fragment("read", READ, id="a", index=0)], "\n", " ", "B")
    assert seen(stream).text == "A\n B"


@pytest.mark.parametrize("finish", ["stop", "eos", "end_turn", None])
def test_a_turn_with_a_call_is_reported_as_one(seen, finish):
    answer = Answer(calls=[Use("read", READ)], finish="stop").chat()
    answer["choices"][0]["finish_reason"] = finish
    assert seen(answer) == ONE_CALL
    assert seen(chat_stream([fragment("read", READ, id="a", index=0)], finish=finish)) == ONE_CALL


def test_a_messages_upstream_that_ends_a_turn_with_a_call_is_corrected_too(seen):
    answer = Answer(calls=[Use("read", READ)], finish="stop")
    assert seen(answer.message(), dialect="messages") == ONE_CALL
    assert seen(on_wire(answer.message_events()), dialect="messages") == ONE_CALL


def test_a_turn_without_a_call_is_not_reported_as_one(seen):
    answer = Answer("Done.", finish="tool_calls")
    assert seen(on_wire(answer.chat_chunks())) == Seen("Done.")
    assert seen(on_wire(answer.message_events()), dialect="messages") == Seen("Done.")


@pytest.mark.parametrize("finish", ["length", "model_length", "max_tokens"])
def test_a_call_that_ran_out_of_tokens_is_reported_as_length(seen, finish):
    assert (
        seen(chat_stream([fragment("read", '{"path":"a', id="a", index=0)], finish=finish)).stop == "length"
    )


@pytest.mark.parametrize("arguments", ["", '{"path":"a'])
@pytest.mark.parametrize("client", CLIENTS)
def test_cut_off_arguments_never_become_valid_ones(client, arguments):
    answer = Answer(calls=[Use("delete", arguments)], finish="length").chat()
    expected = {"INVALID_JSON": arguments} if client == "messages" else arguments
    assert seen_by(client, answer, stream=False).calls == [("delete", expected)]


@pytest.mark.parametrize("arguments", [None, "", " "])
def test_a_call_without_arguments_gets_an_empty_object(seen, arguments):
    calls = [fragment(name, arguments, id=name, index=at) for at, name in enumerate(("now", "where"))]
    expected = [("now", {}), ("where", {})]
    assert seen(chat_stream(calls[:1], calls[1:])).calls == expected
    assert seen(on_wire([chunk({"tool_calls": calls}, "tool_calls"), DONE])).calls == expected
    whole = Answer(calls=[Use("now", arguments or ""), Use("where", arguments or "")]).chat()
    assert seen(whole).calls == expected


def test_arguments_that_come_as_an_object_become_text(seen):
    assert seen(chat_stream([fragment("read", {"path": "a"}, id="a", index=0)])) == ONE_CALL
    whole = Answer(calls=[Use("read")]).chat()
    whole["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] = {"path": "a"}
    assert seen(whole) == ONE_CALL


@pytest.mark.parametrize("dialect", ["chat", "messages"])
def test_a_shortened_name_is_restored(seen, dialect):
    answer = Answer(calls=[Use("short_1a2b3c4d")])
    stream = on_wire(answer.chat_chunks() if dialect == "chat" else answer.message_events())
    assert seen(stream, dialect=dialect, names={"short_1a2b3c4d": "long"}).calls == [("long", {})]


def test_overlapping_blocks_from_llama_server_are_read(seen):
    def event(kind, index, **fields):
        return {"type": f"content_block_{kind}", "index": index, **fields}

    start, *_, end, stop = Answer(finish="tool_calls").message_events()
    events = [
        event("start", 0, content_block={"type": "thinking", "thinking": ""}),
        event("delta", 0, delta={"type": "thinking_delta", "thinking": "Hm."}),
        event("start", 1, content_block={"type": "tool_use", "id": "a", "name": "read"}),
        event("delta", 1, delta={"type": "input_json_delta", "partial_json": READ}),
        event("delta", 0, delta={"type": "signature_delta", "signature": ""}),
        event("stop", 0),
        event("stop", 1),
    ]
    result = seen(on_wire([start, *events, end, stop]), dialect="messages")
    assert result == Seen("", "Hm.", ONE_CALL.calls, "tool_calls")


def test_a_custom_call_is_relayed_untouched_beside_a_function_call():
    calls = [
        {"index": 0, "id": "a", "type": "custom", "custom": {"name": "patch", "input": ""}},
        {"index": 0, "custom": {"input": "+ line"}},
        {"index": 1, "id": "b", "type": "function", "function": {"name": "read", "arguments": READ}},
    ]
    stream = chat_stream({"role": "assistant"}, *([call] for call in calls), finish="tool_calls")
    assert deliver("chat", stream, stream=True) == stream


def test_a_long_argument_with_its_name_on_every_fragment_stays_one_call():
    pieces = ['{"rows":[', *["{", '"a":1', "},"] * 500, "{}]}"]
    stream = chat_stream(*([fragment("fill", piece, index=0)] for piece in pieces))
    (call,) = json.loads(deliver("messages", stream, stream=False))["content"]
    assert len(call["input"]["rows"]) == 501
