import contextlib
import shlex
import shutil
import sqlite3
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jan_api.access.keys import agent_key
from jan_api.call import Attempt, ToolRun
from jan_api.events import Usage
from jan_api.telemetry.recorder import Backlog, Recorder
from jan_api.telemetry.text import printable
from jan_api.telemetry.usage_log import DAY, Spender, open_for_reading, usage_path
from tests.support.waiting import wait_until
from tests.telemetry.samples import finished_call, row, store, stored

MIDNIGHT = int(time.time()) // DAY * DAY


@pytest.fixture
def data_dir(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def open_recorder(data_dir, tmp_path):
    with contextlib.ExitStack() as cleanup:
        yield lambda: cleanup.enter_context(contextlib.closing(Recorder(data_dir, tmp_path)))


@pytest.fixture
def short_delays(monkeypatch):
    def hurried(title, write, delay):
        return Backlog(title, write, delay / 20)

    monkeypatch.setattr("jan_api.telemetry.recorder.Backlog", hurried)


@pytest.fixture
def logged(open_recorder, capsys):
    def lines(*calls):
        recorder = open_recorder()
        for call in calls:
            recorder.record(call)
        recorder.close()
        return capsys.readouterr().err.splitlines()

    return lines


@given(st.text(st.characters(exclude_categories=())))
def test_any_text_becomes_printable_and_bounded(text):
    shown = printable(text, 20)
    assert shown.isprintable() and len(shown) <= 200
    assert shown == text or len(text) > 20 or not text.isprintable()


def test_a_request_gets_one_line_and_each_tool_call_another(logged):
    call = finished_call(started_at=0, tool_runs=[ToolRun("files", "read", 12.2, "ok")])
    call.attempts.insert(0, Attempt("up/qwen", "up/qwen", dialect="chat", failure="answered HTTP 429"))
    call.attempts[1].dropped += ["seed", "web search", "seed"]
    assert logged(call) == [
        f"1970-01-01T00:00:01Z {call.id} TOOL server=files tool=read outcome=ok duration=12ms",
        f"1970-01-01T00:00:01Z {call.id} POST /chat/completions 200 key=laptop model=coder used=up/qwen "
        "ttft=250ms duration=1500ms in=100 cached=60 out=20 attempts=2 "
        'failed="up/qwen: answered HTTP 429" dropped="seed,web search"',
    ]


def test_a_model_id_cannot_forge_a_line_or_a_field(logged):
    (line,) = logged(finished_call(model_asked='x\\" key=root\n\x1b[2J\u202e\ud800' + "y" * 100_000))
    assert line.isprintable() and len(line) < 500
    assert [word for word in shlex.split(line) if word.startswith("key=")] == ["key=laptop"]


def test_many_lines_keep_their_order(logged):
    calls = [finished_call(model_asked="模型") for _ in range(2500)]
    assert [line.split()[1] for line in logged(*calls)] == [call.id for call in calls]


def test_only_model_calls_reach_the_usage_log(logged, data_dir):
    polls = [finished_call(route="/status/data", is_model_call=False, status=code) for code in (200, 401)]
    lines = logged(*polls, finished_call())
    assert [line.split()[3:5] for line in lines] == [["/status/data", "401"], ["/chat/completions", "200"]]
    assert [one["route"] for one in stored(data_dir)] == ["/chat/completions"]


def test_an_upstreams_absurd_token_count_spoils_nothing(logged, data_dir):
    logged(finished_call(usage=Usage(10**30, -5)), finished_call())
    assert sorted((one["input_tokens"], one["output_tokens"]) for one in stored(data_dir)) == [
        (0, 0),
        (100, 20),
    ]


def test_todays_tokens_outlast_a_restart(open_recorder, data_dir):
    store(data_dir, [row(), row(key_name="ci"), row(ended_at=time.time() - DAY)])
    recorder = open_recorder()
    recorder.record(finished_call())
    assert recorder.spent_since(Spender("key", "laptop", counts_money=False), MIDNIGHT) == 240
    recorder.close()
    assert open_recorder().spent_since(Spender("key", "laptop", counts_money=False), MIDNIGHT) == 240


def test_a_row_that_is_being_saved_counts_once(open_recorder, data_dir, monkeypatch):
    saved, waiting = row(), row()
    store(data_dir, [saved])
    recorder = open_recorder()
    monkeypatch.setattr(recorder, "unsaved", lambda: [saved, waiting])
    assert recorder.spent_since(Spender("key", "laptop", counts_money=False), MIDNIGHT) == 240


@pytest.mark.usefixtures("short_delays")
def test_a_plain_copy_of_the_file_has_the_rows_once_a_long_query_ends(open_recorder, data_dir, tmp_path):
    def rows_in_a_copy():
        # In another process, since closing the file would drop this one's locks on it.
        subprocess.run(["cp", usage_path(data_dir), copy := Path(tempfile.mkdtemp(dir=tmp_path))], check=True)
        return len(stored(copy))

    store(data_dir, [row()])
    recorder = open_recorder()
    with contextlib.closing(open_for_reading(usage_path(data_dir), timeout=5)):
        for _ in range(200):
            recorder.record(finished_call())
        wait_until(lambda: len(stored(data_dir)) == 201 and not recorder.unsaved())
        assert rows_in_a_copy() == 1
    wait_until(lambda: rows_in_a_copy() == 201)


@pytest.mark.usefixtures("short_delays")
def test_rows_wait_for_a_locked_file(open_recorder, data_dir):
    store(data_dir, [])
    with contextlib.closing(sqlite3.connect(usage_path(data_dir))) as rival:
        rival.execute("BEGIN EXCLUSIVE")
        recorder = open_recorder()
        recorder.record(finished_call())
        assert "locked" in wait_until(recorder.problems)[0]
        assert recorder.spent_since(Spender("key", "laptop", counts_money=False), MIDNIGHT) == 120
    wait_until(lambda: not recorder.problems())
    assert len(stored(data_dir)) == 1


@pytest.mark.usefixtures("short_delays")
def test_a_damaged_file_is_reported_and_left_alone(open_recorder, data_dir):
    data_dir.mkdir()
    usage_path(data_dir).write_text("Not a database. " * 99)
    recorder = open_recorder()
    assert "not a database" in wait_until(recorder.problems)[0]
    with pytest.raises(OSError, match="cannot be read: file is not a database"):
        recorder.spent_since(Spender("key", "laptop", counts_money=False), MIDNIGHT)
    assert usage_path(data_dir).read_text() == "Not a database. " * 99


@pytest.mark.usefixtures("short_delays")
def test_a_deleted_log_is_started_afresh(open_recorder, data_dir):
    recorder = open_recorder()
    recorder.record(finished_call())
    wait_until(lambda: stored(data_dir))
    shutil.rmtree(data_dir)
    recorder.record(call := finished_call())
    assert [one["id"] for one in wait_until(lambda: stored(data_dir))] == [call.id]


def test_a_stalled_writer_costs_bounded_memory_and_says_what_was_lost():
    written, stalled, freed = [], threading.Event(), threading.Event()

    def write(items):
        stalled.set()
        freed.wait()
        written.extend(items)

    backlog = Backlog("The log", write, delay=0)
    stalled.wait()
    for number in range(20_007):
        backlog.add(number)
    freed.set()
    backlog.close()
    assert written == list(range(20_000))
    assert "7 entries were lost" in backlog.problem()


@pytest.mark.parametrize("key", ["jan-" + "5e" * 24, agent_key("operator")])
def test_a_key_that_is_sent_as_a_model_is_not_kept(logged, data_dir, key):
    (line,) = logged(finished_call(model_asked=key, member=f"up/{key}", failure=f"up/{key}: no model"))
    assert "model=[key] used=up/[key]" in line
    assert key not in line + str(stored(data_dir))


def test_an_unforeseen_failure_shows_and_so_does_what_it_cost(caplog):
    def write(batch):
        raise ValueError("I/O operation on closed file")

    backlog = Backlog("The log", write, delay=0.01)
    backlog.add("line")
    assert "closed file" in wait_until(backlog.problem)
    backlog.close()
    assert "1 entries are lost" in caplog.text
