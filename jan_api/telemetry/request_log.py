"""One line on stderr for each request, and one for each of its tool calls."""

import select
import sys
import time
from collections.abc import Iterator
from functools import lru_cache

from jan_api.money import cost_in_words
from jan_api.telemetry.row import Finished
from jan_api.telemetry.text import NAME_LIMIT, printable

_FAILED_LIMIT = 1000


def write_lines(finished: list[Finished]) -> None:
    """Bypasses `logging`, which would cost more than all the rest of a call's bookkeeping."""
    # A pipe keeps a write of up to PIPE_BUF bytes whole, so the lines of several workers never mix.
    chunk, room = "", select.PIPE_BUF
    for line in _lines(finished):
        size = len(line.encode())
        if chunk and size > room:
            _emit(chunk)
            chunk, room = "", select.PIPE_BUF
        chunk += line
        room -= size
    if chunk:
        _emit(chunk)


def _emit(chunk: str) -> None:
    sys.stderr.write(chunk)
    sys.stderr.flush()


def _lines(finished: list[Finished]) -> Iterator[str]:
    second, stamp = -1, ""
    for call in finished:
        row = call.row
        if second != int(row.ended_at):
            second = int(row.ended_at)
            stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(second))
        for run in call.tool_runs:
            server, tool = (_value(printable(name, NAME_LIMIT)) for name in (run.server, run.tool))
            approval = f" approval={run.approval}" if run.approval else ""
            yield (
                f"{stamp} {row.id} TOOL server={server} tool={tool} "
                f"outcome={run.outcome}{approval} duration={round(run.duration_ms)}ms\n"
            )
        method = _value(printable(call.method, 20))
        yield f"{stamp} {row.id} {method} {row.route or '-'} {row.status}{_fields(call)}\n"


def _fields(call: Finished) -> str:
    row, dropped = call.row, call.dropped
    text = f" key={_value(row.key_name)}" if row.key_name else ""
    if row.model_asked or row.model_used:
        text += f" model={_value(row.model_asked)} used={_value(row.model_used)}"
    if row.queued_ms:
        text += f" queued={round(row.queued_ms)}ms"
    if row.first_token_ms is not None:
        text += f" ttft={round(row.first_token_ms)}ms"
    text += f" duration={round(row.duration_ms)}ms"
    if row.model_used or row.input_tokens:
        text += f" in={row.input_tokens} cached={row.cached_tokens} out={row.output_tokens}"
    if row.cost_nanos:
        text += f" cost={cost_in_words(row.cost_nanos, is_partial=row.unpriced_tokens > 0)}"
    if row.attempts > 1:
        text += f" attempts={row.attempts}"
    if len(row.attempt_list) > 1:
        failed = "; ".join(f"{it.member}: {it.failure}" for it in row.attempt_list if it.failure)
        if failed and failed != row.failure:
            text += f" failed={_value(printable(failed, _FAILED_LIMIT))}"
    if dropped:
        text += f" dropped={_value(printable(','.join(dropped), NAME_LIMIT))}"
    if repairs := [kind for attempt in call.attempts for kind in attempt.repairs]:
        text += f" repairs={','.join(dict.fromkeys(repairs))}"
    if row.failure:
        text += f" error={_value(row.failure)}"
    return text


# The same few names come again and again.
@lru_cache(maxsize=256)
def _value(text: str) -> str:
    """Quotes text that could pass for more than one field."""
    if " " in text or '"' in text or "=" in text or "\\" in text:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return text or "-"
