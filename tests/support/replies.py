"""What a scripted upstream can do on the wire.

A reply is a list of steps. A step is bytes to send, a number of seconds to pause, a threading.Event
to wait for, or a fault. A bare fault is a reply too: it strikes before any header is sent.
"""

import enum
import json
from dataclasses import dataclass, field


class Fault(enum.Enum):
    CUT = "close the connection without ending the body"
    RESET = "reset the connection"
    STALL = "send nothing more, until the client leaves"


CUT, RESET, STALL = Fault
DONE = b"data: [DONE]\n\n"


@dataclass
class Reply:
    steps: object
    status: int = 200
    headers: dict = field(default_factory=dict)
    # "chunked", "close" (HTTP/1.0, as mlx_lm.server answers) or "length" (the headers carry it).
    framing: str = "chunked"
    # A step that is taken before the headers go out.
    delay: object = 0


def raw(body, status=200, *, content_type="text/plain", headers=None, delay=0):
    body = body.encode() if isinstance(body, str) else body
    headers = {"Content-Type": content_type, "Content-Length": str(len(body)), **(headers or {})}
    return Reply([body], status, headers, "length", delay)


def json_reply(body, status=200, **options):
    return raw(json.dumps(body), status, content_type="application/json", **options)


def error(status, message="The upstream failed.", *, headers=None, delay=0, **fields):
    """An error in an envelope that is valid in both dialects; `fields` go beside the message."""
    body = {"type": "error", "error": {"type": "api_error", "message": message, **fields}}
    return json_reply(body, status, headers=headers, delay=delay)


def frame(event):
    """One server-sent event, named after its `type` if it has one."""
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def sse(steps, *, framing="chunked", headers=None, delay=0):
    """An event stream, in which a dict is a step too. `steps` may be an endless iterator."""
    headers = {"Content-Type": "text/event-stream", **(headers or {})}
    return Reply(steps, 200, headers, framing, delay)


def read_events(body):
    """The data of each event in a whole stream: parsed JSON, or the string "[DONE]"."""
    data = [line[5:].strip() for line in body.splitlines() if line.startswith(b"data:")]
    return ["[DONE]" if item == b"[DONE]" else json.loads(item) for item in data]
