"""Whatever happens to configs, servers and lists, a local id and a local-only key stay local."""

import random
from types import SimpleNamespace

import pytest

from jan_api.access.keys import Caller
from jan_api.config.schema import Config, Group, Provider
from jan_api.engines.local import LocalModel
from jan_api.errors import GatewayError, UpstreamError
from jan_api.routing import catalog as catalog_module
from jan_api.routing.catalog import Catalog
from jan_api.routing.kept_ids import KeptIds
from jan_api.routing.lineup import Lineup
from jan_api.routing.queue import Queue
from jan_api.routing.scheduler import Ticket
from jan_api.upstream.discovery import Discovery
from jan_api.wire import encode

IDS = [
    "qwen",
    "Qwen3-4B",
    "openai/gpt-oss",
    "openai/gpt",
    "cloud/qwen",
    "gpt",
    "claude-x",
    "openai",
    "proxy/gpt",
]
GLOBS = ["*", "claude-*", "q*", "openai/*", "*gpt*"]
LOCAL_ONLY = Caller(name="private", local_only=True)
# Each server's URL, the `owned_by` in its list, and whether it runs its models itself.
SERVERS = {
    "box": ("http://192.168.1.5:8080/v1", "llamacpp", True),
    "gpu": ("http://100.64.0.9:8000/v1", "vllm", True),
    "studio": ("http://10.0.0.2:1234/v1", "organization_owner", True),
    "proxy": ("http://192.168.1.9:4000/v1", "openai", False),
    "openai": ("https://api.openai.com/v1", "system", False),
    "cloud": ("https://203.0.113.7/v1", "vllm", False),
}


class World:
    """Servers that are played in memory, and a gateway's catalog that can be reloaded or restarted."""

    def __init__(self, seed, folder):
        self.dice, self.folder = random.Random(seed), folder
        self.lists = {name: self.some(IDS) for name in SERVERS}
        self.down = set(self.some(list(SERVERS)))
        self.managed = {}
        # Ids that a local server has shown to the gateway, or would have if it had been asked.
        self.local_ids = set()
        self.catalog = None

    def some(self, choices, least=0):
        return self.dice.sample(choices, self.dice.randint(least, 3))

    def answer(self, name):
        if name in self.down:
            raise UpstreamError("down", "cannot be connected to")
        return encode({"data": [{"id": it, "owned_by": SERVERS[name][1]} for it in self.lists[name]]}), ""

    def configure(self, *, restarts):
        dice, providers = self.dice, {}
        for name in dice.sample(list(SERVERS), dice.randint(2, len(SERVERS))):
            kind = dice.choice([None, "llama.cpp"]) if name == "box" else None
            models = self.some(IDS) if dice.random() < 0.3 else []
            providers[name] = Provider(base_url=SERVERS[name][0], kind=kind, models=models)
        names = [*IDS, *(f"{name}/{it}" for name in providers for it in self.some(IDS)), *providers]
        groups = {name: Group(members=self.some(names, 1)) for name in "ab"}
        groups["b"].members.append("group/a")
        aliases = {it: dice.choice([*names, "group/a", "group/b"]) for it in [*self.some(GLOBS), "alias"]}
        self.config = Config(providers=providers, groups=groups, aliases=aliases)
        previous = None if restarts else self.catalog
        self.catalog = Catalog(self.config, lambda: self.managed, previous, KeptIds(self.folder))
        self.catalog.wait_for_lists()
        self.note_local_ids()

    def probe(self):
        for found in self.catalog._lists.values():
            found.refresh(0)
        self.catalog.wait_for_lists()
        self.catalog.poll()
        self.note_local_ids()

    def shown_ids(self):
        up = [name for name in self.config.providers if SERVERS[name][2] and name not in self.down]
        return {*self.managed, *(it for name in up for it in self.lists[name])}

    def note_local_ids(self):
        self.catalog.names()
        self.local_ids |= self.shown_ids()

    def change(self):
        dice, name = self.dice, self.dice.choice(list(SERVERS))
        event = dice.choice(["outage", "list", "list", "managed", "probe", "reload", "restart"])
        if event == "outage":
            self.down ^= {name}
        elif event == "list":
            self.lists[name] = self.some(IDS)
        elif event == "managed":
            self.managed = {it: LocalModel(id=it, kind="llama.cpp") for it in self.some(IDS)[:1]}
        elif event == "probe":
            self.probe()
        else:
            self.configure(restarts=event == "restart")

    def reached(self, name, key=None):
        """The hosted servers that a request could be sent to."""
        try:
            route = self.catalog.resolve(name, key)
        except GatewayError:
            return []
        lineup = Lineup(route, None, "conversation", SimpleNamespace(catalog=self.catalog, queue=Queue()))
        options = lineup.options(Ticket("", "", 0)) if route.targets else []
        ordered = [lineup.remaining[option.member] for option in options]
        servers = [it.upstream.name for it in (*route.targets, *ordered) if it.upstream]
        return [it for it in servers if not SERVERS[it][2]]


@pytest.mark.parametrize("seed", range(40))
def test_no_local_id_and_no_local_only_key_reaches_a_hosted_upstream(seed, tmp_path, monkeypatch):
    world = World(seed, tmp_path)
    monkeypatch.setattr(Discovery, "_get", lambda found, *_, **__: world.answer(found._upstream.name))
    # No time passes here, so nothing may count as recent.
    monkeypatch.setattr(catalog_module, "_IN_USE_SECONDS", -1)
    monkeypatch.setattr(catalog_module, "_MISS_SECONDS", 0)
    world.configure(restarts=True)
    for _ in range(25):
        world.change()
        for name in world.some(sorted(world.local_ids | world.shown_ids()) + [""] * 3):
            assert not (name and world.reached(name)), name
        for name in ("group/a", "group/b"):
            members = world.config.groups["a"].members + world.config.groups[name[-1]].members
            if {*members} - {"group/a"} <= world.local_ids:
                assert not world.reached(name)
        spelt = [f"{server}/{it}" for server in SERVERS for it in IDS]
        for name in [*world.some([*IDS, *SERVERS, *spelt], 2), "alias", "group/b"]:
            assert not world.reached(name, LOCAL_ONLY), name
