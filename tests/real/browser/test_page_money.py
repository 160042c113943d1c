"""Cost and budgets on the status page."""

import random
import re

import pytest
from playwright.sync_api import expect

from jan_api.money import dollars, to_usd
from tests.support.answers import Answer
from tests.support.browser import open_status, press
from tests.support.tables import table
from tests.telemetry.stage import OPERATOR, add_key


@pytest.fixture(scope="module")
def gateway(start_module_gateway, start_module_upstream):
    hosted, local = start_module_upstream(models=["paid", "unpriced"]), start_module_upstream(models=["free"])
    config = OPERATOR + hosted.provider("cloud", hosted=True) + local.provider("box", hosted=False)
    config += table("models.paid", price={"input": 3.0, "output": 15.0, "cached": 0.3})
    gateway = start_module_gateway(config)
    keys = {name: add_key(gateway, name) for name in ("home", "lab")}
    keys["ci"] = add_key(gateway, "ci", "--budget", "1", "--per", "day")
    # 200,000 at $3, 100,000 at $0.30 and 40,000 at $15 come to $1.23.
    hosted.queue(Answer("Hi", input_tokens=300_000, cached_tokens=100_000, output_tokens=40_000))
    for name, model in {"ci": "paid", "lab": "unpriced", "home": "free"}.items():
        assert gateway.chat(model, key=keys[name]).ok
    return gateway


def test_an_unknown_cost_is_not_zero_and_a_partial_sum_says_so(page, gateway):
    open_status(page, gateway)
    expect(page.locator("#requests .name")).to_have_text(["box/free", "cloud/unpriced", "cloud/paid"])
    expect(page.locator("#requests .cost")).to_have_text(["cost unknown", "$1.23"])
    chart = page.locator("figure", has_text="Cost")
    expect(chart).to_contain_text("$1.23+18 tokens have no known price")
    page.get_by_role("button", name="cloud/unpriced").click()
    expect(page.locator("#trace dt:text('Cost') + dd")).to_have_text(["unknown", "unknown"])


@pytest.mark.parametrize(("period", "by"), [("24h", "key"), ("7d", "model"), ("30d", "key")])
def test_the_figures_are_those_of_the_usage_command(page, gateway, period, by):
    open_status(page, gateway)
    press(page, period)
    press(page, f"By {by}")
    expect(page.locator(".headline").first).to_have_text("3")
    printed = gateway.cli("usage", "--since", period, "--by", by).stdout
    *lines, total = re.findall(r"^(\S+) +(\d+) .* (\$\S+|unknown)$", printed, re.MULTILINE)
    rows = [row.locator("td").all_inner_texts() for row in page.locator("#usage tbody tr").all()]
    assert [(row[0], row[4], row[6]) for row in rows] == lines
    assert {line[2] for line in lines} == {"$1.23", "unknown", "$0.00"}
    assert tuple(page.locator(".headline").all_inner_texts()[::2]) == total[1:]


def test_a_budget_shows_what_is_spent_and_that_it_is_used_up(page, gateway):
    open_status(page, gateway)
    expect(page.locator("#budgets li")).to_have_text(["ci$1.23 of $1.00key · today · used up"])


def test_amounts_are_rounded_as_the_commands_round_them(page, gateway):
    chance = random.Random(1)
    amounts = [0, 1_125_000_000, 31_250_000, 999_999_999, 1_005_000_000]
    amounts += [chance.randrange(10**4) * 10 ** chance.randrange(12) for _ in range(2000)]
    open_status(page, gateway)
    script = "async (amounts) => amounts.map((await import('./status/assets/format.js')).dollars)"
    assert page.evaluate(script, list(map(to_usd, amounts))) == list(map(dollars, amounts))


def test_a_budgets_refusal_is_said_once(page, start_gateway, upstream):
    gateway = start_gateway(upstream.provider(hosted=True, budget=5))
    assert gateway.chat().status_code == 403
    open_status(page, gateway)
    expect(page.locator("#requests .failure")).to_have_text([re.compile("has a budget")])
