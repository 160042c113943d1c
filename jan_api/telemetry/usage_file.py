"""The usage log's file and format: one row per call, and running totals that keep reports quick."""

import contextlib
import sqlite3
from pathlib import Path

from jan_api.errors import CLIENT_LEFT
from jan_api.telemetry.row import Row

VERSION = 1
KEPT_DAYS = 90
MINUTE, HOUR, DAY = 60, 3_600, 86_400
SPANS = (MINUTE, HOUR, DAY)
COLUMNS = ", ".join(Row.__struct_fields__)
FAILED = f"status >= 400 AND status != {CLIENT_LEFT}"
_TIMED = "status < 400 AND first_token_ms IS NOT NULL"

# What one call adds to each column of `totals`. Both times are taken from the same calls.
_SHARES = {
    "requests": "1",
    "errors": FAILED,
    "cancelled": f"status = {CLIENT_LEFT}",
    "input_tokens": "input_tokens",
    "cached_tokens": "cached_tokens",
    "output_tokens": "output_tokens",
    "tool_calls": "tool_calls",
    "timed": _TIMED,
    "first_token_ms": f"({_TIMED}) * coalesce(first_token_ms, 0)",
    "duration_ms": f"({_TIMED}) * duration_ms",
}
SUMS = tuple(_SHARES)
# `totals` adds each call up three times over, by these names. Pairs of key and model would be too many.
NAMES = {"key": "key_name", "model": "model", "all": "''"}

# A name that led nowhere is left out of `model`, or each typo would get a line in every report.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS calls (
    id TEXT NOT NULL, ended_at REAL NOT NULL, route TEXT NOT NULL, key_name TEXT NOT NULL,
    model_asked TEXT NOT NULL, model_used TEXT NOT NULL, status INTEGER NOT NULL, failure TEXT NOT NULL,
    stream INTEGER NOT NULL, attempts INTEGER NOT NULL, input_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL, output_tokens INTEGER NOT NULL, tool_calls INTEGER NOT NULL,
    first_token_ms REAL, duration_ms REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS calls_by_time ON calls (ended_at);
CREATE INDEX IF NOT EXISTS failures_by_time ON calls (ended_at) WHERE {FAILED};
CREATE VIEW IF NOT EXISTS shares AS SELECT
    rowid AS call, ended_at, CAST(ended_at AS INTEGER) AS start, key_name,
    CASE WHEN model_used = '' AND attempts > 0 THEN model_asked ELSE model_used END AS model,
    {", ".join(f"{share} AS {name}" for name, share in _SHARES.items())}
FROM calls;
CREATE TABLE IF NOT EXISTS totals (
    kind TEXT, span INTEGER, start INTEGER, name TEXT, {", ".join(SUMS)},
    PRIMARY KEY (kind, span, start, name)
) WITHOUT ROWID;
PRAGMA user_version = {VERSION};
COMMIT;
"""


def usage_path(data_dir: Path) -> Path:
    return data_dir / "usage.sqlite3"


def open_for_writing(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Only a new file is touched: closing a descriptor would drop this process's locks on an old one.
    with contextlib.suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)
    with contextlib.ExitStack() as on_error:
        db = sqlite3.connect(path, timeout=1, check_same_thread=False)
        on_error.callback(db.close)
        if not _has_tables(db):
            db.execute("PRAGMA journal_mode = WAL")
            db.executescript(_SCHEMA)
        db.execute("PRAGMA synchronous = NORMAL")
        # Appending touches few pages, so the default 2 MB would hold little but old rows.
        db.execute("PRAGMA cache_size = -256")
        on_error.pop_all()
        return db


def open_for_reading(path: Path, patience: float) -> sqlite3.Connection:
    """One consistent view of the log. A log that has not been written yet reads as an empty one."""
    if path.exists():
        with contextlib.ExitStack() as on_error:
            db = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, timeout=patience)
            on_error.callback(db.close)
            db.execute("BEGIN")
            if _has_tables(db):
                on_error.pop_all()
                return db
    return open_empty()


def open_empty() -> sqlite3.Connection:
    db = sqlite3.connect(":memory:")
    db.executescript(_SCHEMA)
    return db


def _has_tables(db: sqlite3.Connection) -> bool:
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > VERSION:
        raise sqlite3.DatabaseError(f"it has format {version}, from a newer jan-api; upgrade this one")
    return bool(version)
