"""Removes Claude Code's billing line, which differs between conversations and so defeats a prompt cache."""

import re

from msgspec.structs import replace

from jan_api.conversation import Message, Text, count_system

# The values are on the same line, with or without a line end, or wrapped onto the next.
_BILLING_LINE = re.compile(
    r"x-anthropic-billing-header:[^\n]*?(?:\n[^\n]*?)??(?:cc_version=|cc_entrypoint=|cch=)[^\n]*\n?",
    re.IGNORECASE,
)
_LONGEST_LINE = 2000


def remove_billing_line(messages: list[Message]) -> list[Message]:
    first = count_system(messages) + 1
    cleaned = [_clean(message) for message in messages[:first]]
    return [message for message in cleaned if message.blocks or message.role != "system"] + messages[first:]


def _clean(message: Message) -> Message:
    for at, block in enumerate(message.blocks):
        if isinstance(block, Text):
            if not (line := _BILLING_LINE.match(block.text, 0, _LONGEST_LINE)):
                break
            rest = block.text[line.end() :]
            kept = [replace(block, text=rest)] if rest.strip() else []
            return replace(message, blocks=[*message.blocks[:at], *kept, *message.blocks[at + 1 :]])
    return message
