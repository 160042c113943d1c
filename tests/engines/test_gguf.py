import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jan_api.engines.gguf import Header, read_header
from tests.engines.files import write_gguf


def test_reads_what_the_official_writer_wrote(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", context=8192, template="{{ tools }} é")
    assert read_header(path) == Header(context_length=8192)
    assert read_header(path, whole=True) == Header(context_length=8192, chat_template="{{ tools }} é")


@pytest.mark.parametrize(
    ("pooling", "embedding", "reranker"),
    [("NONE", False, False), ("MEAN", True, False), ("RANK", True, True)],
)
def test_pooling_tells_what_a_model_is_for(tmp_path, pooling, embedding, reranker):
    header = read_header(write_gguf(tmp_path / "m.gguf", pooling=pooling))
    assert (header.embedding, header.reranker) == (embedding, reranker)


def test_a_file_cut_before_its_last_tensor_is_refused(tmp_path):
    path = write_gguf(tmp_path / "m.gguf")
    data = path.read_bytes()
    for length in (*range(4, 400, 7), 4000):
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match="cut short"):
            read_header(path, whole=True)


def test_damage_anywhere_gives_a_header_or_a_value_error(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", template="t", pooling="MEAN")
    data = path.read_bytes()

    @given(st.integers(0, 400), st.binary(min_size=1, max_size=8))
    def check(at, junk):
        path.write_bytes(data[:at] + junk + data[at + len(junk) :])
        with contextlib.suppress(ValueError):
            length = read_header(path, whole=True).context_length
            assert length is None or length > 0

    check()
