"""Embeddings, reranking and text completions: what a server would ignore, misread or not explain."""

import base64
from array import array

import openai
import pytest

from tests.support.replies import error

VECTOR = [3.0, 4.0, 12.0]


def embed(request):
    """Like an engine, it ignores `dimensions`. It takes no text with the word "long"."""
    texts = request.json.get("input") or request.json["documents"]
    if "long" in str(texts):
        return error(500, "input (602 tokens) is too large to process. (current batch size: 512)")
    packed = base64.b64encode(array("f", VECTOR).tobytes()).decode()
    vector = packed if request.json.get("encoding_format") == "base64" else VECTOR
    return {"object": "list", "data": [{"index": at, "embedding": vector} for at in range(len(texts))]}


@pytest.fixture(scope="module")
def stage(start_module_upstream, start_module_gateway):
    upstream = start_module_upstream(models=["m", "text-embedding-ada-002"])
    upstream.on("/embeddings", embed)
    upstream.on("/rerank", embed)
    upstream.on("/completions", {"choices": [{"index": 0, "text": "a", "finish_reason": "stop"}]})
    kinds = {"local": "llama.cpp", "openai": "openai", "proxy": "generic"}
    config = "".join(upstream.provider(name, kind=kind, models=[]) for name, kind in kinds.items())
    return upstream, start_module_gateway(config)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_vectors_have_the_dimensions_that_were_asked_for(stage, options):
    def vectors(dimensions):
        create = stage[1].openai().embeddings.create
        return [
            it.embedding
            for it in create(model="local/m", input=["a", "b"], dimensions=dimensions, **options).data
        ]

    assert vectors(2) == [pytest.approx([0.6, 0.8])] * 2
    assert vectors(3) == [VECTOR] * 2
    for dimensions, problem in ((4, "may be at most 3"), (0, "must be at least 1"), ("2", "must be a whole")):
        with pytest.raises(openai.BadRequestError, match=f"`dimensions` {problem}"):
            vectors(dimensions)


@pytest.mark.parametrize("ids", [[1, 2], [[1, 2], [3]]])
def test_token_ids_go_only_to_openais_models(stage, ids):
    for model in ("openai/deployment", "proxy/openai/text-embedding-3-small"):
        assert stage[1].post("/embeddings", {"model": model, "input": ids}).ok
    for model in ("local/text-embedding-ada-002", "proxy/minilm"):
        response = stage[1].post("/embeddings", {"model": model, "input": ids})
        assert (response.status_code, "check_embedding_ctx_length=False" in response.text) == (400, True)


@pytest.mark.parametrize(
    ("texts", "name"),
    [
        ("long", "input"),
        (["long"], "input[0]"),
        (["a", "b", "very long"], "input[2]"),
        (["more letters, fewer tokens"] * 6 + ["long", "a", "b"], "input[6]"),
    ],
)
def test_an_input_past_the_window_is_named(stage, texts, name):
    response = stage[1].post("/embeddings", {"model": "local/m", "input": texts})
    problem = response.json()["error"]
    assert (response.status_code, problem["param"], problem["code"]) == (400, name, "context_length_exceeded")
    assert problem["message"].startswith(f"`{name}` is too long: 602 tokens > 512 maximum")


def test_so_is_a_document_to_rank(stage):
    body = {"model": "local/m", "query": "q", "documents": [{"text": "a"}, {"text": "long"}]}
    assert stage[1].post("/rerank", body).json()["error"]["param"] == "documents[1]"


def test_a_field_that_the_engine_would_ignore_is_refused(stage):
    def complete(model, echo):
        return stage[1].post("/completions", {"model": model, "prompt": "a", "echo": echo})

    assert "`echo` would be ignored" in complete("local/m", True).json()["error"]["message"]
    assert complete("local/m", False).ok
    assert complete("openai/m", True).ok
