"""The `features` part: what keys, records, the tool loop and the command line cost."""

import contextlib
import functools
import json
import os
import statistics
import time

from jan_api.call import Attempt, Call
from jan_api.events import Usage
from jan_api.telemetry.recorder import Recorder
from tests.support.home import Home

from . import load, stores, tool_loop
from .client import Address
from .prompts import MODEL, Author
from .report import Finding, at_most, figure, print_findings, progress
from .rig import Rig, with_key
from .workloads import WORKLOADS

_ROUNDS = 20
_USAGE_ROWS = 1_000_000


async def run(rig: Rig) -> bool:
    progress("A client key with limits")
    key_ms, records_ms = await _limited_key_ms(rig), _records_ms(rig.new_home())
    findings = [
        Finding("Extra CPU per request for a client key with every limit", figure(key_ms * 1000, "µs")),
        Finding("CPU per request for the log line, usage row and metrics", figure(records_ms * 1000, "µs")),
        at_most("The two together", key_ms + records_ms, 0.1, "ms"),
    ]
    progress("The tool loop")
    findings += await tool_loop.measure(rig)
    progress("The command line")
    findings += _command_line(rig.new_home())
    return print_findings("Features", findings)


async def _limited_key_ms(rig: Rig) -> float:
    """One gateway serves both keys in turn. Its records cost the same for each, and so cancel out."""
    home = rig.new_home()
    (key,) = stores.add_keys(home, 1, models=(MODEL,), rpm=10**7, tokens_per_day=10**12, concurrency=100)
    ours = await rig.start_ours(home=home)
    make = functools.partial(WORKLOADS["small"].request, Author())
    clock = ours.meter.cpu_clock()

    async def cost(address: Address) -> float:
        sample, before = load.Sample(), clock()
        await load.one_at_a_time(address, make, 0.3, sample)
        return (clock() - before) / len(sample.durations)

    limited = Address(ours.address.port, with_key(key))
    return 1000 * statistics.median([await cost(limited) - await cost(ours.address) for _ in range(_ROUNDS)])


def _records_ms(home: Home) -> float:
    """The records cannot be turned off, so they are timed by themselves, at 1,000 calls a second."""
    calls = [Call("POST", "/chat/completions") for _ in range(3000)]
    for call in calls:
        call.is_model_call, call.key_name, call.model_asked, call.duration_seconds = (
            True,
            "laptop",
            MODEL,
            0.001,
        )
        call.attempts = [Attempt(MODEL, MODEL, first_output=0.001, dialect="chat", usage=Usage(100, 20))]
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
        recorder, began = Recorder(home.path, home.path), time.process_time()
        for number, call in enumerate(calls):
            recorder.record(call)
            if number % 50 == 0:
                time.sleep(0.05)
        recorder.close()
    return 1000 * (time.process_time() - began) / len(calls)


def _command_line(home: Home) -> list[Finding]:
    stores.add_usage(home, _USAGE_ROWS, days=30)
    config = home.path / "config.toml"
    config.write_text(f"[server]\ndata_dir = {json.dumps(str(home.path / 'data'))}\n")
    usage = ("usage", "--config", str(config), "--since", "31d")
    reports = [
        _seconds_of(home, *usage, "--by", by, expect=f"{_USAGE_ROWS:,}") for by in ("key", "model", "day")
    ]
    return [
        at_most(f"`jan-api usage` over {_USAGE_ROWS:,} rows, slowest grouping", max(reports), 1, "s"),
        at_most("`jan-api --help`", _seconds_of(home, "--help", expect="serve"), 0.2, "s"),
        at_most("`jan-api --version`", _seconds_of(home, "--version", expect="jan-api"), 0.2, "s"),
    ]


def _seconds_of(home: Home, *args: str, expect: str) -> float:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        result = home.cli(*args)
        times.append(time.perf_counter() - began)
        if expect not in result.stdout:
            raise RuntimeError(f"jan-api {args[0]} did not print {expect}:\n{result.stdout}{result.stderr}")
    return statistics.median(times)
