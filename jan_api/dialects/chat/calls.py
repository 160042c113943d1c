"""Finds the call that a `tool_calls` delta belongs to. Upstreams omit, repeat and reuse its fields."""

from msgspec.structs import replace

from jan_api.conversation import ToolCall
from jan_api.dialects.chat.shapes import CallDelta, Function, signature_of
from jan_api.dialects.decoding import CallIds, Pieces
from jan_api.wire import encode


class Slot:
    """`call` and `position` are set once the name is known; nothing can be sent before that."""

    def __init__(self) -> None:
        self.wire_id = ""
        self.signature = ""
        self.pieces = Pieces()
        self.call: ToolCall | None = None
        self.position = 0


class CallTracker:
    """The tool calls of one choice of a chat answer, put together from their deltas."""

    def __init__(self, ids: CallIds) -> None:
        # Those whose call has opened, in order.
        self.slots: list[Slot] = []
        self._ids = ids
        self._by_index: dict[int, Slot] = {}
        self._by_id: dict[str, Slot] = {}
        self._last: Slot | None = None

    def add(self, delta: CallDelta, *, whole: bool = False) -> tuple[Slot, bool, str]:
        """The delta's slot, whether the call opens with it, and the arguments that are new."""
        function = delta.function or Function()
        arguments = function.arguments or ""
        if not isinstance(arguments, str):
            arguments = encode(arguments).decode()
        slot = (None if whole else self._find(delta, function.name, arguments)) or Slot()
        self._last = slot
        if delta.index is not None:
            self._by_index[delta.index] = slot
        if delta.id and not slot.wire_id:
            slot.wire_id = delta.id
            self._by_id[delta.id] = slot
        if arguments:
            slot.pieces.append(arguments)
        slot.signature = signature_of(delta.extra_content) or slot.signature
        if slot.call:
            slot.call.signature = slot.signature
        elif function.name:
            slot.call = ToolCall(self._ids.claim(slot.wire_id), function.name, signature=slot.signature)
            slot.position = len(self.slots)
            self.slots.append(slot)
            return slot, True, "".join(slot.pieces)
        return slot, False, arguments

    def extend(self, delta: CallDelta) -> Slot | None:
        """Takes the delta only if it is nothing but more arguments, under the right index."""
        slot, function = self._last, delta.function
        if not (slot and slot.call and function and isinstance(function.arguments, str)):
            return None
        if delta.id is not None or function.name is not None or delta.extra_content:
            return None
        if delta.index != slot.position or self._by_index.get(slot.position) is not slot:
            return None
        slot.pieces.append(function.arguments)
        return slot

    def calls(self) -> list[ToolCall]:
        return [replace(slot.call, arguments="".join(slot.pieces)) for slot in self.slots if slot.call]

    def _find(self, delta: CallDelta, name: str | None, arguments: str) -> Slot | None:
        if delta.index is not None:
            slot = self._by_index.get(delta.index)
        else:
            slot = self._by_id.get(delta.id) if delta.id else self._last
        if slot is None:
            return None
        # Some upstreams give every call one index, and others give every fragment an id of its own.
        has_other_id = delta.id and slot.wire_id and delta.id != slot.wire_id
        if has_other_id and delta.id in self._by_id:
            return self._by_id[delta.id]
        if has_other_id and (name or (not arguments and (not slot.pieces or slot.pieces.is_object()))):
            return None
        if name and slot.call:
            starts_again = arguments.lstrip().startswith("{") and slot.pieces.is_object()
            if starts_again or name != slot.call.name:
                return None
        return slot
