"""Fits the tool calls in a history to an upstream: their ids, names, arguments and signatures."""

import hashlib
import re
from functools import lru_cache, partial

from msgspec.structs import replace

from jan_api.conversation import Block, Message, Prompt, Reasoning, ToolCall, ToolResult
from jan_api.quirks import Quirks
from jan_api.repairs.tools import fit_name
from jan_api.wire import is_json_object

# What Gemini's docs say to send for a call that it did not make itself.
_UNSIGNED = "skip_thought_signature_validator"
_ALPHABET = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_id_pattern = lru_cache(partial(re.compile, flags=re.DOTALL))


def fit_calls(messages: list[Message], quirks: Quirks) -> list[Message]:
    """Expects results that are already paired with their calls."""
    fits = _id_pattern(quirks.call_id_pattern).fullmatch
    used: set[str] = set()
    fitted = list(messages)
    for at, message in enumerate(messages):
        if message.role != "tool":
            continue
        asking = messages[at - 1]
        blocks: list[Block] = []
        ids: list[str] = []
        for block in asking.blocks:
            if type(block) is ToolCall:
                ids.append(
                    block.id if fits(block.id) and block.id not in used else _derive_id(block.id, len(used))
                )
                used.add(ids[-1])
                block = _fit_call(block, ids[-1], quirks, is_first=len(ids) == 1)
            blocks.append(block)
        if quirks.reasoning == "require" and not any(type(block) is Reasoning for block in blocks):
            # Some refuse an empty string as well.
            blocks.insert(0, Reasoning(" "))
        if blocks != asking.blocks:
            fitted[at - 1] = replace(asking, blocks=blocks)
            results = [block for block in message.blocks if type(block) is ToolResult]
            fitted[at] = Message(
                "tool", [replace(it, call_id=new) for it, new in zip(results, ids, strict=True)]
            )
    return fitted


def lacks_signed_reasoning(fitted: Prompt, quirks: Quirks, *, native: bool) -> bool:
    """Whether the model gets results for its latest calls, but not the reasoning that it signed with them."""
    if not (quirks.signs_calls or (quirks.is_anthropic and not native)):
        return False
    run: list[Block] = []
    for message in reversed(fitted.messages):
        if message.role == "assistant" and any(type(block) is ToolCall for block in message.blocks):
            run += message.blocks
        elif message.role == "assistant" or (message.role == "user" and run):
            break
    if quirks.signs_calls:
        return any(type(block) is ToolCall and block.signature == _UNSIGNED for block in run)
    thinks = fitted.thinking is not None and fitted.thinking.effort != "none"
    return thinks and bool(run) and not any(type(block) is Reasoning for block in run)


def _fit_call(call: ToolCall, call_id: str, quirks: Quirks, *, is_first: bool) -> ToolCall:
    # llama-server fails every later turn over one cut-off call in the history.
    arguments = call.arguments if is_json_object(call.arguments) else "{}"
    if quirks.signs_calls:
        signature = call.signature or (_UNSIGNED if is_first else "")
    else:
        signature = "" if quirks.reasoning == "drop" else call.signature
    name = fit_name(call.name)
    if (
        call_id == call.id
        and name == call.name
        and arguments is call.arguments
        and signature == call.signature
    ):
        return call
    return ToolCall(call_id, name, arguments, signature, call.source)


def _derive_id(original: str, position: int) -> str:
    """Nine letters and digits, which is Mistral's rule and within everyone else's."""
    digest = hashlib.sha256(f"{position}:{original}".encode()).digest()
    return "".join(_ALPHABET[byte % len(_ALPHABET)] for byte in digest[:9])
