"""The slips that models make in their calls, on real engines, as each client meets them."""

import json
from itertools import product

import pydantic
import pytest

from tests.dialects.clients import CLIENTS
from tests.repairs.test_answers import HERMES, RIGHT, WRONG, Way
from tests.support import kit, puppets
from tests.support.home import Home
from tests.support.ollama import PUPPET, Ollama

_XML = "<function=Read>\n<parameter=path>\nthe file\n</parameter>\n</function>\n</tool_call>"
_VALID = f'<tool_call>\n{{"name": "Read", "arguments": {json.dumps(RIGHT)}}}\n</tool_call>'
# What the model writes, and the arguments that it means.
SLIPS = {
    "slip-types": (HERMES.replace("read", "Read"), RIGHT),
    "slip-name": (HERMES, RIGHT),
    "slip-name-after-text": (f"<think>\nWhich one?\n</think>\n\nI will read it.\n\n{HERMES}", RIGHT),
    "slip-token": (HERMES.replace("read", "Read<|channel|>commentary"), RIGHT),
    "slip-opening": (f"Let me look.\n\n{_XML}", {"path": "the file"}),
    "slip-line-break": (HERMES.replace(WRONG, '{"path": "é\n世界"}'), {"path": "é\n世界"}),
    "slip-string": (HERMES.replace(WRONG, json.dumps(WRONG)), RIGHT),
    "slip-after-reasoning": (f"<think>\nIt is in the file.\n</think>\n\n{HERMES}", RIGHT),
    "slip-reasoning": (f"<think>\nI need that file.\n\n{_VALID}", RIGHT),
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, start_module_llama, start_module_gateway):
    model, template = tmp_path_factory.mktemp("slips") / "puppet.gguf", kit.chat_templates() / "qwen3.jinja"
    script = {cue: output for cue, (output, _) in SLIPS.items()}
    puppets.build_on_template(kit.weights("smol"), model, template.read_text(), script)
    ollama = Ollama(Home(tmp_path_factory.mktemp("ollama")))
    try:
        ollama.wait_until(ollama.is_ready, "Ollama to start")
        for name in ("model", "unknown"):
            ollama.create(name, model, PUPPET.replace("<|answer_{{ $due }}|>", "<|im_start|>assistant\n"))
        parsing = start_module_llama(model, "--ctx-size", 2048).provider("parsing-chat")
        raw = start_module_llama(model, "--ctx-size", 2048, "--skip-chat-parsing").provider("raw-chat")
        yield start_module_gateway(ollama.provider("ollama-chat") + parsing + raw)
    finally:
        ollama.kill()


# With its parser, llama-server has a grammar that rules the other slips out.
CASES = [*product(["ollama", "raw"], SLIPS), ("parsing", "slip-opening"), ("parsing", "slip-reasoning")]


@pytest.mark.parametrize(("engine", "cue"), CASES)
def test_the_client_gets_the_call_that_was_meant(engine, cue, gateway):
    for client, stream in product(CLIENTS, (True, False)):
        prompt = {"input" if client == "responses" else "messages": [{"role": "user", "content": cue}]}
        if client == "messages":
            prompt |= {"thinking": {"type": "adaptive"}}
        seen = Way(gateway, client, "chat", stream).ask(engine, "tools", **prompt)
        assert (seen.calls, seen.stop) == ([("Read", SLIPS[cue][1])], "tool_calls"), (client, stream)
        assert "tool_call" not in seen.text


@pytest.mark.parametrize("engine", ["ollama", "raw"])
def test_a_schema_does_not_silence_the_tools(engine, gateway):
    way, messages = Way(gateway, "chat", "chat", True), [{"role": "user", "content": "slip-types"}]
    assert way.ask(engine, "tools", "format", messages=messages).calls == [("Read", RIGHT)]


def test_a_call_that_ollama_drops_in_mid_stream_is_an_error_and_the_next_try_has_it(gateway):
    messages = [{"role": "user", "content": "slip-after-reasoning"}]
    asked = {"model": "ollama-chat/unknown", "messages": messages}
    way = Way(gateway, "chat", "chat", True)
    with pytest.raises(pydantic.ValidationError):
        way.ask("", "tools", **asked)
    assert "Ollama has dropped a tool call" in way.response.text
    assert way.ask("", "tools", **asked).calls == [("Read", RIGHT)]
    assert '"token"' not in way.response.text
