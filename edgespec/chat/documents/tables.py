"""Tables of every kind of document, as Markdown with one line for each row."""

from bisect import bisect_left, bisect_right

from edgespec import limits
from edgespec.chat.documents.document import Document

_CELL_CHARACTERS = len(" | ")


class Table:
    """Only cells with text are kept, so empty rows and columns cost nothing and are not shown."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._rows: dict[int, dict[int, str]] = {}
        self._merged: list[tuple[int, int, int, int]] = []

    def put(self, row: int, column: int, text: str) -> None:
        if text := text.strip():
            self._document.spend(len(text) + _CELL_CHARACTERS)
            self._rows.setdefault(row, {})[column] = text
            if len(self._rows) > limits.TABLE_ROWS:
                raise self._document.over_limit(limits.TABLE_ROWS, "rows in a table")

    def merge(self, top: int, left: int, bottom: int, right: int) -> None:
        """The first cell's text is repeated in the others, so that each row can be read alone."""
        if (top, left) != (bottom, right) and left in self._rows.get(top, ()):
            self._merged.append((top, left, bottom, right))

    def text(self, *, nested: bool = False) -> str:
        """Markdown has no table within a table, so a `nested` one has semicolons between its cells."""
        columns = sorted({column for cells in self._rows.values() for column in cells})
        self._document.require_room(len(self._rows) * len(columns) * (_CELL_CHARACTERS - 1))
        self._fill_merged(columns)
        rows = [self._rows[index] for index in sorted(self._rows)]
        if nested:
            return "\n".join("; ".join(cells.get(column, "") for column in columns) for cells in rows)
        # Titles above the header are no part of the table, and one column is only a list.
        header = next((index for index, cells in enumerate(rows) if list(cells) != columns[:1]), len(rows))
        titles = "\n".join(cells[columns[0]] for cells in rows[:header])
        lines = [_line([_escaped(cells.get(column, "")) for column in columns]) for cells in rows[header:]]
        if lines:
            lines.insert(1, _line(["---"] * len(columns)))
        return "\n\n".join(filter(None, [titles, "\n".join(lines)]))

    def _fill_merged(self, columns: list[int]) -> None:
        indexes = sorted(self._rows)
        for top, left, bottom, right in self._merged:
            text = self._rows[top][left]
            if len(self._rows[top]) == 1 and left == columns[0]:  # a title across the table is said once
                right = left
            for row in indexes[bisect_left(indexes, top) : bisect_right(indexes, bottom)]:
                for column in columns[bisect_left(columns, left) : bisect_right(columns, right)]:
                    if (row, column) != (top, left):
                        self._document.spend(len(text) + _CELL_CHARACTERS)
                        self._rows[row].setdefault(column, text)


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _escaped(text: str) -> str:
    return "<br>".join(filter(None, map(str.strip, text.replace("|", "\\|").splitlines())))
