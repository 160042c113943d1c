import pytest

from jan_api.errors import UpstreamError
from jan_api.sse import MAX_FRAME_BYTES, Framer, data_of, event_frame


def data_in(*reads):
    framer = Framer()
    return [data for read in reads for frame in framer.feed(read) if (data := data_of(frame))]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_read_may_end_anywhere_even_inside_a_character(line_end):
    stream = "event: a\ndata: 漢字\u2028😀\n\n: note\n\ndata: b\n\n".replace("\n", line_end).encode()
    for cut in range(len(stream)):
        assert data_in(stream[:cut], stream[cut:]) == ["漢字\u2028😀".encode(), b"b"]


@pytest.mark.parametrize(
    ("stream", "data"),
    [
        (b"data:{}\n\n", [b"{}"]),
        (b"data:  a\n\n", [b" a"]),
        (b"data: a\ndata: b\n\n", [b"a\nb"]),
        (b"event: e\ndata: a\ndata: b\n\n", [b"a\nb"]),
        (b"event: e\ndata: a\nid: 1\n\n", [b"a"]),
        (b"\xef\xbb\xbfdata: a\n\n", [b"a"]),
        (b"\n\n\ndata: a\n\n\n", [b"a"]),
        (b": data: a\n\nevent: e\n\nretry: 5\n\n", []),
        (b"data: unfinished\n", []),
    ],
)
def test_frames_are_read_by_the_standard(stream, data):
    assert data_in(stream) == data


def test_an_endless_line_is_the_upstreams_failure():
    with pytest.raises(UpstreamError, match="sent an event of over 16 MB"):
        data_in(*[b"x" * 2**16] * (MAX_FRAME_BYTES // 2**16 + 1))


def test_an_event_is_named_after_its_type_and_stays_on_one_line():
    assert (
        event_frame({"type": "ping", "text": "a\nb"})
        == b'event: ping\ndata: {"type":"ping","text":"a\\nb"}\n\n'
    )
