"""A llama-server whose slots share one context, as they do by default."""

from concurrent.futures import ThreadPoolExecutor

from tests.support import kit
from tests.support.answers import Answer
from tests.support.gateway import HI
from tests.support.tables import table

TEXT = " ".join(f"Line {number} of a long answer." for number in range(20))


def test_prompts_that_fit_only_one_at_a_time_take_turns_and_spare_a_bystander(start_llama, start_gateway):
    llama = start_llama(kit.puppet(Answer(TEXT)), "--ctx-size", 8192, "--parallel", 4, "--kv-unified")
    gateway = start_gateway(table("providers.box", base_url=llama.url))
    sdk = gateway.openai()

    def ask(messages):
        chunks = list(
            sdk.chat.completions.create(
                model="model", messages=messages, stream=True, stream_options={"include_usage": True}
            )
        )
        text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
        return text, chunks[-1].usage.prompt_tokens

    prompts = [[{"role": "user", "content": word * 5000}] for word in (" cat", " dog")]
    with ThreadPoolExecutor(3) as pool:
        texts, tokens = zip(*pool.map(ask, [HI, *prompts]), strict=True)
    assert texts == (TEXT,) * 3
    assert sum(tokens[1:]) > 8192
    assert "Context size has been exceeded" not in llama.log
