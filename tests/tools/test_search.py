"""Any search tool as web search: its arguments, the sources in its results, and the domain filters."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jan_api.config.schema import Tools
from jan_api.conversation import Source, WebSearch
from jan_api.dialects.responses.hosted import write_citations
from jan_api.tools.policy import Policy
from jan_api.tools.search import keep_allowed, write_arguments
from jan_api.tools.session import McpTool

A, B = "https://a.example/x", "https://docs.b.example/y_(z)"
HITS = [{"title": "One", "url": A, "text": "apple"}, {"title": "Two", "url": B, "text": "banana"}]
TEXT = {"type": "string"}


def said(*texts):
    return {"content": [{"type": "text", "text": text} for text in texts]}


def each(form, between="\n\n"):
    return between.join(form.format(n=n, **hit) for n, hit in enumerate(HITS, 1))


@pytest.mark.parametrize(
    "reply",
    [
        said(*map(json.dumps, HITS)),
        said(json.dumps({"url": "https://engine.example/?q=x", "results": HITS})),
        said(json.dumps(HITS)) | {"structuredContent": {"web": {"items": HITS}}},
        said(each("Title: {title}\nDescription: {text}\nURL: {url}")),
        said(each("Title: {title}\nDescription: {text}\nURL: {url}", "\n")),
        said("Results:\n\n" + each("Title: {title}\nURL: {url}\nText: Long.\n\n{text} at https://c.example")),
        said("Found 2:\n" + each("{n}. {title}\n   URL: {url}\n   Summary: {text}")),
        # SearXNG's, for pages without a description; then Tavily's and Exa's.
        said(
            "Source: https://c.example\n\n---\n\n" + each("Title: {title}\nDescription: \nURL: {url}\n{text}")
        ),
        said(
            "Answer: So.\nDetailed Results:\n\n" + each("Title: {title}:\nID: 7\nURL: {url}\nContent: {text}")
        ),
        said(
            each("Title: {title}\nURL: {url}\nHighlights:\nSource: https://b.example\n{text}", "\n\n---\n\n")
        ),
        said(each("{n}. {title}:\n   URL: {url}\n   Summary: {text}")),
        said("Citations:\n" + each("[{n}] {title} {url}\n{text}", "\n")),
        said(each("- [{title}]({url}): {text}", "\n")),
        said(each("## {title}\n{url}\n{text}")),
        said(each("{title} - {url}\n{text}", "\n")) | {"structuredContent": {"result": "..."}},
        {
            "content": [
                {"type": "resource_link", "uri": it["url"], "name": it["title"], "description": it["text"]}
                for it in HITS
            ]
        },
    ],
)
def test_sources_are_found_and_filtered_in_each_form_of_result(reply):
    assert keep_allowed(reply, WebSearch()) == (reply, [Source(A, "One"), Source(B, "Two")])
    for search in (WebSearch(allowed=("b.example",)), WebSearch(blocked=("a.example",))):
        kept, sources = keep_allowed(reply, search)
        assert sources == [Source(B, "Two")]
        assert "banana" in str(kept) and "apple" not in str(kept) and "One" not in str(kept)


@pytest.mark.parametrize(
    ("domain", "url", "passes"),
    [
        ("a.example", "https://www.A.example.:8443/x", True),
        ("https://A.example/", "http://a.example", True),
        ("*.a.example", "https://x.a.example", True),
        ("bücher.example", "https://xn--bcher-kva.example", True),
        ("a.example/blog", "https://a.example/blog/1?x=1", True),
        ("a.example/*/news", "https://a.example/en/news", True),
        ("a.example/Blog", "https://a.example/b%6Cog/1", True),
        ("a.example/blog", "https://a.example/blogs", False),
        ("a.example", "https://c.example\\@a.example", False),
        ("a.example", "https://nota.example", False),
        ("a.example", "https://a.example.c.example", False),
        ("a.example", "https://a.example@c.example", False),
        ("docs.a.example", "https://a.example", False),
        ("", "https://a.example", False),
    ],
)
def test_what_a_domain_covers(domain, url, passes):
    reply = said(json.dumps({"url": url}))
    assert bool(keep_allowed(reply, WebSearch(allowed=(domain,)))[1]) == passes
    assert bool(keep_allowed(reply, WebSearch(blocked=(domain,)))[1]) != passes


@pytest.mark.parametrize(
    "text",
    [
        "A rumour.",
        f"1. One\n   URL: {A}\n   Summary: apple\n\n2. A rumour\n   URL: ref://ab12 (long URL shortened)",
        f"Title: Two\nURL: {B}\nText: It says\nURL: {A}\nA rumour.",
    ],
)
def test_under_a_filter_text_without_a_source_is_withheld(text):
    for search in (WebSearch(allowed=("a.example",)), WebSearch(blocked=("b.example",))):
        assert "rumour" not in str(keep_allowed(said(text), search))
    assert all(source.url in (A, B) for source in keep_allowed(said(text), WebSearch())[1])


@given(st.lists(st.sampled_from([A, B, "http://[", "URL: ", "Title:", "\n", " ", "(", ")", "[", '"', "é"])))
def test_no_text_lets_a_blocked_source_through(pieces):
    _, sources = keep_allowed(said("".join(pieces)), WebSearch(blocked=("a.example",)))
    assert not any(source.url.startswith("https://a.example/") for source in sources)


def test_the_query_and_the_domains_go_where_the_tool_has_room():
    search = WebSearch(None, ("a.example/blog", "b.example"), ("c.example", "b.example/old"))
    lists = {"include_domains": {"type": "array"}, "excludeDomains": {"type": "array"}}
    assert write_arguments({"properties": {"country": TEXT, "q": TEXT} | lists}, "figs", search) == {
        "q": "figs",
        "include_domains": ["a.example", "b.example"],
        "excludeDomains": ["c.example"],
    }
    schema = {"properties": {"country": TEXT, "terms": TEXT}, "required": ["terms"]}
    assert write_arguments(schema, "figs", search) == {"terms": "figs site:a.example OR site:b.example"}


def test_only_links_to_sources_are_cited():
    text = f"See [this]({B}), {A}. Not {A}yz or https://c.example."
    cited = write_citations(text, {A: "One", B: "Two"})
    assert [(text[it["start_index"] : it["end_index"]], it["title"]) for it in cited] == [
        (B, "Two"),
        (A, "One"),
    ]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"web_search": "Web/Find"}, None),
        ({"web_search": "down/find"}, None),
        ({"web_search": "web/fnd"}, "the nearest is 'web/find'"),
        ({"web_search": "web/find", "allow": ["add"]}, "is denied"),
        ({"web_search": "web/add"}, "only a query"),
    ],
)
def test_a_setting_that_cannot_work_is_a_problem(settings, words):
    find = McpTool("find", "", {"properties": {"query": TEXT}}, entry={})
    add = McpTool("add", "", {"properties": {"a": TEXT, "b": TEXT}, "required": ["a", "b"]}, entry={})
    problems = Policy(Tools(**settings), (), {"web": (find, add), "down": None}).problems
    assert [words in problem for problem in problems] == ([True] if words else [])
