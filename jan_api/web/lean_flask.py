"""Flask without what an API has no use for, since that is a large part of what a small request costs."""

from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

from flask import Flask, Request, Response
from flask.sessions import NullSession, SessionInterface
from werkzeug.routing import MapAdapter

_REMEMBERED_ROUTES = 256


class LeanFlask(Flask):
    """It has no sessions and no async views, and remembers which rule a method and a path match."""

    def __init__(self, name: str) -> None:
        super().__init__(name, static_folder=None)
        self.session_interface = _NoSessions()
        self._adapter_for = lru_cache(_REMEMBERED_ROUTES)(self._bind)

    def ensure_sync(self, func: Callable[..., Any]) -> Callable[..., Any]:
        return func

    def create_url_adapter(self, request: Request | None) -> MapAdapter | None:
        if request is None or "HTTP_UPGRADE" in request.environ:
            return super().create_url_adapter(request)
        return self._adapter_for(request.method, request.path)

    def _bind(self, method: str, path: str) -> MapAdapter:
        """No rule depends on the host, and none redirects."""
        adapter = self.url_map.bind("", default_method=method, path_info=path)
        adapter.match = cache(adapter.match)  # type: ignore[method-assign]
        return adapter


class _NoSessions(SessionInterface):
    _NONE = NullSession()

    def open_session(self, app: Flask, request: Request) -> NullSession:
        return self._NONE


class PostResponse(Response):
    """A 200 to a POST. Werkzeug would check and copy its headers, to suit any method and status."""

    default_mimetype = None
    automatically_set_content_length = False

    def __init__(self, body: bytes | Iterable[bytes], content_type: str) -> None:
        super().__init__(body)
        self._type = content_type

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        headers = [("Content-Type", self._type), *self.headers]
        if type(self.response) is list:
            headers.append(("Content-Length", str(sum(map(len, self.response)))))
        start_response(self.status, headers)
        return self.response  # type: ignore[return-value]
