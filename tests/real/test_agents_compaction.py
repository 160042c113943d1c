"""Agents that outgrow a real llama-server's context, and carry on."""

import pytest

from tests.support import kit
from tests.support.agents import project_folder, run_agent, shell_call
from tests.support.answers import Answer
from tests.support.tables import table

FINAL = "I carried on after the summary."
SUMMARY = Answer("<summary>The ledger was read; codeword PERIWINKLE.</summary>")


def reader(agent):
    """Reads the ledger again and again, until it has seen its own summary."""
    reads = [Answer(calls=[shell_call(agent, f"cat ledger.txt # pass {number}")]) for number in range(12)]
    asks_for_summary = {"claude": "create a detailed summary", "codex": "handoff summary"}[agent]
    cues = {asks_for_summary: SUMMARY, "PERIWINKLE": Answer(FINAL)}
    return kit.puppet(*reads, Answer("The context never filled up."), cues=cues)


def read_the_ledger(gateway, agent):
    (project_folder(gateway) / "ledger.txt").write_text("".join(f"entry {n}\n" for n in range(200)))
    assert FINAL in run_agent(gateway, agent, "Study ledger.txt.")


def test_claude_compacts_and_continues_after_an_overflow(start_llama, start_gateway):
    llama = start_llama(reader("claude"), "--ctx-size", 20_480)
    # Told of a larger window, it does not see the overflow coming.
    gateway = start_gateway(llama.provider() + table("models.model", context_window=200_000))

    read_the_ledger(gateway, "claude")

    assert "exceeds the available context size" in llama.log
    gateway.wait_for_log("prompt is too long")


@pytest.mark.parametrize(("agent", "window"), [("claude", 36_864), ("codex", 20_480)])
def test_the_real_window_makes_it_compact_in_time(agent, window, start_llama, start_gateway):
    llama = start_llama(reader(agent), "--ctx-size", window)
    gateway = start_gateway(llama.provider())

    read_the_ledger(gateway, agent)

    assert "exceeds the available context size" not in llama.log
