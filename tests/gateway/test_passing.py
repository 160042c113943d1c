"""The routes whose answers are passed on unread: speech, images, autocomplete and the tokenizer."""

import io
import json
import random
import threading

import openai
import pytest
import requests
from werkzeug.formparser import parse_form_data

from jan_api.forms import Upload, read_form, write_form
from jan_api.wire import read_value
from tests.support.replies import CUT, DONE, Reply, error, raw, read_events, sse
from tests.support.tables import table
from tests.support.waiting import wait_until

# Every byte, and what looks like a form's boundary or the end of an event.
SOUND = b"RIFF" + bytes(range(256)) * 400 + b"\r\n--\r\n\r\ndata: \n\n" + random.Random(1).randbytes(300_000)
WAV = {"Content-Type": "audio/wav"}
SPEECH = {"model": "voice", "input": "Hello", "voice": "alloy"}
GAP = {"input_prefix": "def add(", "input_suffix": ""}


class World:
    def __init__(self, start_upstream, start_gateway):
        self.voice = start_upstream(models=["voice"])
        self.mute = start_upstream(models=["mute"])
        self.llama = start_upstream(models=["coder"])
        config = table("server", api_key="admin-key") + self.voice.provider("voice-box", hosted=True)
        config += self.mute.provider("mute-box", hosted=False) + self.llama.provider("box", kind="llama.cpp")
        config += table("groups.any", members=["mute", "voice"]) + table("aliases", tts="voice")
        self.gateway = start_gateway(config)

    def key(self, name, *options):
        return self.gateway.cli("keys", "add", name, *options).stdout.strip()


@pytest.fixture(scope="module")
def shared(start_module_upstream, start_module_gateway):
    return World(start_module_upstream, start_module_gateway)


@pytest.fixture
def world(shared):
    for upstream in (shared.voice, shared.mute, shared.llama):
        upstream.reset()
    return shared


def form_of(request):
    environ = {"wsgi.input": io.BytesIO(request.body), "REQUEST_METHOD": "POST"}
    environ |= {"CONTENT_TYPE": request.headers["content-type"], "CONTENT_LENGTH": str(len(request.body))}
    _, texts, files = parse_form_data(environ, stream_factory=lambda **_: io.BytesIO())
    return texts, files


def test_a_recording_arrives_byte_for_byte(world):
    world.voice.queue({"text": "Grüße", "usage": {"type": "tokens", "input_tokens": 14, "output_tokens": 3}})
    answer = world.gateway.openai().audio.transcriptions.with_raw_response.create(
        model="tts",
        file=('réunion "1".wav', SOUND, "audio/wav"),
        prompt="Names:\r\nZoë",
        temperature=0.2,
        timestamp_granularities=["word", "segment"],
    )
    assert (answer.parse().text, answer.headers["x-jan-model"]) == ("Grüße", "voice-box/voice")
    texts, files = form_of(world.voice.last)
    assert texts.to_dict(flat=False) == {
        "model": ["voice"],
        "prompt": ["Names:\r\nZoë"],
        "temperature": ["0.2"],
        "timestamp_granularities[]": ["word", "segment"],
    }
    file = files["file"]
    assert (file.filename, file.content_type, file.read()) == ('réunion "1".wav', "audio/wav", SOUND)


@pytest.mark.parametrize("text", ["1\n00:00:00,000 --> 00:00:01,000\nHello\n\n", ""])
@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_transcript_that_is_no_json_passes(world, text):
    world.voice.queue(raw(text))
    audio = world.gateway.openai().audio
    assert audio.translations.create(model="voice", file=("a.mp3", SOUND), response_format="srt") == text
    assert world.voice.last.route == "/audio/translations"


def test_a_transcript_that_is_labelled_as_html_is_plain_text_but_a_page_is_none(world):
    form = {"data": {"model": "voice"}, "files": {"file": ("a.wav", b"RIFF")}}
    world.voice.on("/audio/transcriptions", raw(" Hello.\n", content_type="text/html; charset=utf-8"))
    reply = world.gateway.request("POST", "/v1/audio/transcriptions", **form)
    assert (reply.text, reply.headers["content-type"]) == (" Hello.\n", "text/plain; charset=utf-8")
    world.voice.on("/audio/transcriptions", raw("\n<!doctype html>", content_type="text/html"))
    assert world.gateway.request("POST", "/v1/audio/transcriptions", **form).status_code == 502


@pytest.mark.parametrize(
    "answer", [{"content": "word " * 900}, [{"tokens_evaluated": 1, "tokens_predicted": 400}] * 2]
)
def test_output_counts_against_a_key_whatever_the_shape_of_the_answer(world, answer):
    key = world.key(f"editor-{type(answer).__name__}", "--tokens-per-day", "700")
    world.llama.on("/completion", raw(json.dumps(answer), content_type="application/json"))
    replies = [world.gateway.post("/completion", {"prompt": "a", "n_predict": 9}, key=key) for _ in range(2)]
    assert [reply.status_code for reply in replies] == [200, 429]


def test_a_transcript_streams(world):
    events = [
        {"type": "transcript.text.delta", "delta": "Hel"},
        {"type": "transcript.text.done", "text": "Hel"},
    ]
    world.voice.queue(sse([*events, DONE]))
    stream = world.gateway.openai().audio.transcriptions.create(
        model="voice", file=("a.wav", SOUND), stream=True
    )
    assert [event.to_dict() for event in stream] == events
    assert form_of(world.voice.last)[0]["stream"] == "true"


def test_speech_streams_out_as_it_arrives(world):
    heard = threading.Event()
    world.voice.queue(Reply([SOUND[:1000], heard, SOUND[1000:]], headers=WAV))
    with world.gateway.openai().audio.speech.with_streaming_response.create(**SPEECH) as response:
        pieces = response.iter_bytes()
        first = next(pieces)
        heard.set()
        assert first + b"".join(pieces) == SOUND
        assert response.headers["content-type"] == "audio/wav"


def test_speech_that_is_cut_off_does_not_look_whole(world):
    heard = threading.Event()
    world.voice.queue(Reply([SOUND[:1000], heard, CUT], headers=WAV))
    with world.gateway.post("/v1/audio/speech", SPEECH, stream=True) as response:
        heard.set()
        with pytest.raises(requests.exceptions.ChunkedEncodingError):
            b"".join(response.iter_content(None))
    assert len(world.voice.requests) == 1


def test_a_client_that_leaves_frees_the_server(world):
    world.voice.queue(Reply([SOUND[:1000], threading.Event()], headers=WAV))
    world.gateway.post("/v1/audio/speech", SPEECH, stream=True).close()
    assert world.voice.last.left.wait(10)


def test_an_image_is_drawn(world):
    world.voice.queue({"created": 1, "data": [{"b64_json": "QUJD" * 500_000}]})
    image = world.gateway.openai().images.generate(model="voice", prompt="A lighthouse", size="256x256")
    assert image.data[0].b64_json == "QUJD" * 500_000
    assert world.voice.last.json == {"model": "voice", "prompt": "A lighthouse", "size": "256x256"}


@pytest.mark.parametrize(
    "lack", [error(404, "Not Found"), error(405, "Method Not Allowed"), error(501, "No audio is supported.")]
)
def test_a_group_passes_a_server_that_lacks_the_route(world, lack):
    world.mute.on("/audio/speech", lack)
    world.voice.on("/audio/speech", raw(SOUND, content_type="audio/wav"))
    assert world.gateway.openai().audio.speech.create(**SPEECH | {"model": "group/any"}).content == SOUND
    # It is not held against the model's chat.
    assert world.gateway.chat("group/any").headers["x-jan-model"] == "mute-box/mute"


def test_a_missing_route_is_named(world):
    world.mute.on("/audio/speech", raw("404 page not found", 404))
    with pytest.raises(openai.NotFoundError, match="has no /audio/speech") as caught:
        world.gateway.openai().audio.speech.create(**SPEECH | {"model": "mute"})
    assert caught.value.code == "route_not_supported"


@pytest.mark.parametrize(
    "reply",
    [raw("<html>", content_type="text/html"), {"error": "No voice."}, raw("", content_type="audio/wav")],
)
def test_what_is_no_answer_is_not_passed_on_as_sound(world, reply):
    world.voice.on("/audio/speech", reply)
    assert world.gateway.post("/v1/audio/speech", SPEECH).status_code == 502


def test_an_error_among_events_ends_the_stream(world):
    seen = threading.Event()
    world.llama.queue(sse([{"content": "a"}, seen, {"error": {"message": "Out of memory.", "code": 500}}]))
    with world.gateway.post("/infill", GAP | {"stream": True}, stream=True) as response:
        seen.set()
        first, failure = read_events(response.content)[:2]
    assert first == {"content": "a"}
    assert "error" in failure


def test_half_a_gap_is_the_clients_fault_and_not_the_servers(world):
    refused = world.gateway.post("/infill", {"input_prefix": ""})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "input_suffix")


@pytest.mark.parametrize("end", [{"stop": True, "stop_type": "limit"}, {"error": {"message": "No."}}, CUT])
def test_a_suffix_goes_to_infill_and_only_a_whole_answer_comes_back(world, end):
    world.llama.on("/infill", sse([{"content": "a, b"}, end]))
    reply = world.gateway.post("/completions", {"model": "coder", "prompt": "def add(", "suffix": "):"})
    assert (world.llama.last.json["input_prefix"], world.llama.last.json["input_suffix"]) == (
        "def add(",
        "):",
    )
    if end is CUT or "error" in end:
        assert reply.status_code == 502
    else:
        (choice,) = reply.json()["choices"]
        assert (choice["text"], choice["finish_reason"]) == ("a, b", "length")


def test_the_only_llama_model_need_not_be_named(world):
    world.llama.queue({"content": "a, b", "tokens_evaluated": 71, "tokens_predicted": 13})
    answer = world.gateway.post("/infill", GAP)
    assert (answer.json()["content"], world.llama.last.path) == ("a, b", "/infill")

    def booked():
        rows = json.loads(world.gateway.cli("usage", "--json", "--by", "model").stdout)["rows"]
        return [it for it in rows if it["model"] == "box/coder" and it["input_tokens"] >= 71]

    wait_until(booked, "llama-server's own counts in the usage log")

    refused = world.gateway.post("/infill", GAP, key=world.key("ears", "--models", "voice"))
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "model")


def test_keys_hold_on_these_routes(world):
    local = world.key("local", "--local-only")
    files = {"file": ("a.wav", SOUND)}
    for key, status in (("", 401), (local, 403)):
        assert world.gateway.post("/audio/speech", SPEECH, key=key).status_code == status
        sent = world.gateway.post("/audio/transcriptions", data={"model": "voice"}, files=files, key=key)
        assert sent.status_code == status
    assert not world.voice.requests


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json": {"model": "voice"}}, "multipart/form-data"),
        ({"files": {"model": (None, "voice")}}, "`file` is required"),
        ({"files": {"file": ("a.wav", b"")}}, "model"),
        ({"files": {"file": ("a.wav", b""), "model": ("b", b"voice")}}, "must be a text field"),
        ({"files": [("file", ("a", b"")), ("model", (None, "mute")), ("model", (None, "voice"))]}, "model"),
        (
            {"data": b"--x\r\nno", "headers": {"Content-Type": "multipart/form-data; boundary=x"}},
            "not a valid",
        ),
        ({"files": [("file", ("a", b""))] * 1001}, "over 1,000 parts"),
    ],
)
def test_a_bad_form_is_told_why(world, options, cause):
    response = world.gateway.request("POST", "/audio/transcriptions", **options)
    assert response.status_code in (400, 413)
    assert cause in response.json()["error"]["message"]
    assert not world.voice.requests


@pytest.mark.parametrize("seed", range(20))
def test_a_form_reads_back_as_it_was_written(seed):
    rng = random.Random(seed)

    def text():
        return "".join(
            rng.choices(['"', "\r\n", "\n", "--", "é", "字", " ", "a", ";", "="], k=rng.randrange(12))
        )

    fields = {f"f{n}[]": rng.choice([text(), [text(), text()]]) for n in range(rng.randrange(5))}
    uploads = [Upload("file", "a.wav", text().encode() + rng.randbytes(rng.randrange(100_000)), "audio/wav")]
    read, files = read_form(*write_form(fields, uploads))
    assert ({name: read_value(name, it) for name, it in read.items()}, files) == (fields, uploads)


@pytest.mark.parametrize("kind", ["llama.cpp", "vllm"])
def test_mistrals_route_on_a_local_engine_points_to_the_routes_that_fill_a_gap(start_gateway, upstream, kind):
    gateway = start_gateway(upstream.provider(kind=kind))
    reply = gateway.post("/fim/completions", {"model": "model", "prompt": "def add(", "suffix": "return"})
    assert reply.status_code == 404 and "on /infill" in reply.json()["error"]["message"]
