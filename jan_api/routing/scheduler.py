"""Decides which waiting call gets which slot. It does no I/O and has no clock, so simulations can test it."""

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from itertools import chain

from msgspec import Struct

from jan_api.events import Usage

# A key's use of a model counts half after this long.
_HALF_LIFE_SECONDS = 30.0
# Within a key, a call that continues a conversation counts as having come this much earlier.
_HEAD_START_SECONDS = 30.0
# The weight of the newest call in each running mean.
_NEWEST = 0.2
# Below this, a call's time to its first token is mostly overhead, and says nothing of reading speed.
_FEWEST_TIMED_TOKENS = 256
_LEAST_OUTPUT_TOKENS = 512
_MAX_REMEMBERED = 10_000


class Capacity(Struct, frozen=True):
    """How much one member can do at once. None is no limit."""

    slots: int | None = None
    # The tokens that all its slots share, if they do.
    context: int | None = None
    # The name under which all gateways count its slots.
    server: str = ""


class Option(Struct):
    """A member that may serve a call."""

    member: str
    capacity: Capacity
    # The seconds that the call has to have waited before this member may serve it.
    after: float = 0.0
    # False if the call should not come back here just because its conversation is cached here.
    attracts: bool = True


class Ticket(Struct, eq=False):
    """One call's place in the queue, and then its slot."""

    key: str
    # What its key's share is counted against.
    model: str
    arrived: float
    # Estimated, and the most that it may write.
    prompt_tokens: int = 0
    output_limit: int | None = None
    # A hash of the prompt up to each of its messages.
    prefixes: Sequence[int] = ()
    # The member whose context other calls had filled, and which this one now has to have to itself.
    alone_on: str = ""

    # The scheduler sets these. The first two are the member that has its conversation, and how much of it.
    warm_member: str = ""
    warm_tokens: int = 0
    member: str = ""
    started: float = 0.0
    # The best first.
    options: Sequence[Option] = ()


class Served(Struct):
    """How a member has answered. The times are from when the request was sent."""

    usage: Usage
    seconds: float
    # Until its first token; None unless it was streamed.
    reading_seconds: float | None = None


class Load(Struct):
    """The calls that a member runs, and those that wait with it as their first choice."""

    slots: int | None
    running: int
    waiting: int


class _Member:
    """One model on one server: the calls that it runs, and what earlier ones have shown of it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.capacity = Capacity()
        # With the tokens of the shared context that each is counted for.
        self.running: dict[Ticket, float] = {}
        # The usual length of a call, and of its part after the first token.
        self.call_seconds = self.answer_seconds = 1.0
        self.tokens_per_second: float | None = None
        self.output_tokens = 0.0
        # Its tokens for each of ours. Until that is known, err high.
        self.token_ratio = 1.25
        # How often a conversation that comes back is still cached; None while it has reported no cache.
        self.hit_rate: float | None = None
        self.calls = 0
        # Another gateway has its slots until then.
        self.taken_until = -math.inf
        self.is_taken_whole = False

    def has_slot(self, now: float) -> bool:
        slots = self.capacity.slots
        is_full = self.is_taken_whole or (slots is not None and len(self.running) >= slots)
        return not is_full and now >= self.taken_until

    def need_of(self, ticket: Ticket) -> float:
        """Agents allow far more output than they use, so the usual output counts and not the limit."""
        output = max(2 * self.output_tokens, _LEAST_OUTPUT_TOKENS)
        return ticket.prompt_tokens * self.token_ratio + min(output, ticket.output_limit or output)

    def has_tokens_for(self, ticket: Ticket) -> bool:
        if not self.running:
            return True
        if ticket.alone_on == self.name:
            return False
        context = self.capacity.context
        return not context or sum(self.running.values()) + self.need_of(ticket) <= context

    def can_let_past(self, ticket: Ticket, large: Ticket) -> bool:
        """Whether the large call would still fit as soon as those that it can never run beside have ended."""
        if large.alone_on == self.name:
            return False
        room = (self.capacity.context or 0) - self.need_of(large)
        return (
            sum(tokens for tokens in self.running.values() if tokens <= room) + self.need_of(ticket) <= room
        )

    def expected_wait(self, ahead: int, now: float) -> float:
        """A call that is late already is likely to take as long again."""
        soonest = min((abs(self._expected_end(ticket) - now) for ticket in self.running), default=0)
        return soonest + ahead * self.answer_seconds / (self.capacity.slots or 1)

    def _expected_end(self, ticket: Ticket) -> float:
        fresh = ticket.prompt_tokens - (ticket.warm_tokens if ticket.warm_member == self.name else 0)
        return ticket.started + max(fresh, 0) / (self.tokens_per_second or math.inf) + self.answer_seconds

    def learn(self, ticket: Ticket, served: Served) -> None:
        usage, seconds, reading_seconds = served.usage, served.seconds, served.reading_seconds
        if (fresh := usage.input - usage.cached) >= _FEWEST_TIMED_TOKENS and seconds > 0:
            if reading_seconds:
                self.tokens_per_second = _blend(self.tokens_per_second, fresh / reading_seconds)
            else:
                # An answer that comes whole only shows that the member reads at least this fast.
                self.tokens_per_second = max(self.tokens_per_second or 0, fresh / seconds)
        if reading_seconds is None:
            reading_seconds = fresh / (self.tokens_per_second or math.inf)
        self.calls += 1
        weight = max(_NEWEST, 1 / self.calls)
        self.call_seconds += weight * (seconds - self.call_seconds)
        self.answer_seconds += weight * (max(seconds - reading_seconds, 0) - self.answer_seconds)
        self.output_tokens += weight * (usage.output - self.output_tokens)
        if ticket.prompt_tokens >= _FEWEST_TIMED_TOKENS and usage.input:
            # It rises at once and falls slowly, since too low a figure costs other calls their answers.
            ratio = 1.05 * usage.input / ticket.prompt_tokens
            self.token_ratio = max(ratio, _blend(self.token_ratio, ratio))
        if ticket.warm_member == self.name and (usage.cached or self.hit_rate is not None):
            self.hit_rate = _blend(self.hit_rate, min(usage.cached / max(ticket.warm_tokens, 1), 1))


class _Share:
    """How much one key has had of one model lately."""

    def __init__(self) -> None:
        self.running: set[Ticket] = set()
        self._seconds = self._at = 0.0

    def seconds(self, now: float) -> float:
        return self._seconds * math.exp2((self._at - now) / _HALF_LIFE_SECONDS) if self._seconds else 0.0

    def add(self, seconds: float, now: float) -> None:
        self._seconds, self._at = self.seconds(now) + seconds, now


class Scheduler:
    """The queue's rules, for all the members of one worker. It outlives a reload, and is not thread-safe.

    After any change, and now and then while calls wait, the owner calls `advance` and starts the calls that
    it returns. Each ticket that was submitted has to be finished once, whether or not it got a slot.
    """

    def __init__(self) -> None:
        self.waiting: dict[Ticket, None] = {}
        self._members: dict[str, _Member] = {}
        self._shares: dict[tuple[str, str], _Share] = defaultdict(_Share)
        # For the hash of a whole prompt: the member that has read it, and its tokens.
        self._prompts: OrderedDict[int, tuple[str, int]] = OrderedDict()

    def recall(self, ticket: Ticket) -> None:
        """Finds the conversation that it continues, if any: an earlier call's whole prompt is its prefix."""
        for prefix in reversed(ticket.prefixes[:-1]):
            if prefix in self._prompts:
                ticket.warm_member, ticket.warm_tokens = self._prompts[prefix]
                return

    def submit(self, ticket: Ticket, options: Sequence[Option], now: float) -> None:
        self.offer(ticket, options)
        best = self._members[options[0].member]
        has_no_rival = not self.waiting and (len(options) == 1 or not ticket.warm_member)
        if has_no_rival and best.has_slot(now) and best.has_tokens_for(ticket):
            self._start(ticket, best, now)
        else:
            self.waiting[ticket] = None

    def offer(self, ticket: Ticket, options: Sequence[Option]) -> None:
        """Changes the members that may serve a ticket, as they fail and recover."""
        ticket.options = options
        for option in options:
            self._member(option.member).capacity = option.capacity

    def advance(self, now: float) -> list[Ticket]:
        """The tickets that have just got a slot."""
        started = []
        while self.waiting and (match := self._next(now)):
            ticket, member = match
            del self.waiting[ticket]
            self._start(ticket, member, now)
            started.append(ticket)
        return started

    def finish(self, ticket: Ticket, now: float, served: Served | None = None) -> None:
        """Gives up its place or its slot."""
        self.waiting.pop(ticket, None)
        if not ticket.member:
            return
        member = self._vacate(ticket)
        self._shares[ticket.key, ticket.model].add(now - ticket.started, now)
        # Only calls that were measured for the queue can teach it anything.
        if served and ticket.prompt_tokens:
            member.learn(ticket, served)
            if ticket.prefixes:
                self._prompts[ticket.prefixes[-1]] = member.name, served.usage.input
                if len(self._prompts) > _MAX_REMEMBERED:
                    self._prompts.popitem(last=False)
        if len(self._members) + len(self._shares) > _MAX_REMEMBERED:
            self._forget_idle()

    def put_back(self, ticket: Ticket, until: float) -> None:
        """Another gateway holds the slot that this ticket was given."""
        self._vacate(ticket).taken_until = until
        self.waiting[ticket] = None

    def note_crowding(self, name: str) -> None:
        """Its calls have outgrown their shared context, so more room is left for answers from now on."""
        member = self._member(name)
        limit = (member.capacity.context or 0) / 2
        member.output_tokens = min(max(2 * member.output_tokens, _LEAST_OUTPUT_TOKENS), limit)

    def loads(self) -> dict[str, Load]:
        """For each member in use."""
        waiting = Counter(ticket.options[0].member for ticket in self.waiting)
        return {
            name: Load(member.capacity.slots, len(member.running), waiting[name])
            for name, member in self._members.items()
            if member.running or waiting[name]
        }

    def running_on(self, name: str) -> int:
        return len(self._members[name].running) if name in self._members else 0

    def share_of(self, ticket: Ticket, now: float) -> float:
        """The seconds that its key has lately had of its model, calls that still run included."""
        share, usual = (
            self._shares[ticket.key, ticket.model],
            self._members[ticket.options[0].member].call_seconds,
        )
        return share.seconds(now) + sum(max(now - it.started, usual) for it in share.running)

    def _member(self, name: str) -> _Member:
        if name not in self._members:
            self._members[name] = _Member(name)
        return self._members[name]

    def _start(self, ticket: Ticket, member: _Member, now: float) -> None:
        ticket.member, ticket.started = member.name, now
        member.running[ticket] = member.need_of(ticket) if ticket.prompt_tokens else 0
        member.is_taken_whole = ticket.alone_on == member.name
        self._shares[ticket.key, ticket.model].running.add(ticket)

    def _vacate(self, ticket: Ticket) -> _Member:
        member, ticket.member = self._members[ticket.member], ""
        del member.running[ticket]
        member.is_taken_whole = False
        self._shares[ticket.key, ticket.model].running.remove(ticket)
        return member

    def _forget_idle(self) -> None:
        """Clients choose the names, so there can be any number of them."""
        tickets = chain(self.waiting, *(member.running for member in self._members.values()))
        wanted = {option.member for ticket in tickets for option in ticket.options}
        self._members = {name: it for name, it in self._members.items() if name in wanted}
        for pair in [pair for pair, share in self._shares.items() if not share.running]:
            del self._shares[pair]

    def _next(self, now: float) -> tuple[Ticket, _Member] | None:
        """The most deserving ticket that can start, and where."""
        wanted = {
            it.member for ticket in self.waiting for it in ticket.options if it.after <= now - ticket.arrived
        }
        free = {name for name in wanted if self._members[name].has_slot(now)}
        if not free:
            return None
        tickets = [ticket for ticket in self.waiting if any(it.member in free for it in ticket.options)]
        if len(tickets) > 1:
            shares = {(it.key, it.model): it for it in tickets}
            seconds = {pair: self.share_of(ticket, now) for pair, ticket in shares.items()}
            tickets.sort(key=lambda it: (seconds[it.key, it.model], _place_in_key(it)))
        ahead: Counter[str] = Counter()
        # For a member, the call that waits for room in its context.
        reserved: dict[str, Ticket] = {}
        for ticket in tickets:
            for member in self._worth_going_to(ticket, free, ahead[ticket.warm_member], now):
                large = reserved.get(member.name)
                if member.has_tokens_for(ticket) and (not large or member.can_let_past(ticket, large)):
                    return ticket, member
                # Or a stream of small prompts would keep a large one out for good.
                if now - ticket.arrived > 2 * member.call_seconds:
                    reserved.setdefault(member.name, ticket)
            ahead[ticket.warm_member] += 1
        return None

    def _worth_going_to(self, ticket: Ticket, free: set[str], ahead: int, now: float) -> list[_Member]:
        """Of the `free` members, best first. `ahead` counts the calls before it that want its warm member."""
        waited = now - ticket.arrived
        options = [option for option in ticket.options if option.after <= waited]
        members = [self._members[option.member] for option in options if option.member in free]
        if not any(option.member == ticket.warm_member and option.attracts for option in options):
            return members
        warm = self._members[ticket.warm_member]
        # Having waited as long as a fresh reading takes, it has lost at most as much again by leaving.
        wait = max(warm.expected_wait(ahead, now), waited)
        quicker = [it for it in members if it is not warm and _reading_seconds(ticket, warm, it) < wait]
        return [warm, *quicker] if warm in members else quicker


def _place_in_key(ticket: Ticket) -> float:
    return ticket.arrived - _HEAD_START_SECONDS if ticket.warm_member else ticket.arrived


def _reading_seconds(ticket: Ticket, warm: _Member, other: _Member) -> float:
    """What it would lose by reading its conversation afresh on the other member."""
    speed = other.tokens_per_second or warm.tokens_per_second or math.inf
    return ticket.warm_tokens / speed * (1 if warm.hit_rate is None else warm.hit_rate)


def _blend(mean: float | None, newest: float) -> float:
    return newest if mean is None else mean + _NEWEST * (newest - mean)
