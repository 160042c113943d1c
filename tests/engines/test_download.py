"""Which files a name on Hugging Face means."""

from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi

from jan_api.engines.download import choose
from jan_api.engines.hub import HubName, read_hub_name
from jan_api.engines.protocol import EngineFailure

SHARDS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
USUAL = ["README.md", "m-Q2_K.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m.f16.gguf", *SHARDS]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("a/b.c-GGUF", HubName("a/b.c-GGUF")),
        (" hf.co/a/b:Q4_K_M\n", HubName("a/b", "Q4_K_M")),
        ("hf.co/a/b:latest", HubName("a/b")),
        ("HTTPS://www.HuggingFace.co/a/b/", HubName("a/b")),
        ("https://huggingface.co/a/b/tree/main/Q8_0", HubName("a/b", "Q8_0")),
        ("https://huggingface.co/a/b/resolve/v2/m%201.gguf?download=true", HubName("a/b", "m 1.gguf", "v2")),
        ("https://huggingface.co/a/b?show_file_info=m.gguf#top", HubName("a/b", "m.gguf")),
        ("https://example.com/a/b", None),
        ("hf.co/a", None),
        ("../a", None),
        ("qwen3:4b", None),
    ],
)
def test_names_as_people_type_and_paste_them(text, name):
    assert read_hub_name(text) == name


@pytest.fixture
def choice(monkeypatch):
    def among(names, tag="", prefers_gguf=False):
        siblings = [SimpleNamespace(rfilename=name) for name in names]
        info = SimpleNamespace(id="A/B", sha="abc", siblings=siblings)
        monkeypatch.setattr(HfApi, "model_info", lambda *_, **__: info)
        chosen = choose(HubName("a/b", tag), prefers_gguf=prefers_gguf)
        return chosen.id, chosen.names

    return among


@pytest.mark.parametrize(
    ("names", "asked", "tag", "files"),
    [
        (USUAL, "", "Q4_K_M", ["m-Q4_K_M.gguf"]),
        (USUAL, "F16", "F16", ["m.f16.gguf"]),
        (USUAL, "q4_k_xl", "UD-Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        (USUAL, SHARDS[1], "Q8_0", SHARDS[::-1]),
        (["m-Q2_K.gguf", "m-BF16.gguf", "m-Q6_K.gguf", "imatrix.gguf"], "", "Q6_K", ["m-Q6_K.gguf"]),
        (["Imatrix.gguf", "m-Q4_0-imatrix.gguf"], "", "Q4_0", ["m-Q4_0-imatrix.gguf"]),
        (["m-IQ1_S.gguf", "m-Q3_K_M.gguf"], "", "Q3_K_M", ["m-Q3_K_M.gguf"]),
        (["model.gguf", "../evil-Q4_K_M.gguf", "/evil-Q4_0.gguf"], "", "model", ["model.gguf"]),
        (["a-Q4_0.gguf", "b-Q4_0.gguf"], "b-Q4_0", "b-Q4_0", ["b-Q4_0.gguf"]),
        ([*SHARDS, "mmproj-F16.gguf", "mmproj-F32.gguf"], "", "Q8_0", ["mmproj-F16.gguf", *SHARDS[::-1]]),
    ],
)
def test_a_quantisation_comes_with_every_shard_and_one_projector(choice, names, asked, tag, files):
    assert choice(names, asked) == (f"A/B:{tag}", files)


def test_a_repo_with_both_formats_goes_to_the_engine_that_is_there(choice):
    names = ["model.safetensors", "config.json", "onnx/config.json", "model.bin", "m-Q4_0.gguf"]
    assert choice(names) == ("A/B", ["config.json", "model.safetensors"])
    assert choice(names, "Q4_0") == choice(names, prefers_gguf=True) == ("A/B:Q4_0", ["m-Q4_0.gguf"])


@pytest.mark.parametrize(
    ("names", "asked", "cause"),
    [
        (USUAL, "Q5_0", "has no `Q5_0`; it has :Q2_K, :Q4_K_M, :UD-Q4_K_XL, :F16, :Q8_0"),
        (["a-Q4_0.gguf", "b-Q4_0.gguf"], "", "add one of these: :a-Q4_0, :b-Q4_0"),
        (SHARDS[:1], "", "lacks Q8_0/m-Q8_0-00002"),
        (["model.safetensors"], "Q4_0", "has no GGUF files"),
        (["model.bin"], "", "neither GGUF files nor safetensors"),
    ],
)
def test_a_name_that_means_no_one_model_says_what_there_is(choice, names, asked, cause):
    with pytest.raises(EngineFailure, match=cause):
        choice(names, asked)
