import io
import zipfile

import pytest
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from tests.office_files import changed, saved, text_of, with_part, word
from tests.seeing import drawing, saved as picture_bytes, saved as picture_file


def run(text, look=""):
    return f'<w:r><w:rPr>{look}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def test_a_table_keeps_its_place_merged_cells_pipes_lines_and_the_table_within_it():
    document = word()
    document.add_heading("Stock", 2)
    table = document.add_table(3, 3)
    for index, text in enumerate(["Site", "2024", "", "North", "a|b", "one\ntwo", "", "7", ""]):
        table.cell(*divmod(index, 3)).text = text
    table.cell(0, 1).merge(table.cell(0, 2))
    table.cell(1, 0).merge(table.cell(2, 0))
    inner = table.cell(2, 2).add_table(2, 2)
    for index, text in enumerate("wxyz"):
        inner.cell(*divmod(index, 2)).text = text
    document.add_paragraph("After")
    assert text_of(saved(document)) == (
        "## Stock\n\n| Site | 2024 | 2024 |\n| --- | --- | --- |\n"
        "| North | a\\|b | one<br>two |\n| North | 7 | w; x<br>y; z |\n\nAfter"
    )


def test_what_is_beside_the_body_is_read_and_the_rest_is_said_once(caplog):
    box = f"<w:pict><w:txbxContent><w:p>{run('Boxed')}</w:p></w:txbxContent></w:pict>"
    fraction = "<m:f><m:num><m:r><m:t>a+b</m:t></m:r></m:num><m:den><m:r><m:t>2</m:t></m:r></m:den></m:f>"
    cubed = run("10") + run("3", '<w:vertAlign w:val="superscript"/>')
    document = word(
        f"<w:p><w:del><w:r><w:delText>old</w:delText></w:r></w:del><w:ins>{run('new ')}</w:ins>{cubed}"
        f'{run("unseen", "<w:vanish/>")}<w:r><w:footnoteReference w:id="7"/></w:r>'
        f'<w:r><mc:AlternateContent xmlns:mc="mc"><mc:Choice>{box}</mc:Choice><mc:Fallback>{box}</mc:Fallback>'
        f"</mc:AlternateContent></w:r></w:p><w:sdt><w:sdtContent><w:p><m:oMath>{fraction}</m:oMath></w:p>"
        "</w:sdtContent></w:sdt>"
    )
    notes = f'<w:footnotes {nsdecls("w")}><w:footnote w:id="7"><w:p>{run("Source")}</w:p></w:footnote></w:footnotes>'
    part = Part(PackURI("/word/footnotes.xml"), "application/xml", notes.encode(), document.part.package)
    document.part.relate_to(part, "http://schemas.openxmlformats.org/officeDocument/2006/relationships/footnotes")
    document.add_comment(document.add_paragraph("Sure").runs, "Why?", "Ann")
    document.sections[0].header.paragraphs[0].text = "Draft"
    for _ in range(2):
        document.add_picture(io.BytesIO(picture_file(drawing())))
    assert text_of(saved(document), "a.docx").split("\n\n") == [
        *("Header: Draft", "new 10^3[^1]", "Boxed", "(a+b)/(2)", "Sure[^c1]"),
        *("[^1]: Source", "[^c1]: Comment by Ann: Why?"),
    ]
    said = "In a.docx, hidden text is left out; pictures are left out; tracked changes are read as accepted."
    assert caplog.messages == [said]


def test_clauses_have_the_numbers_that_word_shows():
    places = (50, 0), (50, 1), (50, 1), (50, 0), (50, 1), (51, 0)
    numbered = (
        '<w:p><w:pPr><w:numPr><w:ilvl w:val="{1}"/><w:numId w:val="{0}"/></w:numPr></w:pPr>' + run("x") + "</w:p>"
    )
    document = word("".join(numbered.format(*place) for place in places))
    level = '<w:lvl w:ilvl="{}"><w:start w:val="{}"/><w:numFmt w:val="{}"/><w:lvlText w:val="{}"/></w:lvl>'
    definitions = (
        f'<w:all {nsdecls("w")}><w:abstractNum w:abstractNumId="50">{level.format(0, 4, "upperRoman", "%1.")}'
        f"{level.format(1, 1, 'lowerLetter', '%1(%2)')}</w:abstractNum>"
        '<w:num w:numId="50"><w:abstractNumId w:val="50"/></w:num><w:num w:numId="51"><w:abstractNumId w:val="50"/>'
        '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="1"/></w:lvlOverride></w:num></w:all>'
    )
    document.part.numbering_part.element.extend(parse_xml(definitions))
    document.add_paragraph("x", "List Bullet")
    assert text_of(saved(document)).split("\n\n") == [
        "IV. x",
        "  IV(a) x",
        "  IV(b) x",
        "V. x",
        "  V(a) x",
        "I. x",
        "- x",
    ]


@pytest.mark.parametrize(
    "change",
    [
        ("Content_Types", b"wordprocessingml.document.main", b"wordprocessingml.template.main"),
        ("", b"schemas.openxmlformats.org/wordprocessingml/2006/", b"purl.oclc.org/ooxml/wordprocessingml/"),
    ],
    ids=["template", "strict"],
)
def test_other_ways_of_saving_read_the_same(change):
    assert text_of(changed(saved(word(f"<w:p>{run('Hello')}</w:p>")), *change)) == "Hello"


def test_what_is_crossed_out_does_not_read_as_if_it_stood():
    paragraph = (document := word()).add_paragraph("Pay ")
    for text, is_struck in (("1", True), ("00 ", True), ("200", False)):
        paragraph.add_run(text).font.strike = is_struck
    assert text_of(saved(document)) == "Pay ~~100~~ 200"


@pytest.mark.parametrize(
    ("part", "text"), [("styles.xml", "Hi"), ("numbering.xml", "# Hi"), ("media/image1.png", "# Hi")]
)
def test_a_missing_part_that_holds_no_text_is_overlooked(part, text):
    document = word()
    document.add_heading("Hi")
    document.add_picture(io.BytesIO(picture_bytes(drawing())))
    assert text_of(with_part(saved(document), f"word/{part}", None)) == text


def test_a_part_s_name_may_be_percent_encoded():
    document = word()
    document.add_heading("Hi")
    data = changed(saved(document), "document.xml.rels", b'"styles.xml"', b'"my%20styles.xml"')
    styles = zipfile.ZipFile(io.BytesIO(data)).read("word/styles.xml")
    assert text_of(with_part(with_part(data, "word/styles.xml", None), "word/my%20styles.xml", styles)) == "# Hi"
