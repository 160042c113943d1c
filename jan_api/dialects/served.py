"""Takes a call that the gateway ran out to the client, and back into the model's history.

The client is shown the call in its API's own form, which lacks much of what the model saw. So an opaque token
goes with it, and comes back with the conversation. Any worker can read it, and no other key has it. It is not
signed, since it tells the model nothing that the client could not have written itself.
"""

import base64
import re
from collections.abc import Container, Iterator
from itertools import takewhile

import msgspec
from msgspec.structs import replace

from jan_api.conversation import Block, Message, Opaque, Prompt, ServedCall, Text, ToolCall, ToolResult
from jan_api.errors import FieldError
from jan_api.wire import parse_embedded

_TAG = "jancall1:"
_LINK = re.compile(r"https?://[^\s<>\"`\]]+")
_DECLINED = "ERROR: the user declined this call."


def write_token(call: ServedCall) -> str:
    return _TAG + base64.b64encode(msgspec.json.encode(replace(call, sources=[]))).decode()


def read_token(token: object) -> ServedCall | None:
    """None for anything that someone else made."""
    if type(token) is not str or not token.startswith(_TAG):
        return None
    try:
        return parse_embedded(base64.b64decode(token[len(_TAG) :]).decode(), ServedCall)
    except (ValueError, RecursionError):
        raise FieldError("encrypted_content", "is damaged; send it as it came") from None


def query_of(call: ToolCall) -> str:
    try:
        query = parse_embedded(call.arguments, dict).get("query")
    except (ValueError, RecursionError):
        return ""
    return query if isinstance(query, str) else ""


def find_links(text: str, urls: Container[str]) -> Iterator[tuple[int, str]]:
    """Each place where the text links to one of these URLs."""
    for link in _LINK.finditer(text):
        # What follows a link may look like a part of it, and a URL may end in a bracket of its own.
        bare = link[0].rstrip(".,;:!?*'")
        if url := next((it for it in (link[0], bare, bare[:-1], bare.rstrip(").")) if it in urls), None):
            yield link.start(), url


def unfold(prompt: Prompt) -> Prompt:
    """The conversation as the model had it, in which each served call is a plain call and its result."""
    answers = [message for message in prompt.messages if message.role == "assistant"]
    if not any(ServedCall in map(type, message.blocks) for message in answers):
        return prompt
    messages: list[Message] = []
    for message in prompt.messages:
        messages += _split_turns(message) if message.role == "assistant" else [message]
    # Once the model has gone on, an approval is used up.
    latest = [*takewhile(lambda block: isinstance(block, ToolCall), reversed(answers[-1].blocks))][::-1]
    approved = [it for it in latest if isinstance(it, ServedCall) and it.is_approved and it.output is None]
    return replace(prompt, messages=messages, source=None, approved=approved)


def _split_turns(answer: Message) -> list[Message]:
    """One answer of the gateway's may hold several turns of the model's."""
    messages: list[Message] = []
    said: list[Block] = []
    results: list[Block] = []
    for block in answer.blocks:
        if not isinstance(block, ServedCall):
            said.append(block)
            continue
        # A Messages client is shown the call in a block of its own, before the one that has the token.
        if said and isinstance(said[-1], Opaque):
            said.pop()
        said.append(ToolCall(block.id, block.name, block.arguments, block.signature))
        if block.output is not None:
            results.append(block.result())
        elif block.is_approved is False:
            results.append(ToolResult(block.id, [Text(_DECLINED)], is_error=True))
        if block.ends_turn:
            messages += [replace(answer, blocks=said), Message("tool", results)]
            said, results = [], []
    messages += [replace(answer, blocks=said), Message("tool", results)]
    return [message for message in messages if message.blocks] or [answer]
