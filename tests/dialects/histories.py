"""One conversation in each client's dialect, and short ways to write the parts of one."""

import json
from dataclasses import dataclass

PIXEL = "iVBORw0KGgo="
PIXEL_URL = f"data:image/png;base64,{PIXEL}"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}}
CHAT_IMAGE = {"type": "image_url", "image_url": {"url": PIXEL_URL}}
IMAGES = {"chat": CHAT_IMAGE, "messages": IMAGE, "responses": {"type": "input_image", "image_url": PIXEL_URL}}
EMPTY = {"type": "object", "properties": {}}


@dataclass
class Calls:
    """An assistant's turn. Each call is (id, name, arguments as JSON text)."""

    calls: list
    text: str = ""
    reasoning: str = ""


@dataclass
class Result:
    id: str
    text: str = "ok"


def calls(*ids, name="read", arguments="{}", **options):
    return Calls([(id, name, arguments) for id in ids], **options)


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def system(content):
    return {"role": "system", "content": content}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def tool(client, name="read", schema=EMPTY, **fields):
    if client == "messages":
        return {"name": name, "input_schema": schema, **fields}
    function = {"name": name, "parameters": schema, **fields}
    return (
        {"type": "function", "function": function} if client == "chat" else {"type": "function", **function}
    )


def named_choice(client, name):
    choices = {"chat": {"function": {"name": name}}, "messages": {"type": "tool", "name": name}}
    return {"type": "function"} | choices.get(client, {"name": name})


def request(client, *turns, **fields):
    """A turn is a Calls, a Result, or an entry that goes in as it is."""
    write = {"chat": _chat, "messages": _messages, "responses": _responses}[client]
    entries = [
        entry for turn in turns or [user("Hi")] for entry in ([turn] if type(turn) is dict else write(turn))
    ]
    return {"input" if client == "responses" else "messages": entries, **fields}


def _chat(turn):
    if isinstance(turn, Result):
        return [{"role": "tool", "tool_call_id": turn.id, "content": turn.text}]
    made = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": given}}
        for id, name, given in turn.calls
    ]
    optional = {"tool_calls": made, "reasoning_content": turn.reasoning}
    return [assistant(turn.text or None) | {name: value for name, value in optional.items() if value}]


def _messages(turn):
    if isinstance(turn, Result):
        return [user([{"type": "tool_result", "tool_use_id": turn.id, "content": turn.text}])]
    blocks = [{"type": "thinking", "thinking": turn.reasoning, "signature": ""}] if turn.reasoning else []
    blocks += [text(turn.text)] if turn.text else []
    blocks += [
        {"type": "tool_use", "id": id, "name": name, "input": json.loads(given)}
        for id, name, given in turn.calls
    ]
    return [assistant(blocks)]


def _responses(turn):
    if isinstance(turn, Result):
        return [{"type": "function_call_output", "call_id": turn.id, "output": turn.text}]
    summary = [{"type": "summary_text", "text": turn.reasoning}]
    items = [{"type": "reasoning", "summary": summary}] if turn.reasoning else []
    items += [assistant([{"type": "output_text", "text": turn.text}])] if turn.text else []
    return items + [
        {"type": "function_call", "call_id": id, "name": name, "arguments": given}
        for id, name, given in turn.calls
    ]


def roles(sent):
    return [message["role"] for message in sent["messages"]]
