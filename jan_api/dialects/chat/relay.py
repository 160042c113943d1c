"""Passes on a chat or text completion as it came, and rewrites only what a client would choke on."""

from typing import Any

import msgspec

from jan_api.conversation import Json
from jan_api.dialects.chat.choices import ChoiceMender
from jan_api.dialects.chat.shapes import CHUNK, DONE_FRAME, Choice, Chunk, Said, WireUsage, write_usage
from jan_api.dialects.decoding import CallIds, Decoder, ReportedError, malformed, parse_object
from jan_api.events import Output, Usage
from jan_api.sse import data_frame, data_of
from jan_api.wire import encode

_FRAME = b"data: %b\n\n"
_CHUNK_OBJECT = "chat.completion.chunk"
# Each takes a kilobyte to follow, though it can be sent in three bytes.
_MOST_CHOICES = 20_000


class ChatRelay(Decoder[bytes]):
    """Relays one completion. We always ask for usage; `wants_usage` says whether the client did too."""

    shape = CHUNK

    def __init__(self, ids: CallIds, *, wants_usage: bool, is_chat: bool = True) -> None:
        super().__init__()
        self._ids = ids
        self._wants_usage = wants_usage
        self._is_chat = is_chat
        self._menders: dict[int, ChoiceMender] = {}
        self._finished: set[int] = set()
        # The id, model and so on of a stream's chunks.
        self._head: Json | None = None
        self._owes_usage = False

    def read(self, chunk: Chunk, data: bytes) -> None:
        if self.has_output and self._pass_piece(chunk, data):
            return
        self._note(chunk, data)
        if chunk.choices or (self._wants_usage if chunk.usage else chunk.choices is not None):
            self._add(self._mend(chunk, data))
        elif chunk.timings and self._head:
            self._keep_timings(self._head, chunk.timings)

    def read_whole(self, chunk: Chunk, body: bytes) -> None:
        self._note(chunk, body)
        if not chunk.choices:
            raise malformed()
        expected = self.repair.expected
        if expected.finds_markup or expected.shapes_text or any(map(_may_need_mending, chunk.choices)):
            answer = parse_object(body)
            for position, (choice, written) in enumerate(zip(chunk.choices, answer["choices"], strict=True)):
                mender = self._mender(position)
                mender.mend_message(choice.message or Said(), written.get("message") or {})
                mender.end(choice.finish_reason, written, "message")
            body = _keep_if_equal(body, answer)
        self.items.append(body)

    def finish(self) -> None:
        if self._head is None:
            return
        for index, mender in self._menders.items():
            if index not in self._finished:
                written: Json = {"index": index}
                if self._is_chat:
                    mender.mend_delta(Choice(), written)
                else:
                    written["text"] = ""
                mender.end(None, written, "delta")
                self.items.append(data_frame(self._head | {"choices": [written]}))
        if self._owes_usage and self.usage:
            self.items.append(data_frame(self._head | {"choices": [], "usage": write_usage(self.usage)}))
        self.items.append(DONE_FRAME)

    def hang_up(self, usage: Usage) -> None:
        super().hang_up(usage)
        self._owes_usage = self._wants_usage

    def replayable(self) -> list[Output]:
        return [call for mender in self._menders.values() for call in mender.replayable()]

    def _add(self, data: bytes) -> None:
        self.items.append(_FRAME % data.replace(b"\n", b" "))

    def _pass_piece(self, chunk: Chunk, data: bytes) -> bool:
        """Takes a chunk that is only more text or arguments for a choice under way, as nearly all are."""
        choices = chunk.choices
        if not choices or len(choices) > 1 or chunk.usage or chunk.error:
            return False
        choice, delta = choices[0], choices[0].delta
        if choice.finish_reason or choice.index not in self._menders:
            return False
        text = choice.text
        if self._is_chat:
            mender = self._menders[choice.index]
            if delta is None or delta.role or chunk.object != _CHUNK_OBJECT or mender.is_stopped:
                return False
            if delta.tool_calls:
                return self._pass_arguments(mender, delta, data)
            if isinstance(content := delta.content, list):
                return False
            if not content:
                mender.note_reasoning(delta)
            elif mender.text:
                data = self._repair_text(mender.repair_text(content), content, chunk, data)
            text = content or delta.reasoning_content or delta.reasoning
        self.note_output(text or "")
        self.items.append(_FRAME % data.replace(b"\n", b" "))
        return True

    def _pass_arguments(self, mender: ChoiceMender, delta: Said, data: bytes) -> bool:
        calls = delta.tool_calls or []
        # A frame may have to wait, so it must hold nothing else.
        has_prose = delta.content or delta.reasoning_content or delta.reasoning or delta.reasoning_details
        if has_prose or len(calls) > 1 or not (slot := mender.tracker.extend(calls[0])):
            return False
        self.note_output(slot.pieces[-1])
        for frame in mender.calls[slot.position].relay(slot.pieces[-1], data, _with_arguments):
            self._add(frame)
        return True

    def _repair_text(self, fields: Json, content: str, chunk: Chunk, data: bytes) -> bytes:
        if fields["content"] == content and len(fields) == 1:
            return data
        answer = parse_object(data)
        answer["choices"][0]["delta"] |= fields
        # The answer may end here, at a stop sequence.
        self._head, self.usage = _head_of(answer), chunk.read_usage() or self.usage
        return encode(answer)

    def _keep_timings(self, head: Json, timings: object) -> None:
        """llama-server puts them on its last chunk, which has the usage only because we asked for that."""
        if self.items and self._finished:
            last = parse_object(data_of(self.items.pop().rstrip()))
        else:
            last = head | {"choices": [{"index": 0, "delta": {}, "finish_reason": None}]}
        self.items.append(data_frame(last | {"timings": timings}))

    def _note(self, chunk: Chunk, data: bytes) -> None:
        chunk.raise_if_failed(data)
        if chunk.usage or chunk.timings:
            self.usage = chunk.read_usage() or self.usage
        self.shows_progress |= chunk.prompt_progress is not None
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
                mender.end(choice.finish_reason, written, "delta")
                self._finished.add(written["index"])
        if chunk.choices:
            self._head = _head_of(answer)
        self.is_complete = 0 < len(self._menders) == len(self._finished)
        return _keep_if_equal(data, answer)

    def _mender(self, index: int) -> ChoiceMender:
        if index not in self._menders:
            if len(self._menders) >= _MOST_CHOICES:
                raise malformed()
            self._menders[index] = ChoiceMender(self._ids, self.repair)
        return self._menders[index]


def _may_need_mending(choice: Choice) -> bool:
    said = choice.message or Said()
    return (
        choice.finish_reason not in ("stop", "length") or bool(said.tool_calls) or type(said.content) is list
    )


def _head_of(answer: Json) -> Json:
    return {name: value for name, value in answer.items() if name not in ("usage", "prompt_progress")}


def _with_arguments(data: bytes, arguments: str) -> bytes:
    answer = parse_object(data)
    answer["choices"][0]["delta"]["tool_calls"][0]["function"]["arguments"] = arguments
    return encode(answer)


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
