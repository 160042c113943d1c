"""A real Chromium, and the steps that the tests of the status page share."""

import contextlib

from playwright.sync_api import sync_playwright

from tests.support import kit

PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        # Chromium would otherwise look up its maker's hosts at every start.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=kit.program("chromium"), args=[offline])


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def unlock(page, key):
    page.locator("#key").fill(key)
    press(page, "Unlock")


def open_status(page, gateway, key=None):
    page.goto(f"{gateway.root}/status")
    if key := key or gateway.key:
        unlock(page, key)
    page.locator("main").wait_for()


def refresh(page):
    """Has the page ask at once, as it does when its tab comes back, and waits until the answer is there."""
    with page.expect_response("**/status/data*") as asked:
        page.evaluate("() => document.dispatchEvent(new Event('visibilitychange'))")
    asked.value.finished()
    page.evaluate("() => new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)))")
