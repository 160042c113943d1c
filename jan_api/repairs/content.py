"""Fits each block of a history to what the upstream can read."""

import base64
from collections.abc import Sequence
from typing import cast

from msgspec.structs import replace

from jan_api.conversation import (
    Block,
    Content,
    Media,
    Message,
    Opaque,
    Reasoning,
    Text,
    ToolCall,
    ToolReference,
    ToolResult,
)
from jan_api.errors import UpstreamError
from jan_api.quirks import Quirks
from jan_api.repairs.images import MOST_PIXELS, ImageRepair
from jan_api.repairs.tools import fit_name


class ContentRepair:
    """Fits the blocks of one request. `native` says that the client speaks the upstream's dialect.

    `left_out` lists what was replaced with a placeholder, and `made` the kinds of repair to images.
    """

    def __init__(self, quirks: Quirks, *, native: bool) -> None:
        self.left_out: set[str] = set()
        self.made: set[str] = set()
        self.was_plain = True
        self._images: ImageRepair | None = None
        self._surplus_images = 0
        self._quirks = quirks
        self._takes_blanks = quirks.blank_text
        self._native = native

    def fit(self, messages: list[Message]) -> list[Message]:
        fitted = []
        if most := self._quirks.max_images:
            self._surplus_images = sum(_count_images(message.blocks) for message in messages) - most
        # Media that the user has just sent is refused if it cannot be read. Older media, and a tool's,
        # gets a placeholder, or the conversation could never go on.
        is_asked = len(messages) < 2 or messages[-2].role != "tool"
        asking = messages[-1] if messages and messages[-1].role == "user" and is_asked else None
        for message in messages:
            if message.blocks and self._is_plain(message.blocks):
                fitted.append(message)
                continue
            self.was_plain = False
            blocks = [it for block in message.blocks if (it := self._fit_block(block, message is asking))]
            if blocks or (self._takes_blanks and message.role != "assistant"):
                fitted.append(message if blocks == message.blocks else replace(message, blocks=blocks))
            elif message.role != "assistant" and (message.role == "user" or _ends_in_answer(fitted)):
                fitted.append(replace(message, blocks=[Text("(empty)")]))
            elif not message.blocks and self._native and self._takes_blanks:
                fitted.append(message)
        return fitted

    def _is_plain(self, blocks: Sequence[Block]) -> bool:
        """Nearly all of an agent's history is text, calls and results that are text."""
        for block in blocks:
            if type(block) is Text:
                if not self._takes_blanks and (not block.text or block.text.isspace()):
                    return False
            elif type(block) is ToolResult:
                if not self._is_plain(block.content):
                    return False
            elif type(block) is not ToolCall:
                return False
        return True

    def _fit_block(self, block: Block, is_asked: bool = False) -> Block | None:
        if isinstance(block, Text):
            return block if self._takes_blanks or block.text.strip() else None
        if isinstance(block, ToolCall):
            return block
        if isinstance(block, ToolResult):
            content = cast("list[Content]", [it for part in block.content if (it := self._fit_block(part))])
            return block if content == block.content else replace(block, content=content)
        if isinstance(block, Reasoning):
            if block.issuer == "responses" and not self._quirks.encrypts_reasoning:
                block = Reasoning(block.text)
            return block if self._takes_reasoning(block) else None
        if isinstance(block, Media):
            return self._fit_media(block, is_asked)
        if isinstance(block, ToolReference):
            if self._native and self._quirks.is_anthropic:
                return replace(block, name=fit_name(block.name))
            return Text(f"The tool {fit_name(block.name)} is now available.")
        return self._fit_opaque(block)

    def _fit_opaque(self, block: Opaque) -> Block:
        is_understood = self._native and (self._quirks.is_anthropic or block.label != "document")
        return block if block.text is None or is_understood else Text(block.text)

    def _takes_reasoning(self, block: Reasoning) -> bool:
        if self._quirks.reasoning == "drop":
            return False
        if not self._quirks.checks_signatures:
            return bool(
                block.text or block.issuer in ("details", "responses") or (self._native and block.signature)
            )
        if block.issuer in ("anthropic", "redacted"):
            return bool(block.signature) or not self._quirks.is_anthropic
        # Any other server may be a proxy for Anthropic, which refuses thinking that it did not sign.
        return bool(block.text) and (self._quirks.is_local or self._quirks.reasoning == "require")

    def _fit_media(self, media: Media, is_asked: bool) -> Block:
        if (
            media.kind == "document"
            and media.media_type.startswith("text/")
            and (text := _decode_text(media))
        ):
            return Text(f"{media.name}\n{text}" if media.name else text)
        if media.kind == "document":
            is_readable = self._quirks.documents and (self._quirks.document_urls or not media.url)
        else:
            is_readable = self._quirks.vision or media.kind == "audio"
        if not is_readable:
            if is_asked:
                message = f"This model cannot read the {media.kind} in the last message; use another model."
                raise UpstreamError("unfit", message, status=400)
            return self._leave_out(media, f"this model cannot read an attached {media.kind}")
        return self._fit_image(media, is_asked) if media.kind == "image" else media

    def _fit_image(self, image: Media, is_asked: bool) -> Block:
        if self._surplus_images > 0:
            self._surplus_images -= 1
            self.made.add("image_count")
            why = f"this model takes only {self._quirks.max_images} of a conversation's images"
        else:
            self._images = self._images or ImageRepair(takes_web_images=self._quirks.web_images)
            if fitted := self._images.fit(image):
                if fitted is not image:
                    self.made.add("image_format")
                return fitted
            why = f"it has to be converted for this model, and is broken or over {MOST_PIXELS:,} pixels"
        if is_asked:
            message = f"An image in the last message cannot be sent, because {why}."
            raise UpstreamError("unfit", message, status=400)
        return self._leave_out(image, why)

    def _leave_out(self, media: Media, why: str) -> Text:
        self.left_out.add(media.kind)
        return Text(f"[A file was left out here, because {why}.]")


def _count_images(blocks: Sequence[Block]) -> int:
    parts = (part for block in blocks for part in (block.content if type(block) is ToolResult else (block,)))
    return sum(type(part) is Media and part.kind == "image" for part in parts)


def _ends_in_answer(messages: list[Message]) -> bool:
    """Dropping whatever follows it would turn the answer into a prefill."""
    return bool(messages) and messages[-1].role == "assistant"


def _decode_text(media: Media) -> str:
    try:
        return base64.b64decode(media.data).decode(errors="replace")
    except ValueError:
        return ""


def lift_media(messages: list[Message]) -> list[Message]:
    """For an upstream that reads only text in a tool's result, its media follows in a user message."""
    lifted: list[Message] = []
    for message in messages:
        lifted.append(message)
        if message.role != "tool":
            continue
        results = cast("list[ToolResult]", message.blocks)
        attached: list[Block] = []
        for result in results:
            if Media in map(type, result.content):
                attached.append(Text(f"Attached to the result of tool call {result.call_id}:"))
                attached += [part for part in result.content if type(part) is Media]
        if attached:
            lifted[-1:] = [Message("tool", [*map(_without_media, results)]), Message("user", attached)]
    return lifted


def _without_media(result: ToolResult) -> ToolResult:
    note = Text("[The attachment is in the next message.]")
    return replace(result, content=[note if type(part) is Media else part for part in result.content])
