"""The objects of a Responses answer, with every field that the Open Responses schema requires."""

import time

from jan_api.conversation import Json, Reasoning, ServedCall, Text, Tool
from jan_api.dialects.reasoning_token import write_token
from jan_api.dialects.responses.hosted import write_served
from jan_api.dialects.responses.reasoning import summary_part
from jan_api.dialects.responses.tools import write_call
from jan_api.errors import ContextOverflow, GatewayError
from jan_api.events import Finish, Output, Usage
from jan_api.wire import Fields, new_id, present, read_values

# Fields that a response repeats from its request, with the value for when the request has none.
_ECHOED: Json = {
    "instructions": None,
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "temperature": 1.0,
    "top_p": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "max_output_tokens": None,
    "max_tool_calls": None,
    "metadata": {},
    "safety_identifier": None,
    "prompt_cache_key": None,
}
_FIXED: Json = {
    "object": "response",
    "status": "in_progress",
    "completed_at": None,
    "error": None,
    "incomplete_details": None,
    "output": [],
    "usage": None,
    "truncation": "disabled",
    "top_logprobs": 0,
    "background": False,
    "service_tier": "default",
}
_INCOMPLETE = {"length": "max_output_tokens", "refusal": "content_filter"}
_FUNCTION_FIELDS = dict.fromkeys(("description", "parameters", "strict"))


def new_response(model: str, fields: Fields) -> Json:
    asked = read_values(fields, *_ECHOED, "tools", "text", "reasoning")
    asked = present(**asked)
    text = present(**asked.get("text", {}))
    if type(choice := asked.get("tool_choice")) is dict and choice["type"] == "allowed_tools":
        choice["mode"] = choice.get("mode") or "auto"
    return {
        "id": new_id("resp_"),
        "created_at": int(time.time()),
        "model": model,
        **_FIXED,
        **_ECHOED,
        **asked,
        **storage_of(fields),
        "tools": [_FUNCTION_FIELDS | it if it["type"] == "function" else it for it in asked.get("tools", ())],
        "text": text | {"format": _echo_format(text.get("format") or {"type": "text"})},
        "reasoning": {"effort": None, "summary": None} | asked.get("reasoning", {}),
    }


def storage_of(fields: Fields) -> Json:
    """The fields of a response that speak of the gateway's store, and not of the upstream's."""
    asked = read_values(fields, "store", "previous_response_id")
    return {
        "store": asked.get("store") is not False,
        "previous_response_id": asked.get("previous_response_id") or None,
    }


def _echo_format(spec: Json) -> Json:
    defaults: Json = {"name": "output", "description": None, "schema": {}, "strict": False}
    return defaults | present(**spec) if spec["type"] == "json_schema" else spec


def is_incomplete(finish: Finish) -> bool:
    return finish.reason in _INCOMPLETE


def failure_code(error: GatewayError) -> str:
    """Codex retries on any code but an overflow's, a quota's and `invalid_prompt`."""
    if isinstance(error, ContextOverflow):
        return "context_length_exceeded"
    if error.code == "insufficient_quota":
        return error.code
    if error.status == 429:
        return "rate_limit_exceeded"
    return "server_error" if error.status >= 500 else "invalid_prompt"


def write_ending(finish: Finish, output: list[Json]) -> Json:
    usage, cause = finish.usage, _INCOMPLETE.get(finish.reason)
    return {
        "status": "incomplete" if cause else "completed",
        "completed_at": None if cause else int(time.time()),
        "incomplete_details": {"reason": cause} if cause else None,
        "output": output,
        "usage": write_usage(usage),
        **finish.extension,
    }


def write_usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": usage.cache_written},
        "output_tokens": usage.output,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.input + usage.output,
    }


def text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def write_item(block: Output, tools: dict[str, Tool], status: str) -> Json:
    """An item that is in progress has none of its content yet."""
    is_open = status == "in_progress"
    if isinstance(block, Text):
        content = [] if is_open else [text_part(block.text)]
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "status": status,
            "content": content,
        }
    if isinstance(block, Reasoning):
        item = {
            "id": new_id("rs_"),
            "type": "reasoning",
            "summary": [] if is_open else [summary_part(block.text)],
        }
        return item if is_open else item | {"encrypted_content": write_token(block)}
    if isinstance(block, ServedCall):
        return write_served(block, is_open=is_open)
    item = write_call(block, tools.get(block.name))
    # This one item has no status for a call that was cut off.
    is_unfinished = item["type"] == "apply_patch_call" and status == "incomplete"
    return item | {"status": "in_progress" if is_unfinished else status}
