"""The dispatch loop: queues for one member after another until one answers, and records each attempt."""

import time
from collections.abc import Generator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from jan_api.access.permit import Permit
from jan_api.call import Attempt, Call
from jan_api.dialects.infill import Infill
from jan_api.dialects.writing import Writer
from jan_api.errors import GatewayError, UpstreamError
from jan_api.events import Flow, Usage
from jan_api.gateway.answer import Answer
from jan_api.gateway.billing import Bill, PassedOver, explain_passing_over
from jan_api.gateway.passing import PassedAnswer
from jan_api.gateway.plan import Plan, find_remedy, plan
from jan_api.gateway.request import ClientRequest
from jan_api.gateway.tokens import estimate_input
from jan_api.http_client import HttpExchange, HttpFailure
from jan_api.quirks import Lesson
from jan_api.repairs.billing import remove_billing_line
from jan_api.routing.facts import Candidates, ModelFacts, Target
from jan_api.routing.failover import Failover, WouldLosePart, pause_after
from jan_api.routing.lineup import Lineup, needs_of, prefixes_of
from jan_api.routing.scheduler import Served, Ticket
from jan_api.runtime.state import Runtime
from jan_api.upstream.profiles import LLAMA_SERVER
from jan_api.upstream.provider import Upstream, tracing_headers
from jan_api.upstream.refusals import classify, find_lessons
from jan_api.wire import encode

_MOST_LESSONS = 5
_FIRST_TOKEN_SECONDS = 120
_LOCAL_FIRST_TOKEN_SECONDS = 1800
_WHOLE_ANSWER_SECONDS = 600
_COUNT_SECONDS = 10
_MAX_ERROR_BYTES = 2**20


class Dispatch:
    """Gets answers for one call from its candidates: one answer, or one for each turn of the tool loop.

    It belongs to the request's thread, and lasts as long as the call.
    """

    def __init__(
        self, runtime: Runtime, call: Call, request: ClientRequest, candidates: Candidates, permit: Permit
    ) -> None:
        self.call = call
        self.candidates = candidates
        self.writer: Writer = request.endpoint.dialect.writer(request.model, request.fields, request.prompt)
        # The frames of the answer come from our writer, which may therefore add to them.
        self.is_translating = False
        # Set for an answer that is passed on unread, once it comes.
        self.content_type = ""
        # The client gets events, among which there is room for a keep-alive or an error.
        self.sends_events = request.stream
        self._runtime = runtime
        self._permit = permit
        self._catalog = runtime.catalog
        self._endpoint = request.endpoint

    def answer(self, request: ClientRequest) -> Flow[Any]:
        """Bytes for the client, or for a turn of the tool loop, batches of events."""
        if request.prompt:
            request.prompt = self._runtime.signatures.restore(self.call.key_name, request.prompt)
            if request.prompt.compacts and self.candidates.can_fail_over:
                # Only its maker could read what a relayed compaction gives, so a summary is asked for.
                request.prompt = replace(request.prompt, source=None)
        lineup = Lineup(self.candidates, request.prompt, _kind_of(request), self._runtime)
        failover, queue = Failover(self.candidates, lineup), self._runtime.queue
        ticket, refusals = self._ticket(request), list[GatewayError]()
        while lineup.remaining:
            served = None
            try:
                if request.endpoint.takes_slot and not queue.join(ticket, lineup.options):
                    longest = _first_token_timeout(lineup.remaining[ticket.options[0].member])
                    yield from queue.wait(ticket, lineup.options, self.call, longest)
                target = lineup.remaining.pop(ticket.member or lineup.options(ticket)[0].member)
                if (last := (yield from self._try_member(request, target, failover, ticket))) is not None:
                    served = self._served(request) if ticket.prompt_tokens else None
                    return last
            except PassedOver as passed:
                refusals.append(passed.refusal)
            finally:
                queue.leave(ticket, served)
            self.call.attempts[-1].failed_over = bool(lineup.remaining)
            # It keeps the time that it has queued for, and no more.
            ticket.arrived += time.monotonic() - ticket.started
        if refusals:
            were_asked = len(refusals) < len({target.name for target in self.candidates.targets})
            raise explain_passing_over(refusals, failover.error() if were_asked else None)
        raise failover.error()

    def count_tokens(self, request: ClientRequest) -> Flow[bytes]:
        """Asks the member that would answer, else estimates. A failure is not held against its health."""
        if target := Lineup(self.candidates, None, "conversation", self._runtime).first():
            for key in self._catalog.health.order_keys(target, "conversation"):
                try:
                    with self.call.attempt(target.name, target.label) as attempt:
                        return (yield from self._count(request, target, key, attempt))
                except UpstreamError as failure:
                    if failure.cause == "route":
                        self._catalog.learn(
                            target, [Lesson("counts_tokens", False, request.endpoint.dialect.name)]
                        )
                    if failure.kind not in ("key", "rate"):
                        break
        assert request.prompt
        request.prompt = replace(request.prompt, messages=remove_billing_line(request.prompt.messages))
        return encode(request.endpoint.dialect.write_count(estimate_input(request)))

    def _ticket(self, request: ClientRequest) -> Ticket:
        """The prompt is measured only if there may be a choice of members, or a wait."""
        targets, key = self.candidates.targets, self.call.key_name
        ticket = Ticket(key, targets[0].facts.id if targets else "", time.monotonic())
        if len(targets) > 1 or any(it.facts.slots or it.facts.shared_context for it in targets):
            ticket.prompt_tokens = estimate_input(request) or 1
            if request.prompt:
                ticket.prefixes = prefixes_of(request.prompt, (key, ticket.model))
                ticket.output_limit = request.prompt.max_tokens
        return ticket

    def _served(self, request: ClientRequest) -> Served:
        attempt = self.call.attempts[-1]
        reading = attempt.first_output - attempt.sent if request.stream and attempt.first_output else None
        return Served(attempt.usage, self.call.elapsed() - attempt.sent, reading)

    def _try_member(
        self, request: ClientRequest, target: Target, failover: Failover, ticket: Ticket
    ) -> Flow[Any]:
        """Asks with one key after another. Returns None if the call is to queue again."""
        call, health, kind = self.call, self._catalog.health, _kind_of(request)
        keys = health.order_keys(target, kind)
        while True:
            call.raise_if_cancelled()
            try:
                last = yield from self._ask(request, target, keys[0], failover)
            except UpstreamError as failure:
                failure.let_go_of_frames()
                if failure.cause == "crowded":
                    self._runtime.queue.note_crowding(target.name)
                    ticket.alone_on = target.name
                step = None
                try:
                    step = failover.after(
                        target, failure, has_more_keys=len(keys) > 1, is_overdue=call.overdue
                    )
                finally:
                    # A failure that may pass is not yet a reason for other calls to go elsewhere.
                    if step != "again" and failure.kind in ("key", "rate", "down"):
                        health.note_failure(target, kind, keys[0], failure)
                        call.attempts[-1].cooled = True
                if step == "next_member":
                    return None
                if step == "again":
                    call.pause(pause_after(failure))
                else:
                    del keys[0]
            else:
                health.note_success(target, kind, keys[0])
                return last

    def _ask(self, request: ClientRequest, target: Target, key: int, failover: Failover) -> Flow[Any]:
        """Asks one member with one key, and again for as long as its refusals teach something."""
        call, lessons = self.call, list[Lesson]()
        self.is_translating = request.is_turn or request.endpoint.dialect not in target.facts.dialects
        while True:
            bill = Bill(request, target, self._permit, self._runtime.prices)
            with call.attempt(target.name, target.label, bill.pay) as attempt:
                yield from bill.hold(is_last=not failover.lineup.remaining)
                upstream, model_id = yield from self._runtime.locate(target, call)
                planned = plan(request, self._facts(target, model_id, lessons))
                try:
                    return (yield from self._send(request, target, upstream, key, planned, attempt, lessons))
                except UpstreamError as failure:
                    attempt.failure = failure.reason
                    if target.upstream is None and failure.kind == "down":
                        self._runtime.engines.report_failure(target.name)
                    if failure.too_late and failure.cause == "generation":
                        # For the client's own next try.
                        self._catalog.learn(target, find_lessons(failure, planned.dialect.name, None))
                    if failure.too_late or len(lessons) >= _MOST_LESSONS:
                        raise
                    # The exchange may have shown what the server is, so the facts are read again.
                    lesson = find_remedy(failure, request, self._facts(target, model_id, lessons), planned)
                    if lesson is None:
                        raise
                    loses_part = lesson.quirk in needs_of(request.prompt)
                    if loses_part and not (call.overdue or failover.lineup.may_lose_part(target)):
                        raise WouldLosePart(failure) from None
                    lessons.append(lesson)

    def _facts(self, target: Target, model_id: str, lessons: list[Lesson]) -> ModelFacts:
        facts = self._catalog.facts_of(target)
        return replace(facts, id=model_id, lessons=(*facts.lessons, *lessons))

    def _send(
        self,
        request: ClientRequest,
        target: Target,
        upstream: Upstream,
        key: int,
        planned: Plan,
        attempt: Attempt,
        lessons: list[Lesson],
    ) -> Flow[Any]:
        """One HTTP exchange: sends the plan, and reads the answer to its end."""
        call, answer = self.call, None
        self.is_translating = request.is_turn or planned.dialect is not request.endpoint.dialect
        is_streamed = request.stream and planned.quirks.streams
        seconds = max(_first_token_timeout(target), 0 if is_streamed else _WHOLE_ANSWER_SECONDS)
        attempt.sent, has_timed_out = call.elapsed(), False
        try:
            with (
                upstream.windows.hold(target.facts.id, planned.rewrite.window if planned.rewrite else None),
                self._runtime.capture.exchange(upstream.client, call, seconds) as exchange,
            ):
                yield from self._open(exchange, target, upstream, key, planned, attempt)
                if request.endpoint.does == "pass":
                    return (yield from self._pass(PassedAnswer(request, exchange, upstream, call), attempt))
                answer = Answer(request, planned, self.writer, exchange, upstream, call)
                self.is_translating = answer.is_translated
                return (yield from answer.read())
        except HttpFailure as failure:
            has_timed_out = failure.fault == "timeout" and not target.facts.is_local
            raise
        finally:
            if answer and answer.decoder.has_output:
                self._runtime.signatures.keep(call.key_name, answer.decoder.replayable())
                attempt.usage = answer.usage()
                attempt.is_estimate = not (answer.decoder.usage and answer.decoder.is_complete)
                # Only real output shows that they worked: some servers send their errors with a 200.
                if lessons or planned.is_trial:
                    spoken = [Lesson("is_spoken", True, planned.dialect.name)] if planned.is_trial else []
                    self._catalog.learn(target, lessons + spoken)
            elif (call.cancelled or call.failure or has_timed_out) and attempt.first_output is None:
                # The upstream has read the prompt, even if we hung up before any output came.
                attempt.usage = answer.usage() if answer else Usage(estimate_input(request))
                attempt.is_estimate = True
            elif answer and answer.decoder.is_done and answer.decoder.usage:
                # An empty answer is charged for too, as when it all went on hidden reasoning.
                attempt.usage = answer.decoder.usage

    def _pass(self, answer: PassedAnswer, attempt: Attempt) -> Flow[bytes]:
        self.content_type, self.sends_events = answer.content_type, answer.has_events
        try:
            return (yield from answer.read())
        finally:
            if answer.has_output:
                attempt.usage, attempt.is_estimate = answer.usage(), answer.reported is None

    def _count(self, request: ClientRequest, target: Target, key: int, attempt: Attempt) -> Flow[bytes]:
        # First, so that no engine is started only to find that it cannot count.
        planned = plan(request, self._catalog.facts_of(target))
        upstream, model_id = yield from self._runtime.locate(target, self.call)
        if model_id != target.facts.id:
            planned = plan(request, self._facts(target, model_id, []))
        with self._runtime.capture.exchange(upstream.client, self.call, _COUNT_SECONDS) as exchange:
            yield from self._open(exchange, target, upstream, key, planned, attempt)
            counted = yield from exchange.read_all(_MAX_ERROR_BYTES)
        with suppress(ValueError):
            msgspec.json.decode(counted, type=_Count)
            return counted
        raise UpstreamError("down", "sent a count that is not in its API's format")

    def _open(
        self,
        exchange: HttpExchange,
        target: Target,
        upstream: Upstream,
        key: int,
        planned: Plan,
        attempt: Attempt,
    ) -> Generator[None, None, None]:
        """Returns once the upstream has accepted the plan."""
        dialect, quirks = planned.dialect, planned.quirks
        headers = upstream.headers(upstream.keys[key], dialect, keep_alive=quirks.keep_alive)
        headers = tracing_headers(self.call) | headers
        if planned.headers:
            headers = dialect.add_headers(headers, planned.headers)
        attempt.dialect, attempt.dropped = dialect.name, planned.dropped
        path = upstream.client.target(planned.path, from_root=self._endpoint.is_at_root)
        if rewrite := planned.rewrite:
            attempt.dialect, path = rewrite.dialect, upstream.client.target(rewrite.path, from_root=True)
        yield from exchange.send("POST", path, headers, planned.body)
        if exchange.headers.get("server") == "llama.cpp" and not quirks.is_partial:
            self._catalog.learn(target, LLAMA_SERVER)
            quirks = replace(quirks, is_partial=True)
        if exchange.status != 200:
            failure = classify(exchange.status, upstream.redact(exchange.read_error()), exchange.headers)
            failure.dialect = attempt.dialect
            if failure.cause == "route" and (self._endpoint.does == "pass" or isinstance(rewrite, Infill)):
                raise _lacks_route(target, (rewrite or planned).path, failure)
            raise failure
        has_changed = quirks is not planned.quirks and planned.is_trial
        if has_changed and planned.prompt and not dialect.carries(planned.prompt, quirks):
            failure = UpstreamError("unfit", "would ignore a part of the request on this route")
            failure.answered = 200
            raise failure


class _Count(msgspec.Struct):
    input_tokens: int


def _lacks_route(target: Target, path: str, refusal: UpstreamError) -> UpstreamError:
    """A bare "Not Found" would read as if the gateway lacked it."""
    said = refusal.message[:200].rstrip(".")
    message = f"The server of `{target.name}` has no {path} for it ({said}). Use a model whose server has."
    if path == "/fim/completions":
        message += " llama.cpp fills a gap on /infill; it and Ollama also do on /completions with a `suffix`."
    failure = UpstreamError("unfit", message, status=404, reason=refusal.reason)
    failure.cause, failure.code, failure.param = "route", "route_not_supported", "model"
    return failure


def _first_token_timeout(target: Target) -> float:
    usual = _LOCAL_FIRST_TOKEN_SECONDS if target.facts.profile.is_local else _FIRST_TOKEN_SECONDS
    return (target.upstream and target.upstream.provider.first_token_timeout) or usual


def _kind_of(request: ClientRequest) -> str:
    """A member that cannot embed may still chat, so cooldowns are kept apart by kind of request."""
    return "conversation" if request.prompt else request.endpoint.path
