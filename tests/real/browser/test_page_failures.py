"""Hosted providers' errors: each attempt's cause is in our words on the page, in `status` and in the log."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.browser import open_status
from tests.support.replies import error, json_reply, raw, sse
from tests.support.tables import table

# It stands for a piece of a prompt, which an upstream's message may quote.
QUOTE = "private-words"
_WRAPPED = {"raw": json.dumps({"error": {"message": QUOTE, "code": "insufficient_quota"}})}
_EXHAUSTED = {"code": 429, "message": QUOTE, "status": "RESOURCE_EXHAUSTED"}
REFUSALS = {
    "anthropic-credit": (
        error(400, f"Your credit balance is too low. {QUOTE}", type="invalid_request_error"),
        "is out of credit or quota (HTTP 400)",
    ),
    "anthropic-load": (error(529, QUOTE, type="overloaded_error"), "is overloaded or unavailable (HTTP 529)"),
    "openai-quota": (error(429, QUOTE, code="insufficient_quota"), "is out of credit or quota (HTTP 429)"),
    "openai-key": (error(401, QUOTE, code="invalid_api_key"), "refused the key (HTTP 401)"),
    "azure": (error(404, QUOTE, code="DeploymentNotFound"), "does not have this model (HTTP 404)"),
    "gemini": (json_reply([{"error": _EXHAUSTED}], 429), "is rate-limited (HTTP 429)"),
    "groq": (error(413, QUOTE, code="rate_limit_exceeded"), "is rate-limited (HTTP 413)"),
    "xai": (
        json_reply({"error": f"Your team has used all available credits. {QUOTE}"}, 403),
        "is out of credit or quota (HTTP 403)",
    ),
    "openrouter-wrapped": (error(400, code=400, metadata=_WRAPPED), "is out of credit or quota (HTTP 400)"),
    "openrouter-stream": (sse([{"error": {"code": 429, "message": QUOTE}}]), "is rate-limited"),
    "vllm": (error(500, f"CUDA error: out of memory. {QUOTE}"), "is out of memory (HTTP 500)"),
    "proxy": (raw(f"<html>{QUOTE}</html>", 502), "had an error of its own (HTTP 502)"),
}


@pytest.fixture(scope="module")
def gateway(start_module_gateway, start_module_upstream):
    config = start_module_upstream(models=["m"]).provider("well", hosted=True, dialect="openai")
    for name, (reply, _) in REFUSALS.items():
        upstream = start_module_upstream(models=["m"])
        upstream.on("/chat/completions", reply)
        config += upstream.provider(name, hosted=True, dialect="openai")
        config += table(f"groups.{name}", members=[f"{name}/m", "well/m"])
    return start_module_gateway(config + table("groups.lost", members=["xai/m", "groq/m", "azure/m"]))


def cause_of(name):
    return f"{name}/m: {REFUSALS[name][1]}"


@pytest.mark.parametrize("name", REFUSALS)
def test_a_call_that_failed_over_says_which_member_failed_and_why(page, gateway, name):
    id = gateway.chat(f"group/{name}", stream=True).headers["x-request-id"]
    open_status(page, gateway)
    row = page.locator(f"[data-key={id}]")
    expect(row.locator(".setback")).to_have_text([cause_of(name)])
    expect(row).to_contain_text(f"well/mhosted · group/{name}")
    row.click()
    expect(page.locator(".attempt .name")).to_have_text([f"{name}/m", "well/m"])
    expect(page.locator(".attempt .failure")).to_have_text([REFUSALS[name][1]])
    gateway.wait_for_log(f'failed="{cause_of(name)}"')
    assert QUOTE not in page.content() + gateway.log


def test_a_call_that_no_member_served_gives_every_cause(page, gateway):
    id = gateway.chat("group/lost").headers["x-request-id"]
    open_status(page, gateway)
    expect(page.locator(f"[data-key={id}] .failure").first).to_be_visible()
    gateway.wait_for_log(id)
    shown = page.locator(f"[data-key={id}]").inner_text()
    for text in (shown, gateway.log.partition(id)[2], gateway.cli("status").stdout):
        assert all(cause_of(name) in text for name in ("xai", "groq", "azure")) and QUOTE not in text
