"""Mends one choice of a relayed chat answer, and passes its text and calls through the answer's repairs."""

from typing import Literal

from msgspec.structs import replace

from jan_api.conversation import Json, Reasoning, Text, ToolCall
from jan_api.dialects.chat.calls import CallTracker
from jan_api.dialects.chat.reasoning import Piece, ThinkTags
from jan_api.dialects.chat.shapes import (
    FINISH_REASONS,
    STOP_REASONS,
    CallDelta,
    Choice,
    Function,
    Said,
    split_part,
)
from jan_api.dialects.decoding import CallIds
from jan_api.dialects.translating import true_reason
from jan_api.events import StopReason
from jan_api.repairs.answer import AnswerRepair
from jan_api.repairs.arguments import CallRepair
from jan_api.wire import new_id


class ChoiceMender:
    """One choice, for the length of its answer. Each method edits `written`, the JSON that goes out."""

    def __init__(self, ids: CallIds, repair: AnswerRepair) -> None:
        self.tracker = CallTracker(ids)
        # By position.
        self.calls: list[CallRepair] = []
        self.text = repair.text()
        self.is_stopped = False
        self._repair = repair
        # Stop sequences and formats are for the answer alone, so reasoning has to be told from it.
        self._tags = ThinkTags() if repair.expected.shapes_text else None
        self._has_role = False
        self._calls_ended = 0
        # Only OpenAI makes calls that are not to functions, and its calls need no mending.
        self._has_custom_call = False
        # The entries of the chunk or message in hand, by position.
        self._unsent: dict[int, Json] = {}

    def mend_delta(self, choice: Choice, written: Json) -> None:
        """The SDK joins whatever is repeated, so the role, ids and names must come exactly once."""
        self._unsent.clear()
        if choice.delta is None:
            written["delta"] = written.pop("message", None) or {}
        said, delta = choice.delta or choice.message or Said(), written["delta"]
        if not self._has_role:
            self._has_role, delta["role"] = True, said.role or "assistant"
        elif said.role:
            del delta["role"]
        if calls := self._mend_prose(said, delta):
            pairs = zip(calls, delta.pop("tool_calls"), strict=True)
            if entries := [entry for call, entry in pairs if self._mend_fragment(call, entry)]:
                delta["tool_calls"] = entries

    def mend_message(self, message: Said, written: Json) -> None:
        calls = self._mend_prose(message, written)
        for call, entry in zip(calls, written.get("tool_calls") or (), strict=True):
            self._mend_call(call, entry, whole=True)

    def note_reasoning(self, said: Said) -> None:
        if self.text and (thought := said.reasoning_content or said.reasoning):
            self.text.note_reasoning(thought)

    def repair_text(self, content: str) -> Json:
        """The fields that are to take the place of this content."""
        if self._tags and not self._tags.is_over:
            return self._repair_pieces(self._tags.feed(content))
        return self._repair_pieces([(Text, content)])

    def end(self, reason: str | None, written: Json, field: Literal["delta", "message"]) -> None:
        if reason == "function_call":
            return
        said = written[field] if type(written.get(field)) is dict else {}
        stop = STOP_REASONS.get(reason or "", "end")
        if self.text:
            self._end_text(stop, said, is_delta=field == "delta")
        has_calls = bool(self.calls) or self._has_custom_call
        stop = true_reason("end" if self.is_stopped else stop, has_calls=has_calls)
        written["finish_reason"] = FINISH_REASONS[stop]
        for slot in self.tracker.slots[self._calls_ended :]:
            rest = self.calls[slot.position].flush()
            # A call with no parameters often has no arguments at all, which is not JSON.
            if slot.pieces.is_blank() and not (stop == "length" and slot is self.tracker.slots[-1]):
                slot.pieces.append(rest := "{}")
            if rest:
                function = (self._unsent.get(slot.position) or _add_entry(said, slot.position))["function"]
                function["arguments"] = function.get("arguments", "") + rest
        self._calls_ended = len(self.calls)

    def replayable(self) -> list[ToolCall]:
        pairs = zip(self.tracker.calls(), self.calls, strict=True)
        return [replace(call, arguments=repair.repaired or call.arguments) for call, repair in pairs]

    def _mend_prose(self, said: Said, written: Json) -> list[CallDelta]:
        """Gives the calls that follow it, and are to be sent."""
        _join_parts(said, written)
        self.note_reasoning(said)
        if self.text and type(content := written.get("content")) is str and content:
            written["content"] = ""
            _add_text(written, self.repair_text(content))
        if self.is_stopped:
            written.pop("tool_calls", None)
            return []
        if self.text and said.tool_calls:
            _add_text(written, self._repair_pieces(self._tags.flush() if self._tags else []))
            _add_text(written, {"content": self.text.before_call()})
        return said.tool_calls or []

    def _repair_pieces(self, pieces: list[Piece]) -> Json:
        assert self.text
        fields = {"content": ""}
        for kind, piece in pieces:
            if kind is Reasoning:
                self._repair.note("think_tags")
                self.text.note_reasoning(piece)
                fields["reasoning_content"] = piece
            else:
                fields["content"] = self.text.feed(piece)
        self.is_stopped = self.text.stop_sequence is not None
        return fields

    def _end_text(self, stop: StopReason, said: Json, *, is_delta: bool) -> None:
        assert self.text
        _add_text(said, self._repair_pieces(self._tags.flush() if self._tags else []))
        rest, calls = self.text.finish("end" if self.is_stopped else stop)
        self.text = None
        _add_text(said, {"content": rest})
        for call in calls:
            entry: Json = {"function": {"name": call.name}}
            delta = CallDelta(id=new_id("call_"), function=Function(call.name, call.arguments))
            position = self._mend_call(delta, entry, whole=True)
            said["tool_calls"] = said.get("tool_calls") or []
            said["tool_calls"].append(entry | {"index": position} if is_delta else entry)

    def _mend_fragment(self, call: CallDelta, entry: Json) -> bool:
        """Whether the entry is to be sent."""
        position = self._mend_call(call, entry, whole=False)
        if position is not None:
            entry["index"] = position
        return position is not None or self._has_custom_call

    def _mend_call(self, call: CallDelta, entry: Json, *, whole: bool) -> int | None:
        """The call's position, once it has one."""
        self._has_custom_call |= call.type == "custom"
        if self._has_custom_call:
            return None
        slot, opens, arguments = self.tracker.add(call, whole=whole)
        if slot.call is None:
            return None
        function = entry["function"] = dict(entry.get("function") or {})
        if opens:
            self.calls.append(self._repair.call(slot.call.name))
            entry |= {"id": slot.call.id, "type": "function"}
            function["name"] = self.calls[-1].name
        else:
            entry.pop("id", None)
            function.pop("name", None)
        function["arguments"] = self.calls[slot.position].feed(arguments)
        self._unsent[slot.position] = entry
        return slot.position


def _join_parts(said: Said, written: Json) -> None:
    """Clients expect a string. Only an answer that holds an image or the like is left in parts."""
    parts = said.content
    if type(parts) is list and all(part.get("type") in ("text", "thinking", "reference") for part in parts):
        pieces = list(map(split_part, parts))
        written["content"] = "".join(text for _, text in pieces)
        if thought := "".join(thought for thought, _ in pieces):
            written["reasoning_content"] = (said.reasoning_content or "") + thought


def _add_text(written: Json, fields: Json) -> None:
    for name, text in fields.items():
        if text and type(known := written.get(name) or "") is str:
            written[name] = known + text


def _add_entry(delta: Json, position: int) -> Json:
    entry: Json = {"index": position, "function": {}}
    delta["tool_calls"] = delta.get("tool_calls") or []
    delta["tool_calls"].append(entry)
    return entry
