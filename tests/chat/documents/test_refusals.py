import io
import zipfile

import pytest

from edgespec import Attachment, InputError, limits
from tests.office_files import changed, saved, word, workbook

COMPOUND = bytes.fromhex("d0cf11e0a1b11ae1") + bytes(504)


def test_a_file_that_cannot_be_read_is_named_with_its_cause():
    book = saved(workbook(["a"]))
    for name, data, cause in (
        ("a.doc", COMPOUND, r"old Office format\. Save it as \.docx"),
        ("a.xls", COMPOUND, r"old Office format\. Save it as \.xlsx"),
        ("a.pptx", COMPOUND + "EncryptedPackage".encode("utf-16-le"), "locked with a password"),
        ("a.odt", b"PK\3\4", r"Save it as \.docx"),
        ("a.xlsx", book[:-100], "damaged workbook"),
        ("b.xlsx", changed(book, "sheet1", b"</worksheet>", b""), "damaged workbook"),
        ("c.xlsx", changed(book, "sheet1", b"<worksheet", b'<!DOCTYPE a [<!ENTITY b "c">]><worksheet'), "damaged"),
        ("a.docx", b"<html>Sign in</html>", "not a Word file"),
        ("b.docx", saved(word()), "has no text"),
        ("a.html", b"<script>draw()</script>", "until its scripts run"),
    ):
        with pytest.raises(InputError, match=f"^{name} .*{cause}"):
            Attachment.from_bytes(name, data)


def test_an_office_file_is_refused_by_its_size_unpacked():
    with zipfile.ZipFile(file := io.BytesIO(saved(workbook(["a"]))), "a") as archive:
        archive.writestr("xl/media/film.mp4", b"")
        archive.getinfo("xl/media/film.mp4").file_size = 2**30
    with pytest.raises(InputError, match=r"a\.xlsx, unpacked, is over the limit of 1,024 MiB"):
        Attachment.from_bytes("a.xlsx", file.getvalue())


@pytest.mark.parametrize(
    ("limit", "name"), [("OFFICE_TAGS", "a.xlsx"), ("HTML_TAGS", "a.html"), ("TABLE_ROWS", "a.csv")]
)
def test_what_would_fill_the_memory_is_refused(monkeypatch, limit, name):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(InputError, match=f"{name} is over the limit of 2 "):
        Attachment.from_bytes(name, saved(workbook(["a"])) if name == "a.xlsx" else b"<p>a\n" * 3)
