"""Ollama's requests that hold no conversation, as OpenAI's /embeddings and /completions; and the answers."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct

from jan_api.conversation import Json, Text
from jan_api.dialects.decoding import DONE, malformed, parse
from jan_api.dialects.ollama.read_request import read_options, refuse_template, unread_options
from jan_api.dialects.ollama.shapes import line
from jan_api.dialects.ollama.write_answer import GenerateWriter
from jan_api.errors import FieldError
from jan_api.events import BlockStart, Delta, Event, Finish, Reply, Usage
from jan_api.sse import Framer, data_of
from jan_api.wire import NULL, Fields, encode, present, read_values, take, take_strings


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Vector(Struct):
    embedding: Raw
    index: int = 0


class _Vectors(Struct):
    data: list[_Vector]
    usage: _Usage | None = None


class _Choice(Struct):
    text: str | None = None
    finish_reason: str | None = None


class _Completion(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: dict[str, Any] | None = None


_VECTORS, _COMPLETION = msgspec.json.Decoder(_Vectors), msgspec.json.Decoder(_Completion)


def as_embeddings(fields: Fields, source: str) -> Fields | None:
    """`source` is the field with the texts. None if there are none, which only asks to load the model."""
    body = read_values(fields, source, "dimensions")
    texts = take_strings(body, source) if source == "input" else take(body, source, str, "")
    if not body.get(source):
        return None
    return _as_fields(fields, input=texts, dimensions=take(body, "dimensions", int, 0) or None)


def write_embeddings(model: str, body: bytes, *, is_single: bool) -> bytes:
    answer = parse(_VECTORS, body)
    vectors = [it.embedding for it in sorted(answer.data, key=lambda it: it.index)]
    if not vectors or any(memoryview(it)[0] != ord("[") for it in vectors):
        raise malformed()
    if is_single:
        return encode({"embedding": vectors[0]})
    tokens = answer.usage.prompt_tokens if answer.usage else None
    return encode(present(model=model, embeddings=vectors, prompt_eval_count=tokens))


def is_completion(fields: Fields) -> bool:
    """Whether a request to /api/generate has a text to be continued as it stands."""
    body = read_values(fields, "raw", "suffix")
    return bool(take(body, "raw", bool, False) or take(body, "suffix", str, ""))


def as_completion(fields: Fields) -> Fields:
    body = read_values(fields, *fields)
    refuse_template(body)
    for name in ("system", "images", "format", "logprobs"):
        if body.get(name):
            raise FieldError(name, "cannot be used together with `raw` or `suffix`")
    sampling, limit, stop = read_options(body)
    stream = take(body, "stream", bool)
    return _as_fields(
        fields,
        prompt=take(body, "prompt", str, ""),
        suffix=body.get("suffix") or None,
        raw=body.get("raw") or None,
        max_tokens=limit,
        stop=stop or None,
        stream=stream,
        stream_options={"include_usage": True} if stream else None,
        **sampling,
    )


def left_behind(fields: Fields) -> list[str]:
    """What neither of OpenAI's routes has a place for."""
    unset = (NULL, Raw(b"false"))
    names = [name for name in ("keep_alive", "truncate", "think") if fields.get(name, NULL) not in unset]
    return names + unread_options(fields)


def write_completion(writer: GenerateWriter, body: bytes) -> bytes:
    answer = parse(_COMPLETION, body)
    choice = answer.choices[0] if answer.choices else _Choice()
    return encode(writer.reply(Reply([Text(choice.text or "")], _finish(choice.finish_reason, answer.usage))))


def stream_completion(writer: GenerateWriter, pieces: Iterable[bytes]) -> Iterator[bytes]:
    """`pieces` are the gateway's own frames, so they end in either the last frame or an error."""
    framer, reason, usage = Framer(), None, None
    events: list[Event] = [BlockStart(Text(""))]
    for piece in pieces:
        for data in filter(None, map(data_of, framer.feed(piece))):
            if data == DONE:
                events.append(_finish(reason, usage))
                continue
            try:
                chunk = _COMPLETION.decode(data)
            except ValueError:
                chunk = _Completion(error={"message": f"The model {malformed().message}."})
            if chunk.error:
                yield writer.stream(events) + line({"error": str(chunk.error.get("message"))})
                return
            choice = chunk.choices[0] if chunk.choices else _Choice()
            reason, usage = choice.finish_reason or reason, chunk.usage or usage
            events += [Delta(choice.text)] if choice.text else []
        yield writer.stream(events) or writer.keep_alive(0)
        events.clear()


def _finish(reason: str | None, usage: _Usage | None) -> Finish:
    counted = Usage(usage.prompt_tokens or 0, usage.completion_tokens or 0) if usage else Usage()
    return Finish("length" if reason == "length" else "end", counted)


def _as_fields(sent: Fields, **values: object) -> Fields:
    written: Json = present(model=sent.get("model"), **values)
    return {name: Raw(encode(value)) for name, value in written.items()}
