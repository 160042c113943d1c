"""Keeps the signatures that came with tool calls, for clients that do not send them back.

Anthropic, Gemini and OpenAI want their signed reasoning returned with a call's result, and most chat
clients rebuild the assistant's message from the standard fields alone.
"""

import sys
import threading
from collections import OrderedDict

import msgspec
from msgspec.structs import replace

from jan_api.conversation import Block, Message, Prompt, Reasoning, ToolCall
from jan_api.events import Output
from jan_api.wire import parse_embedded

_MAX_BYTES = 8 * 2**20
_RANDOM_ID_LENGTH = 20


class SignatureCache:
    """The latest signed turns of one worker, shared by its threads.

    Entries are by key and first call, so one client never gets another's reasoning.
    """

    def __init__(self) -> None:
        self._turns: OrderedDict[tuple[str, int], tuple[list[Reasoning], dict[str, str]]] = OrderedDict()
        self._size = 0
        self._owners: dict[str, str] = {}
        self._lock = threading.Lock()

    def note_owner(self, key_name: str, owner: str) -> None:
        """Says which key has that name now, since a revoked key's name may be given to someone else."""
        self._owners[key_name] = owner

    def keep(self, key_name: str, blocks: list[Output]) -> None:
        if not blocks:
            return
        first_call = next((block for block in blocks if isinstance(block, ToolCall)), None)
        thoughts = [block for block in blocks if isinstance(block, Reasoning) and block.signature]
        signatures = {
            block.id: block.signature for block in blocks if isinstance(block, ToolCall) and block.signature
        }
        if first_call is None or not (thoughts or signatures):
            return
        entry = self._entry(key_name, first_call)
        with self._lock:
            if replaced := self._turns.pop(entry, None):
                self._size -= _size(*replaced)
            self._turns[entry] = (thoughts, signatures)
            self._size += _size(thoughts, signatures)
            while self._size > _MAX_BYTES:
                self._size -= _size(*self._turns.popitem(last=False)[1])

    def restore(self, key_name: str, prompt: Prompt) -> Prompt:
        if not self._turns:
            return prompt
        return replace(prompt, messages=[self._restore(key_name, message) for message in prompt.messages])

    def _entry(self, key_name: str, call: ToolCall) -> tuple[str, int]:
        return self._owners.get(key_name, key_name), _identify(call)

    def _restore(self, key_name: str, message: Message) -> Message:
        first = next((block for block in message.blocks if isinstance(block, ToolCall)), None)
        if first is None or (kept := self._turns.get(self._entry(key_name, first))) is None:
            return message
        thoughts, signatures = kept
        blocks: list[Block] = [
            replace(block, signature=signatures[block.id])
            if isinstance(block, ToolCall) and block.id in signatures
            else block
            for block in message.blocks
        ]
        if thoughts and not any(isinstance(block, Reasoning) and block.signature for block in blocks):
            blocks = [*thoughts, *(block for block in blocks if not isinstance(block, Reasoning))]
        return replace(message, blocks=blocks)


def _identify(call: ToolCall) -> int:
    """An id such as `call_0` recurs in other conversations, so there the arguments must match as well."""
    if len(call.id) >= _RANDOM_ID_LENGTH:
        return hash(call.id)
    try:
        arguments = msgspec.json.encode(parse_embedded(call.arguments, object), order="sorted")
    except (ValueError, RecursionError):
        arguments = b"{}"
    return hash((call.id, arguments))


def _size(thoughts: list[Reasoning], signatures: dict[str, str]) -> int:
    texts = [
        *signatures,
        *signatures.values(),
        *(text for it in thoughts for text in (it.text, it.signature)),
    ]
    return 300 + sum(map(sys.getsizeof, texts))
