"""`jan-api status`."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import click

from jan_api.cli.options import gateway_options
from jan_api.cli.running import RunningGateway
from jan_api.cli.tables import count, print_json, print_table
from jan_api.config.source import ConfigSource
from jan_api.money import cost_in_words, to_nanos
from jan_api.telemetry.text import printable

_FAILURES_SHOWN = 5


@click.command("status")
@gateway_options
@click.option("--json", "as_json", is_flag=True, help="Print everything that the status page shows, as JSON.")
def command(source: ConfigSource, as_json: bool) -> None:
    """Show how the running gateway is doing."""
    gateway = RunningGateway(source)
    status = gateway.ask("GET", "/status/data?range=24h", key=gateway.admin_key())
    if as_json:
        print_json(status)
        return
    for line in _summary(gateway.url, status):
        click.echo(printable(line))
    if parts := list(_parts(status)):
        click.echo()
        print_table(("Kind", "Name", "State", "Details"), parts)
    if failures := status["failures"][:_FAILURES_SHOWN]:
        click.echo()
        rows = [_failure(row, status["now"]) for row in failures]
        print_table(("Failed", "Model", "Status", "Reason"), rows)


def _summary(url: str, status: dict[str, Any]) -> Iterator[str]:
    uptime = _span(status["now"] - status["started_at"])
    health = status["health"]["summary"]
    yield f"jan-api {status['version']} at {url}{status['prefix']}, up {uptime}: {health}"
    sizes = count(len(status["models"]), "model"), count(status["workers"], "worker")
    yield f"{', '.join(sizes)}, {count(status['in_flight'], 'call')} in flight"
    for load in status["queue"]:
        if load["waiting"]:
            yield f"Queued for {load['model']}: {count(load['waiting'], 'call')}, behind {load['running']}"
    total = status["usage"]["total"]
    tokens = count(total["input_tokens"] + total["output_tokens"], "token")
    calls = f"{count(total['requests'], 'request')}, {count(total['errors'], 'error')}"
    cost = cost_in_words(_nanos(total["cost_usd"]), is_partial=total["unpriced_tokens"] > 0)
    yield f"Last 24 hours: {calls}, {tokens}, cost {cost}"
    for it in status["budgets"]:
        spent, limit = (cost_in_words(_nanos(it[name])) for name in ("spent_usd", "limit_usd"))
        yield f"Budget of the {it['kind']} {it['name']}: {spent} of {limit} a {it['per']}"
    if status["capture"]:
        yield f"Capture is on: each worker keeps the bodies of its last {count(status['capture'], 'call')}"
    if waiting := len(status["approvals"]):
        yield f"Waiting for approval: {count(waiting, 'tool call')}; see `jan-api approvals`"
    yield from (f"Problem: {problem}" for problem in status["problems"])


def _nanos(usd: float | None) -> int | None:
    return None if usd is None else to_nanos(usd)


def _parts(status: dict[str, Any]) -> Iterator[tuple[str, str, str, str]]:
    for row in status["providers"]:
        models = count(row["models"], "hosted model" if row["hosted"] else "local model")
        yield "provider", row["name"], row["state"], row["problem"] or models
    for row in status["engines"]:
        yield "engine", row["name"], row["state"], row["problem"] or count(len(row["models"]), "model")
        for model in row["models"]:
            if model["state"] != "unloaded":
                yield "model", model["id"], model["state"], model["problem"] or ""
    for row in status["tool_servers"]:
        yield "MCP server", row["name"], row["state"], row["problem"] or count(len(row["tools"]), "tool")


def _failure(row: dict[str, Any], now: float) -> tuple[str, ...]:
    return f"{_span(now - row['ended_at'])} ago", row["model_asked"], str(row["status"]), _causes(row)


def _causes(row: dict[str, Any]) -> str:
    """As on the page: why each attempt failed; and why the call did, unless that says no more."""
    failed = [attempt for attempt in row["attempt_list"] if attempt["failure"]]
    lines = [f"{attempt['member']}: {attempt['failure']}" for attempt in failed]
    if not any(attempt["failure"] in row["failure"] for attempt in failed):
        lines.append(row["failure"])
    return "\n".join(dict.fromkeys(lines))


def _span(seconds: float) -> str:
    return str(timedelta(seconds=max(0, round(seconds))))
