"""Drives the window with clicks and keys, finding each control by the name that a screen reader gives it."""

from PySide6.QtCore import QEvent, QMimeData, QPointF, Qt, QUrl
from PySide6.QtGui import QAction, QDragEnterEvent, QDropEvent, QKeySequence
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QFileDialog, QLabel, QMenu, QWidget

from app.ui.window import Window
from app.workspace import Workspace

PATIENCE = 120_000  # milliseconds


class User:
    def __init__(self, qtbot, monkeypatch):
        self._qtbot, self._monkeypatch = qtbot, monkeypatch
        self.start()

    def start(self, size=(1280, 820)):
        self.workspace = Workspace()
        self.workspace.preferences.set("titles", False)  # or a title could change at any moment
        self.window = Window(self.workspace)
        if size:  # a restored window shrinks to fit the small screen of the tests
            self.window.resize(*size)
        self.window.start([])
        self.until(lambda: self.window.speed.plots)

    def quit(self):
        self.window.close()
        assert self.workspace.close()
        self.workspace.library.close()
        self.window.deleteLater()
        QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)

    def restart(self):
        self.quit()
        self.start()

    def until(self, condition):
        self._qtbot.waitUntil(lambda: bool(condition()), timeout=PATIENCE)

    def until_idle(self):
        self.until(lambda: not self.workspace.jobs and not self.workspace.loader.loading)

    def all(self, name):
        found = [w for w in self.window.findChildren(QWidget) if w.accessibleName() == name and w.isVisible()]
        return sorted(found, key=lambda widget: widget.mapToGlobal(widget.rect().topLeft()).y())

    def find(self, name, index=-1):
        self.until(lambda: self.all(name))
        return self.all(name)[index]

    def sees(self, text):
        return any(text in label.text() for label in self.window.findChildren(QLabel) if label.isVisible())

    def replies(self):
        return [view.toPlainText() for view in self.all("Reply")]

    def titles(self):
        chats = self.find("Saved chats").model()
        return [chats.index(row).data() for row in range(chats.rowCount())]

    def click(self, name, index=-1):
        QTest.mouseClick(self.find(name, index), Qt.MouseButton.LeftButton)

    def open_chat(self, title):
        view = self.find("Saved chats")
        place = view.visualRect(view.model().index(self.titles().index(title))).center()
        QTest.mouseClick(view.viewport(), Qt.MouseButton.LeftButton, pos=place)

    def type(self, name, text, enter=False):
        field = self.find(name)
        field.setFocus()
        field.selectAll()
        QTest.keyClick(field, Qt.Key.Key_Delete)
        QTest.keyClicks(field, text)
        if enter:
            QTest.keyClick(field, Qt.Key.Key_Return)

    def press(self, keys):
        self._activate()
        QTest.keySequence(QApplication.focusWidget() or self.window, QKeySequence(keys))

    def choose(self, text):
        (action,) = (action for action in self.window.findChildren(QAction) if action.text() == text)
        assert action.isEnabled()
        action.trigger()

    def choose_within(self, title, index):
        (menu,) = (menu for menu in self.window.findChildren(QMenu) if menu.title() == title)
        menu.aboutToShow.emit()
        menu.actions()[index].trigger()

    def will_pick(self, path):
        """Answer the next file dialog, which is the system's own on a Mac."""
        self._monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(path), ""))
        self._monkeypatch.setattr(QFileDialog, "getOpenFileNames", lambda *_: ([str(path)], ""))
        self._monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(path), ""))

    def drop(self, path):
        data = QMimeData()
        data.setUrls([QUrl.fromLocalFile(path)])
        rest = Qt.DropAction.CopyAction, data, Qt.MouseButton.LeftButton, Qt.KeyboardModifier.NoModifier
        QApplication.sendEvent(self.window, QDragEnterEvent(QPointF(self.window.rect().center()), *rest))
        QApplication.sendEvent(self.window, QDropEvent(QPointF(self.window.rect().center()), *rest))

    def load(self, model, drafter=None, wait=True):
        self.press("Ctrl+L")
        if drafter:
            QTest.keyClick(self.find("Drafter"), Qt.Key.Key_A, Qt.KeyboardModifier.ControlModifier)
            QTest.keyClicks(self.find("Drafter"), drafter)
        self.type("Model id or folder", model, enter=True)
        if wait:
            self.until_idle()

    def configure(self, fields):
        self.click("Chat settings")
        for name, text in fields.items():
            self.type(name, text)
        self.click("Save")

    def send(self, text, wait=True):
        self.type("Message", text, enter=True)
        if wait:
            self.until_idle()

    def saved(self):
        return self.workspace.library.load(self.workspace.chat.id)

    def _activate(self):
        self.window.activateWindow()
        self.until(self.window.isActiveWindow)
