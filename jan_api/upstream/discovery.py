"""Keeps an upstream's list of models, refreshed in the background so that a dead one stalls nobody."""

import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec

from jan_api.call import Call
from jan_api.errors import UpstreamError
from jan_api.events import run_to_end
from jan_api.upstream.failures import classify
from jan_api.upstream.provider import Upstream
from jan_api.upstream.transport import Transfer

_FETCH_SECONDS = 10.0
_MAX_LIST_BYTES = 32 * 2**20
# How long after a fetch began a request will still wait for it; less if the last one failed.
_PATIENCE_SECONDS = 1.5
_PATIENCE_WHEN_DOWN_SECONDS = 0.1
_MLX_DEFAULT_MODEL = "default_model"


class TokenLimits(msgspec.Struct, frozen=True):
    context_window: int | None = None
    max_output_tokens: int | None = None


class Discovery:
    """The last good list outlives an outage, so that a known model fails over instead of vanishing."""

    def __init__(self, upstream: Upstream, on_change: Callable[[], None]) -> None:
        self.models: dict[str, TokenLimits] = {}
        self.failure: UpstreamError | None = None
        self.has_tried = False
        self._upstream = upstream
        self._on_change = on_change
        self._began = float("-inf")
        self._lock = threading.Lock()
        self._idle = threading.Event()
        self._idle.set()

    def refresh(self, older_than: float) -> None:
        if time.monotonic() - self._began < older_than:
            return
        with self._lock:
            if self._idle.is_set():
                self._idle.clear()
                self._began = time.monotonic()
                threading.Thread(target=self._update, name="discovery", daemon=True).start()

    def wait(self) -> None:
        patience = _PATIENCE_WHEN_DOWN_SECONDS if self.failure else _PATIENCE_SECONDS
        self._idle.wait(max(self._began + patience - time.monotonic(), 0))

    def _update(self) -> None:
        try:
            models = self._fetch()
            is_changed, self.models, self.failure = models != self.models, models, None
            if is_changed:
                self._on_change()
        except UpstreamError as failure:
            self.failure = failure
        finally:
            self.has_tried = True
            self._idle.set()

    def _fetch(self) -> dict[str, TokenLimits]:
        upstream = self._upstream
        path = "/models?limit=1000" if upstream.kind == "anthropic" else "/models"
        for key in upstream.keys:
            with Transfer(upstream.pool, Call("GET", path), _FETCH_SECONDS) as transfer:
                run_to_end(transfer.send("GET", path, upstream.headers(key, upstream.dialect), None))
                body = run_to_end(transfer.read_all(_MAX_LIST_BYTES))
            upstream.recognise(transfer.headers)
            if transfer.status == 200:
                # mlx_lm.server sends an empty body when it has no Hub cache.
                return (
                    {_MLX_DEFAULT_MODEL: TokenLimits()}
                    if upstream.kind == "mlx" and not body
                    else read_models(body, "models/" if upstream.kind == "gemini" else "")
                )
            failure = classify(transfer.status, upstream.redact(body))
            if failure.kind not in ("key", "rate"):
                break
        raise failure


def read_models(body: bytes, prefix: str) -> dict[str, TokenLimits]:
    try:
        listing = msgspec.json.decode(body)
        entries = listing if type(listing) is list else listing["data"] or []
        return {entry["id"].removeprefix(prefix): _read_limits(entry) for entry in entries}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise UpstreamError("down", "sent a list of models that is not in the API's format") from None


def _read_limits(entry: dict[str, Any]) -> TokenLimits:
    """Each server has its own names for these."""
    for nested in ("top_provider", "meta"):
        entry = entry | entry[nested] if type(entry.get(nested)) is dict else entry

    def first(*names: str) -> int | None:
        return next((entry[name] for name in names if type(entry.get(name)) is int and entry[name] > 0), None)

    return TokenLimits(
        first(
            "n_ctx",
            "context_window",
            "context_length",
            "max_context_length",
            "max_model_len",
            "max_input_tokens",
        ),
        first("max_output_tokens", "max_completion_tokens", "max_tokens"),
    )
