"""What is kept of a call and its attempts. It has no place for a prompt, an answer or a key."""

from msgspec import Struct

from jan_api.call import Attempt, Call, ToolRun
from jan_api.errors import CLIENT_LEFT
from jan_api.money import MOST_TOKENS, known_cost
from jan_api.telemetry.text import NAME_LIMIT, without_keys

_FAILURE_LIMIT = 600


class AttemptRow(Struct, gc=False):
    """One attempt as the usage log keeps it: by position, so a new field goes last, with a default."""

    member: str
    dialect: str
    failure: str
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    # Since the call began.
    began_ms: float
    first_token_ms: float | None
    ended_ms: float | None
    # Their kinds, with commas between.
    repairs: str = ""
    # Billionths of a dollar, at the prices of that moment. None is unknown.
    cost_nanos: int | None = None
    priced_by: str = ""
    cache_write_tokens: int = 0
    # Later than `began_ms` if its model had to be loaded.
    sent_ms: float | None = None
    dropped: str = ""
    is_estimate: bool = False


class Row(Struct, gc=False):
    """One call as the usage log keeps it, column by column. It is made once, and then only read.

    For a call in flight, `ended_at` is now.
    """

    id: str
    ended_at: float
    route: str
    key_name: str
    model_asked: str
    model_used: str
    status: int
    failure: str
    stream: bool
    # Those that were sent.
    attempts: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    tool_calls: int
    first_token_ms: float | None
    duration_ms: float
    # Empty in a row from format 1.
    attempt_list: list[AttemptRow]
    # Its waits for a slot.
    queued_ms: float | None = None
    # What became of each tool call that waited for an operator, with commas between.
    approvals: str | None = None
    # What its attempts are known to have cost, and the input and output tokens that this covers.
    cost_nanos: int | None = None
    priced_tokens: int | None = None

    @property
    def unpriced_tokens(self) -> int:
        return self.input_tokens + self.output_tokens - (self.priced_tokens or 0)

    @property
    def failed(self) -> bool:
        return self.status >= 400 and self.status != CLIENT_LEFT


class Finished(Struct, gc=False):
    """What the log and the metrics need. The call itself may hold an error, and through it the request."""

    row: Row
    method: str
    attempts: list[Attempt]
    tool_runs: list[ToolRun]
    dropped: list[str]


def row_of(call: Call, seconds: float) -> Row:
    """The call as it stands `seconds` after it began. Its model, tokens and first token are its attempts'."""
    attempts = list(map(_attempt_row, call.attempts))
    sent = input_tokens = cached_tokens = output_tokens = cost = unpriced = 0
    first_token_ms = None
    for attempt, record in zip(attempts, call.attempts, strict=True):
        sent += attempt.dialect != ""
        input_tokens += attempt.input_tokens
        cached_tokens += attempt.cached_tokens
        output_tokens += attempt.output_tokens
        if attempt.cost_nanos is None:
            unpriced += attempt.input_tokens + attempt.output_tokens
        else:
            cost += attempt.cost_nanos
        # The client never saw the output of an attempt that another took over from.
        if first_token_ms is None and not record.failed_over:
            first_token_ms = attempt.first_token_ms
    since = call.queued_since
    queued = call.queued_seconds + (0 if since is None else max(seconds - since, 0))
    return Row(
        call.id,
        call.started_at + seconds,
        call.route,
        call.key_name,
        without_keys(call.model_asked, NAME_LIMIT),
        attempts[-1].member if attempts else "",
        call.status,
        call.failure and without_keys(call.failure, _FAILURE_LIMIT),
        call.stream,
        sent,
        input_tokens,
        cached_tokens,
        output_tokens,
        len(call.tool_runs),
        first_token_ms,
        _milliseconds(seconds),
        attempts,
        _milliseconds(queued) if queued else None,
        ",".join([run.approval for run in call.tool_runs if run.approval]) or None,
        known_cost(cost, unpriced),
        input_tokens + output_tokens - unpriced,
    )


def _attempt_row(attempt: Attempt) -> AttemptRow:
    usage = attempt.usage
    return AttemptRow(
        without_keys(attempt.member, NAME_LIMIT),
        attempt.dialect,
        attempt.failure and without_keys(attempt.failure, _FAILURE_LIMIT),
        usage.input if 0 <= usage.input < MOST_TOKENS else 0,
        usage.cached if 0 <= usage.cached < MOST_TOKENS else 0,
        usage.output if 0 <= usage.output < MOST_TOKENS else 0,
        _milliseconds(attempt.began),
        attempt.first_output and _milliseconds(attempt.first_output),
        attempt.ended and _milliseconds(attempt.ended),
        ",".join(attempt.repairs),
        attempt.cost,
        attempt.priced_by,
        usage.cache_written if 0 <= usage.cache_written < MOST_TOKENS else 0,
        _milliseconds(attempt.sent) if attempt.sent else None,
        without_keys(",".join(attempt.dropped), NAME_LIMIT) if attempt.dropped else "",
        attempt.is_estimate,
    )


def _milliseconds(seconds: float) -> float:
    return int(seconds * 10_000) / 10
