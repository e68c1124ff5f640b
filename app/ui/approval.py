"""The question before a call of a tool, above the composer."""

import textwrap
from functools import partial

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QFontDatabase, QMouseEvent
from PySide6.QtWidgets import QPlainTextEdit

from ..tool_servers import Answer, Question
from .banners import announce
from .controls import Box, Button, Label, Symbol, column, row

_MOST_LINES = 7  # shown without scrolling
_TITLE_CHARACTERS = 44  # to a line, since a label does not break a long name
_CHOICES: dict[Answer, str] = {"deny": "Deny", "always": "Always for this tool", "allow": "Allow"}


class _AnswerButton(Button):
    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        """The second click of two must not answer the next question."""


class Approval(Box):
    """It never takes the focus, so a key that was meant for the composer allows nothing."""

    answered = Signal(str)

    def __init__(self) -> None:
        self._question: Question | None = None
        self._title, self._note = Label(look="strong", wrap=True), Label(look="caption", wrap=True)
        self._title.setMinimumWidth(1)  # or a long name would widen the window
        self._arguments = QPlainTextEdit(readOnly=True, tabChangesFocus=True)
        self._arguments.setAccessibleName("Arguments of the call")
        self._arguments.setFont(QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont))
        self._arguments.setLayoutDirection(Qt.LayoutDirection.LeftToRight)
        self._arguments.document().documentLayout().documentSizeChanged.connect(self._fit)
        buttons = [
            _AnswerButton(text, partial(self._answer, answer), "primary" if answer == "allow" else "")
            for answer, text in _CHOICES.items()
        ]
        title = row(Symbol("tool", "accent"), self._title, grow=self._title)
        layout = column(title, self._arguments, self._note, row(None, *buttons), margins=(12, 10, 12, 10), spacing=6)
        super().__init__(layout, "notice")
        self.hide()

    def present(self, question: Question | None) -> None:
        is_new, self._question = question is not self._question, question
        self.setVisible(question is not None)
        if question and is_new:
            self._title.setText(textwrap.fill(f"Run {question.request.label}?", _TITLE_CHARACTERS))
            self._arguments.setPlainText(question.request.shown_arguments)
            self._fit()
            announce(self, f"The model wants to run {question.request.label}. Allow or deny it, above the message.")

    def _answer(self, answer: Answer) -> None:
        if self._question:
            self.answered.emit(answer)

    def _fit(self) -> None:
        lines = round(self._arguments.document().size().height())  # which a plain layout counts in lines
        self._arguments.setFixedHeight(min(lines, _MOST_LINES) * self._arguments.fontMetrics().lineSpacing() + 22)
        more = "Scroll to read all of the arguments." if lines > _MOST_LINES else ""
        repeats = self._question and self._question.request.repeats
        again = "An earlier reply may have made the call already." if repeats else ""
        self._note.setText(f"{again} {more}".strip())
        self._note.setVisible(bool(again or more))
