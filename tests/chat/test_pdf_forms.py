"""What was filled in on a PDF's pages is part of its text."""

from io import BytesIO

import pytest
from pypdf import PdfWriter
from pypdf.generic import ArrayObject, BooleanObject, DictionaryObject, NameObject

from edgespec import Attachment, InputError
from tests.pdfs import make_pdf

RADIO, PUSH_BUTTON, PASSWORD = 1 << 15, 1 << 16, 1 << 13


def form(path, *pages):
    """Each page is its printed text, then the entries of each of its annotations in PDF's own syntax."""
    writer = PdfWriter(clone_from=make_pdf(path, *(printed for printed, *_ in pages)))
    for page, (_, *annotations) in zip(writer.pages, pages, strict=True):
        page[NameObject("/Annots")] = ArrayObject(
            DictionaryObject.read_from_stream(BytesIO(f"<< {entries} >> ".encode()), None) for entries in annotations
        )
    writer.write(path)
    return path


@pytest.mark.parametrize(
    ("entries", "line"),
    [
        ("/FT /Tx /T (amount) /V (4821)", "amount: 4821"),
        ("/FT /Tx /T (f1_01) /TU (Your city) /V <FEFF67714EAC>", "Your city: 東京"),
        (r"/FT /Tx /T (address) /V (1 Main St\rLeeds)", "address: 1 Main St\nLeeds"),
        ("/T (city) /Parent << /T (home) /FT /Tx /V (Leeds) >>", "home.city: Leeds"),
        ("/FT /Btn /T (agree) /V /Yes", "agree: checked"),
        ("/FT /Btn /T (agree) /AS /On", "agree: checked"),
        ("/FT /Btn /T (agree) /V /Off", "agree: not checked"),
        ("/FT /Btn /T (status) /V /Married", "status: checked (Married)"),
        (f"/AS /Off /Parent << /FT /Btn /Ff {RADIO} /T (size) /V /Large >>", "size: Large"),
        (f"/Parent << /FT /Btn /Ff {RADIO} /T (size) /V /1 /Opt [(S) (L)] >>", "size: L"),
        ("/FT /Ch /T (land) /V (de) /Opt [[(fr) (France)] [(de) (Germany)]]", "land: Germany"),
        ("/FT /Ch /T (days) /V [(Mon) (Fri)] /Opt [(Mon) (Tue) (Fri)]", "days: Mon, Fri"),
        ("/FT /Sig /T (signature) /V << /Type /Sig >>", "signature: signed"),
    ],
)
def test_a_field_gives_its_value_though_the_page_has_no_other_text(tmp_path, entries, line):
    path = form(tmp_path / "a.pdf", ("", f"/Subtype /Widget {entries}"))
    assert Attachment.read(path).text == f"Filled in on this page:\n{line}"


@pytest.mark.parametrize(
    "entries",
    [
        "/FT /Tx /T (empty)",
        "/FT /Tx /T (null) /V null /Ff null /Parent null",
        "/FT /Tx /T (hidden) /F 2 /V (x)",
        f"/FT /Tx /T (pin) /Ff {PASSWORD} /V (1234)",
        f"/FT /Btn /T (print) /Ff {PUSH_BUTTON}",
        f"/FT /Btn /T (size) /Ff {RADIO} /V /Off",
    ],
)
def test_a_field_that_shows_no_value_adds_nothing(tmp_path, entries):
    with pytest.raises(InputError, match="has no text"):
        Attachment.read(form(tmp_path / "a.pdf", ("", f"/Subtype /Widget {entries}")))


def test_values_and_text_boxes_follow_their_own_page_and_count_towards_the_limit(tmp_path):
    first = "Name:", "/Subtype /Link", "/Subtype /Widget /FT /Tx /T (name) /V (Ada)"
    path = form(tmp_path / "a.pdf", first, ("Date:", "/Subtype /FreeText /Contents (3 May)"))
    heading = "\n\nFilled in on this page:\n"
    assert Attachment.read(path).text == f"[Page 1]\nName:{heading}name: Ada\n\n[Page 2]\nDate:{heading}3 May"
    with pytest.raises(InputError, match="over the limit"):
        Attachment.read(path, limit=20)


def test_a_form_whose_values_are_not_on_its_pages_says_so(tmp_path, notices):
    writer = PdfWriter(clone_from=make_pdf(tmp_path / "a.pdf", "Please wait"))
    writer.root_object[NameObject("/NeedsRendering")] = BooleanObject(True)
    writer.write(tmp_path / "a.pdf")
    assert Attachment.read(tmp_path / "a.pdf").text == "Please wait"
    assert ["is an XFA form" in said for said in notices()] == [True]


def test_a_field_that_is_its_own_parent_costs_neither_its_value_nor_the_page(tmp_path):
    writer = PdfWriter(clone_from=form(tmp_path / "a.pdf", ("Printed", "/Subtype /Widget /FT /Tx /T (a) /V (1)")))
    annotations = writer.pages[0].annotations
    annotations[0][NameObject("/Parent")] = annotations[0] = writer._add_object(annotations[0])
    writer.write(tmp_path / "a.pdf")
    assert Attachment.read(tmp_path / "a.pdf").text == "Printed\n\nFilled in on this page:\na: 1"
