"""Makes docs/status.png: the real page of a real gateway, with made-up history and scripted upstreams.

Run it as `.venv/bin/python -m scripts.screenshot`. It needs Chromium, and looks best with the Inter font.
"""

import contextlib
import math
import random
import tempfile
import time
from pathlib import Path

from jan_api.events import Usage
from jan_api.telemetry.row import row_of
from tests.support.answers import Answer
from tests.support.browser import chromium, open_status
from tests.support.gateway import Gateway
from tests.support.home import REPOSITORY, Home
from tests.support.replies import STALL, error, sse
from tests.support.tables import table
from tests.support.upstream import Upstream
from tests.support.waiting import wait_until
from tests.telemetry.samples import finished_call, store
from tests.telemetry.stage import OPERATOR, add_key, in_background, status

CODER, HOSTED = "qwen3-coder-30b", "claude-sonnet-4-5"
PRICE = {"input": 3.0, "output": 15.0, "cached": 0.3}
# Each key's share of the calls, its usual model, and the size of its prompts.
HABITS = [
    ("laptop", 9, f"desktop/{CODER}", 14_000),
    ("laptop", 2, f"anthropic/{HOSTED}", 14_000),
    ("ci", 5, f"desktop/{CODER}", 5_000),
    ("docs-bot", 3, "mac-studio/gpt-oss-20b", 4_000),
]


def history():
    chance, now = random.Random(1), time.time()
    for minute in range(24 * 60, 1, -1):
        busy = 1.2 + math.cos(minute / 210 - 0.9) + 0.3 * math.sin(minute / 47)
        for _ in range(round(busy * 2 * chance.random())):
            key, _, member, size = chance.choices(HABITS, [habit[1] for habit in HABITS])[0]
            prompt = round(size * chance.uniform(0.3, 1.7))
            call = finished_call(
                key_name=key,
                model_asked="group/coder",
                member=member,
                usage=Usage(prompt, chance.randrange(100, 1400), prompt * 7 // 10),
                first_output=chance.uniform(0.2, 0.9) + busy / 6,
                status=chance.choices([200, 499, 502], [97, 2, 1])[0],
                started_at=now - minute * 60,
            )
            call.attempts[0].cost = prompt * 1_700 if HOSTED in member else 0
            yield row_of(call, chance.uniform(1.5, 4) + busy)


def slowly(prompt, output, seconds):
    answer = Answer("Sample", input_tokens=prompt, cached_tokens=prompt * 7 // 10, output_tokens=output)
    return lambda request: time.sleep(seconds) or answer


@contextlib.contextmanager
def sample_gateway(more_config=""):
    with contextlib.ExitStack() as stack:
        home = Home(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        lists = [CODER], ["gpt-oss-20b", "nomic-embed-text"], [HOSTED]
        desktop, mac, hosted = (stack.enter_context(contextlib.closing(Upstream(models=it))) for it in lists)
        store(home.path / "data", list(history()))
        gateway = Gateway(
            home,
            OPERATOR
            + desktop.provider("desktop", kind="vllm", slots=2)
            + mac.provider("mac-studio", kind="lmstudio")
            + hosted.provider("anthropic", dialect="openai", hosted=True, budget=50)
            + table("groups.coder", members=[f"desktop/{CODER}", f"anthropic/{HOSTED}"])
            + table(f'models."{CODER}"', context_window=131_072)
            + table('models."gpt-oss-20b"', context_window=65_536)
            + table(f'models."{HOSTED}"', context_window=200_000, price=PRICE)
            + more_config,
        )
        stack.callback(gateway.kill)
        gateway.wait_for_workers()
        send_traffic(gateway, desktop, mac, hosted)
        yield gateway, (desktop, mac, hosted)


def send_traffic(gateway, desktop, mac, hosted):
    laptop = add_key(gateway, "laptop", "--budget", "10", "--per", "day")
    ci, bot = (add_key(gateway, name, "--local-only") for name in ("ci", "docs-bot"))
    mac.queue(slowly(2_210, 96, 0.8))
    gateway.chat("gpt-oss-20b", key=bot)
    gateway.chat("qwen3-codr", key=ci)
    desktop.queue(*[error(500, "CUDA error: out of memory")] * 2, slowly(18_200, 412, 1.7))
    hosted.queue(slowly(21_480, 655, 2.1))
    gateway.chat("group/coder", key=laptop)
    gateway.chat(CODER, key=laptop)
    opening = list(Answer("Sample text").chat_chunks())[:2]
    desktop.on("/chat/completions", sse([0.3, *opening, STALL]))
    for key in (laptop, ci, ci):
        in_background(gateway.chat, "group/coder", key=key, stream=True)
        time.sleep(0.6)
    wait_until(lambda: any(load["waiting"] for load in status(gateway)["queue"]))


if __name__ == "__main__":
    with sample_gateway() as (gateway, _), chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        open_status(page, gateway)
        columns = page.locator(".columns").bounding_box()
        clip = {"x": 0, "y": 0, "width": 1280, "height": columns["y"] + columns["height"] + 14}
        page.screenshot(path=REPOSITORY / "docs/status.png", full_page=True, clip=clip)
