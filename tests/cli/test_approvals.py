import json

from tests.support.processes import free_port
from tests.telemetry.stage import ASKING, OPERATOR, add_key, ask_to_echo, tool_result


def test_list_allow_and_deny(start_gateway, upstream):
    gateway = start_gateway(OPERATOR + upstream.provider() + ASKING)
    assert "No tool call is waiting" in gateway.cli("approvals").stdout
    text = "\x1b[2J\u202e" + "long " * 500 + "end"
    reply, approval = ask_to_echo(gateway, upstream, {"text": text}, add_key(gateway, "ci", "--tools"))
    heading, argument, *_ = gateway.cli("approvals").stdout.splitlines()
    assert heading.startswith(f"{approval['id']}  ci asks to run test/echo")
    assert argument == f"    text: {json.dumps(text)}"
    assert json.loads(gateway.cli("approvals", "--json").stdout) == [approval]
    assert gateway.cli("approvals", "allow", approval["id"]).stdout == f"Allowed {approval['id']}.\n"
    assert reply.result().ok and tool_result(upstream) == text

    reply, approval = ask_to_echo(gateway, upstream, {"text": "no"})
    assert gateway.cli("approvals", "deny", approval["id"]).returncode == 0
    assert reply.result().ok and tool_result(upstream).startswith("ERROR")
    again = gateway.cli("approvals", "allow", approval["id"])
    assert again.returncode == 1 and "No tool call with that id" in again.stderr


def test_without_an_operators_key_an_admin_key_comes_from_the_environment(start_gateway):
    gateway = start_gateway()
    key = add_key(gateway, "admin", "--admin")
    assert gateway.cli("approvals").returncode == 1
    assert gateway.cli("approvals", env={"JAN_API_KEY": key}).returncode == 0


def test_mistakes_say_what_to_do(home):
    assert "Say which call to allow" in home.cli("approvals", "allow").stderr
    assert "No gateway is running" in home.cli("approvals", "--port", free_port()).stderr
