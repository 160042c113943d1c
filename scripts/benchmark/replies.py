"""Reads a reply in any dialect, and holds it to its request's script."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.json import decode

from .client import Exchange
from .script import EMBEDDING_WIDTH, Script

Json = dict[str, Any]
_DONE: Json = {"type": "[DONE]"}


class WrongReply(Exception):
    """Neither the right answer nor a well-formed error."""


class ErrorReply(WrongReply):
    """A well-formed error, which is wrong only where no fault was staged."""


def check(exchange: Exchange) -> None:
    request = exchange.request
    text, error = read(exchange)
    if error and not text:
        raise ErrorReply(f"{request.path}: {exchange.status} {error}")
    tag, size, rest = [*text.split(":", 2), "", ""][:3]
    expected = _expected(request.script)
    if tag != request.script.tag:
        raise WrongReply(f"{request.path}: not the answer to {request.script}: {text[:100]!r}")
    if int(size) < request.payload:
        raise WrongReply(f"{request.path}: only {size} bytes of {len(request.body)} reached the upstream")
    if error and expected.startswith(rest):
        raise ErrorReply(f"{request.path}: after some output, {error}")
    if rest != expected:
        raise WrongReply(f"{request.path}: the answer to {request.script} ends in {rest[-100:]!r}")


def check_status(exchange: Exchange, status: int = 200) -> Json:
    if not exchange.is_complete or exchange.status != status:
        raise WrongReply(f"{exchange.request.path}: status {exchange.status}, not {status}")
    return decode(exchange.body) if "json" in exchange.headers.get("content-type", "") else {}


def _expected(script: Script) -> str:
    if script.shape in ("echo", "sleep"):
        return " ".join(text for turn in range(script.turns) for text in script.echoes(turn))
    return "" if script.shape == "vectors" else "".join(script.pieces())


def read(exchange: Exchange) -> tuple[str, str]:
    """The text that arrived, and the message of the error that ended it, if one did."""
    try:
        return _read(exchange)
    except (msgspec.DecodeError, LookupError, TypeError, ValueError) as problem:
        raise WrongReply(f"{exchange.request.path}: {problem!r} in {exchange.body[-300:]!r}") from None


def _read(exchange: Exchange) -> tuple[str, str]:
    if not exchange.is_complete:
        raise WrongReply(f"{exchange.request.path}: the response broke off (status {exchange.status})")
    route = exchange.request.path.rpartition("/")[2]
    if exchange.status == 500:
        raise WrongReply(f"{exchange.request.path}: 500 {exchange.body[:300]!r}")
    if exchange.status != 200:
        return "", _error_message(decode(exchange.body), route)
    if "ndjson" in exchange.headers["content-type"]:
        lines = [decode(line) for line in exchange.body.splitlines()]
        if not lines[-1]["done"]:
            raise ValueError("no last line")
        return "".join(line["message"]["content"] for line in lines), ""
    if "event-stream" not in exchange.headers["content-type"]:
        return _whole_text(decode(exchange.body), route, exchange.request.script), ""
    events = events_of(exchange)
    piece_of, last_type = _STREAMS.get(route, (_chat_piece, "[DONE]"))
    text = "".join(map(piece_of, events))
    for event in events[-2:]:
        if event.get("type") == "response.failed":
            return text, event["response"]["error"]["message"]
        if event.get("error"):
            return text, _error_message(event, route)
    if events[-1].get("type") != last_type:
        raise WrongReply(f"{exchange.request.path}: the stream ends in {events[-1]}")
    return decode(text)["text"] if exchange.request.script.shape == "argument" else text, ""


def events_of(exchange: Exchange) -> list[Json]:
    lines = (line[5:].strip() for line in exchange.body.split(b"\n") if line.startswith(b"data:"))
    return [_DONE if line == b"[DONE]" else decode(line) for line in lines]


def _error_message(body: Json, route: str) -> str:
    is_anthropic = route in ("messages", "count_tokens")
    if (
        not body["error"]["message"]
        or not body["error"]["type"]
        or (is_anthropic and body["type"] != "error")
    ):
        raise ValueError("not this dialect's error")
    return str(body["error"]["message"])


def _whole_text(body: Json, route: str, script: Script) -> str:
    if route == "embeddings":
        widths = [len(item["embedding"]) for item in body["data"]]
        if widths != [EMBEDDING_WIDTH] * script.count:
            raise ValueError("vectors are missing")
        return str(body["id"])
    if route == "count_tokens":
        return str(body["input_tokens"])
    if route == "messages":
        return "".join(block["text"] for block in body["content"])
    if route == "responses":
        return "".join(part["text"] for item in body["output"] for part in item["content"])
    return str(body["choices"][0]["message"]["content"])


def _chat_piece(event: Json) -> str:
    delta = event["choices"][0].get("delta", {}) if event.get("choices") else {}
    arguments = (call["function"].get("arguments") or "" for call in delta.get("tool_calls") or ())
    return delta.get("content") or "".join(arguments)


def _messages_piece(event: Json) -> str:
    delta = event["delta"] if event.get("type") == "content_block_delta" else {}
    return str(delta.get("text") or delta.get("partial_json") or "")


def _responses_piece(event: Json) -> str:
    return str(event["delta"]) if event.get("type", "").endswith(".delta") else ""


_STREAMS: dict[str, tuple[Callable[[Json], str], str]] = {
    "messages": (_messages_piece, "message_stop"),
    "responses": (_responses_piece, "response.completed"),
}
