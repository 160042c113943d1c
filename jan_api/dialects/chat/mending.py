"""Mends one choice of a relayed chat answer. Each method edits `written`, the JSON that goes out."""

from jan_api.conversation import Json
from jan_api.dialects.chat.calls import CallTracker
from jan_api.dialects.chat.shapes import FINISH_REASONS, STOP_REASONS, CallDelta, Choice, Said
from jan_api.dialects.decoding import CallIds
from jan_api.dialects.translating import true_reason


class ChoiceMender:
    def __init__(self, ids: CallIds) -> None:
        self.tracker = CallTracker(ids)
        self.is_finished = False
        self._has_role = False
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
        if said.tool_calls:
            pairs = zip(said.tool_calls, delta.pop("tool_calls"), strict=True)
            if entries := [entry for call, entry in pairs if self._mend_fragment(call, entry)]:
                delta["tool_calls"] = entries

    def mend_message(self, message: Said, written: Json) -> None:
        for call, entry in zip(message.tool_calls or (), written.get("tool_calls") or (), strict=True):
            self._mend_call(call, entry, whole=True)

    def end(self, reason: str | None, written: Json) -> None:
        self.is_finished = True
        if reason == "function_call":
            return
        has_calls = bool(self.tracker.slots) or self._has_custom_call
        stop = true_reason(STOP_REASONS.get(reason or "", "end"), has_calls=has_calls)
        written["finish_reason"] = FINISH_REASONS[stop]
        # A call with no parameters often has no arguments at all, which is not JSON.
        for slot in self.tracker.slots[: -1 if stop == "length" else None]:
            if not any(piece.strip() for piece in slot.pieces):
                slot.pieces.append("{}")
                entry = self._unsent.get(slot.position) or _add_entry(written["delta"], slot.position)
                entry["function"]["arguments"] = "{}"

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
        function = entry["function"] = (entry.get("function") or {}) | {"arguments": arguments}
        if opens:
            entry |= {"id": slot.call.id, "type": "function"}
        else:
            entry.pop("id", None)
            function.pop("name", None)
        self._unsent[slot.position] = entry
        return slot.position


def _add_entry(delta: Json, position: int) -> Json:
    entry: Json = {"index": position, "function": {}}
    delta["tool_calls"] = delta.get("tool_calls") or []
    delta["tool_calls"].append(entry)
    return entry
