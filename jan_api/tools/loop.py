"""The tool loop: ask the model, run the calls to our tools, feed the results back, until it answers."""

import logging
from collections.abc import Callable, Generator
from contextlib import closing
from itertools import dropwhile
from typing import TypeVar

from msgspec.structs import replace

from jan_api.conversation import Block, Message, Prompt, Text, Tool, ToolCall, ToolChoice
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
from jan_api.tools.policy import Origin
from jan_api.tools.runner import Runner

T = TypeVar("T")
Steps = Generator[list[Event] | None, None, T]
log = logging.getLogger("jan_api")

_DEFAULT_TURNS = 8
MOST_TURNS = 20
_AUTO = ToolChoice("auto")


def read_max_turns(value: object, default: int = _DEFAULT_TURNS) -> int:
    """As in Jan, anything but a whole number from 0 up means the default."""
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        return default
    return min(max(value, 1), MOST_TURNS)


def demands_call(choice: ToolChoice | None) -> bool:
    return choice is not None and choice.mode in ("required", "named")


def not_on_offer() -> FieldError:
    return FieldError("tool_choice", "demands a tool that the gateway does not offer")


class OwnTools:
    """The tools that the gateway runs for one request: here all that its key may use, unseen by the client.

    It belongs to the request's thread. Its generators yield ticks, and events for the client.
    """

    # The client is shown every turn, with its calls.
    is_shown = False
    # The model also has tools that the client runs.
    is_shared = False

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._tools: tuple[Tool, ...] = ()
        self._origins: dict[str, Origin] = {}

    def owns(self, name: str) -> bool:
        return True

    def begin(self, prompt: Prompt, *, is_last: bool) -> Steps[Prompt]:
        """The prompt for the first turn."""
        choice = prompt.tool_choice or _AUTO
        if choice.mode != "none":
            demanded = choice.name if choice.mode == "named" else None
            offer = yield from self.runner.offer(demanded)
            if demands_call(choice) and not offer.has(demanded):
                raise not_on_offer()
            self._tools, self._origins = offer.tools, offer.origins
        return replace(prompt, tools=self._tools, tool_choice=choice if self._tools else None)

    def next_turn(self, prompt: Prompt, *, is_last: bool) -> Prompt:
        """A demand for a call holds for the first turn only, or the model could never answer."""
        return replace(prompt, tool_choice=_AUTO if self._tools else None)

    def run(self, calls: list[ToolCall], *, cut_off: bool) -> Steps[list[Block]]:
        """Takes a turn's calls from the first of ours on. One that gets no result is left to the client."""
        jobs = [self.runner.job(call, self._origins.get(call.name)) for call in calls]
        yield from self.runner.run(jobs, cut_off=cut_off)
        return [job.result() for job in jobs]


def run_loop(
    prompt: Prompt, ask: Callable[[Prompt], Batches], tools: OwnTools, *, max_turns: int, is_stream: bool
) -> Steps[None]:
    """One stream for all turns. It ends when the model answers, or leaves the client something to do."""
    # Remarks from earlier turns would spoil an answer that has to be JSON.
    live = (is_stream or tools.is_shown) and prompt.output_format is None
    loop, runner = _Loop(ask, tools, TurnMerger(tools, live=live)), tools.runner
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

    It hides every `Start` and `Finish` but the outer ones, and a turn's calls from the first of ours on,
    which `OwnTools` may show. Unless `live`, it lets only the last turn's content through.
    """

    def __init__(self, tools: OwnTools, *, live: bool) -> None:
        self._tools = tools
        self._live = live
        self._start: Start | None = None
        self._started = False
        self._held: list[Event] = []
        # The part of those that outlasts a turn.
        self._added: list[Event] = []
        self._is_hiding = self._hides_calls = False
        self._has_text = False
        self._new_turn = False

    def show(self, batch: list[Event]) -> list[Event] | None:
        """What the client gets for one batch of a turn: events, or else a tick."""
        shown: list[Event] = []
        for event in batch:
            if isinstance(event, Start):
                self._start, self._held = event, [*self._added]
                self._new_turn, self._hides_calls = True, False
                continue
            # The response's headers go out with `Start`, so it waits for real output.
            if not self._started:
                self._started = True
                shown.append(self._start or Start())
            if not isinstance(event, Finish):
                self._held += self._content(event)
        if self._live and self._started:
            shown += self._held
            self._held, self._added = [], []
        return shown or None

    def add(self, steps: Steps[T]) -> Steps[T]:
        """Puts what `OwnTools` shows into the answer."""
        with closing(steps):
            try:
                while True:
                    events = next(steps) or []
                    self._held += events
                    self._added += events
                    yield self.show([])
            except StopIteration as stop:
                result: T = stop.value
                return result

    def finish(self, finish: Finish, *, has_calls: bool) -> list[Event]:
        """`has_calls` says whether any is left for the client to run, whatever the upstream said."""
        is_wrong = finish.reason == "tool_calls" and not has_calls
        return [*self._held, replace(finish, reason="end") if is_wrong else finish]

    def _content(self, event: BlockStart | Delta | BlockEnd) -> list[Event]:
        if isinstance(event, BlockStart):
            self._is_hiding = False
            if isinstance(event.block, ToolCall):
                self._is_hiding = self._hides_calls = self._hides_calls or self._tools.owns(event.block.name)
            elif isinstance(event.block, Text) and not self._tools.is_shown:
                # Chat clients join all text, so one turn's last word would run into the next one's first.
                apart = self._live and self._has_text and self._new_turn
                self._has_text, self._new_turn = True, False
                return [event, Delta("\n\n")] if apart else [event]
        return [] if self._is_hiding else [event]


class _Loop:
    """The turns of one request. It belongs to that request's thread."""

    def __init__(self, ask: Callable[[Prompt], Batches], tools: OwnTools, merger: TurnMerger) -> None:
        self._ask = ask
        self._tools = tools
        self._merger = merger
        self._usage = Usage()

    def run(self, prompt: Prompt, max_turns: int) -> Steps[None]:
        tools, merger = self._tools, self._merger
        prompt = yield from merger.add(tools.begin(prompt, is_last=max_turns == 1))
        for turn in range(1, max_turns + 1):
            reply = yield from self._take_turn(prompt)
            calls = [block for block in reply.blocks if isinstance(block, ToolCall)]
            has_theirs = not all(tools.owns(call.name) for call in calls)
            hidden = list(dropwhile(lambda call: not tools.owns(call.name), calls))
            if not hidden or reply.finish.reason == "refusal":
                break
            if turn == max_turns and not has_theirs:
                exhausted = TurnsExhausted()
                exhausted.last_response = reply
                raise exhausted
            results = yield from merger.add(tools.run(hidden, cut_off=reply.finish.reason == "length"))
            if len(results) < len(calls):
                break
            messages = [*prompt.messages, Message("assistant", [*reply.blocks]), Message("tool", results)]
            prompt = tools.next_turn(replace(prompt, messages=messages), is_last=turn + 1 == max_turns)
        yield merger.finish(reply.finish, has_calls=has_theirs)

    def _take_turn(self, prompt: Prompt) -> Steps[Reply]:
        """The reply's `Finish` speaks for the whole loop so far."""
        runner = self._tools.runner
        runner.call.raise_if_cancelled()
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
        if self._tools.is_shared:
            # An agent takes the input for the size of its conversation, and a sum would make it compact.
            self._usage = Usage(output=self._usage.output, reasoning=self._usage.reasoning)
        self._usage += reply.finish.usage
        extension = reply.finish.extension | {"jan_tool_calls": runner.report}
        return replace(reply, finish=replace(reply.finish, usage=self._usage, extension=extension))
