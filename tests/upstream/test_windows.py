"""The window that Ollama is asked for."""

import contextlib
import time

import pytest

from jan_api.dialects.rewrite import Need
from jan_api.quirks import Quirks
from jan_api.upstream.windows import LoadedWindows, choose_window


def test_a_conversation_that_grows_to_the_largest_window_loads_the_model_four_times():
    windows = [0]
    for tokens in range(10, 131_072, 500):
        windows.append(choose_window(Quirks(), windows[-1], 131_072, Need(tokens, None, 0)))
        assert windows[-1] >= min(tokens + 8192, 131_072)
    assert list(dict.fromkeys(windows[1:])) == [16_384, 32_768, 65_536, 131_072]


@pytest.mark.parametrize(
    ("quirks", "loaded", "need", "expected"),
    [
        (Quirks(), 0, Need(10, 100, 0), 4096),
        (Quirks(), 20_000, Need(10, 100, 0), 20_000),
        (Quirks(), 0, Need(10, 100, 8192), 8192),
        (Quirks(), 0, Need(10, 100, 10**30), 100_000),
        (Quirks(least_window=6000), 0, Need(10, 100, 0), 6000),
        (Quirks(), 0, Need(10, 10**9, 0), 65_536),
        (Quirks(saves_memory=True), 0, Need(10, 32_000, 0), 4096),
    ],
)
def test_a_window_that_is_loaded_or_asked_for_is_kept_if_the_request_fits(quirks, loaded, need, expected):
    assert choose_window(quirks, loaded, 100_000, need) == expected


def test_a_window_counts_from_when_it_is_asked_for_until_it_fails_or_is_unloaded():
    windows, earlier = LoadedWindows(), time.monotonic()
    with contextlib.suppress(MemoryError), windows.hold("m", 65_536):
        assert windows.of("M:latest") == 65_536
        raise MemoryError
    assert windows.of("m") == 0
    with windows.hold("m", 16_384):
        pass
    windows.report({}, earlier)
    assert windows.of("m") == 16_384
    windows.report({}, time.monotonic())
    assert windows.of("m") == 0
