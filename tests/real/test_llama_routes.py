"""llama-server's own routes, through the gateway, for a managed model and for a provider."""

import json
from functools import partial

import pytest

from tests.support import kit
from tests.support.gateway import HI
from tests.support.replies import read_events
from tests.support.tables import table

BRIEF = {"n_predict": 8, "temperature": 0}
# SmolLM2 has no tokens for filling a gap, so three of its other special tokens stand in for them.
_FIM = zip(("pre", "suf", "mid"), (3, 4, 5), strict=True)
FIM_ARGS = ["--override-kv", ",".join(f"tokenizer.ggml.fim_{it}_token_id=int:{id}" for it, id in _FIM)]


@pytest.fixture(scope="module")
def gateway(start_module_gateway):
    models = [kit.gguf("smol"), kit.gguf("minilm")]
    engine = table("engines.llamacpp", models=models, command=kit.llama_server(), args=["-t", "1"])
    return start_module_gateway(engine + table("models.smol", args=FIM_ARGS))


def test_an_editor_fills_a_gap_without_naming_a_model(gateway):
    extra = [{"filename": "a.py", "text": "import os\n"}]
    body = {"input_prefix": "def add(a, b):\n", "input_suffix": "\n", "input_extra": extra, **BRIEF}
    whole = gateway.post("/infill", body)
    assert (whole.status_code, whole.headers["x-jan-model"]) == (200, "smol")
    assert whole.json()["tokens_predicted"] > 0
    events = read_events(gateway.post("/infill", body | {"stream": True}).content)
    assert "".join(event["content"] for event in events) == whole.json()["content"]
    assert events[-1]["stop"]


def test_a_suffix_fills_the_same_gap_in_openais_and_ollamas_apis(gateway):
    before, after = "def add(a, b):\n", "\nprint(add(1, 2))"
    direct = gateway.post("/infill", {"input_prefix": before, "input_suffix": after, **BRIEF}).json()
    asked = {"model": "smol", "prompt": before, "suffix": after}
    create = partial(gateway.openai().completions.create, **asked, max_tokens=8, temperature=0, stop="END")
    whole = create()
    assert (whole.choices[0].text, whole.usage.prompt_tokens) == (
        direct["content"],
        direct["tokens_evaluated"],
    )
    assert "".join(chunk.choices[0].text for chunk in create(stream=True)) == direct["content"]
    options = {"num_predict": 8, "temperature": 0}
    lines = gateway.post("/api/generate", asked | {"options": options}).text.splitlines()
    assert "".join(json.loads(line)["response"] for line in lines) == direct["content"]
    assert gateway.post("/completions", asked | {"n": 2}).status_code == 400


def test_an_editor_warms_the_cache_without_an_answer(gateway):
    body = {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "response_fields": [""]}
    assert gateway.post("/infill", body).status_code == 200


def test_a_text_is_continued(gateway):
    answer = gateway.post("/completion", {"prompt": "One, two, three,", **BRIEF}).json()
    assert answer["content"].startswith(" four,")


def test_the_tokenizer_goes_there_and_back(gateway):
    text = gateway.post("/apply-template", {"messages": HI}).json()["prompt"]
    assert "<|im_start|>user\nHi" in text
    tokens = gateway.post("/tokenize", {"content": "Grüße, 世界"}).json()["tokens"]
    assert gateway.post("/detokenize", {"tokens": tokens}).json()["content"] == "Grüße, 世界"
    assert gateway.post("/tokenize", {"model": "minilm", "content": "Grüße, 世界"}).json()["tokens"] != tokens


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("/audio/speech", {"json": {"model": "smol", "input": "Hello"}}),
        ("/audio/transcriptions", {"data": {"model": "smol"}, "files": {"file": ("a.wav", b"RIFF")}}),
        ("/completions", {"json": {"model": "minilm", "prompt": "a", "suffix": "b"}}),
        ("/infill", {"json": {"model": "minilm", "input_prefix": "", "input_suffix": ""}}),
    ],
)
def test_what_the_model_cannot_do_is_named(gateway, path, options):
    response = gateway.request("POST", path, **options)
    assert (response.status_code, response.json()["error"]["code"]) == (404, "route_not_supported"), (
        response.text
    )
    assert gateway.chat("smol", max_tokens=1).ok
