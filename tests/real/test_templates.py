"""The real agents on the real chat templates of current models, each worn by a puppet."""

from string import Template
from typing import NamedTuple

import pytest

from tests.real.test_agents import AGENTS, turns
from tests.support import kit, puppets
from tests.support.agents import project_folder, run_agent, shell_call


class Family(NamedTuple):
    """How a model writes, after its template's generation prompt."""

    template: str
    call: str
    thought: str = ""
    answer: str = "$text"


_XML = "<function=$tool>\n<parameter=$key>\n$value\n</parameter>\n</function>\n</tool_call>"
_HERMES = '<tool_call>\n{"name": "$tool", "arguments": {"$key": "$value"}}\n</tool_call>'
FAMILIES = {
    "Qwen3.8": Family("qwen3_8", f"<tool_call>\n{_XML}", "$text\n</think>\n\n"),
    # As it often does, it leaves the opening tag out.
    "Qwen3-Coder": Family("qwen3_coder", _XML),
    "Qwen3": Family("qwen3", _HERMES, "<think>\n$text\n</think>\n\n"),
    "gpt-oss": Family(
        "gptoss",
        '<|channel|>commentary to=functions.$tool <|constrain|>json<|message|>{"$key": "$value"}',
        "<|channel|>analysis<|message|>$text<|end|><|start|>assistant",
        "<|channel|>final<|message|>$text",
    ),
    "Gemma-4": Family(
        "gemma4_v10",
        '<|tool_call>call:$tool{$key:<|"|>$value<|"|>}<tool_call|>',
        "<|channel>thought\n$text\n<channel|>",
    ),
    "GLM-4.7": Family(
        "glm4_7",
        "<tool_call>$tool<arg_key>$key</arg_key><arg_value>$value</arg_value></tool_call>",
        "$text</think>",
    ),
    "Nemotron-3.5": Family("nemotron_3_5_lightning", f"<tool_call>\n{_XML}", "$text</think>\n"),
    "Mistral-Nemo": Family(
        "mistral_nemo", '[TOOL_CALLS][{"name": "$tool", "arguments": {"$key": "$value"}, "id": "abcDEF123"}]'
    ),
    "Llama-3.1": Family("llama3_1", '{"name": "$tool", "parameters": {"$key": "$value"}}'),
}
NOTE, FINAL = "marzipan", "I have read the whole note."


def script(family):
    """Each agent's prompt is its cue for a call to its own shell tool. The note is the cue for the answer."""
    outputs = {}
    for agent in AGENTS:
        use = shell_call(agent, f"cat {agent}.txt")
        ((key, value),) = use.arguments.items()
        output = Template(family.thought + family.call)
        outputs[f"note-for-{agent}"] = output.substitute(
            text=f"Let {agent} read.", tool=use.name, key=key, value=value
        )
    thought = Template(family.thought).substitute(text="That was all of it.")
    return outputs | {NOTE: thought + Template(family.answer).substitute(text=FINAL)}


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    family, path = FAMILIES[request.param], tmp_path_factory.mktemp("family") / f"{request.param}.gguf"
    template = (kit.chat_templates() / f"{family.template}.jinja").read_text()
    puppets.build_on_template(kit.weights("smol"), path, template, script(family))
    return path


def test_each_agent_finishes_a_tool_turn(model, start_llama, start_gateway):
    gateway = start_gateway(start_llama(model).provider())

    for number, agent in enumerate(AGENTS, 1):
        (project_folder(gateway) / f"{agent}.txt").write_text(f"The word is {NOTE}.\n")
        output = run_agent(gateway, agent, f"Read the note-for-{agent} now.")

        assert FINAL in output.splitlines()
        asking, answering = turns(gateway, 2 * number)[2 * number - 2 :]
        # The prompt's last token may merge with the first of the answer.
        # Mistral Nemo's template itself moves the system prompt from turn to turn.
        assert answering["cached_tokens"] >= asking["input_tokens"] - 1 or model.stem == "Mistral-Nemo"


def _call(number, word):
    function = {"name": "find", "arguments": f'{{"words": ["{word}"]}}'}
    return {"id": f"call_{number}", "type": "function", "function": function}


SYSTEM, USER, SAID = ({"role": role, "content": NOTE} for role in ("system", "user", "assistant"))
# Each digit is a token, so the usage shows whether the second call has reached the model.
CALLS = {"role": "assistant", "content": None, "tool_calls": [_call(1, "a"), _call(2, "7" * 1500)]}
RESULTS = [{"role": "tool", "tool_call_id": f"call_{number}", "content": ""} for number in (1, 2)]
# OpenAI takes each of these, and one template or another raises an error over it.
HISTORIES = {
    "a late system message": [SYSTEM, USER, SAID, SYSTEM, USER],
    "only a system message": [SYSTEM],
    "a greeting first": [SYSTEM, SAID, USER],
    "two calls at once": [USER, CALLS, *RESULTS],
    "no user": [SYSTEM, CALLS, *RESULTS],
    "a user after the results": [USER, CALLS, *RESULTS, USER],
}
FIND = {"name": "find", "parameters": {"type": "object", "properties": {"words": {"type": "array"}}}}


def test_any_history_is_taken_with_all_of_its_calls(model, start_llama, start_gateway):
    gateway = start_gateway(start_llama(model, "--ctx-size", 4096).provider())
    tools = [{"type": "function", "function": FIND}]
    for name, messages in HISTORIES.items():
        answer = gateway.post("/chat/completions", {"model": "model", "messages": messages, "tools": tools})
        assert answer.ok, f"{name}: {answer.text}"
        assert (answer.json()["usage"]["prompt_tokens"] > 1500) == (CALLS in messages), name
