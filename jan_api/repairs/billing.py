"""Removes Claude Code's billing line, which differs between conversations and so defeats a prompt cache."""

import re

from msgspec.structs import replace

from jan_api.conversation import SYSTEM_ROLES, Block, Message, Text, count_system

# The values are on the same line, with or without a line end, or wrapped onto the next.
# Whatever follows them is the prompt's own, even on their line.
_BILLING_LINE = re.compile(
    r"x-anthropic-billing-header:[^\n]*?(?:\n[^\n]*?)??(?:cc_version|cc_entrypoint|cch)=[^;\n]*+;?"
    r"(?:(?:\s*+(?:cc_\w+|cch)|[ \t]*+\w++)=[^;\n]*+;?)*+[ \t\r]*+\n?",
    re.IGNORECASE,
)
_LONGEST_LINE = 2000


def remove_billing_line(messages: list[Message]) -> list[Message]:
    """Looks in the system prompt and the first message."""
    first = count_system(messages) + 1
    cleaned = [
        replace(it, blocks=[kept for block in it.blocks if (kept := _clean(block))])
        for it in messages[:first]
    ]
    return [it for it in cleaned if it.blocks or it.role not in SYSTEM_ROLES] + messages[first:]


def _clean(block: Block) -> Block | None:
    if not (isinstance(block, Text) and (line := _BILLING_LINE.match(block.text, 0, _LONGEST_LINE))):
        return block
    rest = block.text[line.end() :]
    return replace(block, text=rest) if rest.strip() else None
