"""A valid request in each dialect, with as many of its features as fit in one."""

PIXEL = "iVBORw0KGgo="
SCHEMA = {
    "type": "object",
    "properties": {"when": {"type": "string", "format": "date"}, "more": {"type": "object"}},
    "required": ["when"],
}
CALL = {"name": "look", "arguments": '{"when":"today"}'}
FUNCTION = {"name": "look", "description": "Looks.", "parameters": SCHEMA, "strict": False}
FORMAT = {"name": "answer", "schema": {"type": "object"}, "strict": True}
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "stream": True}

CHAT = {
    **SAMPLING,
    "messages": [
        {"role": "developer", "content": "Be brief."},
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "Look."},
                {
                    "type": "image_url",
                    "image_url": {"url": f"data:image/png;base64,{PIXEL}", "detail": "low"},
                },
                {"type": "file", "file": {"filename": "a.pdf", "file_data": "JVBERi0="}},
            ],
        },
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "Hm.",
            "reasoning_details": [{"type": "reasoning.text", "text": "Hm.", "signature": "c2ln"}],
            "tool_calls": [
                {
                    "id": "call_1",
                    "type": "function",
                    "function": CALL,
                    "extra_content": {"google": {"thought_signature": "c2ln"}},
                }
            ],
        },
        {"role": "tool", "tool_call_id": "call_1", "content": "Sunny."},
        {"role": "assistant", "content": "It is "},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "look"}},
    "parallel_tool_calls": False,
    "response_format": {"type": "json_schema", "json_schema": FORMAT},
    "reasoning_effort": "low",
    "max_tokens": 4096,
    "stop": ["END"],
    "stream_options": {"include_usage": True},
}

_IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}}
MESSAGES = {
    **SAMPLING,
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1a2b3;"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ],
    "messages": [
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "Look."},
                {"type": "document", "title": "A", "source": {"type": "text", "data": "Notes."}},
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"},
                {"type": "redacted_thinking", "data": "c2ln"},
                {"type": "tool_use", "id": "toolu_1", "name": "look", "input": {"when": "today"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "toolu_1",
                    "is_error": False,
                    "content": [_IMAGE, {"type": "tool_reference", "tool_name": "later"}],
                }
            ],
        },
        {"role": "system", "content": "Mind the time."},
        {"role": "assistant", "content": "It is "},
    ],
    "tools": [
        {"name": "look", "description": "Looks.", "input_schema": SCHEMA},
        {"name": "later", "input_schema": {"type": "object"}, "defer_loading": True},
    ],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 2048},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {"type": "object"}}},
    "max_tokens": 4096,
    "stop_sequences": ["END"],
    "metadata": {"user_id": "laptop"},
}

RESPONSES = {
    **SAMPLING,
    "instructions": "Be brief.",
    "input": [
        {"role": "developer", "content": "Mind the time."},
        {
            "type": "message",
            "role": "user",
            "content": [
                {"type": "input_text", "text": "Look."},
                {"type": "input_image", "image_url": f"data:image/png;base64,{PIXEL}", "detail": "low"},
                {"type": "input_file", "filename": "a.pdf", "file_data": "JVBERi0="},
            ],
        },
        {
            "type": "reasoning",
            "summary": [{"type": "summary_text", "text": "Hm."}],
            "encrypted_content": "c2ln",
        },
        {"type": "function_call", "call_id": "call_1", "namespace": "sky", **CALL},
        {"type": "custom_tool_call", "call_id": "call_2", "name": "patch", "input": "+ line"},
        {
            "type": "function_call_output",
            "call_id": "call_1",
            "output": [{"type": "input_text", "text": "Sun."}],
        },
        {"type": "custom_tool_call_output", "call_id": "call_2", "output": "Done."},
    ],
    "tools": [
        {"type": "namespace", "name": "sky", "tools": [{"type": "function", **FUNCTION}]},
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: /.+/"}},
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "patch"}]},
    "parallel_tool_calls": False,
    "reasoning": {"effort": "low", "summary": "auto"},
    "text": {"format": {"type": "json_schema", **FORMAT}},
    "max_output_tokens": 4096,
    "metadata": {"run": "ci"},
    "include": ["reasoning.encrypted_content"],
    "store": False,
}

SAMPLES = {
    "/v1/chat/completions": CHAT,
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": MESSAGES,
    "/v1/responses": RESPONSES,
}
