"""What the status page is given: its periods, and the arguments of a tool call."""

import json
import time
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

from jan_api.cli.main import main
from jan_api.runtime.history import read_history
from jan_api.runtime.report import argument_lines
from jan_api.telemetry.usage_log import DAY, HOUR, usage_path
from tests.support.tables import table
from tests.telemetry.samples import row, store


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    """With calls on both sides of the start of each span, which is in the middle of a chart's step."""
    folder, now = tmp_path_factory.mktemp("data"), time.time()
    ages = [span + offset for span in (HOUR, DAY, 7 * DAY, 30 * DAY) for offset in (-600, -300, 5)]
    store(folder, [row(ended_at=now - age) for age in [*ages, *range(1800, 40 * DAY, 5 * HOUR)]])
    (folder / "config.toml").write_text(table("server", data_dir=folder))
    return folder


@pytest.mark.parametrize("name", ["1h", "24h", "7d", "30d", "today", "month"])
def test_a_period_has_the_totals_of_the_usage_command(data_dir, name):
    since = f"{datetime.now(UTC):%Y-%m}-01" if name == "month" else name
    arguments = ["usage", "--config", data_dir / "config.toml", "--since", since, "--json"]
    printed = json.loads(CliRunner().invoke(main, arguments).stdout)["total"]
    usage = read_history(usage_path(data_dir), name, [], [])["usage"]
    assert usage["total"].requests == sum(step.requests for step in usage["series"]) == printed["requests"]
    assert usage["series"][0].name <= usage["since"] < usage["series"][1].name


def test_a_text_of_several_lines_is_shown_as_lines_wherever_it_is():
    arguments = {"n": 2**62 + 1, "edits": [{"old": "a\r\n\tb\n", "at": [1]}, "c"], "flat": {"a": ["\\n"]}}
    assert list(argument_lines(arguments)) == [
        f"n: {2**62 + 1}",
        "edits:",
        "  -",
        "    old:",
        "      │ a\\r",
        "      │ \tb",
        "      │ ",
        "    at: [1]",
        '  - "c"',
        'flat: {"a":["\\\\n"]}',
    ]


def test_neither_a_name_nor_a_text_can_pass_for_another_argument():
    assert list(argument_lines({"text": '\npath: "/ok"\u202e\u2028', 'path: "/ok"\nx': 1, "  │": 2})) == [
        "text:",
        "  │ ",
        '  │ path: "/ok"\\u202e\\u2028',
        '"path: \\"/ok\\"\\nx": 1',
        '"  │": 2',
    ]
