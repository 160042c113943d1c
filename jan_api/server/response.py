"""gunicorn's writer of responses, with short cuts for what it does for every request and every token."""

import time
from email.utils import formatdate
from functools import lru_cache, partial

from gunicorn import util
from gunicorn.http import wsgi

_format_date = lru_cache(1)(partial(formatdate, usegmt=True))


class _Response(wsgi.Response):  # type: ignore[misc]
    def write(self, arg: bytes) -> None:
        if self.chunked and self.headers_sent and arg:
            self.sent += len(arg)
            self.sock.sendall(b"%X\r\n%b\r\n" % (len(arg), arg))
        else:
            super().write(arg)


def _http_date(timestamp: float | None = None) -> str:
    return _format_date(int(timestamp or time.time()))


def take_short_cuts() -> None:
    """gunicorn has no setting for any of these."""
    wsgi.Response, util.http_date = _Response, _http_date
    wsgi.WSGIErrorsWrapper = lru_cache(1)(wsgi.WSGIErrorsWrapper)
