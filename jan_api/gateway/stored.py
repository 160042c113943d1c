"""Connects a Responses call to the store: fills in what its request refers to, and keeps its response.

Every reference is resolved here, among the caller's own responses. None reaches an upstream, which could not
tell our keys apart.
"""

import re

from msgspec import Raw

from jan_api.access.keys import ANONYMOUS, Caller
from jan_api.dialects.responses.compaction import TRIGGER, retained_items
from jan_api.dialects.responses.references import (
    find_references,
    input_items,
    may_have_references,
    read_finished,
)
from jan_api.errors import FieldError, GatewayError
from jan_api.events import Flow
from jan_api.gateway.endpoints import Endpoint
from jan_api.gateway.request import ClientRequest, read_request
from jan_api.runtime.response_store import ResponseStore
from jan_api.wire import Fields, encode, read_values, take

_POSITION = re.compile(r"^input\[(\d+)\]")


def owner_of(caller: Caller) -> str:
    """A revoked key's name may be given to someone else."""
    return f"{caller.name}@{caller.created_at}"


def not_found(status: int, what: str, wanted: str, param: str | None = None) -> GatewayError:
    message = (
        f"There is no stored {what} `{wanted[:100]}` for this key. The gateway keeps a response in memory "
        "until it restarts or needs the room, and not at all if it was made with `store: false`. "
        "To depend on none, send the whole conversation in `input`."
    )
    reason = f"no such stored {what}"
    return GatewayError(status, message, code="previous_response_not_found", param=param, reason=reason)


class StoredTurn:
    """One call's use of the store. It belongs to the request's thread."""

    def __init__(self, store: ResponseStore, caller: Caller, max_bytes: int) -> None:
        self._store = store
        self._caller = caller
        self._owner = owner_of(caller)
        self._max_bytes = max_bytes
        # The conversation so far, if the response is to be kept.
        self._items: list[Raw] | None = None

    def read_request(self, endpoint: Endpoint, fields: Fields, headers: dict[str, str]) -> ClientRequest:
        """The request, as if the client had sent its whole conversation."""
        asked = read_values(fields, "store", "previous_response_id", "conversation")
        if asked.get("conversation") and not (self._caller.is_operator or self._caller is ANONYMOUS):
            problem = (
                "is kept by the provider, so only the operator's key may use it; use `previous_response_id`"
            )
            raise FieldError("conversation", problem)
        keeps, previous = take(asked, "store", bool, True), take(asked, "previous_response_id", str, "")
        if not (keeps or previous or may_have_references(fields) or endpoint.does == "compact"):
            return read_request(endpoint, fields, headers)
        earlier = self._store.conversation(self._owner, previous) if previous else []
        if earlier is None:
            raise not_found(400, "response", previous, "previous_response_id")
        sent = input_items(fields)
        items = earlier + self._resolve(sent)
        self._items = items if keeps and endpoint.does != "count" else None
        if endpoint.does == "compact" and items:
            items, fields["stream"] = [*items, TRIGGER], Raw(b"false")
        if items != sent:
            fields["input"] = self._join(items)
        try:
            return read_request(endpoint, fields, headers)
        except FieldError as error:
            field = _POSITION.sub(lambda match: f"input[{int(match[1]) - len(earlier)}]", error.field)
            raise FieldError(field, error.problem) from None

    def keep(self, request: ClientRequest, flow: Flow[bytes]) -> Flow[bytes]:
        """The response is stored before the client sees its end, and so before the next turn can come."""
        return flow if self._items is None else self._keep(request, flow, self._items)

    def _keep(self, request: ClientRequest, flow: Flow[bytes], items: list[Raw]) -> Flow[bytes]:
        last = yield from flow
        finished = read_finished(last, is_stream=request.stream)
        if request.endpoint.does == "compact":
            items = []
        elif request.original and request.original.compacts:
            items = [Raw(encode(item)) for item in retained_items(request.original)]
        # Copies, or each item would hold on to the whole body that it came in.
        conversation = [bytes(item) for item in items + finished.output]
        self._store.local.keep(self._owner, finished.id, finished.body, conversation, finished.output_ids)
        return last

    def _resolve(self, items: list[Raw]) -> list[Raw]:
        references = find_references(items)
        if not references:
            return items
        found, resolved = self._store.items(self._owner, list({it.id for it in references})), list(items)
        for reference in references:
            if reference.id in found:
                resolved[reference.position] = found[reference.id]
            elif reference.is_required:
                raise not_found(400, "item", reference.id, f"input[{reference.position}].id")
        return resolved

    def _join(self, items: list[Raw]) -> Raw:
        if sum(map(len, items)) > self._max_bytes:
            message = (
                f"With its stored items the input is over {self._max_bytes / 2**20:g} MB; "
                "start a new conversation, or raise server.max_body_mb."
            )
            raise GatewayError(413, message, code="request_too_large")
        return Raw(encode(items))
