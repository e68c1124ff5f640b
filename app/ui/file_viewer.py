"""A window on the text that the model is given of a file or a folder."""

from collections.abc import Sequence
from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QDialog, QPlainTextEdit, QWidget

from edgespec import Attachment

from ..wording import counted
from .controls import Box, Button, Label, ShortLabel, column, row

_PART = 8000  # characters that Qt lays out at once without stalling the window


class _Pages(Box):
    """A text of any length, a part at a time."""

    def __init__(self, name: str, caption: str, text: str) -> None:
        super().__init__()
        self._text, self._starts = text, [0]  # where each part up to the one on show begins
        self._view = QPlainTextEdit(readOnly=True, tabChangesFocus=True)
        self._view.setAccessibleName(name)
        self._view.setTextInteractionFlags(
            Qt.TextInteractionFlag.TextSelectableByMouse | Qt.TextInteractionFlag.TextSelectableByKeyboard
        )
        self._place = Label(look="caption")
        back = Button(f"Previous part of {name}", partial(self._turn, False), "icon", "left")
        on = Button(f"Next part of {name}", partial(self._turn, True), "icon", "right")
        self._pager = Box(row(back, self._place, on, spacing=0))
        self.setLayout(column(row(ShortLabel(caption, "caption"), None, self._pager), self._view, spacing=4))
        self._pager.setVisible(len(text) > _PART)
        self._present()

    def _end(self) -> int:
        start = self._starts[-1]
        if len(self._text) - start <= _PART:
            return len(self._text)
        return self._text.rfind("\n", start + _PART // 2, start + _PART) + 1 or start + _PART

    def _turn(self, forward: bool) -> None:
        if forward and self._end() < len(self._text):
            self._starts.append(self._end())
        elif not forward and len(self._starts) > 1:
            self._starts.pop()
        self._present()

    def _present(self) -> None:
        self._view.setPlainText(self._text[self._starts[-1] : self._end()])
        self._place.setText(f"{self._starts[-1] + 1:,} to {self._end():,} of {len(self._text):,}")


def show_file(parent: QWidget, attachment: Attachment) -> None:
    sheet = QDialog(parent.window())
    sheet.setWindowTitle(attachment.name)
    sheet.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    text = _Pages(f"Text of {attachment.name}", "What the model is given", attachment.text)
    layout = column(ShortLabel(attachment.name, "title"), margins=(18, 16, 18, 16), spacing=10)
    if entries := attachment.entries:
        left = [str(each) for each in entries if not each.taken]
        taken = [str(each) for each in entries if each.taken]
        layout.addWidget(_Pages(f"Files of {attachment.name}", _tally(taken, left), "\n".join([*left, *taken])), 2)
    layout.addWidget(text, 3)
    layout.addLayout(row(None, Button("Close", sheet.close)))
    sheet.setLayout(layout)
    sheet.resize(min(760, parent.window().width() - 40), min(620, parent.window().height() - 40))
    sheet.show()


def _tally(taken: Sequence[str], left: Sequence[str]) -> str:
    return f"Took {counted(len(taken), 'file')} and left out {len(left):,}"
