"""Reads a request's body, under the limits on its size and within the worker's budget of memory."""

import contextlib
import io
import zlib
from collections.abc import Iterator
from typing import IO

from flask import request
from gunicorn.http.errors import ParseException
from werkzeug.exceptions import ClientDisconnected

from jan_api.clock import clock
from jan_api.errors import FieldError, GatewayError
from jan_api.forms import Upload, read_form
from jan_api.outline import has_more_values
from jan_api.runtime.body_budget import COPIES, SMALL_BODY_BYTES, Share, memory_for, out_of_room
from jan_api.web.context import RequestContext
from jan_api.wire import MAX_VALUES, Fields, read_fields

_BROKEN = (OSError, ClientDisconnected, ParseException)
_DISCARD_BYTES = 128 * 2**20
_DISCARD_SECONDS = 5.0
# A body up to the first size is not counted at all, and one up to the second only once it has come.
_TINY_BYTES = 16 * 1024
_STEP_BYTES = 256 * 1024
# How long a body waits for room, and how long it may take to come while others wait for its room.
_ROOM_SECONDS = 30.0


def body_limit(context: RequestContext) -> int:
    return int(context.runtime.config.server.max_body_mb * 2**20)


def read_json(context: RequestContext) -> Fields:
    body = _read_body(context)
    if len(body) > _TINY_BYTES:
        if has_more_values(body, MAX_VALUES):
            message = f"The request body has over {MAX_VALUES:,} JSON values; send fewer."
            raise GatewayError(413, message, code="request_too_large")
        hold(context, memory_for(body))
    return read_fields(body)


def read_multipart(context: RequestContext) -> tuple[Fields, list[Upload]]:
    body = _read_body(context)
    hold(context, COPIES * len(body))
    fields, uploads = read_form(body, context.environ.get("CONTENT_TYPE", ""))
    if not any(upload.field == "file" for upload in uploads):
        raise FieldError("file", "is required, and must be a file with a name")
    return fields, uploads


def _read_body(context: RequestContext) -> bytes:
    limit = body_limit(context)
    declared = context.environ.get("CONTENT_LENGTH")
    length = int(declared) if declared and declared.isdigit() else None
    if length is not None and length > limit:
        raise _too_large(context)
    encoding = context.environ.get("HTTP_CONTENT_ENCODING", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise GatewayError(415, "This Content-Encoding is not supported; send the body plain, or with gzip.")
    is_plain = encoding == "identity"
    body = _receive(context, length, limit, is_plain=is_plain)
    body = body if is_plain else _inflate(context, body, limit)
    if context.call.is_model_call:
        context.runtime.capture.begin(context.call.id, body)
    return body


def hold(context: RequestContext, size: int) -> None:
    """Makes this the request's share of the budget. It waits for room only if it holds none."""
    if context.share is None:
        context.share = Share(context.runtime.calls.bodies, body_limit(context))
        context.resources.callback(context.share.shrink)
    context.share.resize(size, 0 if context.share.size else _ROOM_SECONDS)


def _stages(context: RequestContext, most: int, *, is_exact: bool) -> Iterator[int]:
    """Ever larger sizes up to which a body may be read, each once there is room for it."""
    yield min(_STEP_BYTES, most)
    for size in (most,) if is_exact else (min(SMALL_BODY_BYTES, most), most):
        if context.share is None or context.share.size < COPIES * size:
            # Requests that held some room while they waited for more could wait for each other.
            hold(context, 0)
            hold(context, COPIES * size)
        yield size


def _receive(context: RequestContext, length: int | None, limit: int, *, is_plain: bool) -> bytes:
    try:
        if length is not None and length <= _STEP_BYTES:
            body = _input(context).read(length)
        elif length is not None and is_plain:
            body = _receive_in_stages(context, _stages(context, length, is_exact=True))
        else:
            # Werkzeug's own limit would cut a chunked body short without a word.
            body = _receive_in_stages(context, _stages(context, limit + 1, is_exact=False))
    except _BROKEN:
        body, length = b"", 1
    if len(body) > limit:
        raise _too_large(context)
    context.has_read_body = True
    if length and len(body) < length:
        raise GatewayError(400, "The request body was cut off, or came too slowly; send all of it.")
    return body


def _receive_in_stages(context: RequestContext, stages: Iterator[int]) -> bytes:
    stream, body = _input(context), io.BytesIO()
    for size in stages:
        deadline = clock.now() + _ROOM_SECONDS
        while body.write(stream.read(min(size - body.tell(), _STEP_BYTES))):
            if context.runtime.calls.bodies.waiting and clock.now() > deadline:
                raise out_of_room()
        if body.tell() < size:
            break
    return body.getvalue()


def discard_body(context: RequestContext) -> None:
    """A client that is still uploading sees a broken pipe instead of an early answer."""
    if context.has_read_body:
        return
    context.has_read_body = True
    stream, discarded, deadline = _input(context), 0, context.call.elapsed() + _DISCARD_SECONDS
    declared = context.environ.get("CONTENT_LENGTH", "")
    if declared.isdigit() and int(declared) > _DISCARD_BYTES:
        return
    with contextlib.suppress(*_BROKEN):
        while (
            discarded < _DISCARD_BYTES and context.call.elapsed() < deadline and (data := stream.read(2**16))
        ):
            discarded += len(data)


def _input(context: RequestContext) -> IO[bytes]:
    stream: IO[bytes] = (
        context.environ["wsgi.input"] if "wsgi.input_terminated" in context.environ else request.stream
    )
    return stream


def _inflate(context: RequestContext, body: bytes, limit: int) -> bytes:
    try:
        for size in _stages(context, limit + 1, is_exact=False):
            inflated = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, size)
            if len(inflated) < size:
                break
    except zlib.error:
        raise GatewayError(400, "The request body does not match its Content-Encoding.") from None
    if len(inflated) > limit:
        raise _too_large(context)
    return inflated


def _too_large(context: RequestContext) -> GatewayError:
    limit = context.runtime.config.server.max_body_mb
    return GatewayError(
        413,
        f"The request body is over {limit:g} MB; send less, or raise server.max_body_mb.",
        code="request_too_large",
    )
