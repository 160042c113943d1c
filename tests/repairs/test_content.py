"""Text, media and reasoning in a history."""

import base64

import pytest

from jan_api.errors import UpstreamError
from tests.dialects.codecs import send
from tests.dialects.histories import (
    CHAT_IMAGE,
    IMAGE,
    IMAGES,
    PDF,
    Result,
    assistant,
    calls,
    request,
    roles,
    system,
    text,
    user,
)

PDF_FILE = {"filename": "document.pdf", "file_data": "data:application/pdf;base64,JVBERi0="}
PDFS = {
    "chat": {"type": "file", "file": PDF_FILE},
    "messages": PDF,
    "responses": {"type": "input_file", **PDF_FILE},
}


def with_result(client, content):
    return request(client, user("Hi"), calls("a", "b"), Result("a", content), Result("b"))


@pytest.mark.parametrize(
    ("blocks", "content"),
    [
        ([], ""),
        ([text("A")], "A"),
        ([text("A"), text("B", cache_control={"type": "ephemeral"})], "A\nB"),
        ([text("A"), IMAGE], [text("A"), CHAT_IMAGE]),
        ([{"type": "novelty", "text": "A"}], "A"),
        ([{"type": "document", "title": "T", "source": {"type": "text", "data": "A"}}], "T\nA"),
        ([{"type": "search_result", "title": "T", "source": "s", "content": [text("A")]}], "T (s)\nA"),
    ],
)
def test_blocks_become_a_string_unless_there_is_media(blocks, content):
    assert send("messages", request("messages", user(blocks)))["messages"] == [user(content)]


def test_system_blocks_become_the_first_message():
    sent = send("messages", request("messages", system=[text("A"), text("B")]))
    assert sent["messages"] == [system("A\nB"), user("Hi")]


@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({"content": "A"}, "A"),
        ({"content": [text("A"), text("B")]}, "A\nB"),
        ({}, ""),
        ({"content": {"sum": 5}}, '{"sum":5}'),
        ({"content": "No such file.", "is_error": True}, "ERROR: No such file."),
        ({"content": "Error: no.", "is_error": True}, "Error: no."),
    ],
)
def test_a_result_becomes_a_tool_message_ahead_of_the_users_text(fields, content):
    answer = user([text("Go on."), {"type": "tool_result", "tool_use_id": "a", **fields}])
    sent = send("messages", request("messages", user("Hi"), calls("a"), answer))
    assert sent["messages"][2:] == [{"role": "tool", "tool_call_id": "a", "content": content}, user("Go on.")]


def test_images_and_pdfs_reach_both_kinds_of_upstream(client):
    body = request(client, user([IMAGES[client], PDFS[client]]))
    assert send(client, body, "openai")["messages"] == [user([CHAT_IMAGE, PDFS["chat"]])]
    blocks = send(client, body, "anthropic")["messages"][0]["content"]
    assert [(it["type"], it["source"]) for it in blocks] == [
        (it["type"], it["source"]) for it in (IMAGE, PDF)
    ]


def test_an_image_url_stays_a_url_and_jpg_becomes_jpeg():
    urls = ["https://example.com/a.png", "data:image/jpg;base64,AAAA"]
    body = request("chat", user([{"type": "image_url", "image_url": {"url": url}} for url in urls]))
    assert [block["source"] for block in send("chat", body, "anthropic")["messages"][0]["content"]] == [
        {"type": "url", "url": urls[0]},
        {"type": "base64", "media_type": "image/jpeg", "data": "AAAA"},
    ]


def test_media_in_a_result_follows_all_the_results_in_one_user_message(client):
    sent = send(client, with_result(client, [text("Two files."), IMAGES[client], PDFS[client]]))
    assert roles(sent) == ["user", "assistant", "tool", "tool", "user"]
    assert sent["messages"][2]["content"].startswith("Two files.\n[The attachment is in the next message.]")
    assert sent["messages"][4]["content"] == [
        text("Attached to the result of tool call a:"),
        CHAT_IMAGE,
        PDFS["chat"],
    ]


def test_an_image_stays_inside_its_result_for_anthropic_but_not_for_a_local_engine(client):
    body = with_result(client, [IMAGES[client]])
    assert send(client, body, "anthropic")["messages"][2]["content"][0]["content"] == [IMAGE]
    blocks = send(client, body, "llama.cpp", dialect="messages")["messages"][2]["content"]
    assert [block["type"] for block in blocks] == ["tool_result", "tool_result", "text", "image"]


@pytest.mark.parametrize(
    ("kind", "parts", "noun"), [("mlx", IMAGES, "image"), ("llama.cpp", PDFS, "document")]
)
def test_media_that_a_model_cannot_read_is_refused_when_new_and_a_placeholder_otherwise(
    client, kind, parts, noun
):
    with pytest.raises(UpstreamError, match=f"cannot read the {noun}") as refusal:
        send(client, request(client, user([parts[client]])), kind)
    assert (refusal.value.status, refusal.value.kind) == (400, "unfit")
    placeholder = f"[A file was left out here, because this model cannot read an attached {noun}.]"
    older = send(client, request(client, user([parts[client]]), assistant("No."), user("Hi")), kind)
    assert (older["messages"][0]["content"], older.dropped) == (placeholder, [noun])
    assert send(client, with_result(client, [parts[client]]), kind)["messages"][2]["content"] == placeholder


def test_a_text_file_becomes_text():
    data = "data:text/plain;base64," + base64.b64encode("café".encode()).decode()
    body = request("responses", user([{"type": "input_file", "filename": "a.txt", "file_data": data}]))
    assert send("responses", body, "llama.cpp")["messages"] == [user("a.txt\ncafé")]


@pytest.mark.parametrize(
    ("client", "part", "kind"),
    [
        ("chat", {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}, "anthropic"),
        ("chat", {"type": "video_url", "video_url": {"url": "https://example.com/a.mp4"}}, "anthropic"),
        ("messages", {"type": "image", "source": {"type": "file", "file_id": "f"}}, "generic"),
    ],
)
def test_content_that_cannot_be_translated_is_refused_there_and_relayed_at_home(client, part, kind):
    body = request(client, user([part]))
    with pytest.raises(UpstreamError, match="cannot be translated"):
        send(client, body, kind)
    assert (
        send(client, body, "anthropic" if client == "messages" else "generic")["messages"] == body["messages"]
    )


def test_blank_text_never_reaches_anthropic():
    body = request("chat", system(" "), user(""), calls("a", text="\n"), Result("a", ""))
    sent = send("chat", body, "anthropic")
    first, asking, answering = (turn["content"] for turn in sent["messages"])
    assert "system" not in sent
    assert (first[0]["text"], [block["type"] for block in asking]) == ("(empty)", ["tool_use"])
    assert answering[0]["content"] == ""


def test_half_an_emoji_in_a_history_becomes_a_replacement_character(client):
    sent = send(client, request(client, user("cut \ud83d, whole 😀")))
    assert sent["messages"] == [user("cut \ufffd, whole 😀")]


def test_reasoning_is_replayed_supplied_or_dropped_as_the_provider_needs(client):
    body = request(client, user("Hi"), calls("a", reasoning="Hm."), Result("a"), calls("b"), Result("b"))

    def replayed(kind, field="reasoning_content", **quirks):
        return [message.get(field) for message in send(client, body, kind, **quirks)["messages"][1::2]]

    assert replayed("generic") == ["Hm.", None]
    assert replayed("deepseek") == ["Hm.", " "]
    assert replayed("mistral") == replayed("openai") == [None, None]


def test_reasoning_goes_back_under_the_name_that_the_server_reads():
    body = request("messages", user("Hi"), calls("a", reasoning="Hm."), Result("a"))
    assert send("messages", body, reasoning_field="reasoning")["messages"][1]["reasoning"] == "Hm."


@pytest.mark.parametrize("kind", ["anthropic", "generic"])
def test_thinking_that_another_provider_wrote_is_kept_from_anthropic_and_its_proxies(client, kind):
    body = request(client, user("Hi"), calls("a", reasoning="Hm."), Result("a"))
    if client == "messages" and kind == "generic":
        body["messages"][1]["content"][0]["signature"] = "jan1:e30="
    blocks = send(client, body, kind, dialect="messages")["messages"][1]["content"]
    assert [block["type"] for block in blocks] == ["tool_use"]


@pytest.mark.parametrize("kind", ["deepseek", "llama.cpp"])
def test_unsigned_thinking_goes_back_to_a_messages_server_that_needs_it(client, kind):
    body = request(client, user("Hi"), calls("a", reasoning="Hm."), Result("a"))
    thinking = send(client, body, kind, dialect="messages")["messages"][1]["content"][0]
    assert thinking == {"type": "thinking", "thinking": "Hm.", "signature": ""}


def test_signed_thinking_is_left_alone_until_anthropic_refuses_it():
    blocks = [
        {"type": "thinking", "thinking": "", "signature": "real"},
        {"type": "redacted_thinking", "data": "x"},
    ]
    body = request("messages", user("Hi"), assistant([*blocks, text("Yes.")]), user("Why?"))
    assert send("messages", body, "anthropic")["messages"] == body["messages"]
    assert send("messages", body, "anthropic", reasoning="drop")["messages"][1] == assistant([text("Yes.")])


def test_signed_details_without_text_are_relayed_to_a_chat_upstream():
    details = [{"type": "reasoning.encrypted", "data": "x", "format": "anthropic-claude-v1"}]
    body = request(
        "chat", user("A"), user("B"), assistant("Yes.") | {"reasoning_details": details}, user("Why?")
    )
    assert send("chat", body)["messages"][1] == body["messages"][2]


def test_a_thought_signature_goes_back_to_gemini_and_to_no_strict_provider():
    body = request("chat", user("Hi"), calls("a", "b"), Result("a"), Result("b"))

    def signatures(kind):
        made = send("chat", body, kind)["messages"][1]["tool_calls"]
        return [call.get("extra_content", {}).get("google", {}).get("thought_signature") for call in made]

    assert signatures("gemini") == ["skip_thought_signature_validator", None]
    body["messages"][1]["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": "real"}}
    assert signatures("gemini") == signatures("generic") == ["real", None]
    assert signatures("mistral") == signatures("openai") == [None, None]
