"""Starts the upstream and the gateways, each in a scratch home with an empty environment, and ends them."""

import asyncio
import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tests.support.certificates import make_certificate
from tests.support.gateway import Gateway
from tests.support.home import REPOSITORY, Home
from tests.support.processes import Service, free_port

from . import prompts, replies
from .client import Address, Exchange, Request, ask_once
from .machine import Cores, allow_many_sockets
from .meters import Meter
from .script import Script

OURS = "jan-api"
OTHER = "other install"
KEY = "sk-bench-0123456789abcdef0123456789abcdef"
# The model that jan-api gets from the upstream in the Anthropic dialect.
ANTHROPIC_MODEL = "bench-anthropic"
_START_SECONDS = 120


def with_key(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}


@dataclass
class Contender:
    """A running gateway, or the upstream itself."""

    name: str
    service: Any
    address: Address
    dialects: tuple[str, ...] = ("chat", "messages")
    seconds_to_first_answer: float = 0.0
    meter: Meter = field(init=False)

    def __post_init__(self) -> None:
        self.meter = Meter(self.service.pid)

    def stop(self) -> None:
        """SIGTERM comes first so that jan-api removes its temporary folder."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.service.stop(timeout=5)
        self.service.kill()


@dataclass(frozen=True)
class Launch:
    """How to run a peer."""

    command: list[str | Path]
    dialects: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    prefix: str = ""
    model: str = ""
    # It cannot be told where to listen.
    picks_port: bool = False


class Rig(contextlib.AbstractAsyncContextManager["Rig"]):
    def __init__(self, cores: Cores | None = None) -> None:
        self.for_gateway = cores.for_gateway if cores else contextlib.nullcontext
        self._cleanup = contextlib.ExitStack()
        self._upstream_port = free_port()
        self.upstream_url = f"http://127.0.0.1:{self._upstream_port}"
        # What jan-api gets in its environment.
        self.env: dict[str, str] = {}

    async def __aenter__(self) -> "Rig":
        allow_many_sockets()
        with self._cleanup:
            self._folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="jan-api-bench-"))
            began, service = time.perf_counter(), self._run_upstream(self._upstream_port)
            self.upstream = await self._adopt(
                Contender("direct", service, Address(self._upstream_port)), began
            )
            self._cleanup = self._cleanup.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._cleanup.close()

    def start_tls_upstream(self) -> tuple[str, Path]:
        """Its URL, and its certificate."""
        port, (certificate, key) = free_port(), make_certificate(self.new_home().path)
        service = self._run_upstream(port, certificate, key)
        self._cleanup.callback(service.kill)
        service.wait_until(Meter(service.pid).listening_port, "the upstream to listen")
        return f"https://127.0.0.1:{port}", certificate

    def _run_upstream(self, *args: object) -> Service:
        home, command = self.new_home(), [sys.executable, "-m", f"{__package__}.upstream", *args]
        return Service(command, home.path / "log", env=home.env, cwd=REPOSITORY)

    def new_home(self) -> Home:
        return Home(Path(tempfile.mkdtemp(dir=self._folder)))

    def provider(self, name: str, model: str, dialect: str = "openai", path: str = "") -> str:
        """A table of the config, to which more keys may be appended."""
        keys = {"base_url": f"{self.upstream_url}{path}/v1", "api_key": "upstream", "dialect": dialect}
        lines = [f'{key} = "{value}"' for key, value in keys.items() if value]
        return "\n".join([f"[providers.{name}]", *lines, f'models = ["{model}"]' if model else "", ""])

    async def start_ours(
        self, tables: str = "", *, server: str = "", home: Home | None = None, program: Path | None = None
    ) -> Contender:
        """`jan-api serve` with a key and two providers; everything else is as shipped."""
        providers = self.provider("chat", prompts.MODEL) + self.provider(
            "messages", ANTHROPIC_MODEL, "anthropic"
        )
        return await self.start_configured(f"{server}\n{providers}{tables}", home, program)

    async def start_configured(
        self, config: str, home: Home | None, program: Path | None, hello: Request | None = None
    ) -> Contender:
        """`config` goes on from the key in the table `[server]`. It has started once it answers `hello`."""
        config = f'[server]\napi_key = "{KEY}"\n{config}'
        began = time.perf_counter()
        with self.for_gateway():
            gateway = Gateway(
                home or self.new_home(), config, env=self.env, **({"program": [program]} if program else {})
            )
        return await self._adopt(
            Contender(OTHER if program else OURS, gateway, Address(gateway.port, with_key(KEY))), began, hello
        )

    async def start_peer(
        self, name: str, prepare: Callable[[Path, int, str], Launch], hello: Request | None = None
    ) -> Contender:
        home, port = self.new_home(), free_port()
        launch = prepare(home.path, port, self.upstream_url)
        began = time.perf_counter()
        with self.for_gateway():
            service = Service(
                launch.command, home.path / "log", env={**home.env, **launch.env}, cwd=home.path
            )
        if launch.picks_port:
            self._cleanup.callback(service.kill)
            port = service.wait_until(Meter(service.pid).listening_port, f"{name} to listen")
        address = Address(port, {**with_key(KEY), **launch.headers}, launch.prefix, launch.model)
        return await self._adopt(Contender(name, service, address, launch.dialects), began, hello)

    async def tell_upstream(self, path: str) -> dict[str, Any]:
        return replies.check_status(await ask_once(self.upstream.address, Request(path)))

    async def _adopt(self, contender: Contender, began: float, hello: Request | None = None) -> Contender:
        self._cleanup.callback(contender.stop)
        hello = hello or prompts.request(
            contender.dialects[0], prompts.Conversation(), Script(), stream=False
        )
        while not (answer := await _try_asking(contender.address, hello)):
            if contender.service.process.poll() is not None or time.perf_counter() > began + _START_SECONDS:
                raise RuntimeError(f"{contender.name} did not start:\n{contender.service.log[-4000:]}")
            await asyncio.sleep(0.005)
        contender.seconds_to_first_answer = time.perf_counter() - began
        replies.check(answer)
        return contender


async def _try_asking(address: Address, request: Request) -> Exchange | None:
    with contextlib.suppress(ConnectionError):
        return await ask_once(address, request)
    return None
