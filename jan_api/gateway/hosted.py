"""Decides who runs a request's hosted tools: the gateway, the model's vendor, or nobody."""

from msgspec.structs import replace

from jan_api.access.keys import ANONYMOUS, Caller
from jan_api.call import Call
from jan_api.conversation import ServerTools, Tool, WebSearch
from jan_api.dialects.dialect import Dialect
from jan_api.dialects.messages import MESSAGES
from jan_api.dialects.responses import RESPONSES
from jan_api.errors import FieldError, GatewayError
from jan_api.gateway.orchestration import may_not_run_tools
from jan_api.gateway.request import ClientRequest
from jan_api.routing.facts import Candidates, ModelFacts
from jan_api.runtime.state import Runtime

_MOST_SERVED = 64


def tools_to_serve(
    runtime: Runtime, call: Call, caller: Caller, request: ClientRequest, candidates: Candidates
) -> list[Tool]:
    """Those that the gateway runs. Any other is relayed, dropped or refused, as the model's plan has it."""
    prompt, dialect = request.prompt, request.endpoint.dialect
    if not (prompt and (hosted := [tool for tool in prompt.tools if tool.service])):
        return []
    searches = [tool for tool in hosted if isinstance(tool.service, WebSearch)]
    if caller.local_only and searches:
        _withhold_search(call, request, searches)
    if caller is ANONYMOUS or prompt.untranslatable:
        return []
    members = [runtime.catalog.facts_of(target) for target in candidates.targets]
    is_relayed = all(_takes_hosted_tools(facts, dialect) for facts in members)
    served = [tool for tool in hosted if _names_our_server(runtime, caller, tool, is_relayed=is_relayed)]
    if served and not caller.tools:
        raise may_not_run_tools()
    # One member without a search is enough, since any may come to answer. So is a loop that runs anyway,
    # which could not show the client what a vendor's search had found.
    has_search = is_relayed and not served and all(facts.profile.has_search for facts in members)
    if runtime.config.tools.web_search and not (has_search or caller.local_only):
        served += searches
    if len(served) > _MOST_SERVED:
        raise FieldError("tools", f"has over {_MOST_SERVED} hosted tools for the gateway to run")
    return served


def apis_with_search(runtime: Runtime, caller: Caller, candidates: Candidates) -> list[str]:
    """The dialects in which this caller's web search has a chance with these models, and Codex's route."""
    if caller.local_only:
        return []
    if runtime.toolbox.policy().search_works:
        return [MESSAGES.name, RESPONSES.name, "standalone"]
    members = [runtime.catalog.facts_of(target) for target in candidates.targets]
    return [
        dialect.name
        for dialect in (MESSAGES, RESPONSES)
        if any(_takes_hosted_tools(facts, dialect) for facts in members)
    ]


def search_origin_for(runtime: Runtime, caller: Caller) -> str:
    """The SERVER/TOOL for a search that no vendor could serve instead."""
    if caller.local_only:
        raise _may_not_search()
    if caller is ANONYMOUS or not (origin := runtime.config.tools.web_search):
        message = 'Web search is not set up. Set `tools.web_search = "SERVER/TOOL"` in the config.'
        raise GatewayError(400, message)
    return origin


def _may_not_search(param: str | None = None) -> GatewayError:
    message = "This key is local-only, so it may not search the web."
    return GatewayError(403, message, code="web_search_not_allowed", param=param)


def _takes_hosted_tools(facts: ModelFacts, dialect: Dialect) -> bool:
    quirks = facts.quirks(dialect, None, native=True)
    is_spoken = dialect in facts.dialects or (quirks.has_search and dialect in facts.spare_dialects)
    return is_spoken and quirks.is_spoken is not False and quirks.hosted_tools and not quirks.is_partial


def _names_our_server(runtime: Runtime, caller: Caller, tool: Tool, *, is_relayed: bool) -> bool:
    """A tool with an address is meant for a vendor. Our server of that name stands in where there is none."""
    if not isinstance(tool.service, ServerTools):
        return False
    if not tool.service.has_address:
        return True
    is_ours = tool.service.label.casefold() in map(str.casefold, runtime.toolbox.sessions)
    return is_ours and caller.tools and not is_relayed


def _withhold_search(call: Call, request: ClientRequest, searches: list[Tool]) -> None:
    """A query is a part of the prompt, and would leave the operator's machines."""
    prompt = request.prompt
    assert prompt
    if any(map(prompt.depends_on, searches)):
        raise _may_not_search("tools")
    call.withheld += [tool.hosted for tool in searches]
    tools = tuple(tool for tool in prompt.tools if tool not in searches)
    request.prompt = replace(prompt, tools=tools, source=None)
