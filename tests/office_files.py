"""Small Office files, made by the libraries and then changed into what other programs write."""

import io
import zipfile

import docx
import openpyxl
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from edgespec import Attachment


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def text_of(data, name="file"):
    return Attachment.from_bytes(name, data).text


def changed(data, part, old, new):
    """A copy with a replacement in each part whose name holds `part`."""
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(file := io.BytesIO(), "w") as copy:
        assert any(part in name and old in source.read(name) for name in source.namelist())
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(old, new) if part in name else source.read(name))
    return file.getvalue()


def with_part(data, part, content):
    """A copy with this part in place of any that it has, or without it if the content is None."""
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(file := io.BytesIO(), "w") as copy:
        for name, each in ({name: source.read(name) for name in source.namelist()} | {part: content}).items():
            if each is not None:
                copy.writestr(name, each)
    return file.getvalue()


def word(body=""):
    document = docx.Document()
    for element in parse_xml(f"<w:body {nsdecls('w', 'm', 'r')}>{body}</w:body>"):
        document.element.body.sectPr.addprevious(element)
    return document


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book
