import gzip

import pytest

from tightmax.errors import InputError
from tightmax.readers.files import read_bytes, read_text


def test_a_name_falls_back_to_its_gzipped_file(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"packed"))
    assert read_bytes(tmp_path / "a.txt", 100) == b"packed"
    (tmp_path / "a.txt").write_bytes(b"plain")
    assert read_bytes(tmp_path / "a.txt", 100) == b"plain"


def test_text_loses_its_byte_order_mark_and_carriage_returns(tmp_path):
    (tmp_path / "a").write_bytes("\ufeffé\r\nb\rc".encode())
    assert read_text(tmp_path / "a", 100) == "é\nb\nc"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"x" * 1001, "over the limit"),
        (gzip.compress(b"x" * 100_000), "over the limit"),
        (gzip.compress(b"some text")[:-9], "cut short or damaged"),
        (b"fine\ncaf\xe9", "line 2: not UTF-8"),
    ],
    ids=["empty", "large", "bomb", "truncated", "latin-1"],
)
def test_bad_content_names_the_file_and_the_cause(tmp_path, content, message):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.*{message}"):
        read_text(tmp_path / "bad", 1000)


@pytest.mark.parametrize("name", ["missing", "."])
def test_what_is_not_a_file_is_an_input_error(tmp_path, name):
    with pytest.raises(InputError, match="cannot read"):
        read_bytes(tmp_path / name, 10_000)
