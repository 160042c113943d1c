"""Takes a call that the gateway ran out to the client, and back into the model's history.

The client is shown the call in its API's own form, which lacks much of what the model saw. So an opaque token
goes with it, and comes back with the conversation. The gateway keeps nothing: any worker can read the token,
and no other key has it.
"""

import base64
from itertools import takewhile

import msgspec
from msgspec.structs import replace

from jan_api.conversation import Block, Message, Opaque, Prompt, ServedCall, Text, ToolCall, ToolResult
from jan_api.errors import FieldError
from jan_api.wire import parse_embedded

_TAG = "jancall1:"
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
