"""The text of a workbook's cells, from their XML and the strings and styles that its sheets share."""

import re
from collections.abc import Callable
from functools import cache, reduce
from itertools import groupby
from operator import itemgetter

from edgespec.chat.documents.document import struck
from edgespec.chat.documents.office.cell_values import BUILT_IN_FORMATS, iso_moment, number_writer
from edgespec.chat.documents.office.package import Element, Package, attribute, child, is_on

WORKBOOK = "xl/workbook.xml"
MAIN = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
VALUE, FORMULA, INLINE = f"{MAIN}v", f"{MAIN}f", f"{MAIN}is"
ON = ("1", "true")
_TEXT, _RUN = f"{MAIN}t", f"{MAIN}r"
_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")

Runs = list[tuple[str, bool | None]]  # each with whether it is crossed out, or None if it has its cell's font
SharedFormulas = dict[str, tuple[str, str]]  # of one sheet, by id: the formula, and the cell for which it is written


class Cells:
    def __init__(self, package: Package, workbook: Element) -> None:
        self._document = package.document
        # A program that calculates nothing stores 0 for each formula, and asks for this.
        self._is_uncalculated = attribute(child(workbook, "calcPr"), "fullCalcOnLoad") in ON
        self._is_from_1904 = attribute(child(workbook, "workbookPr"), "date1904") in ON
        strings, styles = (package.related_xml(WORKBOOK, kind) for kind in ("sharedStrings", "styles"))
        self._strings = [_string(each) for each in _all(strings, "si")]
        codes = {int(each.get("numFmtId")): each.get("formatCode") for each in _all(styles, "numFmts/numFmt")}
        self._codes = BUILT_IN_FORMATS | codes
        fonts = {number for number, font in enumerate(_all(styles, "fonts/font")) if _is_struck(font)}
        self._styles = {
            number: (int(style.get("numFmtId", 0)), int(style.get("fontId", 0)) in fonts)
            for number, style in enumerate(_all(styles, "cellXfs/xf"))
        }
        self._writers: dict[int, Callable[[float], str]] = {}
        if any(map(_is_struck, _all(styles, "dxfs/dxf/font"))):
            self._document.remark("what a conditional format crosses out is not marked")

    def text(self, cell: Element, formulas: SharedFormulas) -> str:
        """A sheet's cells come in order, so that each of its shared `formulas` is known before it is used."""
        number_format, is_struck = self._styles.get(int(cell.get("s") or 0), (0, False))
        content = self._content(cell, number_format, formulas)
        if not isinstance(content, str):
            return _rich_text(content, is_struck)
        return struck(content) if is_struck else content

    def _content(self, cell: Element, number_format: int, formulas: SharedFormulas) -> str | Runs:
        parts, kind = {part.tag: part for part in cell}, cell.get("t", "n")
        value = (parts[VALUE].text or "") if VALUE in parts else ""
        if kind == "inlineStr" and INLINE in parts:
            return _string(parts[INLINE])
        if (formula := parts.get(FORMULA)) is not None:
            if formula.text and formula.get("t") == "shared":
                formulas[formula.get("si")] = formula.text, cell.get("r", "an earlier cell")
            is_placeholder = self._is_uncalculated and kind in ("n", "b") and value and float(value) == 0
            if is_placeholder or (not value and kind != "str"):
                return self._formula(formula, formulas)
        match kind if value.strip() else "":
            case "s":
                return self._strings[int(value)]
            case "b":
                return "TRUE" if value.strip() in ON else "FALSE"
            case "d":
                return iso_moment(value)
            case "n":
                return self._writer(number_format)(int(value) if value.lstrip("-").isdecimal() else float(value))
        return unescaped(value)

    def _formula(self, formula: Element, formulas: SharedFormulas) -> str:
        self._document.remark("formulas with no saved value are shown as formulas (save it in Excel to fill them)")
        if not formula.text and (shared := formulas.get(formula.get("si"))):
            return "={} (filled from {}, not calculated)".format(*shared)
        return f"={formula.text or ''} (not calculated)"

    def _writer(self, number_format: int) -> Callable[[float], str]:
        if number_format not in self._writers:
            code = self._codes.get(number_format) or "General"
            self._writers[number_format] = number_writer(code, self._is_from_1904)
        return self._writers[number_format]


def place(reference: str) -> tuple[int, int]:
    """The row and the column of a cell such as "B7", from 1. One that is left out is 0."""
    letters = reference.rstrip("0123456789")
    return int(reference[len(letters) :] or 0), _column(letters)


def unescaped(text: str) -> str:
    """Characters that XML cannot hold are written as _x000D_ is."""
    return _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), text)


@cache
def _column(letters: str) -> int:
    if not (found := re.fullmatch(r"\$?([A-Z]{0,3})\$?", letters.upper())):
        raise ValueError("no such column")
    return reduce(lambda number, letter: 26 * number + ord(letter) - ord("A") + 1, found[1], 0)


def _all(root: Element, path: str) -> list[Element]:
    return [] if root is None else root.findall("/".join(MAIN + tag for tag in path.split("/")))


def _is_struck(font: Element) -> bool:
    return is_on(child(font, "strike"))


def _string(element: Element) -> str | Runs:
    """Without the phonetic guide that Japanese text may have beside it."""
    runs: Runs = []
    for part in element:
        if part.tag == _TEXT:
            runs.append((part.text or "", None))
        elif part.tag == _RUN:
            font = child(part, "rPr")
            runs.append((part.findtext(_TEXT, ""), None if font is None else _is_struck(font)))
    has_fonts = any(is_struck is not None for _, is_struck in runs)
    return runs if has_fonts else unescaped("".join(text for text, _ in runs))


def _rich_text(runs: Runs, is_cell_struck: bool) -> str:
    groups = groupby(runs, lambda run: is_cell_struck if run[1] is None else run[1])
    texts = ((unescaped("".join(map(itemgetter(0), group))), is_struck) for is_struck, group in groups)
    return "".join(struck(text) if is_struck else text for text, is_struck in texts)
