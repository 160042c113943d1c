"""A llama-server whose provider names no `kind`: its own /messages route, and pooled connections."""

import json

from tests.real.test_agents import KEYED, copy_the_note, copying, turns
from tests.support import kit
from tests.support.answers import Answer, Use
from tests.support.gateway import HI
from tests.support.tables import table


def test_claude_works_and_keeps_its_prompt_cache(start_llama, start_gateway):
    llama = start_llama(kit.puppet(*copying("claude")))
    gateway = start_gateway(KEYED + table("providers.box", base_url=llama.url))

    copy_the_note(gateway, "claude", "Read note.txt, then copy it.", options=["--model", "box"])

    first, second, third = turns(gateway, 3)
    assert second["cached_tokens"] >= 0.95 * first["input_tokens"] > 0
    assert third["cached_tokens"] >= 0.95 * second["input_tokens"]


def test_calls_in_a_row_survive_its_closing_of_connections(start_llama, start_gateway):
    llama = start_llama(kit.puppet(Answer("The one and only answer.")), "--ctx-size", 512)
    gateway = start_gateway(table("providers.box", base_url=llama.url))
    long = [{"role": "user", "content": "word " * 2000}]
    for path in ("/messages", "/chat/completions"):
        for stream in (False, True, True, False) * 5:
            body = {"model": "box", "messages": HI, "max_tokens": 50, "stream": stream}
            reply = gateway.post(path, body)
            assert (reply.status_code, "error" in reply.text) == (200, False)
        for stream in (False, True):
            overflow = gateway.post(path, body | {"messages": long, "stream": stream})
            assert overflow.status_code == 400
            assert overflow.json()["error"]["message"].endswith("tokens > 512 maximum")


def test_what_its_own_messages_route_would_ignore_is_translated(start_llama, start_gateway):
    llama = start_llama(kit.puppet(Answer("The one and only answer.")), "--ctx-size", 512)
    gateway = start_gateway(table("providers.box", base_url=llama.url))

    def ask(**fields):
        return gateway.post("/messages", {"model": "box", "messages": HI, "max_tokens": 50} | fields)

    search = {"type": "web_search_20250305", "name": "web_search"}
    assert ask(tools=[search]).status_code == 400
    assert ask().json()["id"].startswith("chatcmpl-")
    assert ask(tools=[search]).status_code == 400
    only_yes = {"type": "json_schema", "schema": {"enum": ["yes"]}}
    assert '"yes"' in ask(output_config={"format": only_yes}, temperature=0).json()["content"][0]["text"]
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
    reply = ask(messages=[{"role": "user", "content": [pdf]}])
    assert (reply.status_code, "cannot read the document" in reply.text) == (400, True)


def test_a_free_form_argument_is_not_limited_to_an_empty_object(start_llama, start_gateway):
    llama = start_llama(kit.puppet(Answer(calls=[Use("save", {"data": {"any": 1}})])))
    gateway = start_gateway(table("providers.box", base_url=llama.url))
    schema = {"type": "object", "properties": {"data": {"type": "object"}}}
    tools = [{"type": "function", "function": {"name": "save", "parameters": schema}}]
    [call] = gateway.chat("box", tools=tools, max_tokens=50).json()["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"data": {"any": 1}}
