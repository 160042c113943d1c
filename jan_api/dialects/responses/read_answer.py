"""Reads a Responses upstream's answer as events."""

from msgspec.structs import replace

from jan_api.conversation import Json, Prompt, Reasoning, Text
from jan_api.dialects.decoding import CallIds, malformed
from jan_api.dialects.responses.reasoning import Encrypted, Follower, text_of
from jan_api.dialects.responses.shapes import ENDINGS, EVENT, WireEvent, WireResponse, read_response
from jan_api.dialects.responses.tools import CALL_TYPES, read_call
from jan_api.dialects.translating import EventReader, Part
from jan_api.errors import FieldError
from jan_api.quirks import Quirks
from jan_api.wire import take, take_each

_PROSE: dict[str, type[Text] | type[Reasoning]] = {
    "response.output_text.delta": Text,
    "response.refusal.delta": Text,
    "response.reasoning_summary_text.delta": Reasoning,
    "response.reasoning_text.delta": Reasoning,
    "response.reasoning.delta": Reasoning,
}


class ResponsesReader(EventReader):
    """An item is known by its `output_index`, or by its id where the upstream leaves that out.

    Its content may come in deltas, or only when it is done, or only in the stream's last event.
    """

    shape = EVENT

    def __init__(self, ids: CallIds, names: dict[str, str], estimate: int) -> None:
        super().__init__(ids, names, estimate)
        self._parts: dict[object, Part] = {}
        # The items whose content has been read, and the part of an item that was read last.
        self._said: set[object] = set()
        self._last: tuple[type, object, object] | None = None
        # It is signed once the item after it is known.
        self._unsigned: Encrypted | None = None
        self._limit: int | None = None

    def hold_to(self, prompt: Prompt, quirks: Quirks) -> None:
        # llama-server calls every answer completed, also one that it cut off.
        if quirks.is_partial:
            self._limit = min(filter(None, (prompt.max_tokens, quirks.max_output_tokens)), default=None)

    def read(self, event: WireEvent, data: bytes) -> None:
        place = event.output_index if type(event.output_index) is int else str(event.item_id)
        if type(event.delta) is str:
            if event.type in _PROSE:
                self._read_prose(_PROSE[event.type], event.delta, place, event.summary_index)
            elif event.type == "response.function_call_arguments.delta" and place in self._parts:
                self._read_arguments(event.delta, place)
        elif type(event.item) is dict and event.type.startswith("response.output_item."):
            self.has_output |= event.shows_work()
            if type(place) is not int:
                place = str(event.item.get("id") or event.item.get("call_id"))
            self._read_item(event.item, place, is_done=event.type.endswith(".done"))
        elif event.type in ENDINGS:
            self._end(read_response(event.response, event.type))
        else:
            event.raise_if_failed(data)

    def read_whole(self, _: WireEvent, body: bytes) -> None:
        self._end(read_response(body))

    def end_stream(self) -> None:
        self.is_done = True

    def _end(self, response: WireResponse) -> None:
        if not (self._said or self._parts):
            self._unsigned = None
            for place, item in enumerate(response.output or ()):
                self._read_item(item, place, is_done=True)
        self._end_prose(None)
        self.has_output = self.is_complete = self.is_done = True
        self.usage = response.read_usage()
        self.reason = response.stop_reason()
        if self._limit and self.usage and self.usage.output >= self._limit:
            self.reason = "length"

    def _read_item(self, item: Json, place: object, *, is_done: bool) -> None:
        if self.is_stopped:
            return
        try:
            kind = take(item, "type", str, "message")
            if kind in CALL_TYPES and item.get("execution") != "server":
                self._read_call(kind, item, place, is_done)
            elif kind == "message":
                self._read_message(item, place, is_done)
            elif kind == "reasoning":
                self._read_reasoning(item, place, is_done)
            else:
                self._end_prose(None)
        except FieldError:
            raise malformed() from None

    def _read_call(self, kind: str, item: Json, place: object, is_done: bool) -> None:
        if not is_done and (kind != "function_call" or not item.get("name")):
            return
        call = read_call(kind, {"call_id": ""} | item)
        if place not in self._parts:
            call.id = self.ids.claim(call.id)
            self._end_prose(Follower(take(item, "id", str, ""), call.id))
            self._parts[place] = self.open_call(replace(call, arguments=""))
        if is_done and place not in self._said:
            self._read_arguments(call.arguments, place)

    def _read_arguments(self, piece: str, place: object) -> None:
        if piece:
            self._said.add(place)
            self.add_arguments(self._parts[place], piece)

    def _read_message(self, item: Json, place: object, is_done: bool) -> None:
        if place in self._said:
            return
        self._end_prose(Follower(take(item, "id", str, ""), phase=take(item, "phase", str, "")))
        if is_done:
            texts = take_each(item, "content", lambda it: take(it, "text", str, "") or it.get("refusal"), ())
            self._read_prose(Text, "".join(text for text in texts if type(text) is str), place, None)

    def _read_reasoning(self, item: Json, place: object, is_done: bool) -> None:
        if place not in self._said:
            self._end_prose(None)
            if is_done:
                self._read_prose(Reasoning, text_of(item), place, None)
        if is_done and (content := take(item, "encrypted_content", str, "")):
            self._unsigned = Encrypted(content, take(item, "id", str, ""))

    def _read_prose(
        self, kind: type[Text] | type[Reasoning], piece: str, place: object, part: object
    ) -> None:
        if not piece:
            return
        if self._last != (kind, place, part):
            # Each message, and each part of a summary, is a paragraph of its own.
            if self._last and self._last[0] is kind and self.blocks.live is kind:
                piece = f"\n\n{piece}"
            self._last = kind, place, part
            self._said.add(place)
        self.say(kind, piece)

    def _end_prose(self, follower: Follower | None) -> None:
        """Lets out what waited for the next item."""
        if self._unsigned:
            self.blocks.seal(replace(self._unsigned, follower=follower).sign())
            self._unsigned = None
