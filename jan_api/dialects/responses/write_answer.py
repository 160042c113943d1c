"""Writes an answer for a Responses client."""

from functools import cached_property

from jan_api.conversation import Json, Prompt, Reasoning, ServedCall, Text, ToolCall
from jan_api.dialects.responses.compaction import write_compaction
from jan_api.dialects.responses.hosted import PROGRESS, write_citations, write_token_items
from jan_api.dialects.responses.objects import (
    failure_code,
    is_incomplete,
    new_response,
    storage_of,
    text_part,
    write_ending,
    write_item,
)
from jan_api.dialects.responses.reasoning import summary_part
from jan_api.dialects.responses.relay import Snapshot
from jan_api.dialects.writing import openai_error
from jan_api.errors import GatewayError
from jan_api.events import BlockEnd, BlockStart, Delta, Event, Finish, Output, Reply, Start, collect, complete
from jan_api.sse import event_frame
from jan_api.wire import Fields, encode, is_json_object

# For each type of item that streams: the name of its delta events, and their fields beside the delta.
_DELTAS: dict[str, tuple[str, Json]] = {
    "message": ("output_text", {"content_index": 0, "logprobs": []}),
    "reasoning": ("reasoning_summary_text", {"summary_index": 0}),
    "function_call": ("function_call_arguments", {}),
    "mcp_call": ("mcp_call_arguments", {}),
}


def new_writer(model: str, fields: Fields, prompt: Prompt | None) -> "ResponsesWriter":
    return (CompactionWriter if prompt and prompt.compacts else ResponsesWriter)(model, fields, prompt)


class ResponsesWriter:
    """Writes one call's answer, on its thread. Relayed frames pass through it too, since a keep-alive or an
    error has to repeat the response that the client was first told of.
    """

    def __init__(self, model: str, fields: Fields, prompt: Prompt | None) -> None:
        self._model = model
        self._fields = fields
        self._tools = {tool.name: tool for tool in prompt.tools} if prompt else {}
        self._sequence = 0
        self._output: list[Json] = []
        self._block: Output = Text("")
        self._item: Json = {}
        self._pieces: list[str] = []
        # An item's status depends on what follows it, so its last events wait for that.
        self._ended: Output | None = None
        # A delta's frame up to its text; empty for an item that does not stream.
        self._before = b""
        self._is_relaying = False
        # Of the pages that searches have found, by their URLs.
        self._titles: dict[str, str] = {}

    @cached_property
    def _response(self) -> Json:
        return new_response(self._model, self._fields)

    def reply(self, reply: Reply) -> Json:
        cut = reply.blocks[-1] if reply.blocks and is_incomplete(reply.finish) else None
        output = [item for block in reply.blocks for item in self._write_items(block, is_cut=block is cut)]
        return self._response | write_ending(reply.finish, output)

    def stream(self, events: list[Event]) -> bytes:
        frames: list[bytes] = []
        for event in events:
            if isinstance(event, Delta):
                self._pieces.append(event.text)
                if self._before:
                    frames.append(
                        b'%b%b,"sequence_number":%d}\n\n' % (self._before, encode(event.text), self._sequence)
                    )
                    self._sequence += 1
            elif isinstance(event, BlockStart):
                frames += (self._end_item(), self._start_item(event.block))
            elif isinstance(event, BlockEnd):
                self._ended = complete(self._block, "".join(self._pieces), event)
                if isinstance(self._ended, ServedCall):
                    frames.append(self._end_item())
            elif isinstance(event, Start):
                frames.append(self.keep_alive(0))
            else:
                frames += (self._end_item(is_cut=is_incomplete(event)), self._finish(event))
        return b"".join(frames)

    def pass_on(self, items: list[bytes | Snapshot]) -> bytes:
        self._is_relaying = True
        frames: list[bytes] = []
        for item in items:
            frames.append(self._created() + item if isinstance(item, bytes) else self._adopt(item))
            self._sequence += 1
        return b"".join(frames)

    def keep_alive(self, silent_seconds: float) -> bytes:
        """Codex does not count comments, and the SDK takes nothing before `response.created`."""
        if self._is_relaying:
            # The next number is the upstream's to use, so this repeats the last.
            self._sequence -= 1
            return self._event("in_progress", response=self._response)
        return self._created() + self._event("in_progress", response=self._response)

    def error(self, error: GatewayError) -> bytes:
        """The SDK raises on the first of these events, and Codex reads only the second."""
        frames = self._created() + self._end_item()
        body = openai_error(error)["error"]
        body["code"] = error.code or failure_code(error)
        frames += event_frame(body | {"type": "error", "error": body, "sequence_number": self._sequence})
        self._sequence += 1
        failure = {"status": "failed", "error": {"code": failure_code(error), "message": error.message}}
        return frames + self._event("failed", response=self._response | failure | {"output": self._output})

    def _adopt(self, snapshot: Snapshot) -> bytes:
        response = snapshot.response | storage_of(self._fields)
        if snapshot.event is None:
            return encode(response)
        event = snapshot.event
        if self._sequence and "id" in self._response:
            response["id"] = self._response["id"]
        self._response = response
        if event["type"] != "response.created":
            return self._created() + event_frame(event | {"response": response})
        return b"" if self._sequence else event_frame(event | {"response": response})

    def _created(self) -> bytes:
        return b"" if self._sequence else self._event("created", response=self._response)

    def _event(self, name: str, /, **fields: object) -> bytes:
        self._sequence += 1
        return event_frame({"type": f"response.{name}", **fields, "sequence_number": self._sequence - 1})

    def _item_event(self, name: str, /, **fields: object) -> bytes:
        return self._event(name, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _write_items(self, block: Output, *, is_cut: bool) -> list[Json]:
        is_cut |= isinstance(block, ToolCall) and not is_json_object(block.arguments)
        status = "incomplete" if is_cut else "completed"
        item = write_item(block, self._tools, status)
        # Engines put it here. A client that asks for a summary is spared a second copy.
        if isinstance(block, Reasoning) and block.text and not self._response["reasoning"]["summary"]:
            item |= {"content": [{"type": "reasoning_text", "text": block.text}], "status": status}
        elif isinstance(block, Text) and self._titles:
            item["content"][0]["annotations"] = write_citations(block.text, self._titles)
        elif isinstance(block, ServedCall):
            self._titles |= {source.url: source.title for source in block.sources}
            return [item, *write_token_items(block)]
        return [item]

    def _start_item(self, block: Output) -> bytes:
        self._block, self._pieces, self._before = block, [], b""
        item = self._item = write_item(block, self._tools, "in_progress")
        frames = self._event("output_item.added", output_index=len(self._output), item=item)
        if item["type"] == "message":
            frames += self._item_event("content_part.added", content_index=0, part=text_part(""))
        elif item["type"] == "reasoning":
            frames += self._item_event("reasoning_summary_part.added", summary_index=0, part=summary_part(""))
        for stage in PROGRESS.get(item["type"], ()):
            frames += self._item_event(f"{item['type']}.{stage}")
        if item["type"] in _DELTAS:
            name, fields = _DELTAS[item["type"]]
            place = {"item_id": item["id"], "output_index": len(self._output)}
            frame = event_frame({"type": f"response.{name}.delta", **place, **fields, "delta": ""})
            self._before = frame.rpartition(b'""')[0]
        return frames

    def _end_item(self, *, is_cut: bool = False) -> bytes:
        block, self._ended = self._ended, None
        if block is None:
            return b""
        item, *others = self._write_items(block, is_cut=is_cut)
        item["id"] = self._item["id"]
        frames = self._end_content(item) + self._done(item)
        for other in others:
            frames += self._event("output_item.added", output_index=len(self._output), item=other)
            frames += self._done(other)
        return frames

    def _done(self, item: Json) -> bytes:
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _end_content(self, item: Json) -> bytes:
        if item["type"] == "message":
            part, frames = item["content"][0], b""
            for at, citation in enumerate(part["annotations"]):
                frames += self._item_event(
                    "output_text.annotation.added", content_index=0, annotation_index=at, annotation=citation
                )
            frames += self._item_event("output_text.done", content_index=0, text=part["text"], logprobs=[])
            return frames + self._item_event("content_part.done", content_index=0, part=part)
        if item["type"] == "reasoning":
            part = item["summary"][0]
            frames = self._item_event("reasoning_summary_text.done", summary_index=0, text=part["text"])
            return frames + self._item_event("reasoning_summary_part.done", summary_index=0, part=part)
        if item["type"] == "function_call":
            return self._item_event(
                "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
            )
        if item["type"] == "custom_tool_call":
            frames = self._item_event("custom_tool_call_input.delta", delta=item["input"])
            return frames + self._item_event("custom_tool_call_input.done", input=item["input"])
        if item["type"] == "mcp_call":
            frames = self._item_event("mcp_call_arguments.done", arguments=item["arguments"])
            return frames + self._item_event(f"mcp_call.{item['status']}")
        return self._item_event(f"{item['type']}.completed") if item["type"] in PROGRESS else b""

    def _finish(self, finish: Finish) -> bytes:
        response = self._response | write_ending(finish, self._output)
        return self._event(response["status"], response=response)


class CompactionWriter(ResponsesWriter):
    """Gives the client a model's summary as one `compaction` item."""

    def __init__(self, model: str, fields: Fields, prompt: Prompt | None) -> None:
        super().__init__(model, fields, prompt)
        self._held: list[Event] = []

    def reply(self, reply: Reply) -> Json:
        return self._response | write_ending(reply.finish, [write_compaction(reply)])

    def stream(self, events: list[Event]) -> bytes:
        if events and isinstance(events[0], Start):
            self._held.clear()
        self._held += events
        if not (events and isinstance(finish := events[-1], Finish)):
            return b"" if self._sequence else self.keep_alive(0)
        item = write_compaction(collect(self._held))
        frames = self._created() + self._event("output_item.added", output_index=0, item=item)
        return frames + self._done(item) + self._finish(finish)
