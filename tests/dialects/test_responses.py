"""What Codex and other Responses clients send and need."""

import pytest

from tests.dialects.codecs import deliver, on_wire, reply_for, send
from tests.dialects.histories import EMPTY, assistant, request, system, tool, user
from tests.support.answers import Answer, Use
from tests.support.replies import read_events

PATCH = {
    "type": "custom",
    "name": "patch",
    "description": "Edits.",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
FILES = {"type": "namespace", "name": "mcp__files__", "description": "Files.", "tools": [tool("responses")]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": EMPTY}
each_way = pytest.mark.parametrize("stream", [True, False])


def output(answer, stream, **fields):
    return reply_for("responses", on_wire(answer.chat_chunks()), stream=stream, request=fields)["output"]


def functions(sent):
    return {entry["function"]["name"]: entry["function"] for entry in sent["tools"]}


def test_instructions_and_a_string_become_two_messages():
    assert send("responses", {"instructions": "A", "input": "Hi"})["messages"] == [system("A"), user("Hi")]


def test_every_item_has_its_whole_lifecycle():
    stream = on_wire(Answer("Hi", [Use("read")], "Hm.").chat_chunks())
    events = read_events(deliver("responses", stream, stream=True))
    assert [event["type"].removeprefix("response.") for event in events] == [
        *("created", "in_progress"),
        *("output_item.added", "reasoning_summary_part.added", "reasoning_summary_text.delta"),
        *("reasoning_summary_text.done", "reasoning_summary_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]
    ids = [item["id"] for item in events[-1]["response"]["output"]]
    assert all(ids[it["output_index"]] == (it.get("item_id") or it["item"]["id"]) for it in events[2:-1])


@each_way
def test_an_answer_that_ran_out_of_tokens_is_incomplete_in_its_last_item_only(stream):
    answer = on_wire(Answer("Hi", [Use("read")], finish="length").chat_chunks())
    reply = reply_for("responses", answer, stream=stream)
    assert (reply["status"], reply["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert [item["status"] for item in reply["output"]] == ["completed", "incomplete"]


def test_codexs_tools_all_become_functions_and_hosted_ones_are_named():
    sent = send("responses", request("responses", tools=[PATCH, FILES, SEARCH, {"type": "web_search"}]))
    offered = functions(sent)
    assert (list(offered), sent.dropped) == (["patch", "mcp__files__read", "tool_search"], ["web_search"])
    assert offered["patch"]["parameters"]["required"] == ["input"]
    assert offered["patch"]["description"] == "Edits.\n\n`input` must follow this grammar:\nstart: /.+/"


@each_way
def test_calls_come_back_in_their_tools_own_form_and_are_read_again(stream):
    uses = [
        Use("patch", '{"input":"+ \\"a\\"\\n"}'),
        Use("mcp__files__read", '{"a":1}'),
        Use("tool_search", '{"q":"x"}'),
    ]
    items = output(Answer(calls=uses), stream, tools=[PATCH, FILES, SEARCH])
    patch, read, search = items
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "patch", '+ "a"\n')
    assert (read["type"], read["namespace"], read["name"]) == ("function_call", "mcp__files__", "read")
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"q": "x"})

    results = [
        {"type": "custom_tool_call_output", "call_id": "call_0", "output": "Patched."},
        {"type": "function_call_output", "call_id": "call_1", "output": "Read."},
        {
            "type": "tool_search_output",
            "call_id": "call_2",
            "tools": [tool("responses", "found", defer_loading=True)],
        },
    ]
    sent = send("responses", request("responses", user("Hi"), *items, *results, tools=[PATCH, FILES, SEARCH]))
    _, asking, *answers = sent["messages"]
    assert [call["function"] for call in asking["tool_calls"]] == [
        {"name": it.name, "arguments": it.json} for it in uses
    ]
    assert [it["content"] for it in answers] == ["Patched.", "Read.", "Tools now available: found"]
    assert list(functions(sent))[-1] == "found"


def test_a_cut_off_custom_call_is_marked_and_not_passed_off_as_its_input():
    (item,) = output(Answer(calls=[Use("patch", '{"input":"+ a')], finish="length"), True, tools=[PATCH])
    assert (item["status"], item["input"]) == ("incomplete", '{"input":"+ a')


def test_allowed_tools_narrow_the_offer():
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "patch"}]}
    sent = send("responses", request("responses", tools=[PATCH, FILES], tool_choice=choice))
    assert (list(functions(sent)), sent["tool_choice"]) == (["patch"], "required")


@pytest.mark.parametrize("kept", ["encrypted_content", "summary"])
def test_reasoning_comes_back_from_either_field_that_a_client_keeps(kept):
    thought, said = output(Answer("Yes.", reasoning="Let me see."), True)
    body = request("responses", user("Hi"), {"type": "reasoning", kept: thought[kept]}, said, user("Why?"))
    assert send("responses", body)["messages"][1] == assistant("Yes.") | {"reasoning_content": "Let me see."}
