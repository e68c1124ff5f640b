import random

import pytest

from edgespec import InputError, read_text

TEXT = "naïve 日本語 🦉\n\n\tsecond \x1b[m\x0f line\u2028\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_unicode_encoding_and_line_end_reads_alike(tmp_path, notices, encoding, mark, line_end):
    (tmp_path / "a").write_bytes((mark + TEXT.replace("\n", line_end)).encode(encoding))
    assert (read_text(tmp_path / "a"), notices()) == (TEXT, [])


@pytest.mark.parametrize(("data", "place"), [("café “x”".encode("cp1252"), 3), ("日本語🦉".encode()[:-1], 9)])
def test_other_bytes_are_refused_with_their_place(tmp_path, data, place):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(InputError, match=f"at byte {place}. Save it as UTF-8"):
        read_text(tmp_path / "a")


@pytest.mark.parametrize(
    "data", [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", bytes(64), random.Random(0).randbytes(999), b"ab\0cd"]
)
def test_binary_files_are_refused(tmp_path, notices, data):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(InputError, match="not text"):
        read_text(tmp_path / "a")
    assert not notices()


def test_the_limit_is_exact_and_holds_for_endless_files(tmp_path):
    (tmp_path / "a").write_text("12345")
    assert read_text(tmp_path / "a", limit=5) == "12345"
    for path in (tmp_path / "a", "/dev/zero"):
        with pytest.raises(InputError, match="limit of 4 bytes"):
            read_text(path, limit=4)


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(InputError, match=path.name):
            read_text(path)
