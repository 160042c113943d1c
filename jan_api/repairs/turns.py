"""Puts messages in an order that every template takes, without moving anything that an earlier turn sent."""

from collections import defaultdict, deque
from itertools import groupby, pairwise

from msgspec.structs import replace

from jan_api.conversation import (
    SYSTEM_ROLES,
    Block,
    Message,
    Reasoning,
    Role,
    Text,
    ToolCall,
    ToolResult,
    count_system,
)
from jan_api.quirks import Quirks

_NO_RESULT = "ERROR: this call was interrupted, and has no result."
_GO_ON = "Continue your last message from exactly where it stopped, without repeating any of it."
_BRIEFING_CHARACTERS = 2000


def pair_results(messages: list[Message]) -> list[Message]:
    """Each assistant message is followed at once by one result for each of its calls, in their order."""
    paired: list[Message] = []
    calls: list[str] = []
    after: list[Message] = []
    for message in _join_split_turns(messages):
        if message.role != "assistant":
            after.append(message)
            continue
        paired += _answer(calls, after)
        paired.append(message)
        calls, after = [block.id for block in message.blocks if type(block) is ToolCall], []
    return paired + _answer(calls, after)


def _join_split_turns(messages: list[Message]) -> list[Message]:
    """Some clients send each call of one turn as a message of its own."""
    if ("assistant", "assistant") not in pairwise([message.role for message in messages]):
        return messages
    joined: list[Message] = []
    for _, group in groupby(messages, key=lambda message: message.role):
        run = list(group)
        has_calls = any(type(block) is ToolCall for message in run for block in message.blocks)
        joined += [_join(run)] if has_calls else run
    return joined


def _answer(calls: list[str], after: list[Message]) -> list[Message]:
    if len(after) == 1 and calls == [block.call_id for block in after[0].blocks if type(block) is ToolResult]:
        return after
    results: dict[str, deque[ToolResult]] = defaultdict(deque)
    for message in after:
        for block in message.blocks:
            if isinstance(block, ToolResult):
                results[block.call_id].append(block)
    answers: list[Block] = [
        results[call].popleft() if results[call] else ToolResult(call, [Text(_NO_RESULT)], True)
        for call in calls
    ]
    orphans: list[Block] = [
        block
        for queue in results.values()
        for result in queue
        for block in (Text(f"[Result of the earlier tool call {result.call_id}]"), *result.content)
    ]
    added = [Message("tool", answers), Message("user", orphans)]
    return [it for it in added if it.blocks] + [message for message in after if message.role != "tool"]


def split_calls(messages: list[Message]) -> list[Message]:
    """Each call gets a turn of its own, followed by its result. Expects them to be paired."""
    split: list[Message] = []
    for message in messages:
        if message.role != "tool" or len(message.blocks) < 2:
            split.append(message)
            continue
        asking = split.pop()
        said = [block for block in asking.blocks if type(block) is not ToolCall]
        calls = [block for block in asking.blocks if type(block) is ToolCall]
        for call, result in zip(calls, message.blocks, strict=True):
            split += Message("assistant", [*said, call]), Message("tool", [result])
            said = []
    return split


def open_with_user(messages: list[Message]) -> list[Message]:
    at = count_system(messages)
    if at < len(messages) and messages[at].role == "user":
        return messages
    return [*messages[:at], Message("user", [Text("Begin.")]), *messages[at:]]


def alternate_roles(messages: list[Message], quirks: Quirks) -> list[Message]:
    """One system message, first. Later ones become user text in place, which keeps the prompt cache."""
    if _alternates(messages, quirks):
        return messages
    leading = count_system(messages)
    runs: list[list[Message]] = []
    for at, message in enumerate(_briefing_first(messages, leading)):
        role: Role = "system" if at < leading else "user"
        if message.role in SYSTEM_ROLES and message.role != role:
            message = Message(role, message.blocks)
        if runs and runs[-1][-1].role == message.role and _speaker(runs[-1][-1]) == _speaker(message):
            runs[-1].append(message)
            continue
        if runs and message.role == "user" and runs[-1][-1].role == "tool" and not quirks.user_after_tool:
            runs.append([Message("assistant", [Text("Done.")])])
        runs.append([message])
    return [run[0] if len(run) == 1 else _join(run) for run in runs]


def _alternates(messages: list[Message], quirks: Quirks) -> bool:
    previous = ""
    for message in messages:
        role = message.role
        if role == previous or role == "developer" or (role == "system" and previous):
            return False
        if previous == "tool" and role == "user" and not quirks.user_after_tool:
            return False
        previous = role
    return True


def _briefing_first(messages: list[Message], leading: int) -> list[Message]:
    """Claude Code follows the first question with pages on its surroundings, the same in each conversation.

    Ahead of the question, in the same user turn, they are still cached from the conversation before.
    """
    opening = messages[leading : leading + 2]
    if len(opening) < 2 or opening[0].role != "user" or opening[1].role not in SYSTEM_ROLES:
        return messages
    if sum(len(block.text) for block in opening[1].blocks if type(block) is Text) < _BRIEFING_CHARACTERS:
        return messages
    return [*messages[:leading], *reversed(opening), *messages[leading + 2 :]]


def _speaker(message: Message) -> object:
    """Turns of different named users stay apart."""
    return message.source.get("name") if message.source and message.role == "user" else None


def _join(run: list[Message]) -> Message:
    return replace(run[0], blocks=[block for message in run for block in message.blocks])


def fit_ending(messages: list[Message], quirks: Quirks) -> list[Message]:
    if len(messages) < 2 or messages[-1].role != "assistant":
        return messages
    said = [block for block in messages[-1].blocks if not isinstance(block, Reasoning)]
    if all(isinstance(block, Text) and not block.text.strip() for block in said):
        return messages[:-1]
    return [*messages, Message("user", [Text(_GO_ON)])] if quirks.prefill == "none" else messages
