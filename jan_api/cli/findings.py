"""What `check` has to say about one part of a config."""

from typing import Literal, NamedTuple

# Coding agents fill half of this with their instructions and tools before the first question.
AGENT_CONTEXT = 32_768


class Finding(NamedTuple):
    kind: str
    name: str
    # A warning is about something that works, but not for every client.
    state: Literal["ok", "warning", "down"]
    details: str


def judge_chat_model(name: str, window: int | None, takes_tools: bool | None, enlarge: str) -> Finding:
    """None stands for not known. `enlarge` says how this model could get a larger context."""
    warnings = []
    if takes_tools is False:
        warnings.append(
            "its chat template has no tool support, so agents get no tool calls; use another model"
        )
    if window and window < AGENT_CONTEXT:
        warnings.append(f"a context of {window:,} tokens is too small for an agent; {enlarge}")
    if warnings:
        return Finding("model", name, "warning", "\n".join(warnings))
    return Finding("model", name, "ok", f"context of {window:,} tokens" if window else "")
