"""Fills a gateway's data folder before it starts, through the code that the gateway itself stores with."""

import contextlib
import random
import time
from datetime import UTC, datetime
from typing import Any

from jan_api.access.key_file import KeyFile, StoredKey, digest
from jan_api.telemetry.row import AttemptRow, Row
from jan_api.telemetry.usage_log import DAY, UsageWriter, usage_path
from tests.support.home import Home

_BATCH = 10_000


def add_keys(home: Home, count: int, **limits: Any) -> list[str]:
    keys = [f"sk-bench-{number:032}" for number in range(count)]
    with KeyFile(home.path / "data").edit() as stored:
        for number, key in enumerate(keys):
            stored.append(
                StoredKey(name=f"key-{number}", sha256=digest(key), created=datetime.now(UTC), **limits)
            )
    return keys


def add_usage(home: Home, rows: int, days: int) -> None:
    """Calls by 12 keys to 8 models, spread evenly over the last `days`."""
    chance, began = random.Random(1), time.time() - days * DAY

    def row(number: int) -> Row:
        key, model = f"key-{chance.randrange(12)}", f"model-{chance.randrange(8)}"
        status, failure = (502, "No member answered.") if number % 50 == 0 else (200, "")
        call = (f"req_{number:024x}", began + days * DAY * number / rows, "/messages", key, model, model)
        tokens = chance.randrange(90_000), 0, 400
        attempt = AttemptRow(model, "messages", failure, *tokens, 0.2, 350.0, 8199.9)
        return Row(*call, status, failure, True, 1, *tokens, 0, 350.0, 8200.0, [attempt])

    with contextlib.closing(UsageWriter(usage_path(home.path / "data"))) as writer:
        for first in range(0, rows, _BATCH):
            writer.write([row(number) for number in range(first, min(first + _BATCH, rows))])
