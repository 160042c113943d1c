"""Public prices, against the library that they come from."""

import random
import subprocess
import sys
from datetime import UTC, datetime

import genai_prices
import msgspec
import pytest
from genai_prices.data import providers

from jan_api.config.schema import Provider
from jan_api.events import Usage
from jan_api.routing.facts import ModelFacts, Target
from jan_api.runtime import prices
from jan_api.runtime.price_table import MEDIA, PriceTable, read_table
from jan_api.runtime.prices import Prices, find_price
from jan_api.upstream.provider import Upstream

NOW = datetime(2027, 1, 4, 12, tzinfo=UTC)
VENDORS = {
    "openai": "https://api.openai.com/v1",
    "anthropic": "https://api.anthropic.com/v1",
    "google": "https://generativelanguage.googleapis.com/v1beta/openai",
    "deepseek": "https://api.deepseek.com",
    "mistral": "https://api.mistral.ai/v1",
    "groq": "https://api.groq.com/openai/v1",
    "x-ai": "https://api.x.ai/v1",
    "azure": "https://example.openai.azure.com/openai/v1",
    "together": "https://api.together.xyz/v1",
}


def table_of(vendor, now=NOW):
    return msgspec.json.decode(
        msgspec.json.encode(read_table(VENDORS[vendor], "generic", now)), type=PriceTable
    )


def target(model):
    upstream = Upstream("openai", Provider(base_url=VENDORS["openai"]))
    facts = ModelFacts(id=model, dialects=())
    return Target(name=model, upstream=upstream, facts=facts, owned_by="", ids=(), label="")


@pytest.mark.parametrize("vendor", VENDORS)
def test_every_model_costs_what_the_library_says(vendor):
    table, chance, compared = table_of(vendor), random.Random(1), 0
    [provider] = (it for it in providers if it.id == vendor)
    for name in (it.id + date for it in provider.models for date in ("", "-20250807")):
        tokens = chance.choice([5_000, 200_000, 200_001, 900_000])
        ours = Usage(tokens, chance.randrange(9000), cached=1000, cache_written=500)
        theirs = genai_prices.Usage(
            input_tokens=tokens, output_tokens=ours.output, cache_read_tokens=1000, cache_write_tokens=500
        )
        try:
            expected = genai_prices.calc_price(theirs, name, provider_id=vendor, genai_request_timestamp=NOW)
        except LookupError:
            assert find_price(table, name) is None, name
            continue
        if price := find_price(table, name):
            assert price.of(ours) == pytest.approx(float(expected.total_price) * 1e9, abs=1), name
            assert price.at_most(tokens, ours.output) >= price.of(ours), name
            compared += 1
        else:
            assert expected.total_price == 0, name
    assert compared >= 5


def test_long_cache_writes_searches_and_sound_have_their_own_prices():
    claude = find_price(table_of("anthropic"), "claude-sonnet-4-5-20250929")
    usage = Usage(1000, cache_written=1000, cache_written_long=400, searches=2)
    assert claude.of(usage) == 600 * 3750 + 400 * 6000 + 2 * 10_000_000
    assert find_price(table_of("openai"), "gpt-4o-transcribe").variants[MEDIA].of(Usage(100)) == 600_000
    assert find_price(table_of("openai"), "whisper-1") is None


def test_a_compaction_and_its_answer_do_not_add_up_to_a_long_prompt():
    claude = find_price(table_of("anthropic"), "claude-sonnet-4-5")
    own, aside = Usage(30_000, 1000), Usage(180_000, 3000)
    assert claude.of(Usage(210_000, 4000, parts=(own, aside))) == 210_000 * 3000 + 4000 * 15_000


@pytest.mark.parametrize(
    "usage", [Usage(10, -5), Usage(10, 10**40), Usage(10, cached=99), Usage(10, 0, 8, 8)]
)
def test_absurd_counts_cost_neither_a_fortune_nor_less_than_nothing(usage):
    assert 0 < find_price(table_of("openai"), "gpt-5").of(usage) <= 12_500


def test_a_table_ends_when_one_of_its_prices_changes():
    table = table_of("deepseek", datetime(2025, 6, 1, 16, 29, tzinfo=UTC))
    assert table.until == datetime(2025, 6, 1, 16, 30, tzinfo=UTC).timestamp()


def test_one_process_serves_any_number_of_ids_and_its_failure_is_not_for_good(monkeypatch):
    run, started, known = subprocess.check_output, [], Prices()

    def fail_once(*args, **options):
        started.append(args)
        return run(*args, **options) if len(started) > 1 else b"nonsense"

    monkeypatch.setattr(subprocess, "check_output", fail_once)
    monkeypatch.setattr(prices, "_RETRY_SECONDS", 0)
    assert known.of(target("gpt-5")) is None
    assert known.of(target("gpt-5")).source == "public"
    assert [known.of(target(f"made-up-{number}")) for number in range(20)] == [None] * 20
    assert len(started) == 2


def test_a_worker_does_not_import_the_library():
    program = "import sys, jan_api.web.app; sys.exit('genai_prices' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
