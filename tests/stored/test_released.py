"""The config, keys and usage log of each earlier release open whole. A later release may only add to them."""

import contextlib
import json
import shutil
import sqlite3
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from click.testing import CliRunner

from jan_api.access.key_file import KeyFile, OldSecret, StoredKey
from jan_api.access.keys import Keyring
from jan_api.cli.main import main
from jan_api.config.source import ConfigSource
from jan_api.money import to_nanos
from jan_api.telemetry import usage_log
from jan_api.telemetry.recorder import Recorder
from jan_api.telemetry.usage_log import DAY, Spender, usage_path
from tests.telemetry.samples import row, store, stored

HERE = Path(__file__).parent


@pytest.fixture(params=[path.parent.name for path in sorted(HERE.glob("*/expected.json"))])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setenv("OPERATOR_KEY", "operator-secret")
    monkeypatch.setenv("CLOUD_KEY", "first-key")
    return shutil.copytree(HERE / request.param, tmp_path / "data")


@pytest.fixture
def expected(folder):
    return json.loads((folder / "expected.json").read_text("utf-8").replace("FOLDER", str(folder)))


@pytest.fixture
def then(expected, monkeypatch):
    moment = expected["calls"][-1]["ended_at"]
    monkeypatch.setattr(usage_log, "time", SimpleNamespace(**vars(time) | {"time": lambda: moment}))
    return moment


def run(folder, *args):
    result = CliRunner().invoke(main, [*args, "--config", folder / "config.toml"])
    assert result.exit_code == 0, result.output
    return result.stdout


def known_to(old, new):
    """`new` without the fields that were added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: known_to(old[name], value) for name, value in new.items() if name in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(known_to, old, new))
    return new


def test_every_setting_keeps_its_value(folder, expected):
    config = json.loads(msgspec.json.encode(ConfigSource(folder / "config.toml").load(), enc_hook=str))
    assert known_to(expected["config"], config) == expected["config"]


def test_every_key_keeps_its_secret_and_rights_when_the_file_is_written_again(folder, expected):
    def callers():
        keyring = Keyring(ConfigSource(folder / "config.toml").load().server)
        return {name: keyring.identify([secret]) for name, secret in expected["secrets"].items()}

    before = callers()
    for key in expected["keys"]:
        caller = json.loads(msgspec.json.encode(before[key["name"]]))
        shared = key.keys() - {"created", "expires", "overlap_until", "budget", "tools"}
        assert caller["budget"] == (key.get("budget") and to_nanos(key["budget"]))
        assert caller["tools"] == bool(key["tools"] or key.get("tool_globs"))
        assert {name: caller[name] for name in shared} == {name: key[name] for name in shared}
    run(folder, "keys", "add", "new", "--local-only")
    listed = json.loads(run(folder, "keys", "list", "--json"))[:-1]
    assert known_to(expected["keys"], listed) == expected["keys"]
    assert callers() == before


def test_the_key_file_is_as_its_release_wrote_it_once_nothing_newer_is_in_use(folder):
    released = (folder / "keys.json").read_bytes()
    run(folder, "keys", "edit", "laptop", "--local-only")
    run(folder, "keys", "edit", "laptop", "--no-local-only")
    assert (folder / "keys.json").read_bytes() == released


def test_each_field_that_the_first_release_lacks_needs_a_format_that_it_refuses(tmp_path):
    first = json.loads((HERE / "0.1.0/keys.json").read_text("utf-8"))
    never = datetime.max.replace(tzinfo=UTC)
    newer = {"local_only": True, "old_secrets": (OldSecret("1" * 64, never),)}
    newer |= {"budget": 0, "per": "day", "tool_globs": ("files/*",)}
    assert {*newer, *(field for key in first["keys"] for field in key)} == set(StoredKey.__struct_fields__)
    for field, value in newer.items():
        with KeyFile(tmp_path).edit() as keys:
            keys[:] = [StoredKey(name="ci", sha256="0" * 64, created=never, **{field: value})]
        assert json.loads((tmp_path / "keys.json").read_text())["version"] > first["version"]


@pytest.mark.parametrize("has_served", [False, True])
def test_every_call_and_total_is_still_there(folder, expected, then, has_served):
    if has_served:
        store(folder, [])
    assert known_to(expected["calls"], stored(folder)) == expected["calls"]
    attempts = expected.get("attempts", [])
    assert known_to(attempts, stored(folder, "attempts")) == attempts
    for report in expected["usage"]:
        printed = run(folder, "usage", "--since", report["since"], "--by", report["by"], "--json")
        assert known_to(report, json.loads(printed)) == report


@pytest.mark.parametrize("has_served", [False, True])
def test_old_calls_are_reported_by_key_and_model_at_an_unknown_cost(folder, expected, then, has_served):
    if has_served:
        store(folder, [])
    tokens = Counter()
    for call in expected["calls"]:
        tokens += {(call["key_name"], call["model_used"]): call["input_tokens"] + call["output_tokens"]}
    report = json.loads(run(folder, "usage", "--since", "2000-01", "--by", "key,model", "--json"))
    unpriced = [it for it in report["rows"] if it["cost_usd"] is None]
    assert {(it["key"], it["model"]): it["unpriced_tokens"] for it in unpriced} == tokens
    assert (report["total"]["requests"], report["total"]["cost_usd"]) == (len(expected["calls"]), None)


def test_a_log_that_is_only_read_is_left_as_it_is_and_shows_its_calls(folder, expected):
    released = usage_path(folder).read_bytes()
    with contextlib.closing(usage_log.open_for_reading(usage_path(folder), timeout=1)) as db:
        calls = msgspec.to_builtins(usage_log.latest(db, 999))[::-1]
    for call, stored_call in zip(calls, expected["calls"], strict=True):
        attempts = [it for it in expected.get("attempts", []) if it["id"] == call["id"]]
        assert [(it["member"], it["failure"], it["output_tokens"]) for it in call.pop("attempt_list")] == [
            (it["member"], it["failure"], it["output_tokens"]) for it in attempts
        ]
        stored_call.pop("attempt_list", None)
    assert known_to(expected["calls"], calls) == expected["calls"]
    assert usage_path(folder).read_bytes() == released


def test_workers_that_start_together_migrate_once_while_a_report_is_open(folder, expected, then):
    start = threading.Barrier(8)

    def serve(_):
        start.wait()
        store(folder, [row(ended_at=then)])

    def requests(db):
        return usage_log.report(db, 0, "model").total.requests

    with contextlib.closing(usage_log.open_for_reading(usage_path(folder), timeout=1)) as db:
        with ThreadPoolExecutor(start.parties) as pool:
            list(pool.map(serve, range(start.parties)))
        assert requests(db) == len(expected["calls"])
    with contextlib.closing(usage_log.open_for_reading(usage_path(folder), timeout=1)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (usage_log.VERSION,)
        assert requests(db) == len(stored(folder)) == len(expected["calls"]) + start.parties


def test_a_migration_that_fails_changes_nothing(folder, monkeypatch):
    released = usage_path(folder).read_bytes()
    monkeypatch.setattr(usage_log, "_DERIVED", usage_log._DERIVED + "; SELECT no_such_function()")
    with pytest.raises(sqlite3.Error, match="no_such_function"):
        store(folder, [])
    assert usage_path(folder).read_bytes() == released


def test_new_calls_add_to_the_days_tokens(folder, expected, then, tmp_path):
    midnight = int(then) // DAY * DAY
    calls = [it for it in expected["calls"] if it["key_name"] == "laptop" and it["ended_at"] >= midnight]
    store(folder, [row(ended_at=then, input_tokens=100, output_tokens=20)])
    with contextlib.closing(Recorder(folder, tmp_path)) as recorder:
        tokens = recorder.spent_since(Spender("key", "laptop", counts_money=False), midnight)
    assert tokens == 120 + sum(it["input_tokens"] + it["output_tokens"] for it in calls) > 120
