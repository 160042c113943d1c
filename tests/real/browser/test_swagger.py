"""Swagger UI: each example, sent as it stands, is answered by a real model."""

import pytest
from playwright.sync_api import expect

from tests.real.test_llama_routes import FIM_ARGS
from tests.support import kit
from tests.support.browser import press
from tests.support.tables import table
from tests.telemetry.stage import OPERATOR
from tests.tools.rig import search_config

# These need the id of something that the caller has made; and only the operator's command may pull.
NO_EXAMPLE = {"/responses/{id}", "/approvals/{id}", "/api/pull"}
SCRIPTED = {
    "/audio/transcriptions": "whisper-1",
    "/audio/translations": "whisper-1",
    "/fim/completions": "codestral-latest",
    "/audio/speech": "tts-1",
    "/images/generations": "gpt-image-1",
}


@pytest.fixture(scope="module")
def gateway(start_module_gateway, start_module_upstream, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("minilm", "rerank", "smol"):
        (folder / f"{name}.gguf").symlink_to(kit.gguf(name))
    args = ["--ctx-size", "2048", "--threads", "1", "--temp", "0"]
    engine = table("engines.llamacpp", models_dir=folder, command=kit.llama_server(), args=args)
    # The kit has no model for these routes.
    hosted = start_module_upstream()
    for path in SCRIPTED:
        hosted.on(path, {"text": "Sample"})
    provider = hosted.provider(models=["a-hosted-one", *sorted({*SCRIPTED.values()})])
    return start_module_gateway(OPERATOR + engine + table("models.smol", args=FIM_ARGS) + provider)


def authorize(page, key):
    page.locator(".auth-wrapper .authorize").click()
    page.locator(".auth-container input").first.fill(key)
    page.locator(".auth-container .authorize").first.click()
    page.locator(".close-modal").click()


def try_out(page, path):
    operation = page.locator(".opblock", has=page.locator(f"[data-path='{path}']"))
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Try it out").click()
    return operation


def execute(operation):
    for upload in operation.locator("input[type=file]").all():
        upload.set_input_files({"name": "hello.wav", "mimeType": "audio/wav", "buffer": b"RIFF"})
    press(operation, "Execute")
    status = operation.locator(".live-responses-table .response .response-col_status")
    status.wait_for(timeout=60_000)
    answer = operation.locator(".live-responses-table").inner_text()
    assert status.inner_text() == "200", answer
    return answer


def test_every_example_is_answered(page, gateway):
    page.goto(gateway.root)
    opened_early = try_out(page, "/chat/completions")
    expect(opened_early).to_contain_text("Authorize, and a model is filled in")
    authorize(page, gateway.key)
    expect(opened_early).not_to_contain_text("Authorize, and")
    assert "x-jan-model: smol" in execute(opened_early)
    paths = (
        gateway.get("/openapi.json").json()["paths"].keys()
        - NO_EXAMPLE
        - {"/chat/completions", "/alpha/search"}
    )
    answers = {}
    for path in sorted(paths):
        operation = try_out(page, path)
        answers[path] = execute(operation)
        operation.locator(".opblock-summary-control").click()
    assert "x-jan-model: minilm" in answers["/embeddings"] and "relevance_score" in answers["/rerank"]
    assert all(f"x-jan-model: up/{model}" in answers[path] for path, model in SCRIPTED.items())
    assert "smol" in answers["/unload"] and "minilm" not in answers["/unload"]
    assert "smol" not in gateway.get("/openapi.json", key="").text


def test_the_example_of_a_search_is_answered_once_there_is_a_server(page, start_gateway, tmp_path):
    gateway = start_gateway(search_config(tmp_path / "calls"))
    page.goto(gateway.root)
    authorize(page, gateway.key)
    assert "Results for: llama.cpp" in execute(try_out(page, "/alpha/search"))


@pytest.mark.parametrize("path", ["/", "/v1"])
def test_without_keys_it_names_a_model_at_once_and_links_to_the_page(page, start_gateway, upstream, path):
    page.goto(start_gateway(upstream.provider()).root + path)
    expect(try_out(page, "/embeddings")).to_contain_text("seems to suit this route")
    assert "Hello from the upstream" in execute(try_out(page, "/messages"))
    page.get_by_role("link", name="Status page").click()
    expect(page.locator("#health")).to_have_text("Serving")
    page.get_by_role("link", name="API reference").click()
    expect(page.locator("[data-path='/messages']")).to_be_visible()
