"""The ways in which the faulty upstreams fail. Each one ends its connection."""

import asyncio
import socket
import struct

from msgspec.json import encode

from . import answers, wire

# A client must never notice one of these while its group has a healthy member.
BEFORE_OUTPUT = (
    *("reset", "hang_up", "stall", "garbage", "rate_limit", "overloaded", "proxy"),
    *("empty", "stall_after_head", "garbage_body", "error_first", "flood"),
)
AFTER_OUTPUT = ("cut", "reset_later", "stall_later", "early_end", "error_later")
STALLS = ("stall", "stall_after_head", "stall_later")

_FLOOD_MEGABYTES = 1024
_GARBAGE = bytes(range(255, -1, -1)) * 4


def _opening_bytes(fault: str, is_stream: bool, preamble: list[bytes], output: list[bytes]) -> bytes:
    head = wire.STREAM_HEAD
    if not is_stream:
        head = head.replace(b"text/event-stream", b"application/json")
    problem = encode(answers.error("The upstream is acting out a fault."))
    error = answers.error_frame("The upstream is acting out a fault.") if is_stream else problem
    quiet, begun = head + wire.chunked(preamble), head + wire.chunked(preamble + output)
    return {
        "garbage": _GARBAGE,
        "rate_limit": wire.response(429, problem, b"Retry-After: 1\r\nConnection: close\r\n"),
        "overloaded": wire.response(503, problem, b"Connection: close\r\n"),
        "proxy": wire.response(407, b"", b"Connection: close\r\n"),
        "empty": quiet + wire.LAST_CHUNK,
        "stall_after_head": quiet,
        "garbage_body": head + wire.chunked([b"data: " + _GARBAGE + b"\n\n"]) + wire.LAST_CHUNK,
        "error_first": quiet + wire.chunked([error]) + wire.LAST_CHUNK,
        "flood": head + wire.chunked([b'data: {"text":"']),
        "cut": begun[:-9],
        "reset_later": begun,
        "stall_later": begun,
        "early_end": begun + wire.LAST_CHUNK,
        "error_later": begun + wire.chunked([error]) + wire.LAST_CHUNK,
    }.get(fault, b"")


async def act_out(
    fault: str, is_stream: bool, preamble: list[bytes], output: list[bytes], writer: asyncio.StreamWriter
) -> None:
    """`preamble` is what an answer has before any output; `output` is some of that, but not all."""
    writer.write(_opening_bytes(fault, is_stream, preamble, output))
    await writer.drain()
    if fault in STALLS:
        await asyncio.Future()
    if fault == "flood":
        megabyte = wire.chunked([b"x" * 2**20])
        for _ in range(_FLOOD_MEGABYTES):
            writer.write(megabyte)
            await writer.drain()
    if fault.startswith("reset"):
        reset_on_close(writer.get_extra_info("socket"))
    writer.close()


def reset_on_close(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
