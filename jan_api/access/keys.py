"""Who is calling: the operator, an agent that the operator launched, or the holder of a client key."""

import hmac
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from msgspec import Struct
from msgspec.structs import replace

from jan_api.access.key_file import BudgetPeriod, DamagedKeyFile, KeyFile, StoredKey, digest
from jan_api.config.schema import Server
from jan_api.config.source import Stamp, stamp_of
from jan_api.errors import ConfigError, GatewayError
from jan_api.money import to_nanos

log = logging.getLogger("jan_api")
# Time enough to finish copying the key file.
_DAMAGE_SECONDS = 30
_NO_KEY_LEFT = "No key is left, so every call is refused; set `server.api_key` or run `jan-api keys add NAME`"


class Caller(Struct, frozen=True, kw_only=True):
    """Whoever presented a key, with that key's rights and limits. Editing the key makes a new one."""

    name: str
    # Tells the key from an earlier one that had its name. Editing or rotating it keeps this.
    created_at: float = 0
    is_operator: bool = False
    admin: bool = False
    # It may run some tool: any, unless there are globs for SERVER/TOOL.
    tools: bool = False
    tool_globs: tuple[str, ...] = ()
    local_only: bool = False
    # Globs. Empty means every model.
    models: tuple[str, ...] = ()
    rpm: int | None = None
    tokens_per_day: int | None = None
    concurrency: int | None = None
    # In billionths of a dollar. With 0 it may use free models only.
    budget: int | None = None
    per: BudgetPeriod = "month"
    expires_at: float | None = None

    @property
    def has_limits(self) -> bool:
        return bool(self.rpm or self.tokens_per_day or self.concurrency) or self.budget is not None

    @property
    def has_model_rules(self) -> bool:
        return bool(self.models) or self.local_only

    @property
    def model_filter(self) -> Callable[[str], bool] | None:
        """None for a key that may use every model."""
        return self.may_use if self.models else None

    def may_use(self, name: str) -> bool:
        return _is_granted(name, self.models)

    def may_use_tool(self, origin: str) -> bool:
        """`origin` is SERVER/TOOL. Letter case does not count, as in the config's rules for tools."""
        return self.tools and _is_granted(origin.casefold(), tuple(map(str.casefold, self.tool_globs)))


def _is_granted(name: str, globs: tuple[str, ...]) -> bool:
    # An id such as `model[1m]` does not match itself as a glob.
    return not globs or name in globs or any(fnmatchcase(name, glob) for glob in globs)


ANONYMOUS = Caller(name="anonymous", admin=True)
OPERATOR = Caller(name="operator", is_operator=True, admin=True, tools=True)
_LAUNCHED_AGENT = Caller(name="launch")


def agent_key(operator_key: str) -> str:
    """A key for models alone. Nothing is stored: it changes with the operator's key, which it hides."""
    return "jan-launch-" + hmac.digest(operator_key.encode(), b"jan-api launch", "sha256").hex()[:48]


def _callers_of(key: StoredKey) -> Iterator[tuple[str, Caller]]:
    """For each of the key's secrets, its digest and who presents it."""
    caller = Caller(
        name=key.name,
        created_at=key.created.timestamp(),
        admin=key.admin,
        tools=key.tools or bool(key.tool_globs),
        tool_globs=key.tool_globs,
        local_only=key.local_only,
        models=key.models,
        rpm=key.rpm,
        tokens_per_day=key.tokens_per_day,
        concurrency=key.concurrency,
        budget=None if key.budget is None else to_nanos(key.budget),
        per=key.per,
        expires_at=key.expires.timestamp() if key.expires else None,
    )
    yield key.sha256, caller
    for old in key.old_secrets:
        yield old.sha256, replace(caller, expires_at=min(old.until, key.expires or old.until).timestamp())


class Keyring:
    """The keys that one worker accepts, from its start to its exit.

    The watchers load them, and so does a request's thread that meets an unknown key; a lookup takes no lock.
    `required` never goes back to False. `problem` says what is wrong with the key file, if anything.
    """

    def __init__(self, server: Server) -> None:
        self.required = False
        self.problem: str | None = None
        self._lock = threading.Lock()
        self._built_in: dict[str, Caller] = {}
        self._clients: dict[str, Caller] = {}
        self._damaged_since: float | None = None
        self.reconfigure(server)

    def identify(self, presented: Sequence[str]) -> Caller:
        # The first key closes an open gateway at once, for the price of one system call while there is none.
        if not self.required and os.access(self._file.path, os.F_OK):
            self.refresh()
        try:
            return self.find(presented)
        except GatewayError:
            # The key may have been added a moment ago.
            self.refresh()
        return self.find(presented)

    def reconfigure(self, server: Server) -> None:
        key = server.api_key
        with self._lock:
            had_key = bool(self._built_in)
            self._built_in = {digest(key): OPERATOR, digest(agent_key(key)): _LAUNCHED_AGENT} if key else {}
            self.required |= bool(key)
            self._file = KeyFile(server.data_dir)
            self._load(stamp_of(self._file.path))
            if had_key and not (key or self._clients):
                log.warning("%s.", _NO_KEY_LEFT)

    def clients(self) -> list[Caller]:
        """Each client key once, however many secrets it has."""
        return list({caller.name: caller for caller in self._clients.values()}.values())

    def limited_keys(self) -> list[str]:
        return [caller.name for caller in self.clients() if caller.has_limits]

    def refresh(self) -> None:
        with self._lock:
            stamp = stamp_of(self._file.path)
            may_have_changed = stamp is None or stamp != self._stamp
            # The keys from before the damage have to run out, even if the file stays as it is.
            is_in_grace = self._damaged_since and self._clients
            if may_have_changed or is_in_grace:
                self._load(stamp)

    def find(self, presented: Sequence[str]) -> Caller:
        """By the keys as they were last read."""
        if not self.required:
            return ANONYMOUS
        problem = "This API key is not valid" if any(presented) else "This gateway needs an API key"
        for key in presented:
            # Only digests are compared, so the time that this takes says nothing about any key.
            key_digest = digest(key)
            if caller := self._built_in.get(key_digest) or self._clients.get(key_digest):
                if caller.expires_at is None or time.time() < caller.expires_at:
                    return caller
                problem = f"The API key `{caller.name}` has expired"
        advice = "Send a key from `jan-api keys add` as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        if self.problem:
            advice = "The gateway cannot load its key file; its log tells the operator why"
        elif not (self._built_in or self._clients):
            advice = _NO_KEY_LEFT
        message = f"{problem}. {advice}."
        raise GatewayError(401, message, code="invalid_api_key", reason=problem, should_retry=False)

    def _load(self, stamp: Stamp) -> None:
        self._stamp: Stamp = stamp
        problem = None
        damaged_since = self._damaged_since or time.monotonic()
        self._damaged_since = None
        try:
            self._clients = dict(pair for key in self._file.read() for pair in _callers_of(key))
        except DamagedKeyFile as error:
            # It may be half copied. If it stays so, it may be an edit by hand that was meant to end a key.
            self._damaged_since = damaged_since
            if time.monotonic() - damaged_since >= _DAMAGE_SECONDS:
                self._clients = {}
            when = f"will be refused within {_DAMAGE_SECONDS} s" if self._clients else "are refused"
            problem = f"{error}. Until then, client keys {when}."
        except ConfigError as error:
            # A sound file that we cannot read may well have revoked a key.
            self._clients, self._stamp = {}, None
            problem = f"{error}. Until then, client keys are refused."
        if stamp:
            self.required = True
            self._file.mark_set_up()
        elif self._file.is_set_up():
            self.required = True
            problem = problem or (
                f"{self._file.path}: is missing, so client keys are refused; restore it or add a key. "
                f"To do without client keys, delete {self._file.marker.name} beside it and restart."
            )
        if problem and problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem
