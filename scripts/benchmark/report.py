"""Markdown for docs/performance.md on stdout, and progress on stderr."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """A figure beside its target. One that `is_timing` depends on the machine, so tests leave it alone."""

    what: str
    measured: str
    target: str = ""
    is_met: bool = True
    is_timing: bool = False


def figure(value: float, unit: str = "") -> str:
    """About three significant digits."""
    decimals = 0 if abs(value) >= 100 or isinstance(value, int) else 1 if abs(value) >= 10 else 2
    return f"{value:,.{decimals}f} {unit}".rstrip()


def at_most(what: str, value: float, limit: float, unit: str = "") -> Finding:
    target = f"at most {limit:,g} {unit}".rstrip() if limit else "0"
    return Finding(what, figure(value, unit), target, value <= limit, is_timing=unit in ("s", "ms"))


def at_least(what: str, value: float, limit: float) -> Finding:
    return Finding(what, figure(value), f"at least {limit:,g}", value >= limit)


def progress(message: str) -> None:
    print(f"... {message}", file=sys.stderr, flush=True)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"### {title}\n\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def print_findings(title: str, findings: Sequence[Finding]) -> bool:
    """Whether every target is met."""
    rows = [
        (
            finding.what,
            finding.measured,
            finding.target,
            finding.target and ("yes" if finding.is_met else "**no**"),
        )
        for finding in findings
    ]
    print_table(title, ("", "Measured", "Target", "Met"), rows)
    return all(finding.is_met for finding in findings)
