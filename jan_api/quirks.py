"""What a model accepts, as data. The repairs and codecs go by this, never by a provider's kind."""

from collections.abc import Container
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from jan_api.conversation import Prompt

# Each adds to the repairs of "plain". "flat" has no union at the root. "closed" is the subset that
# Anthropic can enforce. "ollama" writes references out. "structure" keeps only types and properties.
SchemaStyle = Literal["plain", "flat", "closed", "grammar", "llama.cpp", "ollama", "gemini", "structure"]
# From the least reasoning to the most.
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra")


class Quirks(Struct, frozen=True, kw_only=True):
    """How one model behaves in one dialect. The defaults suit an unknown chat server, perhaps llama.cpp."""

    # Whether it has the dialect's route at all; None until that is known.
    is_spoken: bool | None = None
    # The route accepts requests that it then partly ignores, as llama-server's /messages does.
    is_partial: bool = False
    # Its Responses route is sure of the common items and tools only, so its chat route is the last word.
    basic_responses: bool = False
    # Anthropic's own API: it reads the billing line, loads deferred tools and checks signatures.
    is_anthropic: bool = False
    is_local: bool = False

    # History. `free_turns` allows system messages anywhere, and the same role twice in a row.
    free_turns: bool = False
    user_after_tool: bool = True
    prefill: Literal["plain", "flagged", "none"] = "plain"
    reasoning: Literal["replay", "require", "drop"] = "replay"
    reasoning_field: Literal["reasoning_content", "reasoning"] = "reasoning_content"
    call_id_pattern: str = r".+"
    signs_calls: bool = False
    # False for a template that shows only the first call of a turn, or refuses more.
    parallel_calls: bool = True
    vision: bool = True
    # It reads WebP and GIF too, beside PNG and JPEG. Past `max_images`, the oldest are left out.
    web_images: bool = True
    max_images: int | None = None
    documents: bool = True
    document_urls: bool = True
    blank_text: bool = True
    media_in_results: bool = False
    # The first turn after the system prompt has to be the user's.
    user_first: bool = False
    needs_user_turn: bool = False
    # It refuses reasoning in the history unless that has its own signature.
    checks_signatures: bool = False
    # It hands out its reasoning encrypted, and takes that back.
    encrypts_reasoning: bool = False

    # Tools. A model without them is still sent them, but only once no other member is left.
    tools: bool = True
    # It would answer as if it had been offered none, so the refusal has to be ours.
    ignores_tools: bool = False
    # It drops calls that it cannot read, so it is asked for the model's tokens, in which they still are.
    drops_calls: bool = False
    schemas: SchemaStyle = "grammar"
    # Strict tools and output formats have to be narrowed to the "closed" style.
    closes_schemas: bool = False
    named_tool_choice: bool = True
    forces_tools: bool = True
    # False where the vendor's own tools must not run: Ollama would search the web with the prompt.
    hosted_tools: bool = True
    # Its vendor is known to search the web for a client that asks in the vendor's own API.
    has_search: bool = False

    # Parameters
    limit_field: Literal["max_tokens", "max_completion_tokens", "max_output_tokens"] = "max_tokens"
    max_output_tokens: int | None = None
    default_output_tokens: int | None = None
    min_output_tokens: int = 0
    sends_limit: bool = True
    # It refuses a request whose prompt and output limit together exceed the window.
    counts_limit: bool = True
    thinking: Literal["effort", "template", "budget", "adaptive", "none"] = "effort"
    missing_efforts: tuple[str, ...] = ()
    # The one way in which a Messages request may turn thinking off; empty while either may do.
    thinking_off: Literal["", "disabled", "between_tools"] = ""
    thinks_with_tools: bool = True
    output_format: Literal["schema", "object", "none"] = "schema"
    # It can be asked for JSON without a schema.
    json_mode: bool = True
    # False where a format keeps the model from calling tools. It is then enforced only for a `final_answer`.
    format_with_tools: bool = True
    final_answer: bool = False
    # Where it looks for stop sequences. "anywhere" includes the model's reasoning.
    stops: Literal["answer", "anywhere", "none"] = "answer"
    # It reads OpenAI's token ids as OpenAI's tokens.
    openai_tokens: bool = False
    # It fills the gap before a `suffix` on llama-server's /infill.
    has_infill: bool = False
    # Fields that it would ignore in silence, though they change what is asked. They are refused.
    ignored: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    # Fields for the vendor's billing and records, which mean the same in each of its dialects.
    carried: tuple[str, ...] = ()
    renamed: tuple[tuple[str, str], ...] = ()

    # For a server that loads a model with the window that a request names: the least to name, and whether
    # memory is so short that none is to be spent on room for a long answer.
    least_window: int = 0
    saves_memory: bool = False

    # The prompt cache: the field for a client's `prompt_cache_key`, and whether caching has to be asked for.
    cache_key_field: Literal["", "prompt_cache_key", "session_id"] = ""
    needs_cache_mark: bool = False

    # Transport
    keep_alive: bool = True
    streams: bool = True
    always_stream: bool = False
    # It can be asked to count the prompt before it answers, and its output as it goes, as llama-server can.
    reports_progress: bool = False
    # None: it may, if it speaks the dialect that has a route for this.
    counts_tokens: bool | None = None


class Lesson(Struct, frozen=True):
    """A change to one quirk of one model, which an answer or a refusal has taught."""

    quirk: str
    value: Any
    # The name of the dialect in which it holds; empty for all.
    dialect: str = ""
    # The settings of the request that was refused, by name. It holds only for requests that share them.
    condition: tuple[tuple[str, object], ...] = ()
    # False if it is about one request, and so is not kept.
    lasts: bool = True

    def holds_for(self, dialect: str, prompt: Prompt | None) -> bool:
        # Without a prompt the settings are not known, so no condition can be met.
        is_met = (prompt is not None or not self.condition) and all(
            setting_of(prompt, name) == value for name, value in self.condition
        )
        return is_met and self.dialect in ("", dialect)

    def apply(self, quirks: Quirks) -> Quirks:
        known = getattr(quirks, self.quirk)
        value = tuple(dict.fromkeys(known + self.value)) if type(self.value) is tuple else self.value
        return replace(quirks, **{self.quirk: value})


def efforts_other_than(taken: Container[str]) -> tuple[str, ...]:
    return tuple(effort for effort in EFFORTS if effort not in taken)


def setting_of(prompt: Prompt | None, name: str) -> object:
    """The value of "effort", or of a sampling parameter."""
    if prompt is None:
        return None
    if name == "effort":
        return prompt.thinking.named_effort() if prompt.thinking else None
    return prompt.sampling.get(name)
