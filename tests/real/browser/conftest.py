from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def new_page(browser):
    """Fails the test on a script error, a breach of policy, an outside request or a key in a URL."""
    faults, urls = [], []

    def start(**options):
        page = stack.enter_context(browser.new_context(permissions=["clipboard-read"], **options)).new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("console", lambda note: "Content Security Policy" in note.text and faults.append(note.text))
        page.on("response", lambda reply: reply.status == 404 and faults.append(reply.url))
        page.on("request", lambda request: urls.append(request.url))
        return page

    with ExitStack() as stack:
        yield start
    assert not faults
    assert all(url.startswith(("http://127.0.0.1:", "data:")) and "secret" not in url for url in urls)


@pytest.fixture
def page(new_page):
    return new_page()
