"""Serves a request's hosted tools, web search and MCP servers, beside the tools that its client runs."""

from collections import Counter
from collections.abc import Callable, Container, Generator, Iterator, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from jan_api.cache import cached
from jan_api.conversation import (
    Block,
    Json,
    Message,
    Prompt,
    ServedCall,
    ServerTools,
    Source,
    Text,
    Tool,
    ToolCall,
    ToolChoice,
    WebSearch,
)
from jan_api.errors import FieldError
from jan_api.events import BlockEnd, BlockStart, Delta, Event
from jan_api.tools import search
from jan_api.tools.job import Job, read_arguments
from jan_api.tools.loop import OwnTools, Steps, demands_call, not_on_offer
from jan_api.tools.policy import Offer, Origin, is_of_server, qualified_name
from jan_api.tools.results import read_result
from jan_api.tools.runner import Runner, no_search, servers_down
from jan_api.tools.session import McpTool
from jan_api.wire import encode, new_id


class _Offered(Struct):
    """One tool that the model is offered in place of a hosted one."""

    origin: Origin
    # As its server describes it.
    tool: McpTool
    service: WebSearch | ServerTools


class HostedTools(OwnTools):
    """The tools that stand in for one request's `hosted` ones. The client is shown each of their calls.

    `search_origin` is the setting `tools.web_search`. `may_use` says which tools the key may ask for by name.
    `used_approvals` has those of the client's approvals under which a call has run already.
    """

    is_shown = True

    def __init__(
        self,
        runner: Runner,
        hosted: Sequence[Tool],
        search_origin: str,
        may_use: Callable[[Origin], bool],
        used_approvals: Container[str],
    ) -> None:
        super().__init__(runner)
        self._hosted = hosted
        self._search_origin = search_origin
        self._may_use = may_use
        self._used_approvals = used_approvals
        self._offered: dict[str, _Offered] = {}
        self._uses: Counter[str] = Counter()
        self._most_calls: int | None = None
        self._is_spent = False
        self._theirs: tuple[Tool, ...] = ()
        self._taken: set[str] = set()

    def owns(self, name: str) -> bool:
        """A name that nobody has is for the client to refuse, if it has tools."""
        return name in self._offered or not (self.is_shared or name in self._taken)

    def begin(self, prompt: Prompt, *, is_last: bool) -> Steps[Prompt]:
        offer, down = yield from self.runner.listing(self._is_needed)
        self._theirs = tuple(tool for tool in prompt.tools if tool not in self._hosted)
        self._taken = {tool.name for tool in self._theirs}
        self.is_shared, self._most_calls = any(not it.hosted for it in self._theirs), prompt.max_tool_calls
        ours: list[Tool] = []
        for tool in self._hosted:
            if isinstance(tool.service, ServerTools):
                ours += self._offer_server(tool.service, offer, down)
            else:
                ours += self._offer_search(tool, offer, down, prompt)
        self._tools = (*self._theirs, *ours)
        yield [event for call in self._listings(prompt) for event in _events(call)]
        if approved := [replace(call, form="mcp") for call in prompt.approved if self._is_offered(call)]:
            results = yield from self._run([*approved], cut_off=False)
            added = [Message("tool", results)]
        elif ours and (query := search.ordered_query(prompt)):
            call = ToolCall(new_id("call_"), ours[0].name, encode({"query": query}).decode())
            results = yield from self.run([call], cut_off=False)
            added = [Message("assistant", [call]), Message("tool", results)]
        elif is_last and not demands_call(prompt.tool_choice):
            return replace(prompt, tools=self._without_ours())
        else:
            return self._apply_choice(replace(prompt, tools=self._tools))
        return self.next_turn(replace(prompt, messages=[*prompt.messages, *added]), is_last=is_last)

    def next_turn(self, prompt: Prompt, *, is_last: bool) -> Prompt:
        """A model that has used our tools up goes without them, so that it has to answer."""
        tools = self._without_ours() if is_last or self._is_spent else self._tools
        return replace(prompt, tools=tools, tool_choice=ToolChoice("auto") if tools else None)

    def run(self, calls: list[ToolCall], *, cut_off: bool) -> Steps[list[Block]]:
        served = [self._serve(call, may_ask=not cut_off) for call in calls]
        shown = [call for call in served if isinstance(call, ServedCall) or not self.owns(call.name)]
        if shown and isinstance(shown[-1], ServedCall):
            shown[-1].ends_turn = True
        return (yield from self._run(served, cut_off=cut_off))

    def _without_ours(self) -> tuple[Tool, ...]:
        """A request that is left with a vendor's tools alone would be refused for any other model."""
        return self._theirs if self.is_shared else ()

    def _is_needed(self, server: str) -> bool:
        return any(
            it.service.label.casefold() == server.casefold()
            if isinstance(it.service, ServerTools)
            else is_of_server(self._search_origin, server)
            for it in self._hosted
        )

    def _offer_search(self, hosted: Tool, offer: Offer, down: list[str], prompt: Prompt) -> list[Tool]:
        if found := offer.find(self._search_origin):
            assert hosted.service
            return [search.search_tool(self._add(_Offered(*found, hosted.service), "web_search"))]
        if prompt.depends_on(hosted):
            raise no_search(down)
        self.runner.call.withheld.append(hosted.hosted)
        return []

    def _offer_server(self, wanted: ServerTools, offer: Offer, down: list[str]) -> list[Tool]:
        label = wanted.label.casefold()
        if missing := [name for name in down if name.casefold() == label]:
            raise servers_down(missing)
        usable = [(origin, tool) for origin, tool in offer.entries() if self._may_use(origin)]
        own = [(origin, tool) for origin, tool in usable if origin.server.casefold() == label]
        if not own:
            labels = ", ".join(dict.fromkeys(origin.server for origin, _ in usable)) or "none"
            problem = (
                f"`{wanted.label[:80]}` is not one of the servers whose tools this key may use ({labels})"
            )
            raise FieldError("server_label", problem)
        return [
            _named(tool, self._add(_Offered(origin, tool, wanted), origin.tool))
            for origin, tool in own
            if wanted.allowed.matches(origin.tool, tool.is_read_only)
        ]

    def _add(self, offered: _Offered, name: str) -> str:
        """The name that it gets, which no other tool has."""
        if name in self._taken:
            name = qualified_name(Origin(offered.origin.server, name), self._taken)
        self._taken.add(name)
        self._offered[name] = offered
        return name

    def _is_offered(self, approved: ServedCall) -> bool:
        """Whether its name still stands for the very tool that the client was asked about."""
        it = self._offered.get(approved.name)
        if not (it and isinstance(it.service, ServerTools)):
            return False
        return (it.service.label, it.origin.tool) == (approved.server, approved.tool)

    def _listings(self, prompt: Prompt) -> Iterator[ServedCall]:
        for service in (tool.service for tool in self._hosted):
            if isinstance(service, ServerTools) and service.label not in prompt.listed_servers:
                listed = [it.tool.entry for it in self._offered.values() if it.service is service]
                yield ServedCall(
                    "", "", form="listing", item_id=new_id(""), server=service.label, listed=listed
                )

    def _apply_choice(self, prompt: Prompt) -> Prompt:
        """A demand for a hosted tool becomes one for the tools that stand in for it."""
        choice = prompt.tool_choice
        chosen = [it.service for it in self._hosted if choice and it.name == choice.name]
        if not (choice and chosen) or any(it.name == choice.name and not it.hosted for it in self._theirs):
            return prompt
        names = [
            name
            for name, it in self._offered.items()
            if it.service in chosen
            and choice.server.casefold() in ("", it.origin.server.casefold())
            and choice.tool in ("", it.origin.tool)
        ]
        if not names:
            raise not_on_offer()
        if len(names) == 1:
            return replace(prompt, tool_choice=ToolChoice("named", names[0]))
        tools = tuple(tool for tool in prompt.tools if tool.name in names)
        return replace(prompt, tools=tools, tool_choice=ToolChoice("required"))

    def _serve(self, call: ToolCall, *, may_ask: bool) -> ToolCall:
        if (offered := self._offered.get(call.name)) is None:
            return call
        served = ServedCall(call.id, call.name, call.arguments, call.signature, item_id=new_id(""))
        if isinstance(service := offered.service, ServerTools):
            asks = may_ask and service.needs_approval(offered.origin.tool, offered.tool.is_read_only)
            served.form = "question" if asks else "mcp"
            served.server, served.tool = service.label, offered.origin.tool
        return served

    def _run(self, calls: list[ToolCall], *, cut_off: bool) -> Steps[list[Block]]:
        """Shows the calls in their order. The first is opened at once, so the client sees why it waits."""
        jobs = {at: job for at, call in enumerate(calls) if (job := self._job(call))}
        is_open = isinstance(calls[0], ServedCall)
        if is_open:
            yield _events(calls[0])[:-1]
        yield from self.runner.run(list(jobs.values()), cut_off=cut_off)
        results: list[Block] = [self._result(calls[at], job) for at, job in jobs.items()]
        shown = [call for at, call in enumerate(calls) if isinstance(call, ServedCall) or at not in jobs]
        yield [event for call in shown for event in _events(call)][2 if is_open else 0 :]
        return results

    def _job(self, call: ToolCall) -> Job | None:
        """None for a call that the client has to run or approve."""
        if not isinstance(call, ServedCall):
            return self.runner.job(call, None) if self.owns(call.name) else None
        if call.form == "question":
            return None
        offered = self._offered.get(call.name)
        job = self.runner.job(call, offered.origin if offered else None)
        limits = [(self._uses.total(), self._most_calls)]
        if offered and isinstance(service := offered.service, WebSearch):
            limits.append((self._uses[call.name], service.max_uses))
            _aim(job, offered.tool, (read_arguments(call.arguments) or {}).get("query"), service)
        if call.is_approved and call.item_id in self._used_approvals:
            job.refuse(
                "denied", f"Tool call '{call.name}' ran in an earlier request, and its result was lost"
            )
        if any(most is not None and used >= most for used, most in limits):
            self._is_spent = True
            job.refuse("over_limit", f"Tool '{call.name}' has been used as often as it may be. Answer now")
        self._uses[call.name] += not job.outcome
        return job

    def _result(self, call: ToolCall, job: Job) -> Block:
        if not isinstance(call, ServedCall):
            return job.result()
        reply = job.reply
        if isinstance(service := self._offered[call.name].service, WebSearch):
            reply, call.sources = _found_by(job, service)
        call.outcome = job.outcome
        call.output = [part.text if isinstance(part, Text) else part for part in read_result(reply)]
        return call.result()


def run_searches(
    runner: Runner, search_origin: str, searches: list[tuple[str, WebSearch]]
) -> Generator[None, None, list[str]]:
    """Outside any conversation. Gives the text that a model is to get for each."""
    offer, down = yield from runner.listing(partial(is_of_server, search_origin))
    if not (found := offer.find(search_origin)):
        raise no_search(down)
    origin, tool = found
    jobs = [_aim(runner.job(ToolCall("", "web_search"), origin), tool, *it) for it in searches]
    yield from runner.run(jobs)
    return [
        "\n".join(it.text for it in read_result(_found_by(job, wanted)[0]) if isinstance(it, Text))
        for job, (_, wanted) in zip(jobs, searches, strict=True)
    ]


def _aim(job: Job, tool: McpTool, query: object, wanted: WebSearch) -> Job:
    """Gives a search the arguments that its tool takes."""
    if isinstance(query, str) and query.strip():
        arguments = search.write_arguments(tool.schema, query, wanted)
        job.request = ToolCall(job.request.id, job.request.name, encode(arguments).decode())
    else:
        job.refuse("invalid", "The search was not run: it needs a `query`")
    return job


def _found_by(job: Job, wanted: WebSearch) -> tuple[Json, list[Source]]:
    return search.keep_allowed(job.reply, wanted) if job.outcome == "ok" else (job.reply, [])


def _events(call: ToolCall) -> list[Event]:
    opening = call if isinstance(call, ServedCall) else replace(call, arguments="")
    return [BlockStart(opening), Delta(call.arguments), BlockEnd()]


def _named(tool: Tool, name: str) -> Tool:
    return tool if tool.name == name else _renamed(tool, name)


@cached
def _renamed(tool: Tool, name: str) -> Tool:
    """The same object each time, so that the work done on it is kept."""
    return replace(tool, name=name)
