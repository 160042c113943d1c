"""Web search as the Messages API has it: the tool that asks for it, and the blocks that show a search."""

from collections.abc import Iterable

from msgspec.structs import replace

from jan_api.conversation import Json, ServedCall, WebSearch
from jan_api.dialects.served import find_links, query_of, read_token, write_token
from jan_api.wire import take, take_strings

_TOKEN = "encrypted_content"
# In place of Anthropic's `encrypted_index`, which marks a citation as ours.
_OUR_INDEX = "jancite1"
_LOST = "The results of this search are no longer at hand."
_ERROR_CODES = {"invalid": "invalid_tool_input", "over_limit": "max_uses_exceeded"}


def read_search(kind: str, tool: Json) -> WebSearch | None:
    if not kind.startswith("web_search_"):
        return None
    allowed, blocked = take_strings(tool, "allowed_domains"), take_strings(tool, "blocked_domains")
    return WebSearch(take(tool, "max_uses", int, None), tuple(allowed), tuple(blocked))


def read_result(block: Json) -> ServedCall | None:
    """None unless the gateway made this search."""
    content = block.get("content")
    first = content[0] if type(content) is list and content and type(content[0]) is dict else block
    return read_token(first.get(_TOKEN))


def write_use(call: ServedCall) -> Json:
    return {
        "type": "server_tool_use",
        "id": f"srvtoolu_{call.item_id}",
        "name": "web_search",
        "input": {"query": query_of(call)},
        "caller": {"type": "direct"},
    }


def write_result(call: ServedCall) -> Json:
    """The token is where Anthropic has its own, if there is a source to put it in.

    Only the first source has the results. The others have a short token, in case the client drops that one.
    """
    short = write_token(replace(call, output=[_LOST]))
    sources = [
        {"type": "web_search_result", "url": it.url, "title": it.title, "page_age": None, _TOKEN: short}
        for it in call.sources
    ]
    block: Json = {
        "type": "web_search_tool_result",
        "tool_use_id": f"srvtoolu_{call.item_id}",
        "content": sources,
        "caller": {"type": "direct"},
    }
    if call.outcome != "ok":
        code = _ERROR_CODES.get(call.outcome, "unavailable")
        block["content"] = {"type": "web_search_tool_result_error", "error_code": code}
    (sources[0] if sources else block)[_TOKEN] = write_token(call)
    return block


def write_citations(text: str, searches: Iterable[ServedCall]) -> list[Json]:
    """One for each source that the text links to. Which of its words the model used is not known."""
    titles = {source.url: source.title for call in searches for source in call.sources}
    fixed = {"type": "web_search_result_location", "encrypted_index": _OUR_INDEX}
    linked = dict.fromkeys(url for _, url in find_links(text, titles))
    return [fixed | {"url": url, "title": titles[url], "cited_text": titles[url]} for url in linked]


def without_our_citations(block: Json) -> Json:
    """Anthropic refuses a citation that it did not make."""
    if type(cited := block.get("citations")) is not list:
        return block
    theirs = [it for it in cited if type(it) is not dict or it.get("encrypted_index") != _OUR_INDEX]
    return block if theirs == cited else block | {"citations": theirs or None}


def write_usage(searches: list[ServedCall]) -> Json:
    count = sum(call.outcome == "ok" for call in searches)
    return {"server_tool_use": {"web_search_requests": count, "web_fetch_requests": 0}} if searches else {}
