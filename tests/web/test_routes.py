import re

import pytest
from flask import Flask

from jan_api.web.app import BLUEPRINTS
from jan_api.web.openapi import describe_api
from tests.support.gateway import HI


@pytest.fixture(scope="module")
def gateway(start_module_upstream, start_module_gateway):
    server = '[server]\nprefix = "/api/v1"\napi_key = "operator-key"\n'
    return start_module_gateway(server + start_module_upstream().provider())


def test_the_openapi_description_has_exactly_the_real_routes():
    app = Flask("routes", static_folder=None)
    for blueprint in BLUEPRINTS:
        app.register_blueprint(blueprint)
    rules = [rule for rule in app.url_map.iter_rules() if not rule.websocket]
    real = {
        (re.sub(r"<.*>", "{}", rule.rule), method.lower())
        for rule in rules
        for method in rule.methods - {"HEAD", "OPTIONS"}
        if not rule.endpoint.startswith("docs.") and rule.endpoint != "operator.asset"
    }
    paths = describe_api("/v1")["paths"]
    described = {(re.sub(r"\{.*\}", "{}", path), method) for path in paths for method in paths[path]}
    assert {entry for entry in described if entry[1] != "parameters"} == real


@pytest.mark.parametrize(
    "path",
    ["/api/v1/messages", "/messages", "/v1/messages?beta=true", "/api/v1/v1/messages", "/api/v1//messages/"],
)
def test_the_prefix_is_optional_and_slashes_are_forgiven(gateway, path):
    assert gateway.post(path, {"model": "model", "messages": HI}).json()["type"] == "message"


def test_the_prefix_is_a_whole_path_segment(gateway):
    assert gateway.get("/api/v1models").status_code == 404


@pytest.mark.parametrize("path", ["/", "/api/v1", "/api/v1/"])
def test_swagger_and_all_that_it_loads_need_no_key_or_known_host(gateway, path):
    stranger = {"key": "", "headers": {"Host": "elsewhere.example"}}
    links = re.findall(r'(?:src|stylesheet" href|data-spec)="([^"]+)"', gateway.get(path, **stranger).text)
    assert len(links) == 4
    assert all(gateway.get(link, **stranger).ok for link in [*links, "/favicon.ico", "/health", "/ready"])
    assert gateway.get("/openapi.json", **stranger).json()["servers"] == [{"url": "/api/v1"}]


def test_unknown_routes_and_methods_answer_in_the_dialect_of_their_path(gateway):
    unknown, wrong = gateway.post("/messages/batches"), gateway.get("/chat/completions")
    assert (unknown.status_code, unknown.json()["error"]["type"]) == (404, "not_found_error")
    assert unknown.json()["request_id"] == unknown.headers["x-request-id"]
    assert (wrong.status_code, wrong.headers["Allow"]) == (405, "OPTIONS, POST")
    assert wrong.json()["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    ("path", "logged"),
    [
        ("/api/v1/moderations?key=private", "/moderations"),
        ("/a%0Ab%20key=root%1B/é", "/a%0Ab%20key%3Droot%1B/%C3%A9"),
        (f"/operator-key/sk-proj-{'a1' * 20}/chat", "/[key]/[key]/chat"),
        ("/ab" * 1000, f"{'/ab' * 66}/…"),
    ],
    ids=["query", "forged field", "keys", "long"],
)
def test_the_log_names_an_unknown_route_safely(gateway, path, logged):
    gateway.wait_for_log(f"{gateway.post(path).headers['x-request-id']} POST {logged} 404 key=operator ")


def test_a_websocket_upgrade_is_426(gateway):
    assert (
        gateway.get("/responses", headers={"Connection": "Upgrade", "Upgrade": "websocket"}).status_code
        == 426
    )


def test_a_header_cannot_change_the_path(gateway):
    assert gateway.get("/health", headers={"SCRIPT_NAME": "/x", "PATH_INFO": "/models"}).json() == {
        "status": "ok"
    }


def test_each_request_has_one_log_line_without_its_prompt_or_key(gateway):
    reply = gateway.chat(messages=[{"role": "user", "content": "a private thought"}], stream=True)
    gateway.wait_for_log(reply.headers["x-request-id"])
    [line] = [line for line in gateway.log.splitlines() if reply.headers["x-request-id"] in line]
    assert re.search(
        r"/chat/completions 200 .*model=model used=up/model .*ttft=.*duration=.*in=11 .*out=7", line
    )
    assert "private" not in gateway.log
    assert "operator-key" not in gateway.log


def test_the_banner_has_the_url_the_models_and_a_line_to_try(gateway):
    gateway.wait_for_log(f"curl {gateway.url}/chat/completions")
    assert "Models: model" in gateway.log


def test_a_remembered_route_answers_only_its_own_method_and_arguments(gateway):
    for _ in range(2):
        assert gateway.get("/chat/completions").status_code == 405
        assert gateway.post("/chat/completions", json={}).status_code == 400
        for name in ("first", "second"):
            assert name in gateway.get(f"/models/{name}").json()["error"]["message"]
