"""Passes on a chat or text completion as it came, and rewrites only what a client would choke on."""

from typing import Any

import msgspec

from jan_api.conversation import Json
from jan_api.dialects.chat.mending import ChoiceMender
from jan_api.dialects.chat.shapes import CHUNK, DONE_FRAME, Choice, Chunk, Said, WireUsage
from jan_api.dialects.decoding import CallIds, Decoder, ReportedError, malformed, parse_object
from jan_api.events import Output
from jan_api.sse import data_frame
from jan_api.wire import encode

_CHUNK_OBJECT = "chat.completion.chunk"


class ChatRelay(Decoder[bytes]):
    """We always ask the upstream for usage; `wants_usage` says whether the client did too."""

    shape = CHUNK

    def __init__(self, ids: CallIds, *, wants_usage: bool, is_chat: bool = True) -> None:
        super().__init__()
        self._ids = ids
        self._wants_usage = wants_usage
        self._is_chat = is_chat
        self._menders: dict[int, ChoiceMender] = {}
        # The id, model and so on of a stream's chunks.
        self._head: Json | None = None

    def read(self, chunk: Chunk, data: bytes) -> None:
        if self.has_output and self._is_sound(chunk):
            self.pieces += 1
        else:
            self._note(chunk, data)
            if not chunk.choices and not (self._wants_usage if chunk.usage else chunk.choices is not None):
                return
            data = self._mend(chunk, data)
        self.items.append(b"data: %b\n\n" % data.replace(b"\n", b" "))

    def read_whole(self, chunk: Chunk, body: bytes) -> None:
        self._note(chunk, body)
        if not chunk.choices:
            raise malformed()
        if any(_may_need_mending(choice) for choice in chunk.choices):
            answer = parse_object(body)
            for position, (choice, written) in enumerate(zip(chunk.choices, answer["choices"], strict=True)):
                mender = self._mender(position)
                mender.mend_message(choice.message or Said(), written.get("message") or {})
                mender.end(choice.finish_reason, written)
            body = _keep_if_equal(body, answer)
        self.items.append(body)

    def finish(self) -> None:
        if self._head is None:
            return
        for index, mender in self._menders.items():
            if not mender.is_finished:
                written: Json = {"index": index}
                if self._is_chat:
                    mender.mend_delta(Choice(), written)
                else:
                    written["text"] = ""
                mender.end(None, written)
                self.items.append(data_frame(self._head | {"choices": [written]}))
        self.items.append(DONE_FRAME)

    def replayable(self) -> list[Output]:
        return [call for mender in self._menders.values() for call in mender.tracker.calls()]

    def _is_sound(self, chunk: Chunk) -> bool:
        """Nearly every chunk is more text or more arguments for a choice that is under way."""
        choices = chunk.choices
        if not choices or len(choices) > 1 or chunk.usage or chunk.error:
            return False
        choice, delta = choices[0], choices[0].delta
        if choice.finish_reason or choice.index not in self._menders:
            return False
        if delta is None or delta.role or chunk.object != _CHUNK_OBJECT:
            return not self._is_chat
        calls = delta.tool_calls
        return not calls or (len(calls) == 1 and self._mender(choice.index or 0).tracker.extend(calls[0]))

    def _note(self, chunk: Chunk, data: bytes) -> None:
        chunk.raise_if_failed(data)
        if chunk.usage:
            self.usage = chunk.usage.read() or self.usage
        for choice in chunk.choices or ():
            said = choice.delta or choice.message or Said()
            for piece in [choice.text] if choice.text else said.pieces():
                self.note_output(str(piece))
            self.has_output |= bool(choice.finish_reason or said.tool_calls or said.audio)

    def _mend(self, chunk: Chunk, data: bytes) -> bytes:
        answer = parse_object(data)
        answer["choices"] = answer.get("choices") or []
        if self._is_chat and (chunk.choices or chunk.usage):
            answer["object"] = _CHUNK_OBJECT
        for choice, written in zip(chunk.choices or (), answer["choices"], strict=True):
            written["index"] = choice.index or 0
            mender = self._mender(written["index"])
            if self._is_chat:
                mender.mend_delta(choice, written)
            if choice.finish_reason:
                mender.end(choice.finish_reason, written)
            self._head = {name: value for name, value in answer.items() if name != "usage"}
        self.is_complete = bool(self._menders) and all(it.is_finished for it in self._menders.values())
        return _keep_if_equal(data, answer)

    def _mender(self, index: int) -> ChoiceMender:
        if index not in self._menders:
            self._menders[index] = ChoiceMender(self._ids)
        return self._menders[index]


def _may_need_mending(choice: Choice) -> bool:
    return choice.finish_reason not in ("stop", "length") or bool(
        choice.message and choice.message.tool_calls
    )


def _keep_if_equal(original: bytes, mended: Json) -> bytes:
    return original if mended == parse_object(original) else encode(mended)


class _PlainAnswer(msgspec.Struct):
    usage: WireUsage | None = None
    error: Any = None


class PlainRelay(Decoder[bytes]):
    """Embeddings and rerank answers: checked for an error, and read for their usage."""

    # Some rerankers answer with a bare array.
    shape = msgspec.json.Decoder(_PlainAnswer | list[msgspec.Raw])

    def read_whole(self, answer: _PlainAnswer | list[msgspec.Raw], body: bytes) -> None:
        if not isinstance(answer, list):
            if answer.error:
                raise ReportedError(body)
            self.usage = answer.usage.read() if answer.usage else None
        self.items.append(body)
