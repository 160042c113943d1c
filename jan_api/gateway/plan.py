"""Decides what one model is sent for one request. No I/O."""

from msgspec import Struct, field
from msgspec.structs import replace

from jan_api.conversation import Json, Prompt, Thinking
from jan_api.dialects.dialect import LIMIT_FIELDS, STOP_FIELDS, Dialect
from jan_api.dialects.infill import Infill
from jan_api.dialects.reading import SAMPLING
from jan_api.dialects.rewrite import Rewrite
from jan_api.dialects.writing import untranslatable
from jan_api.errors import UpstreamError
from jan_api.forms import write_form
from jan_api.gateway.request import ClientRequest
from jan_api.gateway.tokens import estimate_input
from jan_api.quirks import Lesson, Quirks
from jan_api.repairs import vectors
from jan_api.repairs.answer import Expected
from jan_api.repairs.prompt import Repaired, repair
from jan_api.routing.facts import ModelFacts
from jan_api.upstream.refusals import find_lessons
from jan_api.upstream.windows import next_step
from jan_api.wire import NULL, add_missing, encode, read_values

_PROMPT_DEFAULTS = (*LIMIT_FIELDS, *SAMPLING, *STOP_FIELDS, "reasoning_effort")
# An estimate of a prompt may be too low by this much. If it is worse, the refusal has the true numbers.
_ESTIMATE_MARGIN = 1.1
_TEMPLATE_TOKENS = 64
# It may also be too high by a third. So with less room than a third of the prompt, unless that is ample for
# any answer, the upstream's own count is to decide.
_DOUBTFUL_SHARE, _AMPLE_ROOM = 1 / 3, 8192
_CACHE_MARK = {"type": "ephemeral"}


class Plan(Struct):
    """One request to an upstream, but for its key."""

    dialect: Dialect
    path: str
    # Those of the client's headers that go on.
    headers: dict[str, str]
    body: bytes
    # The conversation with the model's defaults, before any repair.
    prompt: Prompt | None
    quirks: Quirks
    # The model has not yet answered in this dialect, so a refusal may mean no more than that.
    is_trial: bool = False
    # The client's name for each tool whose name was changed.
    names: dict[str, str] = {}
    # Names of request fields and tools that the model is not given.
    dropped: list[str] = []
    # The kinds of repair that were made to the request, and what its answer is held to.
    repairs: list[str] = []
    expected: Expected = field(default_factory=Expected)
    # Set if the server's own route stands in for `path`. Then `body` is in that route's shape.
    rewrite: Rewrite | None = None


class MissedFormat(UpstreamError):
    """The model made no call, and so gave its final answer, which is not in the output format."""

    def __init__(self) -> None:
        super().__init__("unfit", "gave an answer that is not in the output format")


def plan(request: ClientRequest, facts: ModelFacts) -> Plan:
    """Raises an "unfit" `UpstreamError` if this model cannot serve the request."""
    endpoint = request.endpoint
    defaults = {} if endpoint.does == "count" else facts.settings.defaults
    prompt = _fill_in(request.prompt, defaults) if request.prompt and defaults else request.prompt
    dialect, quirks = _choose_dialect(request, prompt, facts)
    native = dialect is endpoint.dialect
    if endpoint.does == "pass":
        return _plan_pass(request, facts, quirks)
    if prompt is None:
        body, dropped = _write_relayed(request, facts, quirks, defaults), list[str]()
        names, made, expected = dict[str, str](), list[str](), Expected()
    else:
        quirks = _fit_window(request, prompt.max_tokens or quirks.default_output_tokens, facts, quirks)
        repaired = _repair(request, prompt, facts, quirks, native=native)
        body, dropped = _write_conversation(request, repaired, dialect, quirks, defaults)
        names, made, expected = repaired.names, repaired.made, repaired.expected
        if prompt.source and not repaired.prompt.source:
            prompt = replace(prompt, source=None)
    dropped = _fit_fields(body, quirks) + dropped
    body["model"] = facts.id
    if endpoint.does == "count":
        for name in (quirks.limit_field, "stream", "store", "include"):
            body.pop(name, None)
    elif endpoint.generates:
        _ask_for_stream(request, body, dialect, quirks, expected)
    path = endpoint.path if endpoint.does in ("relay", "count") else dialect.path
    is_trial = quirks.is_spoken is None and dialect is not facts.dialects[0]
    headers = request.headers if native else {}
    if rewrite := facts.rewrite_for(path, quirks) or _infill_for(request, path, quirks):
        body = rewrite.write(body, request.fields, dropped, estimate_input(request))
    return Plan(
        dialect,
        path,
        headers,
        encode(body),
        prompt,
        quirks,
        is_trial,
        names,
        dropped,
        made,
        expected,
        rewrite,
    )


def find_remedy(
    failure: UpstreamError, request: ClientRequest, facts: ModelFacts, refused: Plan
) -> Lesson | None:
    """What a refusal teaches, if another try would then differ."""
    if isinstance(failure, MissedFormat):
        return Lesson("final_answer", True, lasts=False)
    if not failure.answered or failure.cause in ("rate", "filter"):
        return None
    lessons = list(find_lessons(failure, refused.dialect.name, refused.prompt))
    if failure.cause == "overflow" and refused.rewrite and refused.rewrite.window:
        lessons.append(Lesson("least_window", next_step(refused.rewrite.window), lasts=False))
    for lesson in (*lessons, *_doubt_dialect(failure, facts, refused)):
        try:
            again = plan(request, replace(facts, lessons=(*facts.lessons, lesson)))
        except UpstreamError:
            # Unless the route is missing, the upstream's own words say more than ours about another dialect.
            if lesson.quirk != "is_spoken" or failure.cause == "route":
                raise
        else:
            if (again.path, again.body) != (refused.path, refused.body):
                return lesson
    return None


def _doubt_dialect(failure: UpstreamError, facts: ModelFacts, refused: Plan) -> list[Lesson]:
    """That the model may not speak the plan's dialect: for good if it says so, else for this request."""
    dialect, quirks = refused.dialect, refused.quirks
    is_missing = failure.cause == "route" and dialect is not facts.dialects[0]
    if failure.cause == "dialect" or (is_missing and refused.is_trial):
        return [Lesson("is_spoken", False, dialect.name)]
    is_unsure = dialect not in facts.dialects and (refused.is_trial or quirks.basic_responses)
    if is_unsure and failure.cause not in ("overflow", "crowded", "quota"):
        return [Lesson("is_spoken", False, dialect.name, lasts=refused.is_trial and failure.answered == 404)]
    return []


def _choose_dialect(
    request: ClientRequest, prompt: Prompt | None, facts: ModelFacts
) -> tuple[Dialect, Quirks]:
    """The client's own if the model may speak it, as a relay loses nothing; else the best that carries it."""
    endpoint, own = request.endpoint, request.endpoint.dialect
    may_relay = own in facts.dialects or own in facts.possible_dialects
    if endpoint.does in ("relay", "pass", "count"):
        quirks = facts.quirks(own, prompt, native=True)
        has_route = quirks.counts_tokens if endpoint.does == "count" else None
        if has_route or (has_route is None and may_relay):
            return own, quirks
        raise UpstreamError(
            "unfit", f"This model's API has no {endpoint.path}; use a model that has.", status=400
        )
    assert prompt
    lossy: dict[Dialect, Quirks] = {}
    for dialect in (*([own] if may_relay else ()), *facts.dialects, *facts.spare_dialects):
        quirks = facts.quirks(dialect, prompt, native=dialect is own)
        if quirks.is_spoken is False:
            continue
        if dialect.carries(prompt, quirks) and (dialect is own or not prompt.untranslatable):
            return dialect, quirks
        lossy[dialect] = quirks
    if prompt.untranslatable and own in lossy and not lossy[own].is_partial:
        return own, lossy[own]
    for dialect in (*facts.dialects, *lossy):
        if dialect in lossy:
            return dialect, lossy[dialect]
    raise UpstreamError(
        "unfit", "This model answers on none of its provider's routes for a conversation.", status=400
    )


def _infill_for(request: ClientRequest, path: str, quirks: Quirks) -> Rewrite | None:
    may_fill = quirks.has_infill and path == "/completions"
    return Infill(quirks) if may_fill and read_values(request.fields, "suffix").get("suffix") else None


def _plan_pass(request: ClientRequest, facts: ModelFacts, quirks: Quirks) -> Plan:
    endpoint, headers = request.endpoint, {}
    fields = _write_relayed(request, facts, quirks, facts.settings.defaults)
    dropped = _fit_fields(fields, quirks)
    fields["model"] = facts.id
    if endpoint.takes_form:
        body, headers["content-type"] = write_form(fields, request.uploads)
    else:
        body = encode(fields)
    return Plan(endpoint.dialect, endpoint.path, headers, body, None, quirks, dropped=dropped)


def _write_relayed(request: ClientRequest, facts: ModelFacts, quirks: Quirks, defaults: Json) -> Json:
    """The body for a route that carries no conversation. What the model would get wrong is refused."""
    body: Json = {name: value for name, value in request.fields.items() if name not in request.endpoint.hints}
    # A server that ignores a field of /completions may heed it on a route of its own, or lack that route.
    ignored = () if request.endpoint.does == "pass" else quirks.ignored
    for name, value in read_values(request.fields, *ignored).items():
        if value:
            message = f"`{name}` would be ignored by this model's server; remove it, or choose another model."
            raise UpstreamError("unfit", message, status=400)
    if request.endpoint.batch_field and vectors.has_token_ids(request.fields):
        is_openai = quirks.openai_tokens or vectors.is_openai_embedder(facts.id)
        if facts.is_local or not is_openai:
            raise vectors.foreign_token_ids()
    add_missing(body, defaults)
    if request.endpoint.generates and quirks.max_output_tokens:
        limits = read_values(request.fields, "max_tokens", "n_predict")
        body |= {name: min(it, quirks.max_output_tokens) for name, it in limits.items() if type(it) is int}
    return body


def _ask_for_stream(
    request: ClientRequest, body: Json, dialect: Dialect, quirks: Quirks, expected: Expected
) -> None:
    """An answer that we have to read ourselves is streamed, so that a stall shows early."""
    if not quirks.streams:
        body.pop("stream", None)
        body.pop("stream_options", None)
        return
    is_read = request.is_turn or dialect is not request.endpoint.dialect
    will_hang_up = expected.keeps_stops and expected.hangs_up
    if not (request.stream or is_read):
        if not (quirks.always_stream or will_hang_up):
            return
        # llama-server gives logprobs beside tools only in a whole answer.
        if request.prompt and request.prompt.tools and "logprobs" in request.prompt.untranslatable:
            return
    dialect.ask_for_stream(body, quirks)
    if quirks.reports_progress:
        dialect.ask_for_counts(body, at_start=request.stream and is_read, as_it_goes=will_hang_up)


def _repair(
    request: ClientRequest, prompt: Prompt, facts: ModelFacts, quirks: Quirks, *, native: bool
) -> Repaired:
    """The gateway's own tools, which this client did not ask for, must not keep a model from answering."""
    has_asked = request.endpoint.does == "loop" or (request.original and request.original.tools)
    goes_without = prompt.tools and not quirks.tools and request.is_turn and not has_asked
    offered = replace(prompt, tools=(), tool_choice=None) if goes_without else prompt
    repaired = repair(offered, quirks, native=native, runs_locally=facts.is_local)
    if goes_without:
        repaired.left_out.append("tools")
    return repaired


def _write_conversation(
    request: ClientRequest, repaired: Repaired, dialect: Dialect, quirks: Quirks, defaults: Json
) -> tuple[Json, list[str]]:
    """The body, and what was dropped."""
    own, asked = request.endpoint.dialect, request.prompt or repaired.prompt
    if asked.untranslatable and dialect is not own:
        raise untranslatable(f"`{asked.untranslatable[0]}`")
    fitted = repaired.prompt
    if dialect is own and request.original:
        body = dialect.edit(request.fields, request.original, fitted, quirks)
        unread = dialect.lost_in_edit(request.fields, body)
    else:
        body = dialect.translate(fitted, quirks)
        unread = own.unread_fields(request.fields)
        if own.vendor == dialect.vendor:
            body |= {name: request.fields[name] for name in quirks.carried if name in request.fields}
    if fitted.max_tokens is not None:
        body[quirks.limit_field] = fitted.max_tokens
    if quirks.cache_key_field or quirks.needs_cache_mark:
        add_missing(body, _cache_fields(request, quirks, native=dialect is own))
    add_missing(body, {name: value for name, value in defaults.items() if name not in _PROMPT_DEFAULTS})
    lost = [name for name in (*unread, *asked.sampling) if name not in body]
    is_told = not body.keys().isdisjoint(dialect.thinking_fields) or (
        dialect is own and "output_config" in body
    )
    if asked.thinking and not is_told:
        lost.append("reasoning")
    return body, repaired.left_out + lost


def _fit_window(request: ClientRequest, limit: int | None, facts: ModelFacts, quirks: Quirks) -> Quirks:
    """Caps the output at what the prompt leaves of the window, for a server that would refuse more."""
    window = facts.context_window
    if not (limit and window and quirks.counts_limit):
        return quirks
    # No token is shorter than a byte, which settles it for most requests at no cost.
    if request.prompt is request.original and sum(map(len, request.fields.values())) + limit <= window:
        return quirks
    tokens = estimate_input(request)
    room = window - round(tokens * _ESTIMATE_MARGIN) - _TEMPLATE_TOKENS
    is_lower = min(tokens * _DOUBTFUL_SHARE, _AMPLE_ROOM) < room < (quirks.max_output_tokens or window)
    return replace(quirks, max_output_tokens=room) if is_lower else quirks


def _cache_fields(request: ClientRequest, quirks: Quirks, *, native: bool) -> Json:
    """What keeps a conversation in a hosted provider's prompt cache."""
    asked, fields = request.fields, dict[str, object]()
    if quirks.cache_key_field and asked.get("prompt_cache_key", NULL) != NULL:
        fields[quirks.cache_key_field] = asked["prompt_cache_key"]
    if quirks.cache_key_field == "prompt_cache_key" and "prompt_cache_retention" in asked:
        fields["prompt_cache_retention"] = asked["prompt_cache_retention"]
    # A client that places its own marks may have used up the four that are allowed.
    if quirks.needs_cache_mark and not (
        native and any(b'"cache_control"' in bytes(it) for it in asked.values())
    ):
        fields["cache_control"] = asked.get("cache_control", _CACHE_MARK)
    return fields


def _fill_in(prompt: Prompt, defaults: Json) -> Prompt:
    """Defaults are written under their chat names, and apply whichever dialects meet."""
    limit = next((defaults[name] for name in LIMIT_FIELDS if name in defaults), None)
    stop = defaults.get("stop") or defaults.get("stop_sequences") or []
    effort = defaults.get("reasoning_effort")
    return replace(
        prompt,
        sampling={name: defaults[name] for name in SAMPLING if name in defaults} | prompt.sampling,
        max_tokens=limit if prompt.max_tokens is None else prompt.max_tokens,
        stop=prompt.stop or ([stop] if isinstance(stop, str) else stop),
        thinking=prompt.thinking or (Thinking(effort) if effort else None),
    )


def _fit_fields(body: Json, quirks: Quirks) -> list[str]:
    """Renames and drops as the provider needs, and gives the names of what was dropped."""
    for old, new in quirks.renamed:
        if old in body:
            body.setdefault(new, body.pop(old))
    return [name for name in quirks.dropped if body.pop(name, NULL) != NULL]
