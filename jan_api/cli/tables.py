"""Prints tables and JSON. Cells are plain text, whoever chose it."""

import re
import sys
from collections.abc import Iterable, Sequence

import click
import msgspec

from jan_api.telemetry.text import printable

_RAW_CONTROL = re.compile("[\\x7f-\\x9f\\u202a-\\u202e\\u2066-\\u2069]")
_STATE_COLOURS = {"green": "ok up loaded", "yellow": "warning cooling failing", "red": "down failed"}


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """In a pipe, no row is wrapped. A column headed State is coloured."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    colours = {state: colour for colour, states in _STATE_COLOURS.items() for state in states.split()}

    def cell(heading: str, text: str) -> Text:
        style = colours.get(text, "") if heading == "State" else ""
        return Text("\n".join(map(printable, text.split("\n"))), style)

    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(cell, headings, row))
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_json(value: object) -> None:
    """JSON may leave some control characters raw, and a terminal would obey them."""
    text = msgspec.json.format(msgspec.json.encode(value)).decode()
    click.echo(_RAW_CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
