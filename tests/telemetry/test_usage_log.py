import contextlib
import sqlite3
import stat
import tempfile
import time
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from jan_api.call import Attempt
from jan_api.events import Usage
from jan_api.telemetry import usage_log
from jan_api.telemetry.row import row_of
from jan_api.telemetry.usage_log import DAY, HOUR, KEPT_DAYS, MINUTE, open_for_reading, usage_path
from tests.telemetry.samples import finished_call, row, store, stored

MIDNIGHT = int(time.time()) // DAY * DAY
# Times crowd round the ends of minutes, hours and days, where the running totals meet.
moments = st.builds(
    lambda days, hours, minutes, seconds: MIDNIGHT - days * DAY + hours * HOUR + minutes * MINUTE + seconds,
    st.integers(1, 3),
    st.integers(-1, 1),
    st.integers(-1, 1),
    st.sampled_from([-0.5, 0, 0.5, 30]),
)
rows = st.builds(
    replace,
    st.just(row()),
    ended_at=moments,
    key_name=st.sampled_from(["laptop", "ci", "", "007"]),
    model_asked=st.just(""),
    model_used=st.sampled_from(["a", "", "b'; --", "12"]),
    input_tokens=st.integers(0, 999),
)
NAME_OF = {
    "key": lambda one: one.key_name,
    "model": lambda one: one.model_used,
    "day": lambda one: time.strftime("%Y-%m-%d", time.gmtime(one.ended_at)),
    ("model", "key"): lambda one: (one.model_used, one.key_name),
    ("day", "key", "model"): lambda one: (NAME_OF["day"](one), one.key_name, one.model_used),
}


def reading(data_dir):
    return contextlib.closing(open_for_reading(usage_path(data_dir), timeout=1))


@settings(max_examples=40)
@given(st.lists(st.lists(rows, max_size=20), max_size=3), moments, moments | st.just(usage_log.NEVER))
def test_a_report_equals_the_sum_of_its_calls(batches, since, until):
    counted = [one for batch in batches for one in batch if since <= one.ended_at < until]
    with tempfile.TemporaryDirectory() as folder:
        store(Path(folder), *batches)
        with reading(Path(folder)) as db:
            for by, name_of in NAME_OF.items():
                report, tokens = usage_log.report(db, since, by, until), Counter()
                for one in counted:
                    tokens[name_of(one)] += one.input_tokens
                assert {group.name: group.input_tokens for group in report.groups} == dict(tokens)
                assert report.total.requests == len(counted)


attempts = st.builds(
    lambda member, tokens: Attempt(member, member, dialect="chat" if tokens else "", usage=Usage(0, tokens)),
    st.sampled_from(["a", 'b"],["', "12"]),
    st.sampled_from([0, 7, 500]),
)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.lists(attempts, min_size=1, max_size=3), moments), max_size=8), moments)
def test_tokens_go_to_the_model_that_used_them_and_the_request_to_the_last(calls, since):
    written = [replace(row_of(finished_call(attempts=made), 1), ended_at=moment) for made, moment in calls]
    tokens, requests = Counter(), Counter()
    for made in (made for made, moment in calls if moment >= since):
        requests[made[-1].member] += 1
        for attempt in made:
            tokens += {attempt.member: attempt.usage.output}
    with tempfile.TemporaryDirectory() as folder:
        store(Path(folder), written)
        with reading(Path(folder)) as db:
            by_model, by_key = (usage_log.report(db, since, by) for by in ("model", "key"))
            assert {one.id: one for one in usage_log.latest(db, 9)} == {one.id: one for one in written}
    found = {group.name: (group.requests, group.output_tokens) for group in by_model.groups}
    assert found == {name: (requests[name], tokens[name]) for name in requests | tokens}
    assert by_model.total == by_key.total


@pytest.mark.parametrize("step", [MINUTE, HOUR, 4 * HOUR, DAY])
def test_a_series_has_no_gaps(tmp_path, step):
    start = MIDNIGHT - 5 * DAY
    store(tmp_path, [row(ended_at=start + offset) for offset in (-1, 0, step - 1, 2 * step)])
    with reading(tmp_path) as db:
        series = usage_log.series(db, start, step, 4)
    assert [((one.name - start) / step, one.requests) for one in series] == [(0, 2), (1, 0), (2, 1), (3, 0)]


def test_failures_and_cancelled_calls_are_counted_apart_and_leave_the_times_alone(tmp_path):
    answered = [row(first_token_ms=100, duration_ms=1500), row(first_token_ms=None, duration_ms=9)]
    store(tmp_path, [*answered, row(status=502, duration_ms=1), row(status=499, duration_ms=1)])
    with reading(tmp_path) as db:
        total = usage_log.report(db, 0, "key").total
        assert [one.status for one in usage_log.latest(db, 9, failed=True)] == [502]
    assert (total.requests, total.errors, total.cancelled) == (4, 1, 1)
    assert (total.mean_first_token_ms, total.mean_duration_ms) == (100, 1500)


def test_a_mistyped_model_gets_no_line_of_its_own(tmp_path):
    store(tmp_path, [row(model_asked=name, model_used="", attempts=0, status=404) for name in "abc"])
    with reading(tmp_path) as db:
        assert [(one.name, one.requests) for one in usage_log.report(db, 0, "model").groups] == [("", 3)]


def test_a_large_batch_is_stored_whole(tmp_path):
    batch = [row(ended_at=MIDNIGHT + index) for index in range(601)]
    store(tmp_path, batch)
    assert [one["id"] for one in stored(tmp_path)] == [one.id for one in batch]


def test_old_calls_expire_and_leave_the_sums_of_their_day(tmp_path):
    cutoff = MIDNIGHT - KEPT_DAYS * DAY
    store(tmp_path, [row(ended_at=cutoff - 1, cost_nanos=7), row(id="kept", ended_at=cutoff + DAY)])
    store(tmp_path, [])
    assert [one["id"] for one in stored(tmp_path)] == ["kept"]
    with reading(tmp_path) as db:
        totals = [usage_log.report(db, 0, by).total for by in NAME_OF]
        assert {(total.requests, total.cost_usd) for total in totals} == {(2, 7e-9)}
        assert db.execute("SELECT DISTINCT span FROM totals WHERE start < ?", (cutoff,)).fetchall() == [
            (DAY,)
        ]


def test_a_sum_says_how_much_of_it_has_no_price(tmp_path):
    def call(key, *costs):
        made = [Attempt(f"m{at}", "", usage=Usage(10, 1), cost=cost) for at, cost in enumerate(costs)]
        return row_of(finished_call(attempts=made, key_name=key), 1)

    calls = [call("free", 0), call("paid", 5, 2), call("partly", 5, None), call("unknown", 0, None)]
    assert [(it.cost_nanos, it.unpriced_tokens) for it in calls] == [(0, 0), (7, 0), (5, 11), (None, 11)]
    store(tmp_path, calls)
    with reading(tmp_path) as db:
        lines = [line for by in ("key", "model") for line in usage_log.report(db, 0, by).groups]
    assert {line.name: (line.cost_usd, line.unpriced_tokens) for line in lines} == {
        "free": (0, 0), "paid": (7e-9, 0), "partly": (5e-9, 11), "unknown": (None, 11),
        "m0": (10e-9, 0), "m1": (2e-9, 22),
    }  # fmt: skip


def test_the_file_is_private_whatever_its_folder_is_called(tmp_path):
    folder = tmp_path / "my data?#%20"
    store(folder, [row()])
    assert stat.S_IMODE(usage_path(folder).stat().st_mode) == 0o600
    with reading(folder) as db:
        assert len(usage_log.latest(db, 9)) == 1


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    with contextlib.closing(sqlite3.connect(usage_path(tmp_path))) as db:
        db.execute(f"PRAGMA user_version = {usage_log.VERSION + 1}")
    before = usage_path(tmp_path).read_bytes()
    for use in (lambda: store(tmp_path, [row()]), lambda: reading(tmp_path)):
        with pytest.raises(sqlite3.DatabaseError, match="newer jan-api"):
            use()
    assert usage_path(tmp_path).read_bytes() == before
