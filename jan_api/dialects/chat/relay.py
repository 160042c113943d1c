"""Passes on a chat or text completion as it came, and rewrites only what a client would choke on."""

from typing import Any

import msgspec

from jan_api.conversation import Json, ToolCall
from jan_api.dialects.chat.calls import CallTracker
from jan_api.dialects.chat.shapes import (
    CHUNK,
    DONE,
    DONE_FRAME,
    FAILED_REASONS,
    FINISH_REASONS,
    STOP_REASONS,
    CallDelta,
    Choice,
    Chunk,
    Function,
    Said,
    WireUsage,
)
from jan_api.dialects.decoding import CallIds, Decoder, ReportedError, malformed, parse, parse_object
from jan_api.events import Output
from jan_api.sse import data_frame, data_of
from jan_api.wire import encode

_CHUNK_OBJECT = "chat.completion.chunk"


class _ChoiceState:
    def __init__(self, ids: CallIds) -> None:
        self.tracker = CallTracker(ids)
        self.has_role = False
        self.is_finished = False

    def true_reason(self, reason: str | None) -> str:
        if reason == "function_call":
            return reason
        stop = STOP_REASONS.get(reason or "", "end")
        return FINISH_REASONS["tool_calls" if stop == "end" and self.tracker.calls else stop]


class ChatRelay(Decoder[bytes]):
    """We always ask the upstream for usage; `wants_usage` says whether the client did too."""

    def __init__(self, ids: CallIds, *, wants_usage: bool, is_chat: bool = True) -> None:
        super().__init__()
        self._ids = ids
        self._wants_usage = wants_usage
        self._is_chat = is_chat
        self._choices: dict[int, _ChoiceState] = {}
        self._last = b""
        # While this holds, a chunk of plain text needs no look at the state of its choice.
        self._is_flowing = False

    def feed(self, frames: list[bytes]) -> None:
        items = self.items
        for frame in frames:
            data = data_of(frame)
            if data == DONE:
                self.is_done = True
                self.is_complete = self.has_output
                return
            if not data:
                continue
            chunk = parse(CHUNK, data)
            if self._is_flowing and _is_plain(chunk):
                self.pieces += 1
                items.append(b"data: %b\n\n" % data.replace(b"\n", b" "))
            elif checked := self._check(chunk, data):
                items.append(b"data: %b\n\n" % checked.replace(b"\n", b" "))

    def feed_whole(self, body: bytes) -> None:
        chunk = self._read(parse(CHUNK, body), body)
        if not chunk.choices:
            raise malformed()
        answer: Json | None = None
        for position, choice in enumerate(chunk.choices):
            state = self._choices[position] = _ChoiceState(self._ids)
            deltas = (choice.message and choice.message.tool_calls) or []
            calls = [state.tracker.add(delta, whole=True) for delta in deltas]
            reason = state.true_reason(choice.finish_reason)
            fixes = {
                at: _write_delta(slot.call, arguments or "{}")
                for at, (slot, _, arguments) in enumerate(calls)
                if slot.call
                and (slot.call.id != deltas[at].id or arguments != _arguments_of(deltas[at]) or not arguments)
            }
            if fixes or reason != choice.finish_reason:
                answer = answer or parse_object(body)
                answer["choices"][position]["finish_reason"] = reason
                for at, fix in fixes.items():
                    answer["choices"][position]["message"]["tool_calls"][at] |= fix
        self.pieces = len(body) // 4
        self.has_output = self.is_complete = True
        self.items.append(encode(answer) if answer else body)
        self._last = b""

    def finish(self) -> None:
        if not self._last:
            return
        for index, state in self._choices.items():
            if not state.is_finished:
                choice: Json = {"index": index, "finish_reason": state.true_reason(None)}
                choice["delta" if self._is_chat else "text"] = {} if self._is_chat else ""
                self.items.append(data_frame(parse_object(self._last) | {"choices": [choice]}))
        self.items.append(DONE_FRAME)

    def replayable(self) -> list[Output]:
        return [call for state in self._choices.values() for call in state.tracker.calls]

    def _read(self, chunk: Chunk, data: bytes) -> Chunk:
        if chunk.error or any(choice.finish_reason in FAILED_REASONS for choice in chunk.choices or ()):
            raise ReportedError(data)
        if chunk.usage:
            self.usage = chunk.usage.read() or self.usage
        return chunk

    def _check(self, chunk: Chunk, data: bytes) -> bytes:
        """The data to send for this chunk, if any."""
        self._read(chunk, data)
        if not chunk.choices and not (self._wants_usage if chunk.usage else chunk.choices is not None):
            return b""
        self._last = data
        fixes = [self._check_choice(choice) for choice in chunk.choices or ()]
        states = self._choices.values()
        self.is_complete = bool(states) and all(state.is_finished for state in states)
        self._is_flowing = self.has_output and 0 in self._choices and self._choices[0].has_role
        mislabelled = self._is_chat and chunk.object != _CHUNK_OBJECT and (chunk.choices or chunk.usage)
        if not (any(fixes) or mislabelled or chunk.choices is None):
            return data
        written = parse_object(data)
        written["choices"] = written.get("choices") or []
        if self._is_chat:
            written["object"] = _CHUNK_OBJECT
        for choice, fix in zip(written["choices"], fixes, strict=True):
            if "delta" in fix:
                fix["delta"] = _mend_delta(
                    choice.get("delta") or choice.pop("message", None) or {}, fix["delta"]
                )
            choice |= fix
        return encode(written)

    def _check_choice(self, choice: Choice) -> Json:
        """The fields of this choice that have to change."""
        index = choice.index or 0
        if index not in self._choices:
            self._choices[index] = _ChoiceState(self._ids)
        state = self._choices[index]
        fix: Json = {"index": index} if choice.index is None else {}
        said = choice.delta or choice.message or Said()
        if choice.text or _says_something(said):
            self.has_output = True
            self.pieces += 1
        if self._is_chat and ((changes := self._check_delta(said, state)) or choice.delta is None):
            fix["delta"] = changes
        if choice.finish_reason:
            self.has_output = state.is_finished = True
            if (reason := state.true_reason(choice.finish_reason)) != choice.finish_reason:
                fix["finish_reason"] = reason
        return fix

    def _check_delta(self, said: Said, state: _ChoiceState) -> Json:
        """The SDK joins whatever is repeated, so the role, ids and names must come exactly once."""
        changes: Json = {}
        if bool(said.role) == state.has_role:
            changes["role"] = None if state.has_role else "assistant"
        state.has_role = True
        if said.tool_calls and any(entries := [_check_call(delta, state) for delta in said.tool_calls]):
            changes["tool_calls"] = entries
        return changes


class PlainRelay(Decoder[bytes]):
    """Embeddings and rerank answers: checked for an error, and read for their usage."""

    class _Answer(msgspec.Struct):
        usage: WireUsage | None = None
        error: Any = None

    # Some rerankers answer with a bare array.
    _ANSWER = msgspec.json.Decoder(_Answer | list[msgspec.Raw])

    def feed_whole(self, body: bytes) -> None:
        answer = parse(self._ANSWER, body)
        if not isinstance(answer, list):
            if answer.error:
                raise ReportedError(body)
            self.usage = answer.usage.read() if answer.usage else None
        self.has_output = self.is_complete = True
        self.items.append(body)


def _is_plain(chunk: Chunk) -> bool:
    choices = chunk.choices
    if not choices or len(choices) > 1 or chunk.usage or chunk.error or chunk.object != _CHUNK_OBJECT:
        return False
    choice = choices[0]
    delta = choice.delta
    return not (delta is None or delta.role or delta.tool_calls or choice.finish_reason or choice.index != 0)


def _says_something(said: Said) -> bool:
    text = said.content or said.reasoning_content or said.reasoning or said.refusal
    return bool(text or said.tool_calls or said.reasoning_details or said.audio or said.function_call)


def _arguments_of(delta: CallDelta) -> object:
    return (delta.function and delta.function.arguments) or ""


def _write_delta(call: ToolCall, arguments: str) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _check_call(delta: CallDelta, state: _ChoiceState) -> Json | None:
    """The entry to send instead, or None if this one is fine. An entry without an index is left out."""
    if delta.type == "custom" or (delta.function is None and not delta.id):
        return None
    slot, opens, arguments = state.tracker.add(delta)
    if slot.call is None:
        return {"index": None}
    is_in_place = delta.index == slot.position and arguments == _arguments_of(delta)
    if opens:
        is_fine = is_in_place and delta.id == slot.call.id and delta.type
        return None if is_fine else {"index": slot.position, **_write_delta(slot.call, arguments)}
    if is_in_place and delta.id is None and (delta.function or Function()).name is None:
        return None
    return {"index": slot.position, "id": None, "type": None, "function": {"arguments": arguments}}


def _mend_delta(delta: Json, changes: Json) -> Json:
    if "tool_calls" in changes:
        pairs = zip(delta["tool_calls"], changes["tool_calls"], strict=True)
        entries = [_apply(entry, fix or {}) for entry, fix in pairs]
        changes["tool_calls"] = [entry for entry in entries if "index" in entry] or None
    return _apply(delta, changes)


def _apply(original: Json, changes: Json) -> Json:
    """A change to None removes the field."""
    return {name: value for name, value in (original | changes).items() if changes.get(name, "") is not None}
