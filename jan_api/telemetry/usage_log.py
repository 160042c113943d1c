"""The usage log, an SQLite file: its format, how rows get in and expire, and the questions put to it.

`calls` has a row for each call, with its attempts as JSON in one column. `totals` has running sums, so that
a report's time follows the number of keys and models, and not of calls. Its sums for days never expire.

To keep something new, add a field at the end of `Row` or `AttemptRow`; to sum it, name it in `_PER_CALL` or
`_PER_ATTEMPT`, and in `Totals`. Tables, migration and queries follow. Older rows have None for it.
"""

import contextlib
import math
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import Struct, convert
from msgspec.json import decode, encode
from msgspec.structs import astuple, fields

from jan_api.errors import CLIENT_LEFT
from jan_api.money import known_cost, to_usd
from jan_api.telemetry.row import AttemptRow, Row

Grouping = Literal["key", "model", "day"]

VERSION = 3
KEPT_DAYS = 90
# Stands for the id of the call that ended last.
LATEST = "latest"
# The spans of time that `totals` has sums for.
_SPANS = MINUTE, HOUR, DAY = 60, 3_600, 86_400
# It adds each call up four times over, by these names. No key's name has a space.
_NAMES = {"key": "key_name", "model": "model", "all": "''", "pair": "key_name || ' ' || model"}
# By the minute, pairs would be nearly as many as calls.
_SPANS_OF: dict[str, Sequence[int]] = {**dict.fromkeys(_NAMES, _SPANS), "pair": (HOUR, DAY)}
NEVER = DAY * 2**24

_FAILED = f"status >= 400 AND status != {CLIENT_LEFT}"
_TIMED = "status < 400 AND first_token_ms IS NOT NULL"
# What a call adds to the totals of the model that it ended on. Both times are taken from the same calls.
_PER_CALL = {
    "requests": "1",
    "errors": _FAILED,
    "cancelled": f"status = {CLIENT_LEFT}",
    "tool_calls": "tool_calls",
    "timed": _TIMED,
    "first_token_ms": f"({_TIMED}) * first_token_ms",
    "duration_ms": f"({_TIMED}) * duration_ms",
}
# What each attempt adds to those of its own model. The call's column of the same name holds their sum.
_PER_ATTEMPT = ("input_tokens", "cached_tokens", "output_tokens", "cost_nanos", "priced_tokens")
_SUMS = (*_PER_CALL, *_PER_ATTEMPT)
_SUMMED = ", ".join(f"coalesce(sum({name}), 0) AS {name}" for name in _SUMS)

_SQL_TYPES = {int: "INTEGER", bool: "INTEGER", float: "REAL", float | None: "REAL", int | None: "INTEGER"}
_COLUMNS = {
    "calls": {field.name: _SQL_TYPES.get(field.type, "TEXT") for field in fields(Row)},
    "totals": dict.fromkeys(_SUMS, "DEFAULT 0"),
}
_CALL_COLUMNS = ", ".join(Row.__struct_fields__)
# An attempt is stored as an array, which takes a third of the room of an object.
_OF_ATTEMPT = {
    name: f"json_extract(value, '$[{at}]')" for at, name in enumerate(AttemptRow.__struct_fields__)
}
_OF_ATTEMPT["priced_tokens"] = "({cost_nanos} IS NOT NULL) * ({input_tokens} + {output_tokens})".format_map(
    _OF_ATTEMPT
)
# A new log starts with no more than this, and gets its other columns as an old one does.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS calls (id TEXT, ended_at REAL);
CREATE TABLE IF NOT EXISTS totals (
    kind TEXT, span INTEGER, start INTEGER, name TEXT, PRIMARY KEY (kind, span, start, name)
) WITHOUT ROWID"""
_DERIVED = f"""
CREATE INDEX IF NOT EXISTS calls_by_time ON calls (ended_at);
CREATE INDEX IF NOT EXISTS failures_by_time ON calls (ended_at) WHERE {_FAILED};
DROP VIEW IF EXISTS attempts;
CREATE VIEW attempts AS SELECT calls.id, ended_at, key_name, key + 1 AS number,
    {", ".join(f"{value} AS {name}" for name, value in _OF_ATTEMPT.items())}
FROM calls, json_each(attempt_list);
PRAGMA user_version = {VERSION}"""

# One statement takes many rows, since each statement has to win the GIL back from busy request threads.
# A few fixed sizes stay in sqlite3's cache of prepared statements.
_ROWS_PER_INSERT = (256, 64, 16, 4, 1)
# Rows expire a slice at a time, so that other workers never wait long for the file.
_EXPIRED_AT_ONCE = 5_000
_EXPIRY_SECONDS = 0.25


# Opening and migrating


def usage_path(data_dir: Path) -> Path:
    return data_dir / "usage.sqlite3"


def open_for_reading(path: Path, timeout: float) -> sqlite3.Connection:
    """One consistent view of the log, in today's format whichever it has. A missing log reads as empty."""
    if path.exists():
        # Even a reader makes a -wal file, which it cannot beside a backup on a read-only disk.
        is_at_rest = not (os.access(path.parent, os.W_OK) or Path(f"{path}-wal").exists())
        with contextlib.ExitStack() as on_error:
            address = f"{path.absolute().as_uri()}?mode=ro&immutable={is_at_rest:d}"
            db = sqlite3.connect(address, uri=True, timeout=timeout)
            on_error.callback(db.close)
            db.execute("BEGIN")
            if _check_version(db):
                for table in _COLUMNS:
                    # A temporary view hides the table of its name, from this connection alone.
                    blanks = "".join(f", NULL AS {name}" for name in _missing_columns(db, table))
                    db.execute(f"CREATE TEMP VIEW {table} AS SELECT *{blanks} FROM main.{table}")
                on_error.pop_all()
                return db
    return open_empty()


def open_empty() -> sqlite3.Connection:
    return _migrate(sqlite3.connect(":memory:"))


def _migrate(db: sqlite3.Connection) -> sqlite3.Connection:
    """Adds what the file lacks, all or nothing. Older calls are read once, to sum them by pairs."""
    with db:
        # Workers that start together take turns from here on, and the later ones find nothing missing.
        db.executescript(f"BEGIN IMMEDIATE; {_SCHEMA}")
        _check_version(db)
        for table, types in _COLUMNS.items():
            for name in _missing_columns(db, table):
                db.execute(f"ALTER TABLE {table} ADD COLUMN {name} {types[name]}")
        for statement in _DERIVED.split(";"):
            db.execute(statement)
        if not _has_pairs(db):
            db.execute(_add_to_totals({"pair": _SPANS_OF["pair"]}), {"last": 0})
    return db


def _check_version(db: sqlite3.Connection) -> int:
    """0 for a file that has no tables yet."""
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > VERSION:
        raise sqlite3.DatabaseError(f"it has format {version}, from a newer jan-api; upgrade this one")
    return version


def _has_pairs(db: sqlite3.Connection) -> bool:
    return db.execute("SELECT 1 FROM totals WHERE kind = 'pair'").fetchone() is not None


def _missing_columns(db: sqlite3.Connection, table: str) -> list[str]:
    present = {column[1] for column in db.execute(f"PRAGMA table_info({table})")}
    return [name for name in _COLUMNS[table] if name not in present]


# Writing


class UsageWriter:
    """One worker's connection for adding rows. It opens at the first write, and anew after a failure.

    Only one thread may use it at a time.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._db: sqlite3.Connection | None = None
        self._inode = 0
        self._expired_before = 0

    def write(self, rows: list[Row]) -> bool:
        """Stores all of the rows, or raises and stores none. True if it should be called again soon."""
        try:
            # If the file was moved or deleted, later rows belong in a new one.
            if self._db and self._path.stat().st_ino != self._inode:
                self.close()
            db = self._db or self._open()
            self._expire(db)
            if rows:
                _insert(db, rows)
        except (OSError, sqlite3.Error):
            self.close()
            raise
        return not _checkpoint(db)

    def close(self) -> None:
        if self._db:
            self._db.close()
            self._db = None

    def _open(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Only a new file is touched: closing a descriptor would drop this process's locks on an old one.
        with contextlib.suppress(FileExistsError):
            self._path.touch(mode=0o600, exist_ok=False)
        db = self._db = sqlite3.connect(self._path, timeout=1, check_same_thread=False)
        self._inode = self._path.stat().st_ino
        _check_version(db)
        # Appending touches few pages, so the default cache of 2 MB would hold little but old rows.
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -256")
        return _migrate(db)

    def _expire(self, db: sqlite3.Connection) -> None:
        cutoff = (int(time.time()) // DAY - KEPT_DAYS) * DAY
        deadline = time.monotonic() + _EXPIRY_SECONDS
        while self._expired_before < cutoff and time.monotonic() < deadline:
            with db:
                old = "SELECT rowid FROM calls WHERE ended_at < ? LIMIT ?"
                deleted = db.execute(f"DELETE FROM calls WHERE rowid IN ({old})", (cutoff, _EXPIRED_AT_ONCE))
                if deleted.rowcount < _EXPIRED_AT_ONCE:
                    every = f"kind IN {tuple(_NAMES)} AND span IN {MINUTE, HOUR}"
                    db.execute(f"DELETE FROM totals WHERE {every} AND start < ?", (cutoff,))
                    self._expired_before = cutoff


def _checkpoint(db: sqlite3.Connection) -> bool:
    """Moves new rows from the -wal file into the main one, which is all that people copy.

    False while a reader or a full disk holds that up. The rows are safe either way.
    """
    try:
        is_busy, written, moved = db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
    except sqlite3.Error:
        return False
    return not is_busy and bool(moved == written)


def _insert(db: sqlite3.Connection, rows: list[Row]) -> None:
    width, list_at = len(Row.__struct_fields__), Row.__struct_fields__.index("attempt_list")
    places = f"({', '.join('?' * width)})"
    with db:
        db.execute("BEGIN IMMEDIATE")
        (last,) = db.execute("SELECT coalesce(max(rowid), 0) FROM calls").fetchone()
        for size in _ROWS_PER_INSERT:
            while len(rows) >= size:
                values: list[Any] = []
                for row in rows[:size]:
                    values += astuple(row)
                    values[list_at - width] = encode(list(map(astuple, row.attempt_list))).decode()
                db.execute(f"INSERT INTO calls ({_CALL_COLUMNS}) VALUES {', '.join([places] * size)}", values)
                rows = rows[size:]
        db.execute(_ADD_TO_TOTALS, {"last": last})


def _shares(condition: str) -> str:
    """A query for what the calls that meet `condition` add to the totals, by minute, key and model.

    A call with one attempt needs no more than its own columns, which is also all that format 1 has.
    """
    has_several = "json_array_length(attempt_list) > 1"
    of_call = [f"{share} AS {name}" for name, share in _PER_CALL.items()]
    of_call += [f"CASE WHEN {has_several} THEN 0 ELSE {name} END AS {name}" for name in _PER_ATTEMPT]
    spent = [_OF_ATTEMPT[name] for name in _PER_ATTEMPT]
    start = f"CAST(ended_at AS INTEGER) / {MINUTE} * {MINUTE}"
    # A name that led nowhere is left out, or each typo would get a line in every report.
    model = "CASE WHEN model_used = '' AND attempts > 0 THEN model_asked ELSE model_used END"
    return f"""
    SELECT {start} AS start, key_name, {model} AS model, {", ".join(of_call)} FROM calls WHERE {condition}
    UNION ALL SELECT {start}, key_name, {_OF_ATTEMPT["member"]}, {"0, " * len(_PER_CALL)} {", ".join(spent)}
    FROM calls, json_each(attempt_list) WHERE {condition} AND {has_several} AND ({" OR ".join(spent)})"""


def _add_to_totals(spans_of: Mapping[str, Sequence[int]]) -> str:
    """A statement that adds the calls after the row `:last` to these kinds of sums."""
    sums = ", ".join(_SUMS)
    parts = (
        f"SELECT '{kind}', {span}, start / {span} * {span}, {_NAMES[kind]}, {sums} FROM minutes WHERE true"
        for kind, spans in spans_of.items()
        for span in spans
    )
    return f"""
    WITH minutes AS (
        SELECT start, key_name, model, {_SUMMED} FROM ({_shares("calls.rowid > :last")}) GROUP BY 1, 2, 3
    )
    INSERT INTO totals (kind, span, start, name, {sums}) {" UNION ALL ".join(parts)}
    ON CONFLICT (kind, span, start, name)
    DO UPDATE SET {", ".join(f"{name} = {name} + excluded.{name}" for name in _SUMS)}"""


_ADD_TO_TOTALS = _add_to_totals(_SPANS_OF)


# Reading


class Totals(Struct):
    """One line of a report. `name` is a key, a model, a day, several of those, or the start of a step."""

    name: str | int | tuple[str, ...]
    requests: int = 0
    errors: int = 0
    cancelled: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    tool_calls: int = 0
    mean_first_token_ms: float | None = None
    mean_duration_ms: float | None = None
    # It leaves out the unpriced tokens, and is None if there is nothing else to pay for.
    cost_usd: float | None = 0.0
    unpriced_tokens: int = 0


class Report(Struct):
    groups: list[Totals]
    total: Totals


def report(
    db: sqlite3.Connection, since: float, by: Grouping | tuple[Grouping, ...], until: float = NEVER
) -> Report:
    """Days come in order. Among keys and models the dearest come first, and then those with most tokens."""
    columns = (by,) if isinstance(by, str) else by
    kinds: list[str] = [kind for kind in ("key", "model") if kind in columns] or ["all"]
    found = _sum(db, since, until, "pair" if len(kinds) > 1 else kinds[0], DAY if "day" in columns else 0)
    lines = []
    for start, name, *values in found:
        names = dict(zip(kinds, name.split(" ", len(kinds) - 1), strict=True))
        names["day"] = time.strftime("%Y-%m-%d", time.gmtime(start))
        line = _totals(names[by] if isinstance(by, str) else tuple(names[it] for it in by), values)
        rank = start, -(line.cost_usd or 0), -line.input_tokens - line.output_tokens, -line.requests
        lines.append((rank, line))
    overall = [sum(row[column] for row in found) for column in range(2, len(_SUMS) + 2)]
    return Report([line for _, line in sorted(lines, key=lambda it: it[0])], _totals("total", overall))


def series(db: sqlite3.Connection, since: int, step: int, count: int) -> list[Totals]:
    """`count` steps without gaps. `step` is whole minutes. The first step counts only from `since`."""
    found = {start: values for start, _, *values in _sum(db, since, NEVER, "all", step)}
    first = since // step * step
    starts = range(first, first + step * count, step)
    return [_totals(start, found[start]) if start in found else Totals(start) for start in starts]


def has_only_the_sum_of_day(db: sqlite3.Connection, moment: float) -> bool:
    """Whether the calls of that moment's day have expired, so that no report can take a part of it."""
    midnight = int(moment // DAY) * DAY
    query = "SELECT 1 FROM totals WHERE kind = 'all' AND span = ? AND start >= ? AND start < ?"
    day, hour = (db.execute(query, (span, midnight, midnight + DAY)).fetchone() for span in (DAY, HOUR))
    return bool(day and not hour)


def latest(db: sqlite3.Connection, count: int, *, failed: bool = False) -> list[Row]:
    return _newest(db, _FAILED if failed else "true", count)


def find(db: sqlite3.Connection, call_id: str) -> Row | None:
    """It looks back from the newest, as an index of random ids would slow every write."""
    return next(iter(latest(db, 1) if call_id == LATEST else _newest(db, "id = ?", 1, call_id)), None)


def no_such_call(call_id: str) -> str:
    if call_id == LATEST:
        return "No model call has ended yet."
    return f"No model call of the last {KEPT_DAYS} days has that id. Give a response's x-request-id, req_..."


class Spender(NamedTuple):
    """A key or a provider, whose tokens or cost count against a limit."""

    kind: Literal["key", "provider"]
    name: str
    counts_money: bool

    def share_of(self, row: Row) -> int:
        if self.kind == "provider":
            return sum(it.cost_nanos or 0 for it in row.attempt_list if it.member.startswith(f"{self.name}/"))
        if row.key_name != self.name:
            return 0
        return (row.cost_nanos or 0) if self.counts_money else row.input_tokens + row.output_tokens


def spent_since(db: sqlite3.Connection, spender: Spender, midnight: int, waiting: list[Row]) -> int:
    """Includes the rows that were `waiting` to be saved, each once, whether or not they have been since."""
    amount = "cost_nanos" if spender.counts_money else "input_tokens + output_tokens"
    whose = "kind = 'key' AND name = :name"
    if spender.kind == "provider":
        whose = "kind = 'model' AND instr(name, :name || '/') = 1"
    query = f"SELECT sum({amount}) FROM totals WHERE {whose} AND span = {DAY} AND start >= {midnight}"
    spent: int = db.execute(query, {"name": spender.name}).fetchone()[0] or 0
    earliest = min((row.ended_at for row in waiting), default=math.inf)
    saved = {id for (id,) in db.execute("SELECT id FROM calls WHERE ended_at >= ?", (earliest,))}
    return spent + sum(
        spender.share_of(it) for it in waiting if it.ended_at >= midnight and it.id not in saved
    )


def _newest(db: sqlite3.Connection, condition: str, count: int, *values: str) -> list[Row]:
    query = f"SELECT {_CALL_COLUMNS} FROM calls WHERE {condition} ORDER BY ended_at DESC LIMIT {count}"
    rows = [dict(zip(Row.__struct_fields__, found, strict=True)) for found in db.execute(query, values)]
    for row in rows:
        row["attempt_list"] = [AttemptRow(*it) for it in decode(row["attempt_list"] or "[]")]
    return convert(rows, list[Row], strict=False)


def _sum(db: sqlite3.Connection, since: float, until: float, kind: str, step: int) -> list[Any]:
    """Each step's start, each name of that kind, and their sums. With a `step` of 0 there is only one."""
    spans = [span for span in _SPANS_OF[kind] if step % span == 0]
    if kind == "pair" and not _has_pairs(db):
        spans = []
    columns, parts = f"start, {', '.join(_SUMS)}", []
    for span, start, end in _cover(since, until, spans):
        if span:
            where = f"kind = '{kind}' AND span = {span} AND start >= {start} AND start < {end}"
            parts.append(f"SELECT name, {columns} FROM totals WHERE {where}")
        else:
            calls = _shares(f"ended_at >= {start} AND ended_at < {end}")
            parts.append(f"SELECT {_NAMES[kind]} AS name, {columns} FROM ({calls})")
    group = f"start / {step} * {step}" if step else "0 * start"
    query = f"SELECT {group}, name, {_SUMMED} FROM ({' UNION ALL '.join(parts)}) GROUP BY 1, 2 ORDER BY 1, 2"
    return db.execute(query).fetchall() if parts else []


def _cover(since: float, until: float, spans: Sequence[int]) -> Iterator[tuple[int, float, float]]:
    """Cuts a period into whole days, whole hours on both sides, and so on. Span 0 is single calls."""
    if since >= until:
        return
    if not spans:
        yield 0, since, until
        return
    *shorter, span = spans
    start, end = math.ceil(since / span) * span, math.floor(until / span) * span
    if start < end:
        yield from _cover(since, start, shorter)
        yield span, start, end
        since = end
    yield from _cover(since, until, shorter)


def _totals(name: str | int | tuple[str, ...], values: Sequence[Any]) -> Totals:
    sums = dict(zip(_SUMS, values, strict=True))
    timed = sums.pop("timed")
    for column in ("first_token_ms", "duration_ms"):
        total = sums.pop(column)
        sums[f"mean_{column}"] = round(total / timed, 1) if timed else None
    # Priced tokens are what is summed, so that all of an older format's count as unpriced.
    unpriced = sums["input_tokens"] + sums["output_tokens"] - sums.pop("priced_tokens")
    cost = known_cost(sums.pop("cost_nanos"), unpriced)
    return Totals(name, **sums, cost_usd=None if cost is None else to_usd(cost), unpriced_tokens=unpriced)
