"""What llama-server's own /messages route accepts and then ignores. Its chat route takes or refuses these."""

from jan_api.conversation import Block, Media, Prompt, Text, ToolResult


def falls_into_a_gap(prompt: Prompt) -> bool:
    if prompt.output_format or any(tool.hosted for tool in prompt.tools):
        return True
    return any(_is_ignored(block) for message in prompt.messages for block in message.blocks)


def _is_ignored(block: Block) -> bool:
    if type(block) is ToolResult:
        return any(type(part) is not Text for part in block.content)
    return type(block) is Media and block.kind != "image"
