"""The sheet with the server's port and key, and the notices about its clients."""

import os
import re
import secrets

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QDialog, QLineEdit, QPlainTextEdit, QWidget

from ..serving import Serving
from .controls import Button, CopyButton, Label, column, row

_KEY_VARIABLE = "EDGESPEC_API_KEY"
_ABOUT = "Programs on this computer can use any model on disk. With a key, only those that send it can."


class ServerSettings(QDialog):
    def __init__(self, parent: QWidget, serving: Serving) -> None:
        super().__init__(parent)
        self.setWindowTitle("Server Settings")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.setFixedWidth(460)
        self._serving = serving
        inherited = os.environ.get(_KEY_VARIABLE, "").strip()
        self._port, self._key = QLineEdit(str(serving.port)), QLineEdit(serving.key)
        self._key.setPlaceholderText(f"From {_KEY_VARIABLE}" if inherited else "None")
        self._port.setAccessibleName("Port")
        self._port.setFixedWidth(90)
        self._key.setAccessibleName("API key")
        self._key.setEchoMode(QLineEdit.EchoMode.Password)
        copy = CopyButton(lambda: self._key.text() or inherited, "icon", "Copy the key")
        new = Button("New key", lambda: self._key.setText(secrets.token_hex(16)))
        self._problem = Label(look="danger", wrap=True)
        save = Button("Save", self._save, "primary")
        save.setDefault(True)
        body = column(
            Label("Server settings", "title"),
            Label(_ABOUT, "caption", wrap=True),
            6,
            column(Label("Port", "caption"), self._port, spacing=4),
            column(Label("API key", "caption"), row(self._key, copy, new, grow=self._key), spacing=4),
            *(_notices(serving.notes) if serving.notes else ()),
            6,
            row(self._problem, Button("Cancel", self.reject), save, grow=self._problem),
            margins=(22, 18, 22, 18),
        )
        self.setLayout(body)

    def _save(self) -> None:
        port, key = self._port.text().strip(), self._key.text().strip()
        if not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 2**16):
            self._problem.setText("A port is a number from 1 to 65535.")
        elif not re.fullmatch(r"[!-~]*", key):
            self._problem.setText("A key has ASCII letters, digits or signs, and no space.")
        else:
            self._serving.configure(int(port), key)
            self.accept()


def _notices(sentences: list[str]) -> tuple[Label, QPlainTextEdit]:
    text = QPlainTextEdit("\n\n".join(sentences), readOnly=True, tabChangesFocus=True)
    text.setAccessibleName("Notices about clients")
    text.setFixedHeight(110)
    return Label(text.accessibleName(), "caption"), text
