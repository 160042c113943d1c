"""Writes an answer for a chat client."""

import time

from jan_api.conversation import Json, Prompt, Reasoning, Text, ToolCall
from jan_api.dialects.chat.reasoning import write_details
from jan_api.dialects.chat.shapes import DONE_FRAME, FINISH_REASONS, write_call, write_usage
from jan_api.dialects.writing import openai_error
from jan_api.errors import GatewayError
from jan_api.events import BlockEnd, BlockStart, Delta, Event, Finish, Output, Reply, Start, complete
from jan_api.sse import COMMENT, data_frame
from jan_api.wire import Fields, encode, new_id, read_values


def wants_usage(fields: Fields) -> bool:
    options = read_values(fields, "stream_options").get("stream_options")
    return type(options) is dict and options.get("include_usage") is True


class ChatWriter:
    """Writes one call's answer for a chat client, whole or as a stream, on that call's thread."""

    def __init__(self, model: str, fields: Fields, prompt: Prompt | None) -> None:
        self._fields = fields
        self._head: Json = {
            "id": new_id("chatcmpl-"),
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": model,
        }
        self._block: Output = Text("")
        self._thought: list[str] = []
        self._has_text = False
        self._calls = 0
        self._details = 0
        # A delta's frame is these two around its JSON string.
        self._before = self._after = b""

    def reply(self, reply: Reply) -> Json:
        text = "".join(block.text for block in reply.blocks if isinstance(block, Text))
        calls = [write_call(block) for block in reply.blocks if isinstance(block, ToolCall)]
        thoughts = [block for block in reply.blocks if isinstance(block, Reasoning)]
        message: Json = {"role": "assistant", "content": text or (None if calls else ""), "refusal": None}
        optional = {
            "reasoning_content": "".join(block.text for block in thoughts),
            "reasoning_details": [detail for block in thoughts for detail in self._number_details(block)],
            "tool_calls": calls,
        }
        message |= {name: value for name, value in optional.items() if value}
        reason = FINISH_REASONS[reply.finish.reason]
        return self._head | {
            "object": "chat.completion",
            "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": reason}],
            "usage": write_usage(reply.finish.usage),
            **reply.finish.extension,
        }

    def stream(self, events: list[Event]) -> bytes:
        frames: list[bytes] = []
        for event in events:
            if isinstance(event, Delta):
                frames += (self._before, encode(event.text), self._after)
                if isinstance(self._block, Reasoning):
                    self._thought.append(event.text)
            elif isinstance(event, BlockStart):
                frames.append(self._start_block(event.block))
            elif isinstance(event, BlockEnd):
                frames.append(self._end_block(event))
            elif isinstance(event, Start):
                frames.append(self._chunk({"role": "assistant", "content": None}))
            else:
                frames.append(self._finish(event))
        return b"".join(frames)

    def keep_alive(self, silent_seconds: float) -> bytes:
        return COMMENT

    def error(self, error: GatewayError) -> bytes:
        return data_frame(openai_error(error))

    def _chunk(self, delta: Json, reason: str | None = None, **extension: object) -> bytes:
        choice = {"index": 0, "logprobs": None, "finish_reason": reason, "delta": delta}
        return data_frame({**self._head, "choices": [choice], **extension})

    def _start_block(self, block: Output) -> bytes:
        self._block, self._thought = block, []
        self._has_text |= isinstance(block, Text)
        opening = b""
        delta: Json = {"content" if isinstance(block, Text) else "reasoning_content": ""}
        if isinstance(block, ToolCall):
            opening = self._chunk({"tool_calls": [{"index": self._calls, **write_call(block)}]})
            delta = {"tool_calls": [{"index": self._calls, "function": {"arguments": ""}}]}
            self._calls += 1
        self._before, _, self._after = self._chunk(delta).rpartition(b'""')
        return opening

    def _end_block(self, end: BlockEnd) -> bytes:
        block = complete(self._block, "".join(self._thought), end)
        details = self._number_details(block) if isinstance(block, Reasoning) else []
        return self._chunk({"reasoning_details": details}) if details else b""

    def _number_details(self, block: Reasoning) -> list[Json]:
        """The SDK's accumulator merges list entries by `index`."""
        details = [detail | {"index": at} for at, detail in enumerate(write_details(block), self._details)]
        self._details += len(details)
        return details

    def _finish(self, finish: Finish) -> bytes:
        # As in a whole reply, the content stays null only beside calls.
        frames = self._chunk(
            {} if self._has_text or self._calls else {"content": ""},
            FINISH_REASONS[finish.reason],
            **finish.extension,
        )
        if wants_usage(self._fields):
            frames += data_frame(self._head | {"choices": [], "usage": write_usage(finish.usage)})
        return frames + DONE_FRAME
