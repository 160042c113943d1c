"""The tool loop between a real llama-server and the reference MCP servers from npm."""

import json
import signal

import pytest

from tests.support import kit
from tests.support.answers import Answer, Use
from tests.support.gateway import HI
from tests.support.tables import table

KEY = table("server", api_key="operator")
FINAL = "The sum is written down, and I have read it back."


def reference_servers(folder):
    """The file server starts through npx, from the kit's own install."""
    env = {"PATH": kit.node_path()}
    files = {
        "command": "npx",
        "args": ["--offline", "mcp-server-filesystem", str(folder)],
        "cwd": str(kit.npm_program("mcp-server-filesystem").parents[2]),
        "env": env | {"npm_config_update_notifier": "false"},
    }
    return {
        "files": files,
        "everything": {"command": str(kit.npm_program("mcp-server-everything")), "env": env},
    }


def servers_config(folder):
    (folder / "mcp_config.json").write_text(json.dumps({"mcpServers": reference_servers(folder)}))
    return KEY + table("tools", enabled=True, mcp_config=folder / "mcp_config.json")


@pytest.fixture(scope="module")
def stage(start_module_gateway, start_module_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files").resolve()
    first = [Use("get-sum", {"a": 2, "b": 3}), Use("write_file", {"path": "sum.txt", "content": "five"})]
    # The puppet picks its answer by the number of results, and the first turn brings two.
    puppet = kit.puppet(
        Answer(reasoning="Two jobs to do at once.", calls=first),
        Answer("Only one of the results came back."),
        Answer(calls=[Use("read_text_file", {"path": "sum.txt"})]),
        Answer(FINAL),
    )
    llama = start_module_llama(puppet, "--ctx-size", "32768")
    return start_module_gateway(servers_config(folder) + llama.provider()), folder


def through_orchestrations(gateway):
    reply = gateway.post("/v1/orchestrations", {"model": "model", "messages": HI}).json()
    return reply["choices"][0]["message"]["content"], reply


def through_chat(gateway):
    with gateway.openai().chat.completions.stream(model="model", messages=HI) as stream:
        chunks = [event.chunk.to_dict() for event in stream if event.type == "chunk"]
        return stream.get_final_completion().choices[0].message.content, chunks[-1]


def through_messages(gateway):
    with gateway.anthropic().messages.stream(model="model", messages=HI, max_tokens=999) as stream:
        (ending,) = [event.to_dict() for event in stream if event.type == "message_delta"]
        return stream.get_final_text(), ending


def through_responses(gateway):
    with gateway.openai().responses.stream(model="model", input="Hi") as stream:
        reply = stream.get_final_response()
    return reply.output_text, reply.model_extra


@pytest.mark.parametrize("ask", [through_orchestrations, through_chat, through_messages, through_responses])
def test_a_model_uses_both_servers_and_answers(stage, ask):
    gateway, folder = stage
    (folder / "sum.txt").unlink(missing_ok=True)
    text, reply = ask(gateway)
    assert (text, (folder / "sum.txt").read_text()) == (FINAL, "five")
    assert [(call["server"], call["tool"], call["outcome"]) for call in reply["jan_tool_calls"]] == [
        ("everything", "get-sum", "ok"),
        ("files", "write_file", "ok"),
        ("files", "read_text_file", "ok"),
    ]


def test_their_results_reach_the_model_and_they_die_with_the_gateway(start_gateway, upstream, tmp_path):
    toml = servers_config(tmp_path) + "timeout = 5\n" + upstream.provider(dialect="openai")
    gateway = start_gateway(toml, env={"GATEWAY_SECRET": "hush"})
    calls = [
        Use("get-env"),
        Use("get-structured-content", {"location": "Chicago"}),
        Use("read_text_file", {"path": str(tmp_path / "missing.txt")}),
        Use("trigger-long-running-operation", {"duration": 600}),
        Use("get-tiny-image"),
    ]
    upstream.queue(Answer(calls=calls))
    through_orchestrations(gateway)
    env, weather, missing, slow, _, image = (
        message["content"] for message in upstream.last.json["messages"][2:]
    )
    assert set(json.loads(env)) <= {"HOME", "PATH", "__CF_USER_TEXT_ENCODING"}
    assert "temperature" in json.loads(weather)
    assert missing.startswith("ERROR: ENOENT")
    assert slow == "ERROR: Tool call 'trigger-long-running-operation' timed out after 5 seconds"
    assert "data:image/png;base64," in json.dumps(image)
    assert "simulate-research-query" not in json.dumps(upstream.last.json["tools"])

    assert sum("mcp-server-" in " ".join(child.cmdline()) for child in gateway.children()) >= 3
    gateway.stop(signal.SIGKILL)
    assert gateway.survivors() == []
