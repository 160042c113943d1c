"""Prices, budgets and capture on a real llama-server, whose own counts are the measure."""

from tests.access.clients import KEYED, add_key
from tests.money.stage import PRICE, budget_of, trace_of
from tests.support import kit
from tests.support.tables import table


def test_a_priced_local_model_is_charged_for_what_it_counts_until_the_budget_is_spent(
    start_llama, start_gateway
):
    llama = start_llama(kit.gguf("smol"), "--ctx-size", 512, name="smol")
    gateway = start_gateway(f"{KEYED}capture = 5\n{llama.provider()}{table('models.smol', price=PRICE)}")
    key, nanos = add_key(gateway, "ci", "--budget", "0.0004"), 0
    while (reply := gateway.chat("smol", key=key, max_tokens=8)).ok:
        assert nanos < 400_000
        usage = reply.json()["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        nanos += (usage["prompt_tokens"] - cached) * 3000 + cached * 300 + usage["completion_tokens"] * 15_000
        assert "timings" in trace_of(gateway, reply)["bodies"][2]["text"]
    assert cached and reply.json()["error"]["code"] == "insufficient_quota"
    assert budget_of(gateway, key)["spent_usd"] == nanos / 1e9
