"""`jan-api usage`. It reads the usage log itself, so no gateway has to be running."""

import contextlib
import csv
import re
import sqlite3
import sys
import unicodedata
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple, get_args

import click
import msgspec

from jan_api.cli.options import config_option, read_span
from jan_api.cli.tables import count, print_json
from jan_api.config.source import ConfigSource
from jan_api.money import cost_in_words, to_nanos
from jan_api.telemetry import usage_log
from jan_api.telemetry.text import printable
from jan_api.telemetry.usage_log import KEPT_DAYS, Grouping, Report, Totals

_FIGURES = ("Requests", "Errors", "Input", "Cached", "Output", "Tools", "TTFT", "Time", "Cost")
_DEFAULT_SPAN = timedelta(days=7)
_DAY = timedelta(days=1)
_FORMS = "a span (30m, 12h, 7d, 2w), YYYY-MM-DD, YYYY-MM, today, yesterday, this-month or last-month"
Groupings = tuple[Grouping, ...]


class _When(NamedTuple):
    """A day or a month, up to the start of the next; or a moment, which ends where it starts."""

    start: datetime
    end: datetime


def _read_when(text: str) -> _When:
    now, word = datetime.now(UTC).replace(microsecond=0), text.strip().upper().removesuffix(" UTC")
    if (span := read_span("0s" if word == "NOW" else text)) is not None:
        return _When(now - span, now - span)
    named = {
        "TODAY": f"{now:%Y-%m-%d}",
        "YESTERDAY": f"{now - _DAY:%Y-%m-%d}",
        "THIS-MONTH": f"{now:%Y-%m}",
        "LAST-MONTH": f"{now.replace(day=1) - _DAY:%Y-%m}",
    }
    word = named.get(word.replace(" ", "-"), word)
    try:
        if re.fullmatch(r"\d{4}-\d\d", word):
            first = datetime.fromisoformat(f"{word}-01T00:00Z")
            return _When(first, (first + 31 * _DAY).replace(day=1))
        moment = datetime.fromisoformat(word)
        moment = moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
        return _When(moment, moment + _DAY if re.fullmatch(r"[\dW-]+", word) else moment)
    except (ValueError, OverflowError):
        raise ValueError(f"write {_FORMS}") from None


def _read_by(_context: click.Context, _option: click.Parameter, values: list[str]) -> Groupings:
    words = [word.strip().lower() for value in values for word in value.split(",")]
    known: dict[str, Grouping] = {name: name for name in get_args(Grouping)}
    if not all(word in known for word in words):
        raise click.BadParameter("write key, model or day, or several with commas, as in key,model")
    return tuple(dict.fromkeys(known[word] for word in words))


@click.command("usage")
@config_option
@click.option(
    "--since",
    metavar="WHEN",
    type=_read_when,
    help=f"In UTC: a time, {_FORMS}. Default: 7 days before the end.",
)
@click.option(
    "--until", metavar="WHEN", type=_read_when, help="The same. A date or month is included. Default: now."
)
@click.option(
    "--by",
    metavar="key,model,day",
    multiple=True,
    default=["key"],
    callback=_read_by,
    help="What each row stands for: one of these, or several. Default: key.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV that is safe to open in a spreadsheet.")
def command(
    source: ConfigSource, since: _When | None, until: _When | None, by: Groupings, as_json: bool, as_csv: bool
) -> None:
    """Report requests, tokens and cost from the usage log."""
    if as_json and as_csv:
        raise click.UsageError("Choose --json or --csv, not both.")
    start, end = _period(since, until)
    path = usage_log.usage_path(source.load(needs=("server.data_dir",)).server.data_dir)
    with reading_usage(path) as db:
        start, end = _widened(db, start, 0), end and _widened(db, end, 1)
        found = usage_log.report(db, start.timestamp(), by, end.timestamp() if end else usage_log.NEVER)
    period = f"since {start:%Y-%m-%d %H:%M} UTC"
    if end:
        period = f"from {start:%Y-%m-%d %H:%M} up to {end:%Y-%m-%d %H:%M} UTC"
    if as_json:
        rows = [dict(zip(by, _names(group), strict=True)) | _figures(group) for group in found.groups]
        print_json(
            {"since": start, "until": end, "by": ",".join(by), "rows": rows, "total": _figures(found.total)}
        )
    elif as_csv:
        _print_csv(found, by)
    elif found.groups:
        click.echo(f"{period[0].upper()}{period[1:]}. Input includes cached tokens; times are means.\n")
        _print_table(found, by)
    else:
        click.echo(f"No calls {period} in {path}.")


@contextlib.contextmanager
def reading_usage(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with contextlib.closing(usage_log.open_for_reading(path, timeout=5)) as db:
            yield db
    except (OSError, sqlite3.Error) as error:
        raise click.ClickException(f"The usage log {path} cannot be read: {error}.") from None


def _period(since: _When | None, until: _When | None) -> tuple[datetime, datetime | None]:
    now = datetime.now(UTC).replace(microsecond=0)
    end = until.end if until else now
    if until and end.timestamp() <= (since.start.timestamp() if since else 0):
        raise click.UsageError("--until has to be later than --since.")
    return since.start if since else min(end, now) - _DEFAULT_SPAN, end if until else None


def _widened(db: sqlite3.Connection, moment: datetime, days: int) -> datetime:
    """The start (0) or the end (1) of the moment's day, if no part of that day can be told from the rest."""
    midnight = moment.replace(hour=0, minute=0, second=0, microsecond=0)
    if moment == midnight or not usage_log.has_only_the_sum_of_day(db, moment.timestamp()):
        return moment
    click.echo(
        f"Single calls are kept for {KEPT_DAYS} days, so {moment:%Y-%m-%d} is counted whole.", err=True
    )
    return midnight + days * _DAY


def _names(totals: Totals) -> tuple[str, ...]:
    assert isinstance(totals.name, tuple)
    return totals.name


def _figures(totals: Totals) -> dict[str, object]:
    return {field: value for field, value in msgspec.structs.asdict(totals).items() if field != "name"}


def _print_csv(found: Report, by: Groupings) -> None:
    # Quotes keep a name in one cell also where a spreadsheet splits at semicolons.
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow([*by, *_figures(found.total)])
    writer.writerows([*map(_as_text, _names(group)), *_figures(group).values()] for group in found.groups)


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, in full-width signs too."""
    starts_formula = unicodedata.normalize("NFKC", name).lstrip().startswith(("=", "+", "-", "@"))
    return f"'{name}" if starts_formula else name


def _print_table(found: Report, by: Groupings) -> None:
    """Figures line up on the right and never fold, which `print_table` does not offer."""
    rows = [[*map(str.title, by), *_FIGURES]]
    rows += ([*(printable(name) or "(none)" for name in _names(it)), *_cells(it)] for it in found.groups)
    rows.append(["Total", *[""] * (len(by) - 1), *_cells(found.total)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        names = map(str.ljust, row[: len(by)], widths)
        click.echo("  ".join([*names, *map(str.rjust, row[len(by) :], widths[len(by) :])]))
    if unpriced := found.total.unpriced_tokens:
        click.echo(
            f"\nThe cost leaves out {count(unpriced, 'token')} of unknown price; + marks a partial sum."
        )


def _cells(totals: Totals) -> tuple[str, ...]:
    tokens = totals.input_tokens, totals.cached_tokens, totals.output_tokens
    counts = (f"{number:,}" for number in (totals.requests, totals.errors, *tokens, totals.tool_calls))
    nanos = None if totals.cost_usd is None else to_nanos(totals.cost_usd)
    cost = cost_in_words(nanos, is_partial=totals.unpriced_tokens > 0)
    return *counts, duration(totals.mean_first_token_ms), duration(totals.mean_duration_ms), cost


def duration(ms: float | None) -> str:
    if ms is None:
        return "-"
    return f"{ms:.0f} ms" if ms < 999.5 else f"{ms / 1000:.1f} s"
