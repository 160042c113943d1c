import csv
import json
import os
import time
from datetime import UTC, datetime, timedelta

import pytest
from click.testing import CliRunner

from jan_api.cli.main import main
from jan_api.telemetry.usage_log import DAY, usage_path
from tests.support.tables import table
from tests.telemetry.samples import row, store, stored


@pytest.fixture
def usage(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(table("server", data_dir=tmp_path, api_key="${UNSET_AND_NOT_NEEDED}"))
    return lambda *args: CliRunner().invoke(
        main, ["usage", "--config", config, *args], catch_exceptions=False
    )


def lines(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_the_table_has_the_dearest_key_first_and_then_the_heaviest(usage, tmp_path):
    paid = row(key_name="bot", cost_nanos=1_204_499_000_000)
    store(tmp_path, [row(), row(status=502), row(key_name="ci", input_tokens=5000, priced_tokens=5020), paid])
    assert lines(usage())[2:] == [
        "Key Requests Errors Input Cached Output Tools TTFT Time Cost",
        "bot 1 0 100 60 20 0 250 ms 1.5 s $1,204.50",
        "ci 1 0 5,000 60 20 0 250 ms 1.5 s $0.00",
        "laptop 2 1 200 120 40 0 250 ms 1.5 s $0.00",
        "Total 4 1 5,300 240 80 0 250 ms 1.5 s $1,204.50",
    ]


def test_an_unknown_cost_is_never_shown_as_zero(usage, tmp_path):
    store(tmp_path, [row(cost_nanos=37_500), row(model_used="new", cost_nanos=None, priced_tokens=0)])
    table = lines(usage("--by", "Key, model"))
    assert [(*line.split()[:2], line.split()[-1]) for line in table[2:6]] == [
        ("Key", "Model", "Cost"),
        ("laptop", "up/qwen", "$0.0000375"),
        ("laptop", "new", "unknown"),
        ("Total", "2", "$0.0000375+"),
    ]
    assert "leaves out 120 tokens" in table[-1]
    rows = csv.DictReader(usage("--by", "key", "--by", "model", "--csv").stdout.splitlines())
    assert [(it["key"], it["model"], it["cost_usd"], it["unpriced_tokens"]) for it in rows] == [
        ("laptop", "up/qwen", "3.75e-05", "0"),
        ("laptop", "new", "", "120"),
    ]
    assert [it["cost_usd"] for it in json.loads(usage("--by=model", "--json").stdout)["rows"]] == [
        3.75e-5,
        None,
    ]


@pytest.mark.parametrize(
    ("period", "requests", "is_widened"),
    [
        ("--since 2020-02 --until 2020-02", 3, False),
        ("--since 2020-02-01 --until 2020-02-29", 3, False),
        ("--since 2020-02-01 --until 2020-02-29T00:00", 2, False),
        ("--since 2020-02-01T12:00 --until 2020-02-29T12:00", 3, True),
        ("--since 2019-12 --until 2020-01", 1, False),
        ("--until 2020-03-01", 2, False),
        ("--since 2020-03 --until today", 1, False),
    ],
)
def test_any_period_can_be_reported_after_its_calls_have_expired(
    usage, tmp_path, period, requests, is_widened
):
    ends = ("01-31T23:59:59", "02-01T00:00", "02-10T10:00", "02-29T23:59:59", "03-01T00:00")
    store(tmp_path, [row(ended_at=datetime.fromisoformat(f"2020-{end}Z").timestamp()) for end in ends])
    store(tmp_path, [])
    assert not stored(tmp_path)
    result = usage(*period.split(), "--by", "key,model", "--json")
    assert json.loads(result.stdout)["total"]["requests"] == requests
    assert ("is counted whole" in result.stderr) == is_widened


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("--by team", "key, model or day"),
        ("--by key,", "key, model or day"),
        ("--until 2020-13", "YYYY-MM"),
        ("--until 9999-12", "YYYY-MM"),
        ("--until 0001-01-01", "later than"),
        ("--since 1d --until 2d", "later than"),
    ],
)
def test_bad_options_are_explained(usage, args, cause):
    result = usage(*args.split())
    assert result.exit_code == 2 and cause in result.stderr


@pytest.mark.parametrize(
    ("since", "requests"), [("30m", 1), ("today", 1), ("49H", 2), ("7d", 2), ("2w", 3), ("2020-01-01", 3)]
)
def test_since(usage, tmp_path, since, requests):
    store(tmp_path, [row(ended_at=time.time() - days * DAY) for days in (0, 2, 8)])
    result = usage("--since", since, "--by", "day", "--json")
    report = json.loads(result.stdout)
    assert len(report["rows"]) == report["total"]["requests"] == requests
    assert report["rows"][-1]["day"] == time.strftime("%Y-%m-%d", time.gmtime())


def test_periods_have_the_names_that_a_monthly_job_needs(usage):
    def period(since, until):
        report = json.loads(usage("--since", since, "--until", until, "--json").stdout)
        return [datetime.fromisoformat(report[end]) for end in ("since", "until")]

    today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    first, day = today.replace(day=1), timedelta(1)
    assert period("last-month", "Last month") == [(first - day).replace(day=1), first]
    assert period("yesterday", "yesterday") == [today - day, today]
    assert period("this-month", "today") == [first, today + day]
    since, until = period("2020-01-02 03:04 UTC", "now")
    assert since == datetime(2020, 1, 2, 3, 4, tzinfo=UTC) and until >= today


def test_a_backup_in_a_read_only_folder_is_read_without_a_file_beside_it(usage, tmp_path, monkeypatch):
    store(tmp_path, [row()])
    # Root may write anywhere, whatever the mode.
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    assert json.loads(usage("--json").stdout)["total"]["requests"] == 1
    assert not list(tmp_path.glob("*-wal"))


@pytest.mark.parametrize("since", ["7", "-1d", "3M", "soon", "9" * 30 + "d", "2027-02-30"])
def test_a_bad_since_says_what_to_write(usage, since):
    result = usage("--since", since)
    assert result.exit_code == 2 and "30m, 12h, 7d" in result.stderr


def test_names_stay_text(usage, tmp_path):
    formulas, plain = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "＝1"], ['a,"b";=1', "[bold]模型"]
    store(tmp_path, [row(model_used=name) for name in formulas + plain])
    rows = csv.DictReader(usage("--by", "model", "--csv").stdout.splitlines())
    assert {line["model"] for line in rows} == {*(f"'{name}" for name in formulas), *plain}
    assert "[bold]模型" in usage("--by", "model").stdout


def test_without_a_log_it_says_so_and_makes_none(usage, tmp_path):
    assert "No calls since" in usage().stdout
    assert json.loads(usage("--json").stdout)["rows"] == []
    assert not usage_path(tmp_path).exists()


def test_a_damaged_log_is_named(usage, tmp_path):
    usage_path(tmp_path).write_text("Not a database. " * 99)
    result = usage()
    assert result.exit_code == 1 and f"{usage_path(tmp_path)} cannot be read" in result.stderr
