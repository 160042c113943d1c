import http.client
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jan_api.upstream.response import Unchunker, split_head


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
    with pytest.raises((http.client.HTTPException, ValueError)):
        Unchunker().feed(wire)


@pytest.mark.parametrize(
    ("wire", "length", "is_chunked", "is_reusable"),
    [
        (b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n", 4, False, True),
        (b"HTTP/1.1 200\ncontent-length:4\nConnection: Close\n\n", 4, False, False),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\nTransfer-Encoding: Chunked\r\n\r\n", None, True, True),
        (b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\n\r\n", None, False, False),
        (b"HTTP/1.0 200 OK\r\nContent-Length: 4\r\n\r\n", 4, False, False),
    ],
)
def test_a_head_reads_the_same_wherever_it_is_split(wire, length, is_chunked, is_reusable):
    for cut in range(len(wire)):
        early, unread = split_head(wire[:cut])
        head, rest = split_head(unread + wire[cut:] + b"body")
        assert (early, head.status, rest) == (None, 200, b"body")
        assert (head.length, head.is_chunked, head.is_reusable) == (length, is_chunked, is_reusable)


def test_an_endless_head_is_an_error():
    with pytest.raises(http.client.HTTPException):
        split_head(b"HTTP/1.1 200 OK\r\nX: " + b"x" * 300_000)
