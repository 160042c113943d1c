"""One HTTP request as the views see it, and the WSGI layer that opens and closes it."""

# Or the annotations of the inner functions would be built anew for each request.
from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from werkzeug.datastructures import EnvironHeaders

from jan_api.access.keys import Caller
from jan_api.call import Call
from jan_api.runtime.body_budget import Share
from jan_api.runtime.open_calls import client_left
from jan_api.runtime.state import Runtime

PROBES = ("/health", "/ready")
_current: ContextVar[RequestContext] = ContextVar("jan_api.context")
_quote_name = lru_cache(partial(quote, safe="/:@+=,"))


class _Resources:
    """Callbacks that run last first, whichever of them raises. It is a cheaper `ExitStack`."""

    def __init__(self) -> None:
        self._callbacks: list[Callable[[], object]] = []

    def callback(self, function: Callable[..., object], *arguments: object) -> None:
        self._callbacks.append(partial(function, *arguments))

    def close(self) -> None:
        if self._callbacks:
            try:
                self._callbacks.pop()()
            finally:
                self.close()


class RequestContext:
    """One HTTP request, from before the guards until after its last byte. It belongs to its thread."""

    caller: Caller
    # The keys in the request's headers.
    presented: list[str]

    def __init__(self, runtime: Runtime, environ: WSGIEnvironment) -> None:
        self.runtime = runtime
        self.environ = environ
        self.path: str = environ["PATH_INFO"]
        self.call = Call(environ["REQUEST_METHOD"], "")
        self.call.traceparent = environ.get("HTTP_TRACEPARENT", "")
        # For the response, whichever view or error handler makes it.
        self.headers = [("x-request-id", self.call.id)]
        self.has_read_body = False
        # Of the budget for bodies; a tiny body has none.
        self.share: Share | None = None
        # What a model call holds until it is released: its slot, its share of the limits, its upstream.
        self.resources = _Resources()
        self.is_under_way = False

    @property
    def sent_headers(self) -> EnvironHeaders:
        return EnvironHeaders(self.environ)

    def name_model(self) -> None:
        if not self.call.is_queued:
            self.headers.append(("x-jan-model", _quote_name(self.call.model_used)))
        self.name_dropped()

    def name_dropped(self) -> None:
        if dropped := self.call.all_dropped():
            self.headers.append(("x-jan-dropped", quote(",".join(dropped)[:500], safe=",")))

    def release(self) -> None:
        self.is_under_way = False
        self.resources.close()

    def close(self) -> None:
        """Flask's own teardown runs before the first streamed byte, which is too early for any of this."""
        if self.is_under_way:
            self.call.fail(self.call.cancelled or client_left())
        elif getattr(self.environ.get("gunicorn.socket"), "is_cut", False) and not self.call.failure:
            self.call.fail(client_left())
        if self.is_under_way or self.share:
            self.release()
        if self.path not in PROBES:
            self.call.duration_seconds = self.call.elapsed()
            self.runtime.recorder.record(self.call)


def current_context() -> RequestContext:
    return _current.get()


class _Closing:
    def __init__(self, body: Iterable[bytes], context: RequestContext) -> None:
        self._body = body
        self._context = context

    def __iter__(self) -> Iterator[bytes]:
        capture, call_id = self._context.runtime.capture, self._context.call.id
        return capture.tee(call_id, self._body) if call_id in capture else iter(self._body)

    def close(self) -> None:
        try:
            if close := getattr(self._body, "close", None):
                close()
        finally:
            self._context.close()


def with_contexts(app: WSGIApplication, runtime: Runtime) -> WSGIApplication:
    def serve(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        environ["PATH_INFO"] = _route_path(environ.get("PATH_INFO", ""), runtime.config.server.prefix)
        context = RequestContext(runtime, environ)
        token = _current.set(context)

        def start(
            status: str, headers: list[tuple[str, str]], exc_info: Any = None
        ) -> Callable[[bytes], object]:
            if not context.call.failure:
                context.call.status = int(status[:3])
            return start_response(status, headers + context.headers, exc_info)

        try:
            return _Closing(app(environ, start), context)
        except BaseException:
            context.close()
            raise
        finally:
            _current.reset(token)

    return serve


def _route_path(path: str, prefix: str) -> str:
    """Base URLs get typed with a slash too many, and Claude Code adds /v1 to one that already has it."""
    while "//" in path:
        path = path.replace("//", "/")
    path = path.rstrip("/") + "/"
    for optional in (prefix, "/v1"):
        if optional and path.startswith(f"{optional}/"):
            path = path[len(optional) :]
    return path[:-1] or "/"
