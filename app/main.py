"""Starting, quitting and installing the app."""

import os
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from PySide6.QtCore import QEvent, QSocketNotifier, Qt
from PySide6.QtGui import QFileOpenEvent, QIcon, QPixmap
from PySide6.QtWidgets import QApplication, QMessageBox

import edgespec

from .bundle import write_bundle
from .engine import sentence_for
from .finder import explain_refusal
from .ui.formulas import stop_typesetting
from .ui.icons import Style, logo
from .ui.keyboard import show_focus
from .ui.window import Window
from .workspace import Workspace


class Application(QApplication):
    """Takes the files that Finder opens, which may come before there is a window."""

    def __init__(self) -> None:
        self._waiting: list[Path] = []
        self._open: Callable[[Path], None] = self._waiting.append
        # macOS sends Python's own arguments as files to open. Qt drops those that it finds among these.
        super().__init__(["edgespec", *sys.orig_argv[1:]])
        self.setStyle(Style())
        self.setWindowIcon(QIcon(QPixmap.fromImage(logo(256))))
        self.styleHints().setTabFocusBehavior(Qt.TabFocusBehavior.TabFocusAllControls)  # a Mac would skip buttons
        self.focusChanged.connect(show_focus)

    def open_files_with(self, open_file: Callable[[Path], None]) -> None:
        self._open = open_file
        for path in self._waiting:
            open_file(path)

    def event(self, event: QEvent) -> bool:
        if isinstance(event, QFileOpenEvent):
            self._open(Path(event.file()))
            return True
        return super().event(event)


def main() -> None:
    """The GUI entry point. Its arguments are files to open."""
    try:
        sys.exit(run([Path(name) for name in sys.argv[1:]]))
    except edgespec.EdgespecError as error:
        print(error, file=sys.stderr)
        if QApplication.instance():  # started from Finder, nobody reads standard error
            QMessageBox(QMessageBox.Icon.Critical, "edgespec", str(error), textFormat=Qt.TextFormat.PlainText).exec()
        sys.exit(2 if isinstance(error, edgespec.InputError) else 1)


def run(files: list[Path]) -> int:
    """Show the window until it is closed, and return the exit status."""
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"))):
        raise edgespec.InputError("The app needs a display, and there is none. Use `edgespec chat` in a terminal.")
    edgespec.allow_more_open_files()
    application = Application()
    workspace = Workspace()
    window = Window(workspace)

    # Qt sends here whatever a click raises, such as a full disk.
    sys.excepthook = lambda kind, error, trace: workspace.failed.emit(sentence_for(error))
    for source in (workspace, workspace.loader):
        source.failed.connect(lambda sentence: explain_refusal(sentence, workspace.noticed.emit))
    wake, woken = _close_on_signals(window)
    application.open_files_with(window.files.open)
    window.start(files)
    with wake, woken:
        application.exec()
        if not workspace.close():
            os._exit(0)  # the chats are saved; a stalled download must not keep the process alive
    stop_typesetting()
    return 0


def install() -> Path:
    """Put edgespec.app in the user's Applications folder."""
    if sys.platform != "darwin":
        raise edgespec.InputError("--install makes a macOS application. Here, start the app with `edgespec app`.")
    return write_bundle(Path.home() / "Applications")


def _close_on_signals(window: Window) -> tuple[socket.socket, socket.socket]:
    """Python runs a signal's handler only once Python code runs, so the signal wakes Qt through a socket."""
    wake, woken = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)

    def close() -> None:
        woken.recv(64)
        window.close()
        QApplication.exit()  # also from under an open dialog

    QSocketNotifier(woken.fileno(), QSocketNotifier.Type.Read, window).activated.connect(close)
    return wake, woken
