import itertools
import re

from hypothesis import given
from hypothesis import strategies as st

from jan_api.sse import Framer, data_of

PIECES = [b"\n", b"\r", b"\r\n", b"\n\n", b"data:", b"data: ", b"data", b"event: a", b":", b" ", b"{}"]
PIECES += ["é".encode(), "\u2028".encode(), b"\x0b", b"\x85", b"\x00", b"\xff"]
streams = st.lists(st.sampled_from(PIECES) | st.binary(max_size=4), max_size=40).map(b"".join)


def data_by_the_standard(stream):
    """The event stream algorithm of the HTML standard, a line at a time. Blank data is left out."""
    *lines, _unfinished = re.split(rb"\r\n|\r|\n", stream)
    events, data = [], []
    for line in lines:
        name, _, value = line.partition(b":")
        if not line:
            events.append(b"\n".join(data).strip())
            data = []
        elif name == b"data" and line != name:
            data.append(value.removeprefix(b" "))
    return list(filter(None, events))


def frames_of(reads):
    framer = Framer()
    return [frame for read in reads for frame in framer.feed(read)]


@given(streams, st.lists(st.integers(0, 150)))
def test_any_bytes_split_anywhere_give_the_data_that_the_standard_does(stream, cuts):
    reads = [stream[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(stream)])]
    data = [data_of(frame).strip() for frame in frames_of(reads)]
    assert list(filter(None, data)) == data_by_the_standard(stream)


@given(streams)
def test_frames_are_the_same_whether_bytes_come_singly_or_together(stream):
    assert frames_of(bytes([byte]) for byte in stream) == frames_of([stream])


@given(streams)
def test_relayed_frames_mean_what_the_stream_did(stream):
    relayed = b"".join(frame + b"\n\n" for frame in frames_of([stream]))
    assert data_by_the_standard(relayed) == data_by_the_standard(stream)
