"""The order of a history, and the pairing and ids of its calls."""

import re

import pytest

from tests.dialects.codecs import send
from tests.dialects.histories import Result, assistant, calls, request, roles, system, text, user


def call_ids(sent):
    """The ids of a chat body's calls, and of its results."""
    asked = [call["id"] for message in sent["messages"] for call in message.get("tool_calls", ())]
    return asked, [message["tool_call_id"] for message in sent["messages"] if message["role"] == "tool"]


def test_the_leading_system_messages_merge_and_later_ones_become_user_text_in_place(client):
    turns = [system("A"), system("B"), user("Hi"), system("C"), assistant("Hello"), system("D"), user("Bye")]
    assert send(client, request(client, *turns))["messages"] == [
        system("A\nB"),
        user("Hi\nC"),
        assistant("Hello"),
        user("D\nBye"),
    ]


@pytest.mark.parametrize("client", ["chat", "responses"])
def test_developer_messages_are_system_messages_except_at_openai(client):
    body = request(
        client, {"role": "developer", "content": "A"}, user("Hi"), {"role": "developer", "content": "B"}
    )
    assert send(client, body)["messages"] == [system("A"), user("Hi\nB")]
    assert roles(send(client, body, "openai")) == ["developer", "user", "developer"]


def test_a_long_briefing_goes_ahead_of_the_first_question_so_that_conversations_share_it():
    briefing = "The folder is a repository. " * 100
    body = request(
        "messages",
        user("Hi"),
        system(briefing),
        assistant("Hello"),
        user("Bye"),
        system(briefing),
        system="A",
    )
    assert send("messages", body)["messages"] == [
        system("A"),
        user(f"{briefing}\nHi"),
        assistant("Hello"),
        user(f"Bye\n{briefing}"),
    ]


def test_a_system_message_among_results_moves_behind_them(client):
    sent = send(
        client, request(client, user("Hi"), calls("a", "b"), Result("a"), system("Mind."), Result("b"))
    )
    assert roles(sent) == ["user", "assistant", "tool", "tool", "user"]
    assert sent["messages"][-1] == user("Mind.")


def test_claude_codes_system_message_reaches_anthropic_as_it_is_and_no_other_messages_server():
    reminder = system([text("Mind.")]) | {"output_config": {"effort": "low"}}
    body = request("messages", user("Hi"), reminder, system="Be brief.")
    assert send("messages", body, "anthropic")["messages"] == body["messages"]
    assert send("messages", body, dialect="messages")["messages"] == [user([text("Hi"), text("Mind.")])]


def test_a_system_prompt_alone_becomes_the_user_turn_that_anthropic_requires():
    sent = send("chat", request("chat", system("Tell a joke.")), "anthropic")
    assert "system" not in sent and sent["messages"][0]["content"][0]["text"] == "Tell a joke."
    assert roles(sent) == ["user"]


def test_one_turn_is_one_message_and_its_results_follow_in_the_order_of_the_calls(client):
    turn = calls("a", "b", text="Looking.", reasoning="Hm.")
    sent = send(client, request(client, user("Hi"), turn, Result("b", "B"), Result("a", "A")))
    asking, first, second = sent["messages"][1:]
    assert (asking["content"], asking["reasoning_content"]) == ("Looking.", "Hm.")
    assert [(it["tool_call_id"], it["content"]) for it in (first, second)] == [("a", "A"), ("b", "B")]


def test_calls_sent_as_separate_messages_become_one_turn_even_where_other_neighbours_stay_apart():
    prose = [assistant("A"), assistant("B"), user("Hi")]
    sent = send("chat", request("chat", *prose, calls("a"), calls("b"), Result("a"), Result("b")), "openai")
    assert roles(sent) == ["assistant", "assistant", "user", "assistant", "tool", "tool"]
    assert call_ids(sent) == (["a", "b"], ["a", "b"])


def test_all_results_share_one_user_turn_at_anthropic_ahead_of_any_text(client):
    body = request(client, user("Hi"), calls("a", "b"), Result("a"), user("Also"), Result("b"))
    sent = send(client, body, "anthropic")
    assert roles(sent) == ["user", "assistant", "user"]
    assert [block.get("tool_use_id", "text") for block in sent["messages"][2]["content"]] == [
        "a",
        "b",
        "text",
    ]


def test_a_call_without_a_result_gets_an_error_for_one(client):
    sent = send(client, request(client, user("Hi"), calls("a", "b"), Result("b"), user("Stop.")))
    assert call_ids(sent) == (["a", "b"], ["a", "b"])
    assert sent["messages"][2]["content"] == "ERROR: this call was interrupted, and has no result."


def test_a_result_without_a_call_becomes_user_text(client):
    sent = send(client, request(client, user("Hi"), assistant("Hm."), Result("gone", "42"), user("So?")))
    assert sent["messages"][2:] == [user("[Result of the earlier tool call gone]\n42\nSo?")]


@pytest.mark.parametrize("client", ["chat", "responses"])
@pytest.mark.parametrize("arguments", ["{", "", "null", "[1]", '{"a":1}{"a":1}'])
def test_arguments_that_are_not_an_object_become_one(client, arguments):
    body = request(client, user("Hi"), calls("a", arguments=arguments), Result("a"))
    assert send(client, body, "llama.cpp")["messages"][1]["tool_calls"][0]["function"]["arguments"] == "{}"
    assert send(client, body, "anthropic")["messages"][1]["content"][0]["input"] == {}


@pytest.mark.parametrize(
    ("kind", "bad", "good", "rule"),
    [("mistral", "call_49c89af0", "abcDEF123", "[A-Za-z0-9]{9}"), ("openai", "x" * 41, "x" * 40, ".{1,40}")],
)
def test_ids_are_rewritten_to_the_providers_rule_on_call_and_result_alike(client, kind, bad, good, rule):
    body = request(client, user("Hi"), calls(bad, good), Result(bad), Result(good))
    asked, answered = call_ids(send(client, body, kind))
    assert asked == answered and asked[1] == good and re.fullmatch(rule, asked[0])
    assert call_ids(send(client, body, kind))[0] == asked


def test_an_id_with_dots_is_rewritten_for_anthropic(client):
    body = request(client, user("Hi"), calls("functions.Read:1"), Result("functions.Read:1"))
    _, asking, answering = send(client, body, "anthropic")["messages"]
    assert asking["content"][0]["id"] == answering["content"][0]["tool_use_id"]
    assert re.fullmatch("[A-Za-z0-9]{9}", asking["content"][0]["id"])


def test_an_id_that_recurs_in_a_history_is_made_unique(client):
    turns = [calls("call_0"), Result("call_0", "first"), calls("call_0"), Result("call_0", "second")]
    sent = send(client, request(client, user("Hi"), *turns))
    asked, answered = call_ids(sent)
    assert asked == answered and len(set(asked)) == 2
    assert sent["messages"][-1]["content"] == "second"


def test_neighbours_with_one_role_merge(client):
    body = request(client, user("A"), user("B"), assistant("C"), assistant("D"), user("E"))
    assert send(client, body)["messages"] == [user("A\nB"), assistant("C\nD"), user("E")]


def test_users_with_different_names_stay_apart():
    turns = [user("A") | {"name": "laptop"}, user("B") | {"name": "ci"}]
    assert send("chat", request("chat", *turns))["messages"] == turns


def test_mistral_gets_an_assistant_turn_between_a_result_and_the_user(client):
    sent = send(client, request(client, user("Hi"), calls("a"), Result("a"), user("And?")), "mistral")
    assert roles(sent) == ["user", "assistant", "tool", "assistant", "user"]


@pytest.mark.parametrize("kind", ["generic", "anthropic"])
@pytest.mark.parametrize("ending", [assistant(""), assistant(" \n"), calls(reasoning="Hm.")])
def test_an_assistant_turn_that_ends_a_history_and_says_nothing_is_dropped(client, kind, ending):
    assert roles(send(client, request(client, user("Hi"), ending), kind)) == ["user"]


def test_a_prefill_takes_the_form_that_the_model_accepts(client):
    body = request(client, user("Hi"), assistant("It is "))
    assert send(client, body)["messages"][-1] == assistant("It is ")
    assert send(client, body, "mistral")["messages"][-1] == assistant("It is ") | {"prefix": True}
    assert roles(send(client, body, "mlx")) == ["user", "assistant", "user"]


def test_a_prefill_for_anthropic_ends_in_no_white_space_and_turns_thinking_off():
    sent = send("chat", request("chat", user("Hi"), assistant("It is "), reasoning_effort="low"), "anthropic")
    assert sent["messages"][-1] == assistant([text("It is")])
    assert "thinking" not in sent and sent.dropped == ["reasoning"]
