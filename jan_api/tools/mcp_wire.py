"""MCP's messages as a server reads and writes them, in each version of the protocol that the SDK knows.

Up to 2025-11-25 a client begins with a handshake. From 2026-07-28 on there is none, and each request
carries its version. Like `mcp_client`, this module is imported only when it is needed.
"""

from collections.abc import Mapping

import msgspec
from mcp import types
from mcp.shared import inbound
from mcp.types import methods
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION, MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from jan_api import __version__
from jan_api.conversation import Json
from jan_api.errors import GatewayError
from jan_api.wire import present

RequestId = int | str

_METHODS = ("initialize", "server/discover", "ping", "tools/list", "tools/call")
_ABOUT = {"name": "jan-api", "version": __version__}
# The spec takes a request without the header to be of this version.
_UNSTATED_VERSION = "2025-03-26"
# A list of tools depends on the key, and may change at any time.
_NOT_CACHED = {"ttlMs": 0, "cacheScope": "private"}


class RpcError(GatewayError):
    """A request that breaks the protocol. `number` is JSON-RPC's code for it."""

    def __init__(self, status: int, number: int, message: str, data: object = None) -> None:
        super().__init__(status, message)
        self.number = number
        self.data = data


class Request(msgspec.Struct):
    """A client's message. Without an id, it gets no answer."""

    id: RequestId | None
    method: str
    params: Json
    version: str
    # By their names in lower case.
    headers: Mapping[str, str]

    @property
    def is_modern(self) -> bool:
        return self.version not in HANDSHAKE_PROTOCOL_VERSIONS

    @property
    def progress_token(self) -> RequestId | None:
        return (self.params.get("_meta") or {}).get("progressToken")


def id_of(body: Json) -> RequestId | None:
    return body["id"] if type(body.get("id")) in (int, str) else None


def read_request(body: Json, headers: Mapping[str, str]) -> Request:
    try:
        message = (types.JSONRPCRequest if "id" in body else types.JSONRPCNotification).model_validate(body)
    except ValidationError:
        raise _not_one_message() from None
    params = message.params or {}
    version = headers.get(inbound.MCP_PROTOCOL_VERSION_HEADER, _UNSTATED_VERSION)
    request = Request(id_of(body), message.method, params, version, headers)
    if request.id is None:
        return request
    if request.method == "initialize" and not _names_version(params):
        request.version = LATEST_HANDSHAKE_VERSION
    if request.is_modern or _names_version(params):
        _raise_if_rejected(inbound.classify_inbound_request(body, headers=headers))
    _check_method(request)
    return request


def check_argument_headers(request: Request, schema: Json) -> None:
    """A schema may ask for arguments to be repeated in headers, for a proxy to act on."""
    if request.is_modern:
        arguments = request.params.get("arguments") or {}
        _raise_if_rejected(inbound.validate_mcp_param_headers(schema, arguments, request.headers))


def describe_server(request: Request) -> Json:
    """The result of `initialize`, or of `server/discover`."""
    capabilities = {"capabilities": {"tools": {"listChanged": False}}}
    if request.is_modern:
        return capabilities | {"supportedVersions": list(MODERN_PROTOCOL_VERSIONS)}
    asked = request.params.get("protocolVersion")
    version = asked if asked in HANDSHAKE_PROTOCOL_VERSIONS else LATEST_HANDSHAKE_VERSION
    return capabilities | {"protocolVersion": version, "serverInfo": _ABOUT}


def write_result(request: Request, result: Json) -> Json:
    """Results and tools have been checked on their way in, and the SDK's writer would drop their nulls."""
    if request.is_modern:
        meta = result.get("_meta", {}) | {types.SERVER_INFO_META_KEY: _ABOUT}
        result = result | {"resultType": "complete", "_meta": meta}
        result |= {} if request.method == "tools/call" else _NOT_CACHED
    else:
        result = with_objects_only({name: value for name, value in result.items() if name != "resultType"})
    return {"jsonrpc": "2.0", "id": request.id, "result": result}


def write_progress(token: RequestId, report: Json) -> Json:
    return {"jsonrpc": "2.0", "method": "notifications/progress", "params": {"progressToken": token} | report}


def write_error(request_id: RequestId | None, error: GatewayError) -> Json:
    if isinstance(error, RpcError):
        number, data = error.number, error.data
    else:
        number = types.INTERNAL_ERROR if error.status >= 500 else types.INVALID_REQUEST
        data = present(code=error.code, retry_after=error.retry_after) or None
    body = present(code=number, message=error.message, data=data)
    return {"jsonrpc": "2.0", "id": request_id, "error": body}


def unreadable(error: GatewayError) -> RpcError:
    is_json = isinstance(error.__context__, msgspec.ValidationError)
    return _not_one_message() if is_json else RpcError(error.status, types.PARSE_ERROR, error.message)


def _not_one_message() -> RpcError:
    problem = "The body must be one JSON-RPC request or notification, and not a batch."
    return RpcError(400, types.INVALID_REQUEST, problem)


def unknown_tool() -> RpcError:
    return RpcError(404, types.INVALID_PARAMS, "There is no tool of that name; `tools/list` has the names.")


def with_objects_only(result: Json) -> Json:
    """Before 2026-07-28, structured content and its schema have to be objects."""
    if not isinstance(result.get("structuredContent", {}), dict):
        return result | {"structuredContent": {"result": result["structuredContent"]}}
    if isinstance(tools := result.get("tools"), list):
        return result | {"tools": [*map(_with_object_schema, tools)]}
    return result


def is_valid_detail(name: str, value: object) -> bool:
    """Whether a tool's entry in a list may have this field."""
    return _is_valid_tool({name: value}, MODERN_PROTOCOL_VERSIONS[-1])


def _with_object_schema(tool: Json) -> Json:
    if "outputSchema" not in tool:
        return tool
    if _is_valid_tool({"outputSchema": tool["outputSchema"]}, LATEST_HANDSHAKE_VERSION):
        return tool
    return {name: value for name, value in tool.items() if name != "outputSchema"}


def _is_valid_tool(fields: Json, version: str) -> bool:
    listing = {"tools": [{"name": "tool", "inputSchema": {"type": "object"}} | fields]}
    try:
        methods.validate_server_result(
            "tools/list", version, listing | _NOT_CACHED | {"resultType": "complete"}
        )
    except ValidationError:
        return False
    return True


def _names_version(params: Json) -> bool:
    meta = params.get("_meta")
    return isinstance(meta, dict) and meta.get(types.PROTOCOL_VERSION_META_KEY) in MODERN_PROTOCOL_VERSIONS


def _raise_if_rejected(verdict: object) -> None:
    if isinstance(verdict, inbound.InboundLadderRejection):
        raise RpcError(400, verdict.code, verdict.message, verdict.data)


def _check_method(request: Request) -> None:
    """To a client of an earlier version, a 404 means that its session has ended."""
    if request.method not in _METHODS or (request.method, request.version) not in methods.CLIENT_REQUESTS:
        message = "There is no such method here; the gateway serves tools alone."
        raise RpcError(404 if request.is_modern else 200, types.METHOD_NOT_FOUND, message)
    try:
        methods.validate_client_request(request.method, request.version, request.params)
    except ValidationError as error:
        flaw = error.errors()[0]
        place = ".".join(map(str, flaw["loc"][:3]))[:100]
        status = 400 if request.is_modern else 200
        raise RpcError(status, types.INVALID_PARAMS, f"`{place}` is not valid: {flaw['msg']}.") from None
