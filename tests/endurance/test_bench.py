"""The benchmark still runs, and its check of replies would notice a wrong one."""

import sys

import pytest

from scripts.benchmark import answers, prompts, replies, wire
from scripts.benchmark.client import Exchange
from scripts.benchmark.script import Script
from tests.support.home import REPOSITORY

SCRIPT = Script(count=4)
REQUEST = prompts.request("chat", prompts.Author().agent(), SCRIPT, stream=True)
FRAMES = answers.frames("chat", False, SCRIPT.count)
OPENING = SCRIPT.opening(len(REQUEST.body))
ERROR = [answers.error_frame("It broke.")]


def streamed(pieces, end):
    exchange = Exchange(REQUEST)
    exchange.receive(wire.STREAM_HEAD + wire.chunked([*map(FRAMES.carrying, pieces), *end]) + wire.LAST_CHUNK)
    return exchange


@pytest.mark.parametrize(
    ("pieces", "end"),
    [
        pytest.param([Script().opening(len(REQUEST.body)), *SCRIPT.pieces()], FRAMES.end, id="another's"),
        pytest.param(
            [SCRIPT.opening(len(REQUEST.body) // 2), *SCRIPT.pieces()], FRAMES.end, id="cut request"
        ),
        pytest.param([OPENING, *SCRIPT.pieces()[:-1]], FRAMES.end, id="lost token"),
        pytest.param([OPENING, *SCRIPT.pieces()], FRAMES.end[:-1], id="silent end"),
        pytest.param([OPENING, "foreign bytes"], ERROR, id="wrong before an error"),
    ],
)
def test_a_wrong_reply_is_noticed(pieces, end):
    with pytest.raises(replies.WrongReply) as raised:
        replies.check(streamed(pieces, end))
    assert not isinstance(raised.value, replies.ErrorReply)


def test_an_error_event_is_told_from_a_wrong_reply():
    with pytest.raises(replies.ErrorReply, match="It broke"):
        replies.check(streamed([OPENING, SCRIPT.pieces()[0]], ERROR))


@pytest.mark.real
def test_a_run_prints_its_tables(home):
    command = [sys.executable, "-m", "scripts.benchmark", "--alone", "--workload=claude", "--seconds=0.1"]
    result = home.run(command, cwd=REPOSITORY)
    assert "### CPU per request" in result.stdout and "### Targets" in result.stdout, result.stderr


@pytest.mark.real
def test_every_route_gives_right_replies(home):
    result = home.run([sys.executable, "-m", "scripts.benchmark", "routes"], cwd=REPOSITORY, timeout=300)
    assert "### Routes" in result.stdout, result.stderr
