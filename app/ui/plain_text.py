"""Selectable text that is as tall as its contents."""

import math
from collections.abc import Iterator

from PySide6.QtCore import QMimeData, QPoint, QSize, Qt
from PySide6.QtGui import (
    QFocusEvent,
    QKeyEvent,
    QKeySequence,
    QTextBlockFormat,
    QTextCursor,
    QTextFormat,
)
from PySide6.QtWidgets import QSizePolicy, QTextBrowser, QTextEdit, QWidget

from ..searching import matches
from .keyboard import scroll_to
from .text_formats import ADDED_HEIGHT
from .theme import font, theme

SOURCE = QTextFormat.Property.ImageAltText  # of a formula's image


class TextView(QTextBrowser):
    def __init__(self, name: str) -> None:
        super().__init__(openLinks=False)
        self.setAccessibleName(name)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setFont(font(theme.text_size))
        self.document().setDocumentMargin(0)
        self.document().setUndoRedoEnabled(False)
        self.document().documentLayout().documentSizeChanged.connect(self._fit)
        theme.changed.connect(self._restyle)

    def minimumSizeHint(self) -> QSize:
        return QSize(0, 0)

    def focusInEvent(self, event: QFocusEvent) -> None:
        """Reached by keyboard, the text has a caret to read and select with."""
        tabbed = event.reason() in (Qt.FocusReason.TabFocusReason, Qt.FocusReason.BacktabFocusReason)
        if tabbed or event.reason() == Qt.FocusReason.MouseFocusReason:
            flags, caret = (
                Qt.TextInteractionFlag.TextBrowserInteraction,
                Qt.TextInteractionFlag.TextSelectableByKeyboard,
            )
            self.setTextInteractionFlags(flags | caret if tabbed else flags)
        if tabbed:
            self.moveCursor(QTextCursor.MoveOperation.Start)
        super().focusInEvent(event)

    def focusNextPrevChild(self, forward: bool) -> bool:
        """Tab stops at each link. Qt also asks this for a button within the text, which has no links to go to."""
        if not (self.hasFocus() and self.isVisible()):
            return QWidget.focusNextPrevChild(self, forward)
        moved = super().focusNextPrevChild(forward)
        if self.hasFocus():
            self._show_caret()
        return moved

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() in (Qt.Key.Key_PageUp, Qt.Key.Key_PageDown):
            event.ignore()  # so that the conversation scrolls
            return
        before = self.textCursor().position()
        QTextEdit.keyPressEvent(self, event)  # QTextBrowser takes Alt with an arrow, which on a Mac moves by a word
        if self.textCursor().position() != before and not event.matches(QKeySequence.StandardKey.SelectAll):
            self._show_caret()

    def _show_caret(self) -> None:
        self._uncover(self.textCursor())
        scroll_to(self, self.cursorRect())

    def _uncover(self, cursor: QTextCursor) -> None:
        """Scroll sideways to a place, if the text has parts that do."""

    def createMimeDataFromSelection(self) -> QMimeData:
        """Copy text alone, or the dark theme's white letters would be pasted onto white pages."""
        data = super().createMimeDataFromSelection()
        cursor = self.textCursor()
        first, *rest = data.text().split("\N{OBJECT REPLACEMENT CHARACTER}")
        sources = self._formulas_between(cursor.selectionStart(), cursor.selectionEnd())
        text = first + "".join(next(sources, "") + after for after in rest)
        data.clear()
        data.setText(text)
        return data

    def highlight(self, query: str) -> int | None:
        """Mark the words of a search. Returns how far down the first is, if there is one."""
        marks = []
        for start, end in matches(self.document().toRawText(), query):
            mark = QTextEdit.ExtraSelection()
            mark.cursor = QTextCursor(self.document())
            mark.cursor.setPosition(start)
            mark.cursor.setPosition(end, QTextCursor.MoveMode.KeepAnchor)
            mark.format.setBackground(theme.colour("amber", 0.35))
            marks.append(mark)
        self.setExtraSelections(marks)
        if marks:
            self._uncover(marks[0].cursor)
        return self.cursorRect(marks[0].cursor).top() if marks else None

    def single_out(self, number: int) -> int:
        """Strengthen one of those marks, and return how far down it is."""
        marks = self.extraSelections()
        marks[number].format.setBackground(theme.colour("solid"))
        marks[number].format.setForeground(theme.colour("white"))
        self.setExtraSelections(marks)
        self._uncover(marks[number].cursor)
        return self.cursorRect(marks[number].cursor).top()

    def _formulas_between(self, start: int, end: int) -> Iterator[str]:
        cursor = QTextCursor(self.document())
        cursor.setPosition(start)
        while not (cursor := self.document().find("\N{OBJECT REPLACEMENT CHARACTER}", cursor)).isNull():
            if cursor.position() > end:
                return
            yield cursor.charFormat().stringProperty(SOURCE)

    def _restyle(self) -> None:
        self.setFont(font(theme.text_size))

    def _fit(self) -> None:
        self.setFixedHeight(math.ceil(self.document().size().height()))


class PlainView(TextView):
    """Text as it was typed."""

    def set_text(self, text: str) -> None:
        self.setPlainText(text)
        cursor, spacing = QTextCursor(self.document()), QTextBlockFormat()
        cursor.select(QTextCursor.SelectionType.Document)
        spacing.setLineHeight(3, ADDED_HEIGHT)
        cursor.mergeBlockFormat(spacing)

    def natural_width(self) -> int:
        return self.fontMetrics().size(Qt.TextFlag.TextExpandTabs, self.toPlainText()[:5000], 80).width() + 4


Mark = tuple[TextView, int]  # a highlighted match, by its number in its view


def marks_in(widget: QWidget) -> list[Mark]:
    """From the top down."""
    views = [view for view in widget.findChildren(TextView) if view.isVisibleTo(widget)]
    views.sort(key=lambda view: view.mapTo(widget, QPoint()).y())
    return [(view, number) for view in views for number in range(len(view.extraSelections()))]
