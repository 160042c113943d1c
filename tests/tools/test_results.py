import base64

import pytest

from jan_api.conversation import Media, Text
from jan_api.tools.results import read_result
from tests.tools.mcp_server import PIXEL

IMAGE = {"type": "image", "mimeType": "image/png", "data": PIXEL}
JPEG, WEBP, PDF = (
    base64.b64encode(it).decode() for it in (b"\xff\xd8\xff", b"RIFF\n\0\0\0WEBP", b"%PDF-1.7")
)


def text(words):
    return {"type": "text", "text": words}


def resource(**fields):
    return {"type": "resource", "resource": {"uri": "file:///a", **fields}}


@pytest.mark.parametrize(
    ("items", "content"),
    [
        ([], []),
        (
            [text("a"), text("b"), IMAGE, text("c")],
            [Text("a\nb"), Media("image", "image/png", PIXEL), Text("c")],
        ),
        ([resource(text="inside")], [Text("inside")]),
        ([resource(blob="aGk=", mimeType="text/plain")], [Text("hi")]),
        ([IMAGE | {"data": JPEG}], [Media("image", "image/jpeg", JPEG)]),
        ([resource(blob=WEBP)], [Media("image", "image/webp", WEBP)]),
        ([IMAGE | {"data": f"data:image/png;base64,{PIXEL}\n"}], [Media("image", "image/png", PIXEL)]),
        (
            [resource(blob=PDF, mimeType="application/pdf")],
            [Media("document", "application/pdf", PDF, name="document.pdf")],
        ),
        ([{"type": "resource_link", "uri": "file:///a", "name": "a"}], [Text("[Resource file:///a: a]")]),
    ],
)
def test_each_kind_of_content_is_kept(items, content):
    assert read_result({"content": items}) == content


@pytest.mark.parametrize(
    ("items", "mark"),
    [
        ([IMAGE | {"mimeType": "image/svg+xml", "data": "PHN2Zy8+"}], "[Left out: image/svg+xml"),
        ([IMAGE | {"data": "no such page"}], "not valid base64"),
        ([IMAGE | {"data": ""}], "[Left out: image/png"),
        ([{"type": "audio", "mimeType": "audio/wav", "data": "AAAA"}], "[Left out: audio/wav"),
        ([IMAGE | {"data": "A" * 6_000_000}], "4,500,000 bytes, which is too large"),
        ([IMAGE] * 12, "the first 10 of 12 files"),
        ([text("a" * 30_000)] * 3, "the first 40,000 of 90,000 characters"),
    ],
)
def test_whatever_is_left_out_leaves_a_mark(items, mark):
    assert mark in read_result({"content": items})[-1].text


@pytest.mark.parametrize(
    ("item", "structured"),
    [
        (text('{\n "a": 1}'), {"a": 1}),
        (text("5"), {"result": 5}),
        (text("5"), {"result": "5"}),
        (IMAGE, {"content": [IMAGE]}),
    ],
)
def test_structured_content_is_not_repeated(item, structured):
    assert read_result({"content": [item], "structuredContent": structured}) == read_result(
        {"content": [item]}
    )


@pytest.mark.parametrize(("texts", "values"), [(["a", "1"], ["a", "1"]), (['{"a": 1}', "2"], [{"a": 1}, 2])])
def test_a_list_that_came_as_one_item_for_each_element_is_not_repeated(texts, values):
    result = {"content": [*map(text, texts)], "structuredContent": {"result": values}}
    assert read_result(result) == [Text("\n".join(texts))]


def test_an_empty_list_is_still_an_answer():
    assert read_result({"content": [], "structuredContent": {"hits": []}}) == [Text('{"hits":[]}')]


def test_structured_content_follows_a_summary():
    result = {"content": [text("Found 2.")], "structuredContent": {"ids": [4, 7]}}
    assert read_result(result) == [Text('Found 2.\n{"ids":[4,7]}')]
