"""The test MCP server as a process, and the tool loop with a scripted model."""

import json
import socket
import sys
from concurrent.futures import Future
from itertools import chain, count
from pathlib import Path
from threading import Thread

import anyio
import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from jan_api.call import Call
from jan_api.config.schema import ToolServer
from jan_api.conversation import Message, Prompt, Text, ToolCall
from jan_api.events import BlockEnd, BlockStart, Delta, Finish, Start, Usage, collect
from jan_api.tools.loop import OwnTools, run_loop
from jan_api.tools.runner import Runner
from tests.support.processes import Service, free_port
from tests.support.tables import table

SCRIPT = str(Path(__file__).with_name("mcp_server.py"))
TRANSPORTS = ["stdio", "http", "sse"]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class McpServer:
    """`settings` is its entry in a config. Over stdio, it is the gateway that starts it."""

    def __init__(self, folder, transport="stdio", *args):
        self._folder = folder
        self._journal = folder / "journal"
        self._journal.touch()
        self._args = [SCRIPT, transport, "--journal", str(self._journal), *args]
        self._service = None
        self.port = free_port()
        self.settings = {"command": sys.executable, "args": self._args}
        if transport != "stdio":
            self.settings = {"url": f"http://127.0.0.1:{self.port}/{'sse' if transport == 'sse' else 'mcp'}"}

    def entry(self, **settings):
        return ToolServer(**self.settings | settings)

    @property
    def journal(self):
        return self._journal.read_text().splitlines()

    def forget(self):
        self._journal.write_text("")

    def start(self):
        if "url" in self.settings:
            self._service = Service([sys.executable, *self._args, "--port", self.port], self._folder / "log")
            self._service.wait_until(lambda: is_listening(self.port), "the MCP server to listen")

    def kill(self):
        if self._service:
            self._service.kill()


def search_config(journal, **settings):
    """A config in which `search_server.py` is the server `web`, and serves web search."""
    journal.touch()
    args = [str(Path(__file__).with_name("search_server.py")), str(journal)]
    return (
        table("server", api_key="the-key-of-the-operator")
        + table("tools", **{"web_search": "web/find"} | settings)
        + table("tools.servers.web", command=sys.executable, args=args)
    )


def with_mcp_client(gateway, work, key=None, **options):
    """What the async function `work` makes of the official SDK's client, connected to /mcp."""

    async def connect():
        headers = {"Authorization": f"Bearer {key or gateway.key}"}
        async with (
            httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60) as http,
            Client(streamable_http_client(f"{gateway.root}/mcp", http_client=http), **options) as client,
        ):
            return await work(client)

    return anyio.run(connect)


def use(name, /, **arguments):
    return ToolCall("", name, json.dumps(arguments))


def turn(*blocks, reason=None):
    """The batches of one model turn. A string stands for a text block."""
    yield [Start()]
    ids = count()
    for block in blocks:
        if isinstance(block, ToolCall):
            yield [BlockStart(ToolCall(f"call_{next(ids)}", block.name)), Delta(block.arguments), BlockEnd()]
        elif isinstance(block, str):
            yield [BlockStart(Text("")), Delta(block), BlockEnd()]
        else:
            yield [BlockStart(type(block)()), Delta(block.text), BlockEnd(block)]
    yield [Finish(reason or ("tool_calls" if next(ids) else "end"), Usage(10, 2))]


class Run:
    """One request. The model plays `turns` (an exception is raised), and after those says "Done."."""

    def __init__(self, toolbox, *turns, max_turns=8, live=False, key_name="laptop", **fields):
        self.call = Call("POST", "/orchestrations")
        self.call.key_name = key_name
        self.prompts = []
        self._turns = list(turns)
        prompt = Prompt("chat", [Message("user", [Text("Go.")])], **fields)
        runner = Runner(toolbox, self.call, lambda origin: True)
        self.batches = run_loop(prompt, self._ask, OwnTools(runner), max_turns=max_turns, is_stream=live)

    def finish(self):
        self.events = list(chain.from_iterable(filter(None, self.batches)))
        self.reply = collect(self.events)
        return self

    def in_background(self):
        finished = Future()

        def work():
            try:
                finished.set_result(self.finish())
            except Exception as error:
                finished.set_exception(error)

        Thread(target=work, daemon=True).start()
        return finished

    @property
    def results(self):
        return [
            block
            for message in self.prompts[-1].messages
            if message.role == "tool"
            for block in message.blocks
        ]

    @property
    def texts(self):
        return [
            "".join(part.text for part in result.content if isinstance(part, Text)) for result in self.results
        ]

    @property
    def outcomes(self):
        return [run.outcome for run in self.call.tool_runs]

    def _ask(self, prompt):
        self.prompts.append(prompt)
        step = self._turns.pop(0) if self._turns else turn("Done.")
        if isinstance(step, Exception):
            raise step
        return step


def run_tools(toolbox, *calls):
    return Run(toolbox, turn(*calls)).finish()


def whoami(toolbox, name="whoami"):
    return json.loads(run_tools(toolbox, use(name)).texts[0])


def offered(toolbox):
    return [tool.name for tool in toolbox.policy().offer.tools]
