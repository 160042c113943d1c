"""The status page, in Chromium."""

import re
import threading

import pytest
from playwright.sync_api import expect

from tests.support.answers import Answer
from tests.support.browser import PHONE, open_status, press, refresh, unlock
from tests.telemetry.stage import OPERATOR, add_key, in_background

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def shared(start_module_gateway, start_module_upstream):
    return start_module_gateway(start_module_upstream().provider())


def test_it_asks_for_an_admin_key(page, start_gateway, upstream):
    gateway = start_gateway(OPERATOR + upstream.provider())
    page.goto(f"{gateway.root}/status")
    for key, refusal in {
        "wrong": "not accepted",
        "ключ": "not a key",
        add_key(gateway, "ci"): "admin",
    }.items():
        unlock(page, key)
        expect(page.locator("#refusal")).to_contain_text(refusal)
        expect(page.locator("main")).to_be_hidden()
    unlock(page, f" {gateway.key} ")
    expect(page.locator("#health")).to_have_text("Serving")
    page.reload()
    expect(page.locator("#upstreams")).to_contain_text("up")
    assert gateway.key not in page.content()
    press(page, "Lock")
    expect(page.locator("#key")).to_be_visible()


def test_it_follows_traffic_and_keeps_text_as_text(page, start_gateway, upstream):
    gateway = start_gateway(upstream.provider())
    page.goto(f"{gateway.url}/status/")
    expect(page.locator("#requests")).to_contain_text("No requests yet")
    gateway.chat(stream=True)
    gateway.chat(MARKUP)
    expect(page.locator(".headline").first).to_have_text("2")
    expect(page.locator("#requests .name")).to_have_text([MARKUP, "up/model"])
    expect(page.locator("#requests .failure")).to_contain_text("unknown model")
    press(page, "Failures")
    expect(page.locator("#requests .name")).to_have_text([MARKUP])
    press(page, "By model")
    expect(page.locator("#usage .name")).to_have_text(["up/model"])
    gateway.config_path.write_text("[servr]")
    expect(page.locator("#problems")).to_contain_text("servr")
    gateway.stop()
    expect(page.locator("#health")).to_have_text("Not answering")


def test_it_fits_a_phone_in_light_and_dark(page, start_gateway, start_upstream):
    name = "long-name" * 20
    gateway = start_gateway(start_upstream(models=[name]).provider(name[:60]))
    gateway.chat(name)
    gateway.chat(f"not-{name}")
    page.goto(f"{gateway.root}/status")
    expect(page.locator("#usage")).to_contain_text("anonymous")
    for width in (320, 390, 800, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("() => document.documentElement.scrollWidth") <= width
        assert page.locator("#requests .name").first.evaluate(
            "(name) => name.scrollWidth <= name.clientWidth"
        )
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 246, 243)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 20, 19)")


def test_a_selection_pauses_its_panel_visibly_and_the_focus_outlasts_a_refresh(page, shared):
    shared.chat("first")
    open_status(page, shared)
    names, panel = page.locator("#requests .name"), page.locator(".card", has=page.locator("#requests"))
    names.first.select_text()
    shared.chat("second")
    refresh(page)
    assert "Paused" in panel.evaluate("(panel) => getComputedStyle(panel, '::after').content")
    assert page.evaluate("() => getSelection().toString()") == names.first.inner_text() == "first"
    page.locator("h1").click()
    expect(names.first).to_have_text("second")
    expect(page.locator(".paused")).to_have_count(0)
    names.first.focus()
    shared.chat("third")
    expect(names.first).to_have_text("third")
    page.keyboard.press("Enter")
    expect(page.locator("#trace .name").first).to_have_text("second")
    page.keyboard.press("Escape")
    expect(names.nth(1)).to_be_focused()


def test_a_chart_is_read_by_mouse_key_and_touch_and_stays_live(page, new_page, shared):
    open_status(page, shared)
    press(page, "7d")
    expect(page.locator(".plot").first).to_have_attribute("aria-valuemax", "42")
    plot, headline = page.locator(".plot").first, page.locator(".headline").first
    plot.hover(position={"x": plot.bounding_box()["width"] - 1, "y": 20})
    expect(page.locator("figure h3").first).to_contain_text("UTC")
    before = headline.inner_text()
    shared.chat()
    expect(headline).not_to_have_text(before)
    page.locator("h1").hover()
    expect(page.locator("figure h3").first).to_have_text("Requests")
    plot.press("Home")
    plot.press("ArrowRight")
    expect(plot).to_have_attribute("aria-valuenow", "1")
    expect(headline).to_have_text("0")
    phone = new_page(**PHONE)
    open_status(phone, shared)
    phone.locator(".plot").first.tap()
    refresh(phone)
    expect(phone.locator("figure h3").first).to_contain_text("UTC")


def test_the_period_names_its_zone_and_outlasts_a_reload(new_page, shared):
    page = new_page(timezone_id="Asia/Kolkata")
    open_status(page, shared)
    press(page, "This month")
    page.reload()
    expect(page.get_by_role("button", name="This month")).to_have_attribute("aria-pressed", "true")
    expect(page.locator("#usage-period")).to_have_text(re.compile(r"since \w+ 1, 00:00 UTC"))


def test_a_queued_call_reads_as_queued(page, start_gateway, upstream):
    gateway, gate = start_gateway(upstream.provider(hosted=False, slots=1)), threading.Event()
    upstream.queue(lambda request: gate.wait(60) and Answer("Held"))
    replies = [in_background(gateway.chat)]
    upstream.wait_for_request()
    replies.append(in_background(gateway.chat))
    open_status(page, gateway)
    expect(page.locator("#requests .state")).to_have_text(["queued", "waiting"])
    expect(page.locator("#queue")).to_have_text("up/model1 queued1 of 1 slot in use")
    assert "Queued for up/model: 1 call" in gateway.cli("status").stdout
    gate.set()
    expect(page.locator("#requests .state")).to_have_text(["200", "200"])
    expect(page.locator("#requests .note", has_text="queued")).to_contain_text("local")
