"""Chooses llama-server's options for a GGUF model, and foresees what the model can do under them."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from jan_api.config.schema import Model
from jan_api.engines.gguf import Header
from jan_api.engines.memory import fitting_window
from jan_api.engines.programs import last_value, number_in
from jan_api.engines.protocol import ModelSpec, Traits

# Unless it is given a number, llama-server has this many slots, and they share one context.
USUAL_SLOTS = 4
# It rounds each slot's context up to a multiple of this.
_CONTEXT_STEP = 256
# Most embedding models have to take an input in one batch, whose memory grows faster than its length.
_LONGEST_BATCH = 8192
_SHARING = {"--kv-unified": True, "-kvu": True, "--no-kv-unified": False, "-no-kvu": False}
_SHORT_NAMES = {
    "ctx-size": "-c",
    "parallel": "-np",
    "batch-size": "-b",
    "ubatch-size": "-ub",
    "mmproj": "-mm",
}


def slots_under(parallel: int, args: Sequence[str]) -> tuple[int, bool]:
    """How many slots llama-server has, and whether they share one context. `parallel` is 0 if not given."""
    if not parallel:
        return USUAL_SLOTS, True
    return parallel, next((_SHARING[arg] for arg in reversed(args) if arg in _SHARING), False)


class LlamaOptions:
    """One model's options, while the inventory works them out. What the user's args say wins."""

    def __init__(
        self, header: Header, given: Mapping[str, str], engine_args: Sequence[str], settings: Model
    ) -> None:
        self._header = header
        self._options = dict(given)
        self._args = [*engine_args, *settings.args]
        self._settings = settings

    def value(self, name: str) -> str:
        found = last_value(self._args, f"--{name}", _SHORT_NAMES.get(name, ""))
        return self._options.get(name, "") if found is None else found

    def describe(self, model_id: str, path: Path, size: int, *, vision: bool) -> ModelSpec:
        """`size` is that of its files."""
        header, pooling = self._header, self.value("pooling") or self._header.pooling
        if pooling == "rank" or self._has("--rerank", "--reranking"):
            self._options |= {"reranking": "true", "pooling": "rank"}
        is_told = self._has("--embedding", "--embeddings") or "embeddings" in self._options
        embedding = header.embedding or is_told or "reranking" in self._options
        if embedding:
            self._options["embeddings"] = "true"
        # Such a model reads in steps, as a chat model does, and likewise keeps one token for an answer.
        is_stepwise = embedding and header.is_causal and self._options.get("pooling", pooling) == "last"
        needs_one_batch = embedding and not is_stepwise
        slots, is_shared = slots_under(self._number("parallel"), self._args)
        shares = 1 if is_shared else slots
        context = self._context(size, shares, needs_one_batch=needs_one_batch)
        window = min(context, header.context_length or context)
        if needs_one_batch and window:
            window = self._fit_batch(window)
        traits = Traits(
            context_window=max(window - is_stepwise, 0) or None,
            slots=slots,
            shared_context=(context or None) if is_shared and slots > 1 and not embedding else None,
            vision=vision,
            chat_template=None if embedding else self._template(),
        )
        return ModelSpec(
            id=model_id,
            kind="llama.cpp",
            location=str(path),
            traits=traits,
            embedding=embedding,
            options=self._options,
            args=self._settings.args,
            spare_tokens=int(is_stepwise),
            memory=size + context * shares * header.cache_bytes,
        )

    def _number(self, name: str) -> int:
        return number_in(self.value(name))

    def _has(self, *switches: str) -> bool:
        return any(arg in switches for arg in self._args)

    def _context(self, size: int, shares: int, *, needs_one_batch: bool) -> int:
        """The tokens in each of the parts that its context is split into; 0 if that is not known."""
        longest = self._header.context_length or 0
        total = self._number("ctx-size")
        if longest and not self.value("ctx-size"):
            window = fitting_window(longest, size, self._header.cache_bytes * shares, is_reserved=True)
            window = min(window, self._longest_batch()) if needs_one_batch else window
            total = shares * min(max(window, self._settings.context_window or 0), longest)
            # Left to itself, it takes the model's own, or less if a graphics card has no room for that.
            if total != longest:
                self._options["ctx-size"] = str(total)
        return -(-((total or longest) // shares) // _CONTEXT_STEP) * _CONTEXT_STEP

    def _longest_batch(self) -> int:
        return self._number("ubatch-size") or max(_LONGEST_BATCH, self._settings.context_window or 0)

    def _fit_batch(self, window: int) -> int:
        """Makes one batch hold the window, and returns as much of the window as it then does."""
        window = min(window, self._longest_batch())
        self._options |= {"ubatch-size": str(window), "batch-size": str(window)}
        return min(window, self._number("batch-size") or window)

    def _template(self) -> str | None:
        if file := self.value("chat-template-file"):
            with contextlib.suppress(OSError, ValueError):
                return Path(file).read_text(encoding="utf-8")
            return None
        if text := self.value("chat-template"):
            # Otherwise it is the name of one that is built in.
            return text if "{" in text else None
        return self._header.chat_template
