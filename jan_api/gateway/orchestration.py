"""Decides whether the tool loop answers a request, and connects it to the client's dialect."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial

from msgspec.structs import replace

from jan_api.access.keys import ANONYMOUS, Caller
from jan_api.access.permit import Permit
from jan_api.call import Call
from jan_api.conversation import SYSTEM_ROLES, Message, Prompt, Text, Thinking, Tool, ToolChoice, WebSearch
from jan_api.engines.inventory import find_jan_folder
from jan_api.errors import FieldError, GatewayError, TurnsExhausted
from jan_api.events import Batches, Event, Finish, Flow, Reply
from jan_api.gateway.answer import write_whole
from jan_api.gateway.dispatch import Dispatch
from jan_api.gateway.request import ClientRequest
from jan_api.gateway.tokens import most_tokens
from jan_api.routing.catalog import no_models
from jan_api.runtime.state import Runtime
from jan_api.tools.assistants import Assistant, load_assistant
from jan_api.tools.hosted import HostedTools
from jan_api.tools.loop import MOST_TURNS, OwnTools, demands_call, not_on_offer, read_max_turns, run_loop
from jan_api.tools.policy import Origin
from jan_api.tools.runner import Runner
from jan_api.wire import NULL, read_values, take, take_strings


def runs_tools(runtime: Runtime, caller: Caller, request: ClientRequest) -> bool:
    endpoint = request.endpoint
    if endpoint.does != "loop":
        may_run = runtime.config.tools.enabled and caller.tools and endpoint.does == "answer"
        return may_run and not _has_own_tools(request)
    # A gateway without keys still answers here, but offers no tools.
    if not caller.tools and caller is not ANONYMOUS:
        raise may_not_run_tools()
    return True


def may_not_run_tools() -> GatewayError:
    message = (
        "This key may not run tools. Use the operator's key, or one made with `jan-api keys add --tools`."
    )
    return GatewayError(403, message, code="tools_not_allowed")


def runner_for(runtime: Runtime, call: Call, permit: Permit, *, searches: bool = False) -> Runner:
    """From here on, a key that loses a tool loses its calls to it."""
    runner = Runner(runtime.toolbox, call, partial(_may_use, runtime, permit, searches=searches))
    other = permit.objection
    permit.objection = lambda caller: (other and other(caller)) or runner.objection()
    return runner


def _may_use(runtime: Runtime, permit: Permit, origin: Origin, *, searches: bool = False) -> bool:
    """`searches` says that the request asks for web search, which needs no right to tools."""
    caller = permit.caller
    if (searches or caller.local_only) and origin.is_named(runtime.config.tools.web_search):
        return not caller.local_only
    return caller.may_use_tool(str(origin))


def _has_own_tools(request: ClientRequest) -> bool:
    """A Responses client may bring them in its input, or ask for a summary, which takes no tools."""
    if request.prompt and (request.prompt.tools or request.prompt.compacts):
        return True
    return any(request.fields.get(name, NULL) != NULL for name in request.endpoint.dialect.tool_fields)


def prepare(runtime: Runtime, call: Call, request: ClientRequest) -> None:
    """Makes the request's prompt the loop's first, and chooses the model if the client left that to us."""
    assert request.prompt
    if request.prompt.untranslatable:
        way_out = (
            "use /chat/completions" if request.endpoint.does == "loop" else 'send "tools": [] to opt out'
        )
        problem = f"cannot be used while the gateway runs the tools; {way_out}"
        raise FieldError(request.prompt.untranslatable[0], problem)
    asked = read_values(request.fields, "assistant_id", "stop_sequences")
    assistant = Assistant()
    if assistant_id := take(asked, "assistant_id", str, "").strip():
        assistant = load_assistant(find_jan_folder(runtime.config.server.jan_data_dir), assistant_id)
    request.model = request.model or _choose_model(runtime, assistant)
    # Jan takes this name for `stop` in any dialect. The prompt carries it from here on.
    prompt = request.prompt = replace(
        request.prompt, stop=request.prompt.stop or take_strings(asked, "stop_sequences")
    )
    request.fields.pop("stop_sequences", None)
    if request.fields.get("tools", NULL) != NULL:
        call.withheld += _drop_own_tools(prompt, request)
    call.withheld += _apply_assistant(prompt, assistant)


def _choose_model(runtime: Runtime, assistant: Assistant) -> str:
    if assistant.model and assistant.provider in runtime.config.providers:
        return f"{assistant.provider}/{assistant.model}"
    if model := assistant.model or runtime.catalog.first_local_model():
        return model
    if runtime.catalog.listing():
        raise FieldError("model", "is required, as there is no local model to fall back on")
    raise no_models([])


def _drop_own_tools(prompt: Prompt, request: ClientRequest) -> list[str]:
    """As in Jan, /orchestrations offers the gateway's tools instead. A demand was for the client's."""
    had_tools, prompt.tools = prompt.tools, ()
    if not (had_tools and demands_call(prompt.tool_choice)):
        return ["tools"]
    prompt.tool_choice = None
    del request.fields["tool_choice"]
    return ["tools", "tool_choice"]


def _apply_assistant(prompt: Prompt, assistant: Assistant) -> list[str]:
    """Its instructions win over the request's, as in Jan. Its parameters give way. Names what is dropped."""
    dropped = []
    if assistant.instructions:
        others = [message for message in prompt.messages if message.role not in SYSTEM_ROLES]
        if len(others) < len(prompt.messages):
            dropped.append("system")
        prompt.messages = [Message("system", [Text(assistant.instructions)]), *others]
    prompt.sampling = assistant.sampling | prompt.sampling
    prompt.stop = prompt.stop or assistant.stop
    if prompt.max_tokens is None:
        prompt.max_tokens = assistant.max_tokens
    if assistant.effort and not prompt.thinking:
        prompt.thinking = Thinking(assistant.effort)
    return dropped + [f"assistant.{key}" for key in assistant.unread]


def orchestrate(
    runtime: Runtime, dispatch: Dispatch, request: ClientRequest, permit: Permit, hosted: Sequence[Tool] = ()
) -> Flow[bytes]:
    """The gateway serves these `hosted` tools of the request. With none, it offers all its own."""
    call, writer, prompt = dispatch.call, dispatch.writer, request.prompt
    assert prompt
    # A reload may have brought the first key and the first server since this caller was let in.
    if call.key_name == ANONYMOUS.name:
        if demands_call(prompt.tool_choice):
            raise not_on_offer()
        prompt.tool_choice = ToolChoice("none")
    dispatch.is_translating = True
    asked = read_values(request.fields, "max_turns").get("max_turns")
    max_turns = read_max_turns(asked, MOST_TURNS) if hosted else read_max_turns(asked)
    ask = partial(_take_turn, dispatch, request, permit)
    tools = _own_tools(runtime, call, permit, prompt, hosted)
    batches = run_loop(prompt, ask, tools, max_turns=max_turns, is_stream=request.stream)
    held: list[Event] = []
    try:
        with closing(batches):
            for batch in batches:
                if request.stream and batch and not isinstance(batch[-1], Finish):
                    yield writer.stream(batch)
                else:
                    held += batch or ()
                    yield None
    except TurnsExhausted as error:
        if isinstance(error.last_response, Reply):
            error.last_response = writer.reply(error.last_response)
        raise
    return writer.stream(held) if request.stream else write_whole(writer, held)


def _own_tools(
    runtime: Runtime, call: Call, permit: Permit, prompt: Prompt, hosted: Sequence[Tool]
) -> OwnTools:
    if not hosted:
        return OwnTools(runner_for(runtime, call, permit))
    may_use = partial(_may_use, runtime, permit)
    searches = any(isinstance(tool.service, WebSearch) for tool in hosted)
    runner = runner_for(runtime, call, permit, searches=searches)
    approved = [it.item_id for it in prompt.approved]
    answers = runtime.rpc.call_all("used_approvals", list[str], approved) if approved else []
    used = {id for answer in answers for id in answer or ()}
    return HostedTools(runner, hosted, runtime.config.tools.web_search or "", may_use, used)


def _take_turn(dispatch: Dispatch, request: ClientRequest, permit: Permit, prompt: Prompt) -> Batches:
    # The loop itself keeps to this limit, so it is not to be reported as dropped.
    fields = {name: raw for name, raw in request.fields.items() if name != "max_tool_calls"}
    turn = replace(request, fields=fields, prompt=replace(prompt, source=None), is_turn=True)
    yield from permit.await_turn(lambda: most_tokens(turn, dispatch.candidates))
    last = yield from dispatch.answer(turn)
    permit.settle()
    yield last
