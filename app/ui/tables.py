"""The tables of a reply. One that is too wide keeps its words whole, and scrolls sideways by itself."""

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QFontMetricsF, QTextCharFormat, QTextCursor, QTextLength, QTextTableCell, QWheelEvent
from PySide6.QtWidgets import QScrollBar, QWidget

from ..markdown import Line
from .text_formats import CELL_PADDING, indent, table_format
from .theme import theme

_PHRASE, _LONGEST_WORD = 7, 16  # in text sizes: no narrower a column wraps, and no wider a word stays whole
_MOST_CELLS = 500  # Qt lays out the whole of a table for each new row, so a larger one is drawn as several
_BAR_HEIGHT, _BAR_GAP, _STEP = 10, 9, 40  # pixels

Cell = list[tuple[str, QTextCharFormat]]


class _Bar(QScrollBar):
    def __init__(self, parent: QWidget) -> None:
        super().__init__(Qt.Orientation.Horizontal, parent)
        self.setSingleStep(_STEP)
        self.setAccessibleName("Scroll the table")
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.hide()

    def wheelEvent(self, event: QWheelEvent) -> None:
        turn = event.pixelDelta() if not event.pixelDelta().isNull() else event.angleDelta()
        sideways = turn.y() if event.modifiers() & Qt.KeyboardModifier.ShiftModifier and not turn.x() else turn.x()
        event.setAccepted(bool(sideways) and abs(sideways) >= abs(turn.y()) and self.maximum() > 0)
        if event.isAccepted():
            self.setValue(self.value() - sideways)


class Table:
    """Qt would squeeze every column down to a letter, and cannot scroll one part of a document."""

    def __init__(self, first: int, row: Line, cursor: QTextCursor, viewport: QWidget, above: "Table | None") -> None:
        """It may continue a table `above`, and then its columns begin as wide as those."""
        self.first = first  # the index of its first row's line
        self.bar = _Bar(viewport)
        self.bar.valueChanged.connect(lambda: self._shift())
        self._table = cursor.insertTable(1, len(row.cells), table_format())
        self._indent, self._room = round(indent(row)), 0
        self._needs: list[list[tuple[float, float]]] = []  # each column's least and full width, up to each row
        self._needs_above: list[tuple[float, float]] = above._needs[-1] if above else [(0.0, 0.0)] * len(row.cells)
        self._widths: list[int] = []

    @property
    def is_full(self) -> bool:
        return self._table.rows() * self._table.columns() >= _MOST_CELLS

    def add_row(self, cells: list[Cell]) -> list[QTextTableCell]:
        """Make room for these texts, and return the empty cells for them."""
        if self._needs:
            self._table.appendRows(1)
        pairs = zip(map(_measure, cells), self._needs[-1] if self._needs else self._needs_above, strict=True)
        self._needs.append([(max(a[0], b[0]), max(a[1], b[1])) for a, b in pairs])
        return [self._table.cellAt(len(self._needs) - 1, column) for column in range(len(cells))]

    def remove_from(self, line: int) -> None:
        rows = line - self.first
        self._table.removeRows(rows, self._table.rows() - rows)
        del self._needs[rows:]

    def fit(self, width: int) -> None:
        """Each column gets its least width, and of what is left a share by how much more it could use."""
        self._room = width - self._indent
        least, full = map(sum, zip(*self._needs[-1], strict=True))
        share = min(max((self._room - least) / max(full - least, 1), 0), 1)
        widths = [int(low + (high - low) * share) for low, high in self._needs[-1]]
        self.bar.setRange(0, max(sum(widths) - self._room, 0))
        self.bar.setPageStep(self._room)
        if widths != self._widths:
            self._widths = widths
            self._shift()

    def spans(self, y: float) -> bool:
        return self._edges(0).top() <= y <= self._edges(self._table.rows() - 1).bottom() + _BAR_GAP

    def place_bar(self) -> None:
        self.bar.setVisible(self.bar.maximum() > 0)
        if self.bar.maximum():
            top = round(self._edges(self._table.rows() - 1).bottom()) + _BAR_GAP
            self.bar.setGeometry(self._indent, top, self._room, _BAR_HEIGHT)

    def holds(self, cursor: QTextCursor) -> bool:
        return self._table.cellAt(cursor).isValid()

    def scroll_to(self, x: int) -> None:
        """`x` is where a place is now drawn."""
        if not 0 <= x - self._indent < self._room - _STEP:
            self.bar.setValue(self.bar.value() + x - self._indent - self._room // 2)

    def _edges(self, row: int) -> QRectF:
        """Around the text of a row."""
        layout, edges = self._table.document().documentLayout(), QRectF()
        for column in range(self._table.columns()):
            edges |= layout.blockBoundingRect(self._table.cellAt(row, column).firstCursorPosition().block())
        return edges

    def _shift(self) -> None:
        look = self._table.format()
        look.setColumnWidthConstraints([QTextLength(QTextLength.Type.FixedLength, width) for width in self._widths])
        look.setWidth(sum(self._widths))
        look.setLeftMargin(self._indent - self.bar.value())
        self._table.setFormat(look)


def _measure(cell: Cell) -> tuple[float, float]:
    full = word = 0.0
    for text, look in cell:
        metrics = QFontMetricsF(look.font())
        full += metrics.horizontalAdvance(text)
        word = max([word, *map(metrics.horizontalAdvance, sorted(text.split(), key=len)[-3:])])
    least = min(full, max(min(word, _LONGEST_WORD * theme.text_size), _PHRASE * theme.text_size))
    padding = 2 * CELL_PADDING + 3  # and a little for rounding
    return least + padding, full + padding
