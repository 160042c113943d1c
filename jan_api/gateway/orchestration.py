"""Decides whether the tool loop answers a request, and connects it to the client's dialect."""

from contextlib import closing

from msgspec import Raw
from msgspec.structs import replace

from jan_api.access.keys import ANONYMOUS, Caller
from jan_api.conversation import SYSTEM_ROLES, Message, Prompt, Text, ToolChoice
from jan_api.engines.jan_folder import find_jan_folder
from jan_api.errors import FieldError, GatewayError, TurnsExhausted
from jan_api.events import Event, Finish, Reply
from jan_api.gateway.exchange import Exchange
from jan_api.gateway.inquiry import Inquiry
from jan_api.gateway.state import Gateway
from jan_api.tools.assistants import Assistant, load_assistant
from jan_api.tools.loop import read_max_turns, run_loop
from jan_api.upstream.catalog import no_models
from jan_api.upstream.failover import Flow
from jan_api.wire import read_values, take, take_strings

ORCHESTRATIONS = "/orchestrations"
_NULL = Raw(b"null")
# The fields in which a client brings tools of its own.
_OWN_TOOLS = ("tools", "functions", "web_search_options", "mcp_servers")


def runs_tools(gateway: Gateway, caller: Caller, inquiry: Inquiry) -> bool:
    if inquiry.path != ORCHESTRATIONS:
        may_run = gateway.config.tools.enabled and caller.tools and inquiry.prompt is not None
        return may_run and all(inquiry.fields.get(name, _NULL) == _NULL for name in _OWN_TOOLS)
    # A gateway without keys still answers here, but offers no tools.
    if not caller.tools and caller is not ANONYMOUS:
        message = (
            "This key may not run tools. Use the operator's key, or one made with `jan-api keys add --tools`."
        )
        raise GatewayError(403, message, code="tools_not_allowed")
    return True


def prepare(gateway: Gateway, inquiry: Inquiry) -> Prompt:
    """The loop's first prompt. Fills in `inquiry.model` if the client left the choice to us."""
    assert inquiry.prompt
    if inquiry.prompt.untranslatable:
        way_out = "use /chat/completions" if inquiry.path == ORCHESTRATIONS else 'send "tools": [] to opt out'
        problem = f"cannot be used while the gateway runs the tools; {way_out}"
        raise FieldError(inquiry.prompt.untranslatable[0], problem)
    asked = read_values(inquiry.fields, "assistant_id", "stop_sequences")
    assistant = Assistant(None, None)
    if assistant_id := take(asked, "assistant_id", str, "").strip():
        assistant = load_assistant(find_jan_folder(gateway.config.server.jan_data_dir), assistant_id)
    inquiry.model = inquiry.model or assistant.model or gateway.catalog.first_local_model() or ""
    if not inquiry.model:
        raise (
            FieldError("model", "is required, as there is no local model to fall back on")
            if gateway.catalog.listing()
            else no_models([])
        )
    prompt = replace(inquiry.prompt, stop=inquiry.prompt.stop or take_strings(asked, "stop_sequences"))
    if inquiry.dialect == "chat":
        inquiry.fields.pop("stop_sequences", None)
    if inquiry.path == ORCHESTRATIONS:
        prompt.tools, prompt.tool_choice = (), None
        inquiry.fields.pop("tool_choice", None)
    if assistant.instructions:
        others = [message for message in prompt.messages if message.role not in SYSTEM_ROLES]
        prompt.messages = [Message("system", [Text(assistant.instructions)]), *others]
    return prompt


def orchestrate(gateway: Gateway, exchange: Exchange, prompt: Prompt) -> Flow[bytes]:
    inquiry = exchange.inquiry
    if exchange.call.key_name == ANONYMOUS.name:
        # A reload may have brought the first key and the first server since this caller was let in.
        prompt.tool_choice = ToolChoice("none")
    max_turns = read_max_turns(read_values(inquiry.fields, "max_turns").get("max_turns"))
    batches = run_loop(
        prompt, exchange.ask, gateway.toolbox, exchange.call, max_turns=max_turns, live=inquiry.stream
    )
    held: list[Event] = []
    try:
        with closing(batches):
            for batch in batches:
                if inquiry.stream and batch and not isinstance(batch[-1], Finish):
                    yield exchange.writer.stream(batch)
                else:
                    held += batch
                    yield None
    except TurnsExhausted as error:
        if isinstance(error.last_response, Reply):
            error.last_response = exchange.writer.reply(error.last_response)
        raise
    return exchange.writer.stream(held) if inquiry.stream else exchange.write_whole(held)
