"""The boxes and the work of each team. Sizes are in tokens, and times in seconds."""

from dataclasses import dataclass

CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class Hardware:
    slots: int = 2
    prompt_tokens_per_second: float = 20_000
    seconds_per_token: float = 0.01


@dataclass(frozen=True)
class Shape:
    title: str
    boxes: tuple[Hardware, ...] = (Hardware(), Hardware())
    # The boxes are llama-servers, which take only their slots from the hardware.
    is_real: bool = False
    # From when until when the first box is dead.
    outage: tuple[float, float] | None = None
    gateways: int = 1
    has_one_key: bool = False
    # Each answer has one of these lengths.
    answers: tuple[int, ...] = (20,)

    agents: int = 6
    turns: int = 8
    # The first turn is the system prompt, which all agents share, and a task. Each later turn adds a step.
    system: int = 0
    task: int = 12_000
    step: int = 500
    # The mean time that an agent spends in its tools between two turns.
    pause: float = 0.8
    # Halfway through, each agent waits for this many subagents, which go on from its conversation.
    subagents: int = 0

    batch_calls: int = 150
    batch_width: int = 24
    batch_start: float = 0.0
    # Each call of the batch is the same examples, and then a question of its own.
    examples: int = 1000
    question: int = 100
    # When a person sends one short call.
    person_start: float | None = None


USUAL = Shape("A team on two boxes")
SHAPES = {
    "usual": USUAL,
    "unequal": Shape("Unequal boxes", boxes=(Hardware(1, 5000, 0.03), Hardware(slots=4))),
    "one-key": Shape("One key for everyone", has_one_key=True),
    "long": Shape("Long answers", answers=(20, 20, 20, 300), turns=5, batch_calls=48),
    "forks": Shape("Subagents that fork a conversation", subagents=3),
    "outage": Shape("A box that dies and returns", outage=(3, 7)),
    "backlog": Shape("400 waiting calls", batch_calls=400, batch_width=400),
    "redis": Shape("Two gateways that share Redis", gateways=2),
    "real": Shape(
        "Two real llama-servers",
        is_real=True,
        answers=(4,),
        agents=2,
        turns=4,
        task=600,
        step=30,
        batch_calls=24,
        batch_start=2,
        examples=100,
        question=150,
        person_start=4,
    ),
}
