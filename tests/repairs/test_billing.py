import pytest

from tests.dialects.codecs import send
from tests.dialects.histories import assistant, request, system, text, user

HEADER = "x-anthropic-billing-header:"
LINE = f"{HEADER} cc_version=2.1.358.456; cc_entrypoint=sdk-cli; cc_is_subagent=true;"
MARK = {"type": "ephemeral"}
FORMS = {
    "block of its own": [text(LINE), text("Be brief.")],
    "block with a line end": [text(f"{LINE}\n"), text("Be brief.")],
    "second block": [text("Be brief."), text(LINE)],
    "inline": f"{LINE} cch=1a2b3;\nBe brief.",
    "inline with CRLF": f"{LINE}\r\nBe brief.",
    "upper case": f"{LINE.upper()}\nBe brief.",
    "wrapped": f"{HEADER}\n   cc_version=2.1; cch=1a2b3;\nBe brief.",
    "nonce wrapped": f"{LINE}\n cch=1a2b3;\nBe brief.",
    "joined by a client": f"{LINE} Be brief.",
}


@pytest.mark.parametrize("client", ["chat", "messages"])
@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_the_line_is_removed_in_each_form_and_leaves_nothing_empty(client, content):
    body = (
        request(client, system=content)
        if client == "messages"
        else request(client, system(content), user("Hi"))
    )
    assert send(client, body)["messages"] == [system("Be brief."), user("Hi")]
    assert send(client, request(client, user(content)))["messages"] == [user("Be brief.")]


def test_another_messages_server_gets_the_other_blocks_with_their_marks():
    body = request("messages", system=[text(LINE), text("Be brief.", cache_control=MARK)])
    assert send("messages", body, dialect="messages")["system"] == [text("Be brief.", cache_control=MARK)]


def test_a_system_prompt_that_held_nothing_else_goes_too():
    assert "system" not in send("messages", request("messages", system=LINE), dialect="messages")
    body = request("chat", {"role": "developer", "content": LINE}, user("Hi"))
    assert send("chat", body, "openai")["messages"] == [user("Hi")]


def test_anthropic_itself_gets_the_line():
    blocks = FORMS["block of its own"]
    assert send("messages", request("messages", system=blocks), "anthropic")["system"] == blocks


@pytest.mark.parametrize(
    "words", [f"What is {LINE}", f"{HEADER} is a header.\nWhy?", "x-anthropic-billing-headé"]
)
def test_text_that_only_mentions_it_stays(words):
    assert send("chat", request("chat", user(words)))["messages"] == [user(words)]


def test_later_messages_are_not_searched():
    turns = [user("Hi"), assistant("Hello"), user(LINE)]
    assert send("chat", request("chat", *turns))["messages"] == turns
