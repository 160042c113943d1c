"""Each snippet of the status page, copied with its button and pasted into an interactive shell."""

import os
import shlex
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support import kit
from tests.support.agents import HEADLESS, run_client
from tests.support.browser import open_status, press, refresh
from tests.support.tables import table
from tests.support.upstream import GREETING
from tests.telemetry.stage import OPERATOR, add_key

ODD = "it's-$(odd)-!x-`y`"
TERMINAL = Path(__file__).with_name("terminal.py")


@pytest.fixture(scope="module")
def upstream(start_module_upstream):
    return start_module_upstream(models=["model", "evil\x1b[201~\ntouch x"])


@pytest.fixture(scope="module")
def gateway(start_module_gateway, upstream):
    names = table("aliases", **{f'"{ODD}"': "model"}) + table("models.model", context_window=65_536)
    return start_module_gateway(OPERATOR + upstream.provider(dialect="openai") + names)


@pytest.fixture(scope="module")
def key(gateway):
    return add_key(gateway, "pasted")


def copy_all(page):
    for button in page.locator(".copy").all():
        button.click()
        expect(button).to_have_text("Copied")
        yield page.evaluate("() => navigator.clipboard.readText()")


def paste(gateway, key, shell, snippet):
    folders = gateway.home.path / "bin", os.path.dirname(sys.executable)
    env = {"PATH": kit.node_path(*folders), "JAN_API_CLIENT_KEY": key}
    return run_client(gateway, "shell", [sys.executable, TERMINAL, snippet, *shell], env)


def choose(page, gateway, client):
    open_status(page, gateway)
    page.locator("#model").select_option(ODD)
    press(page, client)


@pytest.mark.parametrize("client", ["curl", "OpenAI SDK", "Anthropic SDK"])
def test_a_request_runs_in_zsh_and_in_bash(page, gateway, key, client):
    choose(page, gateway, client)
    (snippet,) = copy_all(page)
    for shell in ([kit.program("zsh"), "-f"], ["bash", "--norc"]):
        assert GREETING in paste(gateway, key, shell, snippet)


@pytest.mark.parametrize("agent", ["claude", "codex", "opencode", "pi"])
def test_each_way_to_start_an_agent_runs_in_zsh(page, gateway, key, agent):
    # The real agent, told to ask one question instead of taking over the terminal.
    wrapper = gateway.home.path / "bin" / agent
    wrapper.parent.mkdir(exist_ok=True)
    question = shlex.join([*HEADLESS[agent], "Hi"])
    wrapper.write_text(
        f'#!/bin/sh\nexec {shlex.quote(str(kit.npm_program(agent)))} "$@" {question} </dev/null\n'
    )
    wrapper.chmod(0o700)
    choose(page, gateway, {"claude": "Claude Code", "codex": "Codex"}.get(agent, agent))
    here, elsewhere = copy_all(page)
    for snippet in (here, elsewhere):
        before = len(gateway.log)
        assert GREETING in paste(gateway, key, [kit.program("zsh"), "-f"], snippet)
        gateway.wait_until(lambda at=before: f"200 key=pasted model={ODD} " in gateway.log[at:], "its line")


def test_copy_gives_the_chosen_model_whatever_is_selected(page, gateway):
    open_status(page, gateway)
    assert "evil" not in page.locator("#model").inner_text()
    page.locator("#snippets pre").select_text()
    page.locator("#model").select_option(ODD)
    refresh(page)
    (snippet,) = copy_all(page)
    assert "$(odd)" in snippet
