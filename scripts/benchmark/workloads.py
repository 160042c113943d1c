"""The five workloads on which the gateways are compared."""

from dataclasses import dataclass

from . import prompts
from .client import Request
from .script import Script


@dataclass(frozen=True)
class Workload:
    title: str
    dialect: str = "chat"
    is_agent: bool = False
    stream: bool = False
    tokens: int = 20
    # Seconds between tokens. A paced workload runs many streams at once, and its cost is per token.
    pace: float = 0.0

    def request(self, author: prompts.Author) -> Request:
        conversation = author.agent() if self.is_agent else prompts.Conversation()
        script = Script(count=self.tokens, pace=self.pace)
        return prompts.request(self.dialect, conversation, script, stream=self.stream)


PACED_STREAMS = 100
WORKLOADS = {
    "small": Workload("Small chat, JSON reply"),
    "agent": Workload("130 KB agent request, 24 tools", is_agent=True),
    "stream": Workload("200-chunk stream", stream=True, tokens=200),
    "claude": Workload("130 KB `/messages`, translated, streamed", "messages", True, True, 200),
    "paced": Workload(f"{PACED_STREAMS} paced streams, per token", stream=True, tokens=150, pace=0.02),
}
