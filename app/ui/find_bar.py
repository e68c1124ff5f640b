"""Finding a phrase in the chat on show."""

from PySide6.QtCore import QEvent, QObject, Qt, QTimer, Signal
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QLineEdit

from edgespec import Attachment

from ..searching import FileIndex, Phrase, has_unsearched, long_files, occurrences, places_in
from ..workspace import Workspace
from .banners import announce
from .controls import Box, Button, Label, row
from .transcript import Transcript


class FindBar(Box):
    closed = Signal()

    def __init__(self, workspace: Workspace, transcript: Transcript) -> None:
        super().__init__()
        self._workspace, self._transcript = workspace, transcript
        self._place: int | None = None  # among the occurrences
        self._sought: tuple[Phrase, dict[FileIndex, Attachment]] | None = None  # in the long files
        self._in_files: dict[FileIndex, list[int]] | None = None  # what that has given, once it has ended
        self._field = QLineEdit(placeholderText="Find in this chat")
        self._field.setAccessibleName("Find in this chat")
        self._count = Label(look="caption")
        back = Button("Previous match", lambda: self.step(-1), "icon", "up")
        on = Button("Next match", lambda: self.step(1), "icon", "down")
        done = Button("Stop finding", self.end, "icon", "close")
        self.setLayout(row(self._field, 6, self._count, 2, back, on, done, spacing=2, grow=self._field))
        self._pause = QTimer(self, singleShot=True, interval=120)
        self._pause.timeout.connect(lambda: self.step(1))
        self._field.textChanged.connect(self._start_again)
        for widget in (self._field, back, on, done):
            widget.installEventFilter(self)
        self.hide()

    def begin(self) -> None:
        self.show()
        self._field.setFocus()
        self._field.selectAll()
        if self._place is None:
            self._pause.start()

    def step(self, by: int) -> None:
        """Go to the next match, or with -1 the previous, round the ends."""
        self._pause.stop()
        self.show()
        phrase = Phrase(self._field.text())
        if (in_files := self._look_in_files(phrase, by)) is None:
            self._count.setText("Finding…")
            return
        if found := occurrences(self._workspace.messages, phrase, in_files):
            self._place = (min(by, 0) if self._place is None else self._place + by) % len(found)
            self._count.setText(f"{self._place + 1:,} of {len(found):,}")
            self._transcript.show_match(phrase, found[self._place])
        else:
            self._count.setText("No match" if phrase.strip() else "")
            self._transcript.show_match("")
        if phrase.strip() and has_unsearched(self._workspace.messages):
            self._count.setText(f"{self._count.text()} outside long messages")
        announce(self, self._count.text())

    def end(self) -> None:
        if not self.isHidden():
            self._place = self._sought = None
            self._pause.stop()
            self._transcript.show_match("")
            self.closed.emit()
            self.hide()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        """Here Esc does not stop the reply."""
        if not isinstance(event, QKeyEvent):
            return False
        is_pressed = event.type() == QEvent.Type.KeyPress
        if event.key() == Qt.Key.Key_Escape:
            event.accept()
            if is_pressed:
                self.end()
            return True
        if is_pressed and watched is self._field and event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self.step(-1 if event.modifiers() & Qt.KeyboardModifier.ShiftModifier else 1)
            return True
        return False

    def _look_in_files(self, phrase: Phrase, by: int) -> dict[FileIndex, list[int]] | None:
        """None while another thread goes through the long files. At its end, that step is taken."""
        if not (files := long_files(self._workspace.messages)):
            return {}

        def look() -> dict[FileIndex, list[int]]:
            return {at: places_in(file.text, phrase, lambda: self._sought is sought) for at, file in files.items()}

        def found(places: dict[FileIndex, list[int]]) -> None:
            if self._sought is sought:
                self._in_files = places
                self.step(by)

        if (sought := (phrase, files)) != self._sought:
            self._sought, self._in_files = sought, None
            self._workspace.read(look, found)
        return self._in_files

    def _start_again(self) -> None:
        self._place = self._sought = None
        self._pause.start()
