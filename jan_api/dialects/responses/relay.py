"""Passes on a Responses answer as it came, and rewrites only what a client would choke on."""

import msgspec
from msgspec import Struct

from jan_api.conversation import Json
from jan_api.dialects.decoding import CallIds, Decoder, malformed, parse, parse_object
from jan_api.dialects.responses.objects import write_usage
from jan_api.dialects.responses.shapes import ENDINGS, EVENT, WireEvent, read_response
from jan_api.dialects.responses.tools import flat_name
from jan_api.events import Usage
from jan_api.repairs.arguments import CallRepair
from jan_api.sse import relayed_frame
from jan_api.wire import Fields, encode, new_id

_FIELDS = msgspec.json.Decoder(Fields)
_ARGUMENTS = "response.function_call_arguments.delta"
_CALLS = ("function_call", "custom_tool_call")


class Snapshot(Struct):
    """A response object, to which the writer adds what only the gateway knows.

    `event` is the rest of the event that held it, and None for an answer that was not streamed.
    """

    response: Json
    event: Json | None = None


class ResponsesRelay(Decoder[bytes | Snapshot]):
    """Relays one Responses answer. A call is mended alike wherever the stream repeats it."""

    shape = EVENT

    def __init__(self, ids: CallIds) -> None:
        super().__init__()
        self._ids = ids
        # By position in the output.
        self._call_ids: dict[int, str] = {}
        self._calls: dict[int, CallRepair] = {}
        self._done: list[Json] = []

    def read(self, event: WireEvent, data: bytes) -> None:
        if "\n" in event.type or "\r" in event.type:
            raise malformed()
        if type(event.delta) is str and event.delta:
            self.note_output(event.delta)
            if event.type == _ARGUMENTS and (call := self._calls.get(self._position(event))):
                self._add_arguments(call.relay(event.delta, data, _with_delta))
                return
        else:
            event.raise_if_failed(data)
            if len(event.response) and event.type.startswith("response."):
                self._read_snapshot(event, data)
                return
            self.has_output |= event.shows_work()
            if not (self.items or self.has_output):
                # The SDK takes nothing before `response.created`, not even a ping.
                return
            if type(event.item) is dict and event.type.startswith("response.output_item."):
                data = self._read_item(event, data)
            elif event.type == "response.function_call_arguments.done":
                data = self._end_arguments(self._position(event), data)
        self.items.append(relayed_frame(event.type, data))

    def read_whole(self, _: WireEvent, body: bytes) -> None:
        self.items.append(Snapshot(self._end(body, "")))

    def end_stream(self) -> None:
        self.is_done = True

    def _read_snapshot(self, event: WireEvent, data: bytes) -> None:
        body = bytes(event.response)
        response = self._end(body, event.type) if event.type in ENDINGS else parse(_FIELDS, body)
        self.items.append(Snapshot(response, parse(_FIELDS, data) | {"type": event.type}))

    def _position(self, event: WireEvent) -> int:
        return event.output_index if type(event.output_index) is int else len(self._done)

    def _add_arguments(self, events: list[bytes]) -> None:
        self.items += [relayed_frame(_ARGUMENTS, data) for data in events]

    def _end_arguments(self, position: int, data: bytes) -> bytes:
        written = parse_object(data)
        fixes = self._repair_call(written, position) if position in self._calls else {}
        return encode(written | {name: fixes[name] for name in fixes.keys() & written}) if fixes else data

    def _repair_call(self, item: Json, position: int) -> Json:
        """The fields that have to change in a function call, which the stream repeats several times."""
        name, arguments = (
            flat_name(str(item.get("namespace") or ""), str(item.get("name"))),
            item.get("arguments"),
        )
        if position not in self._calls:
            self._calls[position] = self.repair.call(name)
        call, fixes = self._calls[position], {}
        known = (call.tool and call.tool.source) or {}
        if name != call.name and known.get("type") == "function":
            fixes["name"] = known["name"]
            if known["namespace"] or item.get("namespace"):
                fixes["namespace"] = known["namespace"] or None
        if type(arguments) is str and arguments:
            self._add_arguments(call.relay_rest(_with_delta))
            if (repaired := self.repair.call(call.name).whole(arguments)) != arguments:
                fixes["arguments"] = repaired
        return fixes

    def _read_item(self, event: WireEvent, data: bytes) -> bytes:
        position = self._position(event)
        item = self._mend(event.item, position)
        if event.type.endswith(".done"):
            self._done.append(item)
        return data if item is event.item else encode(parse_object(data) | {"item": item})

    def _mend(self, item: Json, position: int) -> Json:
        if item.get("type") not in _CALLS:
            return item
        sent = item.get("call_id")
        if position not in self._call_ids:
            self._call_ids[position] = self._ids.claim(sent if type(sent) is str else None)
        fixes = {} if sent == self._call_ids[position] else {"call_id": self._call_ids[position]}
        if item["type"] == "function_call" and item.get("name"):
            fixes |= self._repair_call(item, position)
        if item.get("arguments") == "" and item.get("status") == "completed":
            fixes["arguments"] = "{}"
        return item | fixes if fixes else item

    def _end(self, body: bytes, event_type: str) -> Json:
        """The SDK reads the answer from here, and Codex retries one whose usage lacks its total."""
        read = read_response(body, event_type)
        self.usage = read.read_usage()
        self.has_output = self.is_complete = self.is_done = True
        response: Json = {"id": new_id("resp_")} | parse(_FIELDS, body)
        output = [self._mend(item, position) for position, item in enumerate(read.output or ())] or self._done
        if output != read.output:
            response["output"] = output
        if read.usage and b'"total_tokens"' not in bytes(response["usage"]):
            response["usage"] = write_usage(self.usage or Usage()) | parse_object(bytes(response["usage"]))
        return response


def _with_delta(data: bytes, text: str) -> bytes:
    return encode(parse_object(data) | {"delta": text})
