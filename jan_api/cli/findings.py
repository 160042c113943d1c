"""The rows that `jan-api check` prints, and what it asks of any model that an agent is to use."""

from typing import Literal, NamedTuple

# Coding agents fill half of this with their instructions and tools before the first question.
AGENT_CONTEXT = 32_768
_NO_TOOLS = "its chat template has no tool support, so requests with tools are refused; use another model"
LARGER_MODEL = f"use a model with {AGENT_CONTEXT:,} or more"


class Finding(NamedTuple):
    """What there is to say about one part of a config: one row of the table."""

    kind: str
    name: str
    # A warning is about something that works, but not for every client.
    state: Literal["ok", "warning", "down"]
    details: str


def judge_chat_model(name: str, window: int | None, takes_tools: bool, enlarge: str) -> Finding:
    """`enlarge` says how this model could get a larger context."""
    warnings = []
    if not takes_tools:
        warnings.append(_NO_TOOLS)
    if window and window < AGENT_CONTEXT:
        warnings.append(f"a context of {window:,} tokens is too small for an agent; {enlarge}")
    if warnings:
        return Finding("model", name, "warning", "\n".join(warnings))
    return Finding("model", name, "ok", f"context of {window:,} tokens" if window else "")
