import http.client
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jan_api.upstream.body import Unchunker


@given(
    st.lists(st.binary(min_size=1, max_size=40) | st.just(b"\r\n0\r\n\r\n"), max_size=6),
    st.sampled_from([b"", b";name=value"]),
    st.sampled_from([b"", b"Expires: never\r\n"]),
    st.sets(st.integers(0, 300)),
)
def test_a_chunked_body_reads_the_same_wherever_it_is_split(chunks, extension, trailer, cuts):
    wire = b"".join(b"%X%b\r\n%b\r\n" % (len(chunk), extension, chunk) for chunk in chunks)
    wire += b"0\r\n%b\r\n" % trailer
    edges = [0, *sorted(cut for cut in cuts if 0 < cut < len(wire)), len(wire)]
    unchunker, body = Unchunker(), b""
    for start, end in itertools.pairwise(edges):
        assert not unchunker.has_ended
        body += unchunker.feed(wire[start:end])
    assert (body, unchunker.has_ended) == (b"".join(chunks), True)


def test_data_is_handed_over_before_its_chunk_ends():
    assert Unchunker().feed(b"ff\r\ndata: 1\n\n") == b"data: 1\n\n"


@pytest.mark.parametrize("wire", [b"zz\r\n", b"-5\r\n", b"1" * 5000])
def test_a_bad_chunk_size_is_an_error(wire):
    with pytest.raises(http.client.HTTPException):
        Unchunker().feed(wire)
