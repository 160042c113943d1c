"""The hosted tools that the gateway can serve, `web_search` and `mcp`, and the items for their calls."""

from collections.abc import Mapping

from jan_api.conversation import Json, Message, ServedCall, ServerTools, Text, ToolFilter, WebSearch
from jan_api.dialects.served import find_links, query_of, read_token, write_token
from jan_api.errors import FieldError
from jan_api.wire import new_id, take, take_object, take_strings

# For each form of call: the type of its item, and the prefix of that item's id.
_ITEMS = {
    "search": ("web_search_call", "ws_"),
    "mcp": ("mcp_call", "mcp_"),
    "question": ("mcp_approval_request", "mcpr_"),
    "listing": ("mcp_list_tools", "mcpl_"),
}
_RETOLD_AS = tuple(f"[{kind}: " for kind, _ in _ITEMS.values())
# The events between an item's start and its end.
PROGRESS = {
    "web_search_call": ("in_progress", "searching"),
    "mcp_call": ("in_progress",),
    "mcp_list_tools": ("in_progress",),
}


def read_service(kind: str, tool: Json) -> WebSearch | ServerTools | None:
    if kind.startswith("web_search"):
        return take_object(tool, "filters", read_domains, WebSearch())
    if kind != "mcp":
        return None
    has_address = any(tool.get(name) for name in ("server_url", "connector_id", "tunnel_id"))
    if type(tool.get("allowed_tools")) is list:
        allowed = ToolFilter(tuple(take_strings(tool, "allowed_tools")))
    else:
        allowed = take_object(tool, "allowed_tools", _read_filter, ToolFilter())
    return ServerTools(take(tool, "server_label", str, ""), has_address, allowed, *_read_approval(tool))


def read_domains(filters: Json) -> WebSearch:
    allowed, blocked = take_strings(filters, "allowed_domains"), take_strings(filters, "blocked_domains")
    return WebSearch(None, tuple(allowed), tuple(blocked))


def _read_filter(spec: Json) -> ToolFilter:
    names = None if spec.get("tool_names") is None else tuple(take_strings(spec, "tool_names"))
    return ToolFilter(names, take(spec, "read_only", bool, None))


def _read_approval(tool: Json) -> tuple[ToolFilter, ToolFilter]:
    """The tools that the client always wants to be asked about, and those that it never does."""
    rule, nothing = tool.get("require_approval") or "always", ToolFilter(())
    if type(rule) is dict:
        always, never = (take_object(rule, name, _read_filter, nothing) for name in ("always", "never"))
        return always, never
    if rule not in ("always", "never"):
        raise FieldError("require_approval", "must be always, never, or an object with those keys")
    return nothing, ToolFilter() if rule == "never" else nothing


class ServedItems:
    """Finds the gateway's own calls among the items of one request, as those are read into `messages`."""

    def __init__(self, messages: list[Message]) -> None:
        self._messages = messages
        self._questions: dict[str, ServedCall] = {}

    def take(self, kind: str, item: Json) -> bool:
        """False for an item that is about no such call."""
        if kind == "mcp_approval_response":
            question = self._questions.get(str(item.get("approval_request_id")).removeprefix("mcpr_"))
            if question:
                question.is_approved = take(item, "approve", bool)
            return question is not None
        if kind != "reasoning" or (call := read_token(item.get("encrypted_content"))) is None:
            return False
        self._forget_retold()
        if question := self._questions.get(call.item_id):
            question.output, question.outcome = call.output, call.outcome
            return True
        if call.form == "question":
            self._questions[call.item_id] = call
        if not self._messages or self._messages[-1].role != "assistant":
            self._messages.append(Message("assistant", []))
        self._messages[-1].blocks.append(call)
        return True

    def _forget_retold(self) -> None:
        """The item before the token has been retold as text, in case the client had dropped the token."""
        last = self._messages[-1] if self._messages else None
        if not (last and last.role == "assistant" and last.blocks):
            return
        if isinstance(block := last.blocks[-1], Text) and block.text.startswith(_RETOLD_AS):
            last.blocks.pop()
        if not last.blocks:
            self._messages.pop()


def write_served(call: ServedCall, *, is_open: bool) -> Json:
    kind, prefix = _ITEMS[call.form]
    item: Json = {"id": prefix + call.item_id, "type": kind}
    status = "completed" if call.outcome == "ok" else "failed"
    if is_open:
        status = "in_progress"
    if call.form == "search":
        query, sources = query_of(call), [{"type": "url", "url": it.url} for it in call.sources]
        action = {"type": "search", "query": query, "queries": [query], "sources": sources}
        return item | {"status": status, "action": action}
    item["server_label"] = call.server
    if call.form == "listing":
        return item | {"tools": [] if is_open else [_write_listed(it) for it in call.listed]}
    item |= {"name": call.tool, "arguments": call.arguments}
    if call.form == "question":
        return item
    text = "\n".join(part for part in call.output or () if isinstance(part, str))
    error = {"type": "mcp_tool_execution_error", "content": [{"type": "text", "text": text}]}
    return item | {
        "arguments": "" if is_open else call.arguments,
        "status": status,
        "output": text if status == "completed" else None,
        "error": error if status == "failed" else None,
        "approval_request_id": f"mcpr_{call.item_id}" if call.is_approved else None,
    }


def _write_listed(entry: Json) -> Json:
    described = {name: entry.get(name) for name in ("name", "description", "annotations")}
    return described | {"input_schema": entry.get("inputSchema", {})}


def write_token_items(call: ServedCall) -> list[Json]:
    """Reasoning is the one item that has room for a token, and that every client sends back."""
    if call.form == "listing":
        return []
    return [{"id": new_id("rs_"), "type": "reasoning", "summary": [], "encrypted_content": write_token(call)}]


def write_citations(text: str, titles: Mapping[str, str]) -> list[Json]:
    """One for each link in the text that is the URL of a source."""
    return [
        {
            "type": "url_citation",
            "url": url,
            "title": titles[url],
            "start_index": at,
            "end_index": at + len(url),
        }
        for at, url in find_links(text, titles)
    ]
