"""What the upstream is to answer. Each prompt carries its own script, so the upstream keeps no state.

An answer begins with the script's tag, which is unique, and the size of the request as it arrived.
So a reply shows whose request it answers, and whether that request got through whole.
"""

import functools
import itertools
import random
import re
from dataclasses import astuple, dataclass, field

_MARK = b"@@script "
_PATTERN = re.compile(rb"@@script ([\w. ]+)@@")
_WORDS = (" the", " gateway", " passes", " each", " token", " on", ",", " naïve", " or", " not", ".\n")

ARGUMENT_PIECE = "abcd"
EMBEDDING_WIDTH = 1536


@dataclass(frozen=True)
class Script:
    tag: str = field(default_factory=lambda: f"t{random.getrandbits(64):016x}")
    # text: `count` tokens. held: the same, but it ends only once the upstream is told to release it.
    # argument: one tool call whose argument comes in `count` pieces. endless: tokens until the reader goes.
    # echo, sleep: `count` calls to that tool in each of `turns` turns, then their results as text.
    shape: str = "text"
    count: int = 20
    pace: float = 0.0
    turns: int = 1
    # Acted out only by the faulty upstreams.
    fault: str = "none"

    def __str__(self) -> str:
        return f"{_MARK.decode()}{' '.join(map(str, astuple(self)))}@@"

    @classmethod
    def find_in(cls, body: bytes) -> "Script | None":
        match = _PATTERN.match(body, max(body.rfind(_MARK), 0))
        if not match:
            return None
        tag, shape, count, pace, turns, fault = match[1].decode().split()
        return cls(tag, shape, int(count), float(pace), int(turns), fault)

    def opening(self, request_size: int) -> str:
        return f"{self.tag}:{request_size}:"

    def pieces(self) -> tuple[str, ...]:
        """What follows the opening."""
        return _pieces(self.shape, self.count)

    def echoes(self, turn: int) -> list[str]:
        return [f"{self.tag}.{turn}.{call}" for call in range(self.count)]


@functools.cache
def _pieces(shape: str, count: int) -> tuple[str, ...]:
    source = (ARGUMENT_PIECE,) if shape == "argument" else _WORDS
    return tuple(itertools.islice(itertools.cycle(source), count - 1))
