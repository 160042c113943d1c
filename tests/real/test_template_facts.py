"""What we read from real chat templates is what llama-server does with them."""

import pytest
import requests

from jan_api.quirks import EFFORTS, Quirks
from jan_api.upstream.templates import read_template
from tests.support import kit
from tests.support.answers import Answer
from tests.support.gateway import HI
from tests.support.tables import table

TOOL = {"type": "function", "function": {"name": "zebra", "parameters": {"type": "object", "properties": {}}}}
FAMILIES = (
    *("qwen3_8", "qwen3_coder", "glm5_3", "gptoss", "gemma3", "gemma4", "llama3_1", "deepseekv3"),
    *("mistral_large_4", "mistral_medium_3_5", "phi4_mini", "smollm2", "smollm3"),
)


def options_for(family):
    return ["--chat-template-file", str(kit.chat_templates() / f"{family}.jinja"), "--no-warmup"]


@pytest.fixture(scope="module")
def puppet():
    return kit.puppet(Answer("It is raining there at the moment."))


@pytest.mark.parametrize("family", FAMILIES)
def test_tools_and_efforts_are_read_as_the_engine_takes_them(start_llama, puppet, family):
    llama, quirks = start_llama(puppet, "--ctx-size", 512, *options_for(family)), Quirks()
    for lesson in read_template((kit.chat_templates() / f"{family}.jinja").read_text()):
        quirks = lesson.apply(quirks)

    def render(**fields):
        return requests.post(llama.root + "/apply-template", json={"messages": HI, **fields}, timeout=30)

    assert ("zebra" in render(tools=[TOOL]).text) == quirks.tools
    taken = [effort for effort in EFFORTS[1:] if effort not in quirks.missing_efforts]
    prompts = [render(chat_template_kwargs={"reasoning_effort": effort}) for effort in taken]
    assert all(prompt.ok for prompt in prompts)
    assert not quirks.missing_efforts or len({prompt.text for prompt in prompts}) == len(taken)


@pytest.mark.parametrize("is_managed", [True, False])
def test_qwen3_8_is_given_the_nearest_effort(start_llama, start_gateway, puppet, is_managed):
    args = ["--ctx-size", "65536", "--threads", "1", *options_for("qwen3_8")]
    if is_managed:
        config = table("engines.llamacpp", models=[puppet], command=kit.llama_server(), args=args)
    else:
        config = start_llama(puppet, *args, name="puppet").provider()
    gateway = start_gateway(config)
    body = {"model": "puppet", "messages": HI, "max_tokens": 5, "output_config": {"effort": "high"}}
    reply = gateway.post("/messages", body | {"thinking": {"type": "adaptive"}})
    assert (reply.status_code, reply.headers["x-jan-dropped"]) == (200, "reasoning")
    # A chat client's effort reaches the template too, where each has words of its own.
    sizes = {
        gateway.chat("puppet", reasoning_effort=it).json()["usage"]["prompt_tokens"] for it in ("low", "max")
    }
    assert len(sizes) == 2
