"""Settling tool calls on the status page. A press settles only the call that it was aimed at."""

import pytest
from playwright.sync_api import expect

from tests.support.answers import Answer, Use
from tests.support.browser import PHONE, open_status, press, refresh, unlock
from tests.support.gateway import HI
from tests.support.tables import table
from tests.support.waiting import wait_until
from tests.telemetry.stage import ASKING, OPERATOR, add_key, ask_to_echo, in_background, tool_result

MARKUP = "<img src=x onerror=alert(1)>"


class Desk:
    """A gateway whose calls wait for approval."""

    def __init__(self, upstream, gateway):
        self.upstream, self.gateway = upstream, gateway
        self.key = add_key(gateway, "ci", "--tools", "--admin")
        self.replies = []

    def ask(self, *texts):
        """One request, which makes a call for each text."""
        before = len(self.waiting())
        self.upstream.queue(Answer(calls=[Use("echo", {"text": text}) for text in texts]))
        body = {"model": "model", "messages": HI}
        self.replies.append(in_background(self.gateway.post, "/orchestrations", body, key=self.key))
        wait_until(lambda: len(self.waiting()) == before + len(texts), timeout=60)

    def waiting(self):
        return {
            it["arguments"]["text"]: it["id"] for it in self.gateway.get("/approvals").json()["approvals"]
        }

    def settle(self, text, allow):
        assert self.gateway.post(f"/approvals/{self.waiting()[text]}", {"allow": allow}).ok


@pytest.fixture(scope="module")
def _desk(start_module_upstream, start_module_gateway):
    upstream = start_module_upstream()
    return Desk(upstream, start_module_gateway(OPERATOR + upstream.provider() + ASKING))


@pytest.fixture
def desk(_desk):
    yield _desk
    for text in _desk.waiting():
        _desk.settle(text, False)
    assert all(reply.result().ok for reply in _desk.replies)


def card(page, text):
    return page.locator("#waiting > li", has_text=text)


def aim(page, text, name):
    """The middle of a button on the screen, once it can be pressed."""
    button = card(page, text).get_by_role("button", name=name)
    expect(button).to_be_enabled()
    box = button.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_nothing_that_comes_or_goes_moves_a_button(page, desk):
    config = desk.gateway.config_path.read_text()
    desk.gateway.config_path.write_text("[servr]")
    desk.ask("first", "second", "third")
    open_status(page, desk.gateway)
    expect(page.locator("#problems")).to_contain_text("servr")
    point = aim(page, "second", "Allow")
    desk.gateway.config_path.write_text(config)
    desk.settle("first", False)
    desk.ask("fourth")
    expect(page.locator("#problems")).to_be_hidden()
    expect(card(page, "first")).to_contain_text("Denied by the operator")
    expect(card(page, "fourth")).to_be_visible()
    page.mouse.click(*point)
    expect(card(page, "second")).to_contain_text("Allowed")
    assert list(desk.waiting()) == ["third", "fourth"]


def test_a_second_click_or_a_held_key_settles_no_other_call(page, desk):
    desk.ask("first", "second", "third")
    open_status(page, desk.gateway)
    point = aim(page, "first", "Deny")
    page.mouse.dblclick(*point, delay=100)
    expect(card(page, "first")).to_contain_text("Denied by")
    page.mouse.click(*point)
    allow = card(page, "second").get_by_role("button", name="Allow")
    allow.focus()
    desk.ask("fourth")
    refresh(page)
    expect(card(page, "fourth")).to_be_visible()
    page.keyboard.down("Enter")
    expect(card(page, "second")).to_contain_text("Allowed by")
    page.keyboard.down("Enter")
    expect(allow).to_be_focused()
    assert list(desk.waiting()) == ["third", "fourth"]


def test_a_button_that_has_just_come_under_the_pointer_counts_no_press(page, desk):
    desk.ask("first", "second")
    page.clock.install(time=0)
    open_status(page, desk.gateway)
    point = aim(page, "first", "Allow")
    desk.settle("first", False)
    refresh(page)
    page.clock.pause_at(1000)
    page.locator("#clear").dispatch_event("click")
    page.mouse.click(*point)
    expect(card(page, "second")).to_contain_text("This had just moved")
    desk.ask("third")
    page.clock.run_for(2000)
    card(page, "third").get_by_role("button", name="Allow").dispatch_event("click")
    expect(card(page, "third")).to_contain_text("This had just moved")
    assert list(desk.waiting()) == ["second", "third"]
    page.clock.resume()
    press(card(page, "second"), "Allow")
    expect(card(page, "second")).to_contain_text("Allowed")


def test_a_button_that_a_dialog_has_just_uncovered_counts_no_press(page, desk):
    desk.ask("first")
    page.clock.install(time=0)
    open_status(page, desk.gateway)
    allow = card(page, "first").get_by_role("button", name="Allow")
    expect(allow).to_be_enabled()
    page.locator("#requests .name").first.click()
    page.clock.pause_at(1000)
    page.clock.run_for(100)
    page.keyboard.press("Escape")
    allow.dispatch_event("click")
    expect(card(page, "first")).to_contain_text("This had just moved")
    assert list(desk.waiting()) == ["first"]


def test_on_a_phone_a_refusal_shows_beside_its_button(new_page, desk):
    page = new_page(**PHONE)
    desk.ask("line\n" * 60, "last")
    open_status(page, desk.gateway, desk.key)
    allow, refusal = card(page, "last").get_by_role("button", name="Allow"), page.locator(".outcome .failure")
    allow.tap()
    expect(refusal).to_contain_text("cannot settle its own")
    expect(refusal).to_be_in_viewport(ratio=1)
    page.route("**/approvals/*", lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"))
    allow.tap()
    expect(refusal).to_contain_text("The gateway did not answer. The call may still be waiting")
    assert len(desk.waiting()) == 2


def test_arguments_are_readable_and_the_row_and_the_log_have_the_verdicts(page, desk):
    desk.ask(f"{MARKUP}\n  second line", "שלום!")
    open_status(page, desk.gateway)
    expect(card(page, "second line")).to_contain_text("ci asks to run test/echo")
    expect(card(page, "second line").locator("bdi")).to_have_text(["", MARKUP, "second line"])
    lefts = (
        card(page, "שלום")
        .locator("bdi")
        .evaluate("""({ firstChild: text }) => [1, 2, 5].map((at) => {
        const range = new Range();
        range.setStart(text, at);
        range.setEnd(text, at + 1);
        return range.getBoundingClientRect().left;
    })""")
    )
    assert lefts[0] > lefts[1] > lefts[2]
    press(card(page, "second line"), "Allow")
    press(card(page, "שלום"), "Deny")
    reply = desk.replies[-1].result()
    assert [call["approval"] for call in reply.json()["jan_tool_calls"]] == ["allowed", "denied"]
    id = reply.headers["x-request-id"]
    expect(page.locator(f"[data-key={id}]")).to_contain_text("2 tool calls, 1 allowed, 1 denied")
    desk.gateway.wait_for_log(f"{id} TOOL server=test tool=echo outcome=denied approval=denied")


def test_a_changed_key_locks_the_page_and_clears_what_waits(page, start_gateway, upstream):
    gateway = start_gateway(OPERATOR + upstream.provider() + ASKING)
    open_status(page, gateway)
    # A call under the operator's own key would end with that key.
    key = add_key(gateway, "ci", "--tools")
    reply, _ = ask_to_echo(gateway, upstream, {"text": "private words"}, key)
    expect(page).to_have_title("(1) jan-api status")
    gateway.write_config(table("server", api_key="new-secret") + upstream.provider() + ASKING)
    expect(page.locator("#refusal")).to_contain_text("not accepted")
    assert page.title() == "jan-api status" and "private words" not in page.content()
    unlock(page, "new-secret")
    press(page, "Allow")
    assert reply.result().ok and tool_result(upstream) == "private words"
