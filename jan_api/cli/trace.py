"""`jan-api trace`: one call, from the running gateway, or else from the usage log."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import click
import msgspec

from jan_api.cli.options import gateway_options
from jan_api.cli.running import RunningGateway
from jan_api.cli.tables import count, print_json
from jan_api.cli.usage import duration, reading_usage
from jan_api.config.source import ConfigSource
from jan_api.money import cost_in_words
from jan_api.telemetry import usage_log
from jan_api.telemetry.row import AttemptRow, Row
from jan_api.telemetry.text import printable
from jan_api.telemetry.usage_log import LATEST

_PRICED_BY = {
    "provider": "as the provider reported",
    "config": "at the config's price",
    "public": "at the public price",
}
_BODY_TITLES = {
    "client_request": "From the client",
    "upstream_request": "To the upstream, attempt {attempt}",
    "upstream_answer": "From the upstream, attempt {attempt}",
    "client_answer": "To the client",
}
# A shorter pause is the gateway's own work.
_NOTABLE_MS = 100


def _read_id(_context: click.Context, _option: click.Parameter, text: str) -> str:
    if not re.fullmatch(rf"req_\w{{1,64}}|{LATEST}", call_id := text.strip().lower(), re.ASCII):
        raise click.BadParameter("give a response's x-request-id, which starts with req_")
    return call_id


@click.command("trace")
@click.argument("call_id", metavar="[ID]", default=LATEST, callback=_read_id)
@gateway_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(source: ConfigSource, call_id: str, as_json: bool) -> None:
    """Show one call's wait and attempts. ID is its x-request-id; the default is the latest call."""
    trace = _find(source, call_id)
    if as_json:
        print_json(trace)
        return
    row = msgspec.convert(trace["call"], Row)
    lines = list(_describe_call(row, in_flight=trace["in_flight"]))
    for number, attempt in enumerate(row.attempt_list, 1):
        is_last = number == len(row.attempt_list)
        lines += ["", *_describe_attempt(number, attempt, row.failure if is_last else "")]
    for body in trace["bodies"]:
        title = _BODY_TITLES[body["kind"]].format_map(body)
        lines += ["", f"--- {title} ({count(body['size'], 'byte')})", *_body_lines(body["text"])]
    if trace["capture"] and not trace["bodies"]:
        lines += ["", f"Its bodies are not among those of the last {count(trace['capture'], 'call')}."]
    click.echo("\n".join(map(printable, lines)))


def _find(source: ConfigSource, call_id: str) -> Any:
    """Only the gateway has bodies and calls in flight, but the usage log answers without it."""
    gateway = RunningGateway(source)
    try:
        return gateway.ask("GET", f"/status/trace/{call_id}", key=gateway.admin_key())
    except click.ClickException as failure:
        path = usage_log.usage_path(source.load(needs=("server.data_dir",)).server.data_dir)
        with reading_usage(path) as db:
            row = usage_log.find(db, call_id)
        if row is None:
            absent = usage_log.no_such_call(call_id)
            raise click.ClickException(
                absent if absent in failure.message else f"{absent}\n{failure.message}"
            ) from None
        click.echo(f"This is from the usage log alone. {failure.message}\n", err=True)
    return {"call": msgspec.to_builtins(row), "in_flight": False, "capture": 0, "bodies": []}


def _describe_call(row: Row, *, in_flight: bool) -> Iterator[str]:
    began = datetime.fromtimestamp(row.ended_at - row.duration_ms / 1000, UTC)
    yield f"{row.id}  {began:%Y-%m-%d %H:%M:%S} UTC  {row.route}{', streamed' if row.stream else ''}"
    yield _field("Key", row.key_name or "(none)")
    yield _field("Model", row.model_asked or "(none)")
    outcome = "in flight" if in_flight else str(row.status)
    yield _field("Outcome", f"{outcome}: {row.failure}" if row.failure else outcome)
    times = [f"{duration(row.duration_ms)} {'so far' if in_flight else 'in all'}"]
    times.append(f"{duration(row.queued_ms)} in the queue" if row.queued_ms else "no wait in the queue")
    if row.first_token_ms is not None:
        times.append(f"first token at {duration(row.first_token_ms)}")
    yield _field("Time", ", ".join(times))
    if row.tool_calls:
        yield _field("Tools", count(row.tool_calls, "call"))
    # An attempt's tokens are known only at its end.
    if not in_flight:
        yield _field("Tokens", _tokens(row, sum(it.cache_write_tokens for it in row.attempt_list)))
        yield _field("Cost", cost_in_words(row.cost_nanos, is_partial=row.unpriced_tokens > 0))


def _describe_attempt(number: int, attempt: AttemptRow, final_failure: str) -> Iterator[str]:
    spoken = f"spoken to in {attempt.dialect}" if attempt.dialect else "nothing sent"
    yield f"Attempt {number}: {attempt.member}, {spoken}"
    unless_failed = "under way" if attempt.ended_ms is None else "answered"
    yield _field("Outcome", attempt.failure or final_failure or unless_failed)
    moments = {"began": attempt.began_ms, "sent": attempt.sent_ms}
    if (attempt.sent_ms or 0) < attempt.began_ms + _NOTABLE_MS:
        del moments["sent"]
    moments |= {"first token": attempt.first_token_ms, "ended": attempt.ended_ms}
    yield _field(
        "Time", ", ".join(f"{name} at {duration(ms)}" for name, ms in moments.items() if ms is not None)
    )
    for name, listed in (("Repairs", attempt.repairs), ("Dropped", attempt.dropped)):
        if listed:
            yield _field(name, listed.replace(",", ", "))
    if attempt.input_tokens or attempt.output_tokens:
        tokens = _tokens(attempt, attempt.cache_write_tokens)
        yield _field("Tokens", f"{tokens}, estimated" if attempt.is_estimate else tokens)
        cost = cost_in_words(attempt.cost_nanos)
        yield _field("Cost", f"{cost}, {_PRICED_BY[attempt.priced_by]}" if attempt.priced_by else cost)


def _field(name: str, value: str) -> str:
    return f"  {name:<9}{value}"


def _tokens(used: Row | AttemptRow, written: int) -> str:
    parts = {"cached": used.cached_tokens, "written to the cache": written}
    cache = ", ".join(f"{number:,} {name}" for name, number in parts.items() if number)
    return f"{used.input_tokens:,} in{f' ({cache})' if cache else ''}, {used.output_tokens:,} out"


def _body_lines(text: str) -> list[str]:
    with suppress(ValueError, RecursionError):
        text = msgspec.json.format(text)
    # Indented, so that no body can pass for a line of ours.
    return [f"  {line}".rstrip() for line in text.rstrip().split("\n")]
