"""What workers and the supervisor tell each other about the engines, and the channel that carries it."""

import contextlib
import socket
import threading
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Literal

import msgspec
from msgspec import Struct

EngineKind = Literal["llama.cpp", "mlx"]


class EngineFailure(Exception):
    """An engine or a model cannot run. The text gives the cause, in the engine's words where it has any."""


class Traits(Struct, frozen=True, kw_only=True):
    """What a model can do on its engine. They are foreseen from its files, and a load corrects them."""

    context_window: int | None = None
    # How many calls it works on at once, and the tokens that they have between them if they share a context.
    slots: int | None = None
    shared_context: int | None = None
    vision: bool = False
    chat_template: str | None = None


class ModelSpec(Struct, frozen=True, kw_only=True):
    """A model on disk, and how its engine is to load it."""

    id: str
    kind: EngineKind
    # A GGUF file, a safetensors folder or a Hugging Face repo.
    location: str
    traits: Traits = Traits()
    embedding: bool = False
    # Our options for it, by their long names. For llama-server, the engine's args and then `args` win.
    options: dict[str, str] = {}
    args: list[str] = []
    # The tokens of its context that a prompt cannot have.
    spare_tokens: int = 0
    # The bytes that it is likely to take.
    memory: int = 0
    # It lay in another program's folder, and nobody has asked for it to be served.
    is_discovered: bool = False

    @property
    def context_window(self) -> int | None:
        return self.traits.context_window


class Program(Struct, frozen=True):
    """How to start an engine, and how long its models stay."""

    command: list[str]
    environment: dict[str, str] = {}
    # Why it cannot be run, and how to install it.
    missing: str | None = None
    # How many models it keeps loaded, and for how many idle seconds. None is no limit.
    room: int | None = None
    unload_after: float | None = None


class Manifest(Struct, frozen=True, tag=True):
    """All that the engines are to serve. A worker sends it when it connects, and on each change."""

    models: dict[str, ModelSpec]
    programs: dict[EngineKind, Program]


class Load(Struct, frozen=True, tag=True):
    """Asks for a lease on a model, which is started if need be. The answer is an `Outcome`."""

    model_id: str


class Doubt(Struct, frozen=True, tag=True):
    """A request to this model has failed, so it is to be checked before it is leased again."""

    model_id: str


class Unload(Struct, frozen=True, tag=True):
    """Asks for these processes to be stopped once their answers are complete."""

    pids: list[int]


class Use(Struct, frozen=True, tag=True):
    """A worker's leases. A process is stopped only when no worker has one on it."""

    # For each process that it uses or may use, the calls that it has there.
    calls: dict[int, int] = {}
    # Those that it has given a call since it last said so.
    used: list[int] = []
    # How many outcomes it has heard. A lease in a later one is still on its way.
    outcomes: int = 0


class ModelAddress(Struct, frozen=True):
    """Where a loaded model answers, and the id that it goes by there."""

    base_url: str
    api_key: str
    model: str
    # Of the process that holds the model, so that the address differs after any restart.
    pid: int


class Outcome(Struct, frozen=True, tag=True):
    """The answer to a `Load`: an address, or the reason why there is none."""

    model_id: str
    address: ModelAddress | None = None
    problem: str = ""


class Learned(Struct, frozen=True, tag=True):
    """What the engine said of a model that it had loaded this way."""

    model: ModelSpec
    traits: Traits


class Condition(Struct, frozen=True):
    """How one engine or model is doing."""

    state: Literal["unloaded", "loading", "loaded", "failed"] = "unloaded"
    problem: str | None = None
    pid: int | None = None
    # It is to be stopped: workers give it no more calls, and give up their leases when the last has ended.
    is_leaving: bool = False
    # Of all workers.
    calls: int = 0


class Report(Struct, frozen=True, tag=True):
    """The condition of each model that runs or has failed. Every worker gets each change, and a heartbeat."""

    # Whether llama-server runs at all, and takes its args.
    llama: Condition = Condition()
    models: dict[str, Condition] = {}
    supervisor_pid: int | None = None


Message = Manifest | Load | Doubt | Unload | Use | Outcome | Learned | Report


class Channel:
    """One end of a worker's Unix socket to the supervisor, with one JSON message on each line.

    Any thread may send, and never waits for the other end. One thread receives until the connection ends.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._unsent: SimpleQueue[Message | None] = SimpleQueue()
        threading.Thread(target=self._write, name="engines-writer", daemon=True).start()

    def send(self, message: Message) -> None:
        """A broken connection shows as the end of `receive`."""
        self._unsent.put(message)

    def receive(self) -> Iterator[Message]:
        decoder = msgspec.json.Decoder(Message)
        with contextlib.suppress(OSError), self._connection.makefile("rb") as lines:
            yield from (decoder.decode(line) for line in lines if line.endswith(b"\n"))
        self._unsent.put(None)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _write(self) -> None:
        with self._connection:
            for message in iter(self._unsent.get, None):
                with contextlib.suppress(OSError):
                    self._connection.sendall(msgspec.json.encode(message) + b"\n")
