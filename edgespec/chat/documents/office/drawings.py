"""What the three programs draw alike: shapes with text, tables, charts, diagrams, pictures and equations."""

from collections.abc import Iterable, Iterator
from functools import cached_property

from edgespec.chat.documents.document import OBJECTS_LEFT_OUT, PICTURES_LEFT_OUT, raised, struck
from edgespec.chat.documents.office.package import Element, Package, attribute, child, setting, tag_of
from edgespec.chat.documents.tables import Table

_EQUATION_PARTS = {"num": "({})/", "den": "({})", "sup": "^({})", "sub": "_({})", "rad": "root({})", "deg": "{}, "}


class Drawings:
    """The drawings of one part, such as a slide."""

    def __init__(self, package: Package, part: str) -> None:
        self._package, self._part, self._document = package, part, package.document

    @cached_property
    def related(self) -> dict[str, str]:
        return self._package.related(self._part)

    def blocks(self, element: Element) -> Iterator[str]:
        """The text of everything in an element, in order."""
        match tag_of(element):
            case "txBody" | "rich" | "t":
                yield self._paragraphs(element)
            case "tbl":
                yield self._table(element)
            case "chart" if attribute(element, "id"):
                yield self._chart(self._package.xml(self.related[attribute(element, "id")]))
            case "relIds":  # SmartArt
                yield from self.blocks(self._package.xml(self.related[attribute(element, "dm")]))
            case "pic" | "imagedata":
                self._document.remark(PICTURES_LEFT_OUT)
                if description := attribute(child(element, "nvPicPr/cNvPr"), "descr"):
                    yield f"[Picture: {description}]"
            case "oleObj" | "OLEObject" | "contentPart":
                self._document.remark(OBJECTS_LEFT_OUT)
            case "AlternateContent":  # the same thing, for newer and for older programs
                yield from self.blocks(element[0])
            case _:
                for each in element:
                    yield from self.blocks(each)

    def _paragraphs(self, body: Element) -> str:
        lines = []
        for paragraph in body.iterchildren("{*}p"):
            if text := "".join(map(self._run, paragraph)).strip():
                lines.append("  " * min(int(attribute(child(paragraph, "pPr"), "lvl", "0")), 8) + text)
        return "\n".join(lines)

    def _run(self, run: Element) -> str:
        match tag_of(run):
            case "br":
                return "\n"
            case "m":
                return equation(run)
            case "r" | "fld":
                text, look = run.findtext("{*}t", ""), child(run, "rPr")
                text = text if attribute(look, "strike", "noStrike") == "noStrike" else struck(text)
                if link := attribute(child(look, "hlinkClick"), "id"):
                    return linked(text, self.related.get(link, ""))
                return raised(text) if attribute(look, "baseline", "0")[0] not in "-0" else text
        return ""

    def _table(self, element: Element) -> str:
        table = Table(self._document)
        for index, row in enumerate(element.iterchildren("{*}tr")):
            for column, cell in enumerate(row.iterchildren("{*}tc")):
                table.put(index, column, joined(self.blocks(cell)))
                height, width = int(cell.get("rowSpan", 1)), int(cell.get("gridSpan", 1))
                table.merge(index, column, index + height - 1, column + width - 1)
        return table.text()

    def _chart(self, chart: Element) -> str:
        """A column for each series, from the values that the chart keeps of its workbook."""
        table, all_series = Table(self._document), list(chart.iter("{*}ser"))
        labels, column = None, -1
        for series in all_series:
            if (own := _points(series, "cat") or _points(series, "xVal")) != labels:
                labels, column = own, column + 1
                for index, label in labels.items():
                    table.put(index, column, label)
            column += 1
            table.put(-1, column, " ".join(_points(series, "tx").values()) or "Value")
            for index, value in (_points(series, "val") or _points(series, "yVal")).items():
                table.put(index, column, value)
        if not all_series:
            self._document.remark("some charts are left out")
        title = child(chart, "chart/title")
        return joined([f"Chart: {'' if title is None else joined(self.blocks(title))}".rstrip(": "), table.text()])


def equation(element: Element) -> str:
    """On one line, with the brackets that its layout stood for."""
    tag = tag_of(element)
    if tag == "t":
        return element.text or ""
    parts = [text for each in element if (text := equation(each))]
    if tag == "d":
        return setting(element, "dPr/begChr", "(") + ", ".join(parts) + setting(element, "dPr/endChr", ")")
    if tag == "nary":
        return setting(element, "naryPr/chr", "∫") + "".join(parts)
    if tag in ("mr", "eqArr"):
        return f"[{', '.join(parts)}]"
    return _EQUATION_PARTS.get(tag, "{}").format("".join(parts)) if parts else ""


def linked(text: str, address: str) -> str:
    is_shown = text.strip() and address.startswith(("http://", "https://", "mailto:")) and text not in address
    return f"[{text}]({address})" if is_shown else text


def joined(blocks: Iterable[str]) -> str:
    return "\n\n".join(block for block in blocks if block.strip())


def _points(series: Element, tag: str) -> dict[int, str]:
    points: dict[int, str] = {}
    for holder in series.iterchildren(f"{{*}}{tag}"):
        for value in holder.iter("{*}v"):
            index = int(value.getparent().get("idx", 0))
            points[index] = f"{value.text or ''} {points.get(index, '')}".strip()  # categories may have levels
    return points
