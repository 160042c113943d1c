"""The view of one call, which opens from its row."""

import json
import threading

import pytest
from playwright.sync_api import expect

from tests.support.answers import Answer
from tests.support.browser import PHONE, open_status, press, refresh
from tests.support.gateway import HI
from tests.support.tables import table
from tests.telemetry.stage import in_background

KEY = "operator-secret"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def upstream(start_module_upstream):
    return start_module_upstream()


@pytest.fixture(scope="module")
def gateway(start_module_gateway, upstream):
    return start_module_gateway(table("server", api_key=KEY, capture=2) + upstream.provider(dialect="openai"))


def open_trace(page, gateway, reply):
    open_status(page, gateway)
    page.locator(f"[data-key={reply.headers['x-request-id']}]").click()
    return page.locator("#trace")


def test_with_capture_it_has_the_bodies_as_text_and_without_keys(new_page, gateway):
    page, said = new_page(**PHONE), f'{MARKUP} {{"a": [1,2]}} \\" {KEY} {"long" * 100}'
    body = {"model": "model", "messages": [{"role": "user", "content": said}], "seed": 2**62 + 1}
    trace = open_trace(page, gateway, gateway.post("/chat/completions", body))
    expect(page.locator("#capture")).to_contain_text("Capture is on")
    titles = [
        "From the client",
        "To the upstream, attempt 1",
        "From the upstream, attempt 1",
        "To the client",
    ]
    expect(trace.locator("summary")).to_contain_text(titles)
    trace.locator("summary").first.click()
    refresh(page)
    expect(trace.locator("pre").first).to_be_visible()
    text = trace.locator("pre").first.inner_text()
    assert f'\n  "seed": {2**62 + 1}\n' in text
    assert json.loads(text)["messages"][0]["content"] == said.replace(KEY, "[key]")
    assert trace.evaluate("(dialog) => dialog.scrollWidth <= dialog.clientWidth")
    press(page, "Close")
    expect(trace.locator("pre")).to_have_count(0)


def test_it_names_what_was_dropped_and_says_when_the_bodies_are_gone(page, gateway):
    body = {
        "model": "model",
        "input": HI,
        "tools": [{"type": "function", "name": "read"}, {"type": "web_search"}],
    }
    reply = gateway.post("/responses", body)
    gateway.chat()
    gateway.chat()
    trace = open_trace(page, gateway, reply)
    expect(trace.locator("dt:text('Dropped') + dd")).to_have_text("web_search")
    expect(trace).to_contain_text("spoken to in chat")
    expect(trace).to_contain_text("Not among those of the last 2 calls")


def test_it_follows_a_call_to_its_end(page, gateway, upstream):
    gate = threading.Event()
    upstream.queue(lambda request: gate.wait(60) and Answer("At last"))
    reply = in_background(gateway.chat)
    open_status(page, gateway)
    page.locator("#requests tbody", has_text="waiting").click()
    expect(page.locator("#trace")).to_contain_text("so far")
    expect(page.locator("#trace summary")).to_have_count(2)
    gate.set()
    expect(page.locator("#trace .state")).to_have_text("200")
    expect(page.locator("#trace pre").last).to_contain_text("At last")
    assert reply.result().ok


def test_without_capture_it_says_how_to_get_the_bodies(page, start_gateway, upstream):
    gateway = start_gateway(upstream.provider())
    expect(open_trace(page, gateway, gateway.chat())).to_contain_text("Not kept. Set server.capture")
    expect(page.locator("#capture")).to_be_hidden()
