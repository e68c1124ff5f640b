import datetime
import io
import zipfile

import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.comments import Comment
from openpyxl.formatting.rule import FormulaRule
from openpyxl.styles import Font
from openpyxl.utils.datetime import MAC_EPOCH
from openpyxl.xml.constants import SHEET_MAIN_NS

from edgespec import Attachment, InputError
from tests.office_files import changed, saved, text_of, with_part, workbook

VALUES = [
    (0.1 + 0.2, "General", "0.3"),
    (1234.567, "#,##0", "1234.567"),
    (0.07, "0%", "7%"),
    (7, '0"%"', "7%"),
    (2.55, '[Red]0.0 "kg"', "2.55 kg"),
    (5, r'#,##0.00\ "zł"', "5 zł"),
    (5, '_("CHF "* #,##0.00_);(0)', "CHF 5"),
    (1500000, '$0.0,,"M"', "$1500000"),
    (1234, r"00000\-0000", "00000-1234"),
    (-0.05, "+0.0%;-0.0%", "-5%"),
    (-5, '0" Cr";0" Dr"', "-5 Dr"),
    (5551234567, "(000) 000-0000", "5551234567"),
    (0.5, "0.00E+00", "0.5"),
    (-3.5, '"$"#,##0.00', "-$3.5"),
    (12, "#,##0.00 [$€-407]", "12 €"),
    (123, "00000", "00123"),
    (12345, r'0\.0000"万"', "12345"),
    (5, '0" 000"', "5"),
    (42, '"INV-"0000', "INV-0042"),
    (3, '0.0" m-1"', "3 m-1"),
    (3, '0" (net)"', "3 (net)"),
    (-3, '0" (net)";(0" (net)")', "-3 (net)"),
    (-3, '"USD"0;"USD"-0', "-USD3"),
    (-3, '"EUR"0;"EUR"(0)', "-EUR3"),
    (-7, "0.0_);(0.0)", "-7"),
    (True, "General", "TRUE"),
    (datetime.date(2024, 3, 1), "[$-409]d/m/yy", "2024-03-01"),
    (datetime.datetime(2024, 3, 1, 14, 30), "m/d/yy h:mm", "2024-03-01 14:30"),
    (datetime.time(0, 0), "h:mm", "00:00"),
    (1.5, "[h]:mm", "36:00:00"),
    (1e12, "d/m/yy", "1000000000000"),
    ("#N/A", "General", "#N/A"),
]


@pytest.mark.parametrize("is_from_1904", [False, True])
def test_cells_give_their_values(is_from_1904):
    book = workbook(*([value] for value, _, _ in VALUES))
    book.epoch = MAC_EPOCH if is_from_1904 else book.epoch
    for (cell,), (_, number_format, _) in zip(book.active, VALUES, strict=True):
        cell.number_format = number_format
    assert text_of(saved(book)).split("\n")[1:] == [text for _, _, text in VALUES]


def test_what_is_crossed_out_is_marked_as_in_word(caplog):
    bold, crossed = InlineFont(b=True), InlineFont(strike=True)
    corrected = CellRichText("Due ", TextBlock(crossed, "1 "), TextBlock(crossed, "May "), TextBlock(bold, "June"))
    book = workbook(["Gone"], [12.5], [CellRichText("Old", TextBlock(bold, " new"))], [corrected], ["Kept"])
    for (cell,) in book.active["A1:A3"]:
        cell.font = Font(strike=True)
    book.active["A5"].font = Font(strike=False)
    lines = ["~~Gone~~", "~~12.5~~", "~~Old~~ new", "Due ~~1 May~~ June", "Kept"]
    assert (text_of(saved(book)).split("\n")[1:], caplog.messages) == (lines, [])
    book.active.conditional_formatting.add("A5", FormulaRule(formula=["TRUE"], font=Font(strike=True)))
    text_of(saved(book))
    assert caplog.messages == ["In file, what a conditional format crosses out is not marked."]


def test_a_formula_gives_its_saved_result_or_says_that_it_has_none(caplog):
    data = saved(workbook(["=1+1"]))
    zero = changed(data, "sheet1", b"<v></v>", b"<v>0</v>")
    assert text_of(changed(data, "sheet1", b"<v></v>", b"<v>2</v>")) == "[Sheet: Sheet]\n2"
    assert text_of(changed(zero, "workbook.xml", b'fullCalcOnLoad="1"', b"")) == "[Sheet: Sheet]\n0"
    assert not caplog.messages
    assert text_of(data) == text_of(zero) == "[Sheet: Sheet]\n=1+1 (not calculated)"
    assert "formulas with no saved value" in caplog.text


def with_cells(cells):
    """A workbook whose one row has this XML."""
    return changed(saved(workbook([1])), "sheet1", b'<c r="A1" t="n"><v>1</v></c>', cells.encode())


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ('<c t="inlineStr"><is><t>a</t><r><t>b</t></r><rPh><t>guide</t></rPh></is></c>', "ab"),
        ('<c t="str"><f>A2</f><v>a_x0009_b_x005F_x0009_</v></c>', "a\tb_x0009_"),
        ('<c t="d"><v>2024-03-01T14:30:00Z</v></c>', "2024-03-01 14:30"),
        ('<c t="d"><v>14:30:05</v></c>', "14:30:05"),
        ('<c t="d"><v>14:29:59.99999979</v></c>', "14:30"),
        ('<c t="str"><v>_xD83D__xDE00_</v></c>', "😀"),
        ('<c t="b"><v>0</v></c>', "FALSE"),
        ('<c t="b"><v>-1</v></c>', "TRUE"),
        ('<c t="b"><f>A2</f><v>false</v></c>', "FALSE"),
        ("<c><v>NaN</v></c>", "NaN"),
        ('<c s="99"><v>12345678901234567890</v></c>', "12345678901234567890"),
        ("<c><v>-1.5E-3</v></c>", "-0.0015"),
    ],
)
def test_cells_as_other_programs_write_them(cell, text):
    assert text_of(with_cells(cell)) == f"[Sheet: Sheet]\n{text}"


@pytest.mark.parametrize(("days", "text"), [(1, "1900-01-01"), (59, "1900-02-28"), (61, "1900-03-01"), (0.25, "06:00")])
def test_days_are_counted_as_in_excel_which_has_a_leap_day_in_1900(days, text):
    book = workbook([days])
    book.active["A1"].number_format = "mm-dd-yy"  # a built-in one, which the file names by its id alone
    assert text_of(saved(book)) == f"[Sheet: Sheet]\n{text}"


def test_cells_give_the_strings_that_excel_shares_among_them():
    strings = [
        "<t>plain<!-- a comment --> text</t>",
        "<t/>",
        "<r><t>Due </t></r><r><rPr><strike/></rPr><t>May</t></r>",
        *(f"<t>string {number}</t>" for number in range(3, 9000)),  # which are read in several pieces
    ]
    xml = "".join(f"<si>{each}</si>" for each in strings)
    data = with_cells("".join(f'<c t="s"><v>{index}</v></c>' for index in (2, 1, 0, 8999)))
    data = with_part(data, "xl/sharedStrings.xml", f'<sst xmlns="{SHEET_MAIN_NS}">{xml}</sst>')
    assert text_of(data).split("\n")[1] == "| Due ~~May~~ | plain text | string 8999 |"


@pytest.mark.parametrize(
    ("ids", "text"),
    [
        ((0, 1, 2, 3, 4, 11, 12, 13, 37, 38, 39, 40, 41, 43, 48, 49), "61.5"),
        ((5, 6, 7, 8, 42, 44), "$61.5"),
        ((9, 10), "6150%"),
        ((14, 22, 27, 36, 45, 47, 50, 58), "1900-03-01 12:00"),
        ((46,), "1476:00:00"),
    ],
)
def test_the_built_in_formats_are_known_by_their_ids(ids, text):
    styles = "".join(f'<xf numFmtId="{each}"/>' for each in ids)
    for index in range(len(ids)):
        assert text_of(with_styles(styles, f'<c s="{index}"><v>61.5</v></c>')) == f"[Sheet: Sheet]\n{text}"


def with_styles(styles, cells):
    xml = f'<styleSheet xmlns="{SHEET_MAIN_NS}"><cellXfs>{styles}</cellXfs></styleSheet>'
    return with_part(with_cells(cells), "xl/styles.xml", xml)


def test_a_style_in_two_versions_counts_once_and_styles_may_be_missing():
    both = '<AlternateContent><Choice><xf own="1"/></Choice><Fallback><xf/></Fallback></AlternateContent>'
    data = with_styles(both + '<xf numFmtId="9"/>', '<c s="1"><v>0.5</v></c>')
    assert text_of(data).endswith("\n50%") and text_of(with_part(data, "xl/styles.xml", None)).endswith("\n0.5")


def test_a_shared_formula_with_no_result_says_for_which_cell_it_is_written():
    cells = '<c r="Z1"><f t="shared" si="0">Z2*2</f></c><c r="AA1"><f t="shared" si="0"/></c>'
    assert "| =Z2*2 (not calculated) | =Z2*2 (filled from Z1, not calculated) |" in text_of(with_cells(cells))
    assert "| 4 | (a formula, not calculated) |" in text_of(with_cells(cells.replace("</f>", "</f><v>4</v>")))


@pytest.mark.parametrize("attributes", ['si="0"', 'si=""', 't="shared"', 't="shared" si=""'])
def test_a_shared_formula_is_not_replaced_by_one_that_is_unshared_or_has_no_id(attributes):
    first, filled = '<c r="A1"><f t="shared" si="0">A2*2</f></c>', '<c r="C1"><f t="shared" si="0"/></c>'
    text = text_of(with_cells(f'{first}<c r="B1"><f {attributes}>X1</f></c>{filled}'))
    assert "| =X1 (not calculated) | =A2*2 (filled from A1, not calculated) |" in text


def test_sheets_keep_their_names_titles_merged_cells_and_comments():
    book = workbook(["Report"], [], ["Site", None, "Units"], ["North", None, 1], [None, None, 2])
    book.active.title = "Q1 & Q2"
    book.active.merge_cells("A1:C1")
    book.active.merge_cells("A4:A5")
    book.active["C4"].comment = Comment("A guess", "Ann")
    book.create_sheet("Old").append(["[Sheet: Not one]"])
    book["Old"].sheet_state = "hidden"
    assert text_of(saved(book)) == (
        "[Sheet: Q1 & Q2]\nReport\n\n| Site | Units |\n| --- | --- |\n| North | 1 |\n| North | 2 |\n\n"
        "Comment on C4: A guess\n\n[Sheet: Old]\n(This sheet is hidden.)\n\n [Sheet: Not one]"
    )


def test_a_sheet_is_as_large_as_its_values_whatever_it_claims():
    book = workbook(["a", "b"], [1, 2])
    small = saved(book)
    assert text_of(changed(small, "sheet1", b'ref="A1:B2"', b'ref="A1"')) == text_of(small)
    book.active["XFD1048576"].number_format = "0%"
    assert text_of(saved(book)) == text_of(small)
    empty = b"".join(b'<row r="%d" ht="9"><c r="A%d" s="0"/></row>' % (row, row) for row in range(3, 9000))
    padded = changed(
        small, "sheet1", b"</sheetData>", empty + b'<row r="9000"><c r="A9000"/><c><v>3</v></c></row></sheetData>'
    )
    assert text_of(padded) == text_of(small) + "\n|  | 3 |"


def test_a_small_file_cannot_unfold_past_the_limit():
    book = workbook(*({index: "x"} for index in range(1, 100)))  # few cells, but many rows times columns
    with pytest.raises(InputError, match=r"The text of a\.xlsx is over the limit of 5,000 bytes"):
        Attachment.from_bytes("a.xlsx", saved(book), limit=5000)


def test_the_names_in_its_zip_may_have_backslashes_and_other_capitals():
    book = saved(workbook(["Day", datetime.date(2024, 3, 1)]))
    with zipfile.ZipFile(io.BytesIO(book)) as source, zipfile.ZipFile(file := io.BytesIO(), "w") as copy:
        for name in source.namelist():
            copy.writestr(name.replace("/s", "/S").replace("/", "\\"), source.read(name))
    assert text_of(file.getvalue()) == text_of(book)
