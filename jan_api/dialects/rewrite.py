"""A server's own route, called in place of one of OpenAI's that the server serves badly."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

from jan_api.conversation import Json
from jan_api.quirks import Quirks
from jan_api.wire import Fields


class Need(NamedTuple):
    """The tokens that a request needs room for."""

    # An estimate.
    prompt: int
    # None is no limit.
    output: int | None
    # A window that the request itself asks for, or 0.
    asked: int


class Rewrite:
    """One request on its way from OpenAI's shape to the server's, and then its answer on the way back.

    Everything else in the gateway sees OpenAI's shapes only. It belongs to one attempt.
    """

    # The dialect's name, and the route's path, which is beside /v1.
    dialect: ClassVar[str]
    path: ClassVar[str]
    # A part of the content type of its streams.
    stream_type: ClassVar[str]

    def __init__(self, quirks: Quirks, choose_window: Callable[[Need], int | None]) -> None:
        self.quirks = quirks
        self.choose_window = choose_window
        # The one that the request names, once it is written.
        self.window: int | None = None

    def write(self, body: Json, sent: Fields, dropped: list[str], estimate: int) -> Json:
        """The body to send. `sent` is the client's own request; `dropped` is brought up to date."""
        raise NotImplementedError

    def feed(self, data: bytes) -> list[bytes]:
        """Takes a stream's bytes, and gives whole frames, as an `sse.Framer` does."""
        raise NotImplementedError

    def read_whole(self, body: bytes) -> bytes:
        raise NotImplementedError
