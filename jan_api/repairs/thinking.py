"""Fits a request's reasoning to what the model can be asked for."""

from jan_api.conversation import Prompt, Thinking
from jan_api.quirks import Quirks


def fit_thinking(prompt: Prompt, quirks: Quirks) -> Thinking | None:
    thinking = prompt.thinking
    if prompt.tools and not quirks.thinks_with_tools:
        return Thinking("none")
    if thinking is None:
        return None
    if quirks.thinking == "adaptive" and thinking.budget:
        thinking = Thinking(thinking.named_effort())
    effort = dict(quirks.efforts).get(thinking.effort)
    return Thinking(effort, thinking.budget) if effort else thinking
