"""The tool loop: ask the model, run the calls that it makes, feed the results back, until it answers."""

import logging
from collections.abc import Callable, Generator
from typing import TypeVar

from msgspec.structs import replace

from jan_api.conversation import Block, Message, Prompt, Text, ToolCall, ToolChoice
from jan_api.errors import FieldError, GatewayError, TurnsExhausted
from jan_api.events import (
    Batches,
    BlockEnd,
    BlockStart,
    Delta,
    Event,
    Finish,
    Reply,
    Start,
    Usage,
    collect,
)
from jan_api.tools.policy import Offer
from jan_api.tools.runner import Runner

T = TypeVar("T")
Steps = Generator[list[Event] | None, None, T]
log = logging.getLogger("jan_api")

_DEFAULT_TURNS = 8
_MOST_TURNS = 20
_AUTO = ToolChoice("auto")


def read_max_turns(value: object) -> int:
    """As in Jan, anything but a whole number from 0 up means the default."""
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        return _DEFAULT_TURNS
    return min(max(value, 1), _MOST_TURNS)


def demands_call(choice: ToolChoice | None) -> bool:
    return choice is not None and choice.mode in ("required", "named")


def not_on_offer() -> FieldError:
    return FieldError("tool_choice", "demands a tool that the gateway does not offer")


def run_loop(
    prompt: Prompt,
    ask: Callable[[Prompt], Batches],
    runner: Runner,
    *,
    max_turns: int,
    live: bool,
) -> Steps[None]:
    """One stream for all turns, without the calls. Unless `live`, it has only the last turn's content."""
    # Remarks from earlier turns would spoil an answer that has to be JSON.
    loop = _Loop(ask, runner, TurnMerger(live and prompt.output_format is None))
    try:
        yield from loop.run(prompt, max_turns)
    except GatewayError as error:
        if not runner.has_run_tools:
            raise
        raise _not_to_be_retried(error) from None
    except Exception as error:
        if not runner.has_run_tools:
            raise
        log.exception("%s: the tool loop failed", runner.call.id)
        raise GatewayError(500, "The gateway failed after running tools.", should_retry=False) from error


def _not_to_be_retried(error: GatewayError) -> GatewayError:
    """A retry would run the tools again. A copy, since one error can cancel many calls."""
    final = type(error).__new__(type(error), *error.args)
    vars(final).update(vars(error), should_retry=False, retry_after=None)
    if final.status == 503:  # Front proxies send these on to another gateway.
        final.status = 502
    return final


class TurnMerger:
    """Makes one answer for the client out of the event streams of one request's turns.

    It hides tool calls, and every `Start` and `Finish` but the outer ones. Unless `live`, it holds each
    turn's content back, and lets only the last turn's through.
    """

    def __init__(self, live: bool) -> None:
        self._live = live
        self._start: Start | None = None
        self._started = False
        self._held: list[Event] = []
        self._in_call = False
        self._has_text = False
        self._new_turn = False

    def show(self, batch: list[Event]) -> list[Event] | None:
        """What the client gets for one batch of a turn: events, or else a tick."""
        shown: list[Event] = []
        for event in batch:
            if isinstance(event, Start):
                self._start, self._held, self._new_turn = event, [], True
                continue
            # The response's headers go out with `Start`, so it waits for real output.
            if not self._started:
                self._started = True
                shown.append(self._start or Start())
            if not isinstance(event, Finish):
                (shown if self._live else self._held).extend(self._content(event))
        return shown or None

    def finish(self, finish: Finish) -> list[Event]:
        # No call is left for the client to run, whatever the upstream said.
        return [*self._held, replace(finish, reason="end") if finish.reason == "tool_calls" else finish]

    def _content(self, event: BlockStart | Delta | BlockEnd) -> list[Event]:
        if isinstance(event, BlockStart):
            self._in_call = isinstance(event.block, ToolCall)
            if isinstance(event.block, Text):
                # Chat clients join all text, so one turn's last word would run into the next one's first.
                apart = self._live and self._has_text and self._new_turn
                self._has_text, self._new_turn = True, False
                return [event, Delta("\n\n")] if apart else [event]
        return [] if self._in_call else [event]


class _Loop:
    """The turns of one request. It belongs to that request's thread."""

    def __init__(self, ask: Callable[[Prompt], Batches], runner: Runner, merger: TurnMerger) -> None:
        self._ask = ask
        self._runner = runner
        self._merger = merger
        self._usage = Usage()

    def run(self, prompt: Prompt, max_turns: int) -> Steps[None]:
        offer = yield from self._await_offer(prompt.tool_choice)
        # A demand for a call holds for the first turn only, or the model could never answer.
        choice = (prompt.tool_choice or _AUTO) if offer.tools else None
        prompt = replace(prompt, tools=offer.tools, tool_choice=choice)
        for turn in range(1, max_turns + 1):
            reply = yield from self._take_turn(prompt)
            requests = [block for block in reply.blocks if isinstance(block, ToolCall)]
            if not requests or reply.finish.reason == "refusal":
                yield self._merger.finish(reply.finish)
                return
            if turn == max_turns:
                exhausted = TurnsExhausted()
                exhausted.last_response = reply
                raise exhausted
            results = yield from self._run_calls(requests, offer, cut_off=reply.finish.reason == "length")
            messages = [*prompt.messages, Message("assistant", [*reply.blocks]), Message("tool", results)]
            prompt = replace(prompt, messages=messages, tool_choice=_AUTO if offer.tools else None)

    def _await_offer(self, choice: ToolChoice | None) -> Steps[Offer]:
        if choice and choice.mode == "none":
            return Offer()
        demanded = choice.name if choice and choice.mode == "named" else None
        offer = yield from self._runner.offer(demanded)
        if demands_call(choice) and not offer.has(demanded):
            raise not_on_offer()
        return offer

    def _take_turn(self, prompt: Prompt) -> Steps[Reply]:
        """The reply's `Finish` speaks for the whole loop so far."""
        self._runner.call.raise_if_cancelled()
        events: list[Event] = []
        batches = self._ask(prompt)
        try:
            for batch in batches:
                events += batch or ()
                yield self._merger.show(batch or [])
        finally:
            if isinstance(batches, Generator):
                batches.close()
        reply = collect(events)
        self._usage += reply.finish.usage
        extension = reply.finish.extension | {"jan_tool_calls": self._runner.report}
        return replace(reply, finish=replace(reply.finish, usage=self._usage, extension=extension))

    def _run_calls(self, requests: list[ToolCall], offer: Offer, cut_off: bool) -> Steps[list[Block]]:
        jobs = [self._runner.job(request, offer.origins.get(request.name)) for request in requests]
        yield from self._runner.run(jobs, cut_off=cut_off)
        return [job.result() for job in jobs]
