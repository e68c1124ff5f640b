"""How each kind of Markdown line and span looks."""

from PySide6.QtCore import Qt
from PySide6.QtGui import (
    QFont,
    QTextBlockFormat,
    QTextCharFormat,
    QTextFrameFormat,
    QTextOption,
    QTextTableCellFormat,
    QTextTableFormat,
)

from ..markdown import Line, Span
from .theme import code_family, font, source_colour, theme

CODE_HEADER, CODE_PADDING, CELL_PADDING, _QUOTE_INDENT = 36, 14, 10, 16  # pixels
ADDED_HEIGHT = QTextBlockFormat.LineHeightTypes.LineDistanceHeight.value
_HEADING_SCALES = {"h1": 1.4, "h2": 1.22, "h3": 1.08}


def indent(line: Line) -> float:
    return line.lists * theme.text_size * 2 + line.quotes * _QUOTE_INDENT


def direction(right_to_left: bool) -> Qt.LayoutDirection:
    return Qt.LayoutDirection.RightToLeft if right_to_left else Qt.LayoutDirection.LeftToRight


def block_format(line: Line) -> QTextBlockFormat:
    block, size = QTextBlockFormat(), theme.text_size
    mirrored = line.right_to_left
    block.setLayoutDirection(direction(mirrored))
    (block.setRightMargin if mirrored else block.setLeftMargin)(indent(line))
    block.setLineHeight(size * 0.35, ADDED_HEIGHT)
    block.setTopMargin(size * {"heading": 1.1, "item": 0.3, "code": 0, "code_end": 0}.get(line.kind, 0.7))
    if line.kind == "item":
        block.setTextIndent(-size * 1.8)
        kind = QTextOption.TabType.RightTab if mirrored else QTextOption.TabType.LeftTab
        block.setTabPositions([QTextOption.Tab(size * 1.8, kind)])
    elif line.kind == "formula":
        block.setAlignment(Qt.AlignmentFlag.AlignHCenter)
    elif line.kind == "code":
        block.setLeftMargin(indent(line) + CODE_PADDING)
        block.setRightMargin(CODE_PADDING)
        block.setLineHeight(size * 0.15, ADDED_HEIGHT)
    elif line.kind in ("code_start", "code_end"):
        # These blocks hold room for the box's header and its bottom edge.
        block.setLineHeight((CODE_HEADER if line.kind == "code_start" else 17) - 2, ADDED_HEIGHT)
    return block


def table_format() -> QTextTableFormat:
    table = QTextTableFormat()
    table.setBorder(0)
    table.setBorderStyle(QTextFrameFormat.BorderStyle.BorderStyle_None)
    table.setCellSpacing(0)
    table.setTopMargin(6)
    table.setBottomMargin(theme.text_size + 4)  # with room for a scroll bar
    return table


def cell_format(row: Line) -> QTextTableCellFormat:
    cell = QTextTableCellFormat()
    cell.setPadding(6)
    cell.setLeftPadding(CELL_PADDING)
    cell.setRightPadding(CELL_PADDING)
    cell.setBottomBorder(1)
    cell.setBottomBorderStyle(QTextFrameFormat.BorderStyle.BorderStyle_Solid)
    cell.setBottomBorderBrush(theme.colour("outline" if row.kind == "header" else "line"))
    return cell


def char_format(line: Line, span: Span, source: str, colour: str) -> QTextCharFormat:
    size = theme.text_size * (_HEADING_SCALES.get(line.label, 1) if line.kind == "heading" else 1)
    strong = "strong" in span.styles or line.kind in ("heading", "header")
    face = font(round(size), QFont.Weight.DemiBold if strong else QFont.Weight.Normal)
    face.setItalic("em" in span.styles)
    face.setStrikeOut("s" in span.styles)
    if line.kind in ("code_start", "code_end"):
        face.setPixelSize(1)
    elif line.kind == "code" or "code" in span.styles:
        face.setFamilies([code_family()])
        face.setPixelSize(round(size * 0.9))
        face.setFeature(QFont.Tag("calt"), 0)  # a ligature would show "->" as an arrow

    result = QTextCharFormat()
    result.setFont(face)
    result.setForeground(theme.colour("accent" if span.link else span.colour or colour))
    if source != "target":
        result.setBackground(theme.tint(source_colour(source)))
    elif "code" in span.styles:
        result.setBackground(theme.colour("fill"))
    if span.link:
        result.setAnchor(True)
        result.setAnchorHref(span.link)
    return result
