"""What the readers and relays of upstream answers have in common."""

from typing import Generic, TypeVar

import msgspec

from jan_api.conversation import Json
from jan_api.errors import UpstreamError
from jan_api.events import Output, Usage
from jan_api.wire import decode, encode, new_id

T = TypeVar("T")
_OBJECT = msgspec.json.Decoder(Json)


class Decoder(Generic[T]):
    """Turns one upstream answer into items for the client: events, or frames to pass on.

    Items pile up in `items` until the caller takes them.
    """

    def __init__(self) -> None:
        self.items: list[T] = []
        # The model has said something, as opposed to a preamble.
        self.has_output = False
        # The stop reason has come, so the answer is whole even if the stream breaks now.
        self.is_complete = False
        # The last frame has come.
        self.is_done = False
        self.usage: Usage | None = None
        # Stands in for the output tokens when the upstream reports none.
        self.pieces = 0

    def feed(self, frames: list[bytes]) -> None:
        raise NotImplementedError

    def feed_whole(self, body: bytes) -> None:
        """Takes an answer that was not streamed."""
        raise NotImplementedError

    def finish(self) -> None:
        """Called once, and only for a complete answer."""

    def replayable(self) -> list[Output]:
        """The calls and signed reasoning, which the upstream may want back with the calls' results."""
        return []


class ReportedError(Exception):
    """The upstream sent this error object inside an HTTP 200."""

    def __init__(self, body: bytes) -> None:
        self.body = body


class CallIds:
    """Clients lose a call whose id is missing, or already used anywhere in the conversation."""

    def __init__(self, taken: set[str]) -> None:
        self._taken = taken

    def claim(self, wanted: str | None) -> str:
        claimed = wanted if wanted and wanted not in self._taken else new_id("call_")
        self._taken.add(claimed)
        return claimed


def malformed() -> UpstreamError:
    return UpstreamError("down", "sent an answer that is not in its API's format")


def parse(decoder: "msgspec.json.Decoder[T]", data: bytes) -> T:
    try:
        return decode(decoder, data)
    except (ValueError, RecursionError):
        raise malformed() from None


def parse_object(data: bytes) -> Json:
    return parse(_OBJECT, data)


def restore_names(data: bytes, names: dict[str, str]) -> bytes:
    """A shortened tool name ends in a hash, so it can be found without parsing."""
    for short, original in names.items():
        data = data.replace(encode(short), encode(original))
    return data
