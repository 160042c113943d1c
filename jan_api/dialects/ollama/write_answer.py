"""Writes an answer for a client of Ollama's."""

import time

from msgspec import Raw

from jan_api.conversation import Json, Prompt, Reasoning, Text, ToolCall
from jan_api.dialects.decoding import parse_object
from jan_api.dialects.ollama.shapes import Call, Function, Said, line, timestamp
from jan_api.errors import GatewayError
from jan_api.events import BlockEnd, BlockStart, Delta, Event, Finish, Output, Reply
from jan_api.wire import Fields, encode, is_json_object


class ChatWriter:
    """One JSON object a line. A call goes out whole, since its arguments are an object and not text."""

    def __init__(self, model: str, fields: Fields, prompt: Prompt | None) -> None:
        self._model = model
        self._began = time.monotonic_ns()
        self._first_output: int | None = None
        self._block: Output = Text("")
        self._arguments: list[str] = []
        self._calls = 0
        self._has_broken_call = False

    def reply(self, reply: Reply) -> Json:
        text = "".join(block.text for block in reply.blocks if isinstance(block, Text))
        thought = "".join(block.text for block in reply.blocks if isinstance(block, Reasoning))
        calls = [it for block in reply.blocks for it in self._write_calls(block)]
        return self._last(reply.finish, text, thought, calls)

    def stream(self, events: list[Event]) -> bytes:
        lines = []
        for event in events:
            block = self._block
            if isinstance(event, BlockStart):
                self._block, self._arguments = event.block, []
                self._first_output = self._first_output or time.monotonic_ns()
            elif isinstance(event, Finish):
                lines.append(line(self._last(event)))
            elif isinstance(event, Delta) and isinstance(block, ToolCall):
                self._arguments.append(event.text)
            elif isinstance(event, Delta):
                is_text = isinstance(block, Text)
                lines.append(line(self._chunk(event.text) if is_text else self._chunk(thought=event.text)))
            elif isinstance(event, BlockEnd) and isinstance(block, ToolCall):
                calls = self._write_calls(ToolCall(block.id, block.name, "".join(self._arguments)))
                lines += [line(self._chunk(calls=calls))] if calls else []
        return b"".join(lines)

    def keep_alive(self, silent_seconds: float) -> bytes:
        """Ollama's own clients fail on a blank line, or on a comment."""
        return line(self._chunk())

    def error(self, error: GatewayError) -> bytes:
        return line({"error": error.message})

    def _said(self, text: str, thought: str, calls: list[Call] | None) -> Json:
        return {"message": Said("assistant", text, thought, tool_calls=calls or None)}

    def _chunk(self, text: str = "", thought: str = "", calls: list[Call] | None = None) -> Json:
        return {
            "model": self._model,
            "created_at": timestamp(),
            **self._said(text, thought, calls),
            "done": False,
        }

    def _write_calls(self, block: Output) -> list[Call]:
        """None for arguments that were cut off, which this API has no way to hold."""
        if not isinstance(block, ToolCall):
            return []
        if not is_json_object(block.arguments):
            self._has_broken_call = True
            return []
        # A model may have put line breaks between its arguments.
        arguments = Raw(encode(parse_object(block.arguments.encode())))
        self._calls += 1
        return [
            Call(id=block.id, function=Function(index=self._calls - 1, name=block.name, arguments=arguments))
        ]

    def _last(
        self, finish: Finish, text: str = "", thought: str = "", calls: list[Call] | None = None
    ) -> Json:
        if self._has_broken_call and finish.reason != "length":
            raise GatewayError(502, "The model wrote a tool call whose arguments are not a JSON object.")
        now, first = time.monotonic_ns(), self._first_output or self._began
        return self._chunk(text, thought, calls) | {
            "done": True,
            "done_reason": "length" if finish.reason == "length" else "stop",
            "total_duration": now - self._began,
            "load_duration": 0,
            "prompt_eval_count": finish.usage.input,
            # Clients divide by these.
            "prompt_eval_duration": max(first - self._began, 1),
            "eval_count": finish.usage.output,
            "eval_duration": max(now - first, 1),
            **finish.extension,
        }


class GenerateWriter(ChatWriter):
    def _said(self, text: str, thought: str, calls: list[Call] | None) -> Json:
        return {"response": text, "thinking": thought} if thought else {"response": text}
