"""Turns an MCP tool's result into content that a model can read."""

import base64
import re
from collections.abc import Iterator
from itertools import groupby

import msgspec

from jan_api.conversation import Json, Media, Text
from jan_api.wire import parse_embedded

MAX_TEXT_CHARS = 40_000
# In base64. Anthropic refuses the whole request over one larger image.
_MAX_FILE_CHARS = 5 * 1024 * 1024
_MAX_FILES = 10
_IMAGE_SIGNATURES = (
    ("image/png", rb"\x89PNG"),
    ("image/jpeg", rb"\xff\xd8\xff"),
    ("image/gif", rb"GIF8[79]a"),
    ("image/webp", rb"RIFF....WEBP"),
)


def read_result(result: Json) -> list[Text | Media]:
    items = result.get("content", [])
    parts = [_read_item(item) for item in items]
    structured = result.get("structuredContent")
    if structured is not None and not _repeats(structured, items):
        parts.append(Text(msgspec.json.encode(structured).decode()))
    content = list(_join_texts(list(_within_limits(parts))))
    if not result.get("isError"):
        return content
    if content and isinstance(content[0], Text):
        return [Text(f"ERROR: {content[0].text}"), *content[1:]]
    return [Text("ERROR"), *content]


def _read_item(item: Json) -> Text | Media:
    if item["type"] == "resource_link":
        about = ", ".join(filter(None, (item.get("name"), item.get("description"))))
        return Text(f"[Resource {item['uri']}: {about}]")
    item = item.get("resource", item)
    if "text" in item:
        return Text(item["text"])
    return _read_file(item.get("mimeType", "binary").lower(), item.get("data") or item.get("blob") or "")


def _read_file(label: str, data: str) -> Text | Media:
    """The bytes decide the type: an upstream refuses the whole request over one mislabelled image."""
    if len(data) > _MAX_FILE_CHARS:
        return Text(f"[Left out: {label} data of {len(data) * 3 // 4:,} bytes, which is too large]")
    try:
        # Some servers send a whole data URL.
        content = base64.b64decode(data.rpartition(",")[2])
    except ValueError:
        return Text(f"[Left out: {label} data, which is not valid base64]")
    if label.startswith(("text/", "application/json")):
        return Text(content.decode(errors="replace"))
    if content.startswith(b"%PDF-"):
        return Media("document", "application/pdf", base64.b64encode(content).decode(), name="document.pdf")
    for media_type, signature in _IMAGE_SIGNATURES:
        if re.match(signature, content, re.DOTALL):
            return Media("image", media_type, base64.b64encode(content).decode())
    return Text(f"[Left out: {label} data, which cannot be passed to the model]")


def _repeats(structured: object, items: list[Json]) -> bool:
    """Most servers send a result in both forms.

    The SDKs wrap a plain value in an object of one key, and give each element of a list an item of its own.
    """
    forms = [structured]
    if isinstance(structured, dict) and len(structured) == 1:
        forms += structured.values()
    texts = [item["text"] for item in items if item["type"] == "text"]
    values = [*map(_parsed, texts)]
    shown = [*texts, *values, *filter(None, (items, texts, values))]
    return any(form in shown for form in forms)


def _parsed(text: str) -> object:
    try:
        return parse_embedded(text, object)
    except (msgspec.DecodeError, RecursionError):
        return text


def _within_limits(parts: list[Text | Media]) -> Iterator[Text | Media]:
    room, files = MAX_TEXT_CHARS, 0
    for part in parts:
        if isinstance(part, Text):
            if room > 0:
                yield Text(part.text[:room])
            room -= len(part.text)
        elif (files := files + 1) <= _MAX_FILES:
            yield part
    if room < 0:
        yield Text(f"[Output cut: the first {MAX_TEXT_CHARS:,} of {MAX_TEXT_CHARS - room:,} characters]")
    if files > _MAX_FILES:
        yield Text(f"[Output cut: the first {_MAX_FILES} of {files} files]")


def _join_texts(parts: list[Text | Media]) -> Iterator[Text | Media]:
    for is_text, run in groupby(parts, lambda part: isinstance(part, Text)):
        if not is_text:
            yield from run
        elif text := "\n".join(part.text for part in run if isinstance(part, Text)):
            yield Text(text)
