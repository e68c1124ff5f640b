"""Every control of the real window has a name and can be reached by keyboard. A new page or dialog is added here."""

import pytest
import shiboken6
from PySide6.QtCore import QEvent, QPoint, QPointF, Qt
from PySide6.QtGui import QAccessible, QDesktopServices, QGuiApplication, QKeyEvent, QWheelEvent
from PySide6.QtTest import QTest
from PySide6.QtWidgets import (
    QAbstractButton,
    QAbstractItemView,
    QAbstractSlider,
    QAbstractSpinBox,
    QApplication,
    QComboBox,
    QDialog,
    QHeaderView,
    QLineEdit,
    QMenu,
    QPlainTextEdit,
    QScrollBar,
    QSlider,
    QTabBar,
    QTextEdit,
    QWidget,
    QWidgetItem,
)

from app.ui.controls import Button
from app.ui.keyboard import FocusRing
from app.ui.plain_text import PlainView
from app.ui.theme import theme
from edgespec import Attachment, Conversation, Message

FIELDS = QLineEdit | QComboBox | QAbstractSpinBox | QTextEdit | QPlainTextEdit
CONTROLS = FIELDS | QAbstractButton | QAbstractItemView | QAbstractSlider | QTabBar
COMES_AND_GOES = "Scroll to the end"  # as Tab scrolls the conversation
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
REPLY = "See [one](https://example.com/1) and [two](https://example.com/2).\n\n```\ncode\n```"
MESSAGES = (
    Message("user", Attachment.join("line\n" * 20, [Attachment("notes.txt", "A note")])),
    Message("assistant", "", tool_calls=(CALL,)),
    Message("tool", "found", tool_call_id="1"),
    Message("assistant", REPLY, thinking="Hmm"),
)


def name_of(widget):
    return widget.accessibleName() or QAccessible.queryAccessibleInterface(widget).text(QAccessible.Text.Name)


def is_control(widget):
    """The parts of a field, such as its clear button, and scroll bars do only what keys do in their owner."""
    is_part = isinstance(widget.parent(), QLineEdit | QComboBox | QAbstractSpinBox) or isinstance(
        widget, QScrollBar | QHeaderView
    )
    takes_tab = widget.focusPolicy() & Qt.FocusPolicy.TabFocus and not widget.focusProxy()
    return takes_tab or (isinstance(widget, CONTROLS) and not is_part)


def tab_round(user, window, key):
    """The controls at which the key stops, until it is back at the first."""
    window.activateWindow()
    user.until(window.isActiveWindow)
    stops = []
    for _ in range(500):
        QTest.keyClick(QApplication.focusWidget() or window, key)
        focused = QApplication.focusWidget()
        if focused not in stops[-1:]:  # a text keeps the focus for each of its links
            if focused in stops:
                return stops[stops.index(focused) :]
            stops.append(focused)
            assert not focused.visibleRegion().isEmpty(), f"{name_of(focused)} has the focus out of sight"
            is_ringed = any(ring.isVisible() for ring in window.findChildren(FocusRing))
            assert is_ringed or isinstance(focused, FIELDS), f"{name_of(focused)} does not show the focus"
    assert len(stops) == 1, f"{name_of(stops[-1])} traps the focus"
    return stops


def turn_wheel(widget):
    place, none = QPointF(5, 5), (Qt.MouseButton.NoButton, Qt.KeyboardModifier.NoModifier)
    event = QWheelEvent(place, place, QPoint(), QPoint(0, -120), *none, Qt.ScrollPhase.NoScrollPhase, False)
    QApplication.sendEvent(widget, event)
    return event.isAccepted()


def check(user):
    """The dialog that is open, or else the window."""
    QTest.qWait(20)  # for the layouts
    window = next((each for each in user.window.findChildren(QDialog) if each.isVisible()), user.window)
    shown = [each for each in window.findChildren(QWidget) if each.isVisible() and each.window() is window]
    controls = [each for each in shown if is_control(each)]
    assert controls
    buttons = [each for each in shown if isinstance(each, QAbstractButton)]
    assert [each for each in controls + buttons if not name_of(each).strip()] == []
    forward = tab_round(user, window, Qt.Key.Key_Tab)
    assert [name_of(each) for each in controls if each.isEnabled() and each not in forward] in ([], [COMES_AND_GOES])
    backward = tab_round(user, window, Qt.Key.Key_Backtab)[::-1]
    forward, backward = ([each for each in stops if name_of(each) != COMES_AND_GOES] for stops in (forward, backward))
    start = backward.index(forward[0])
    assert backward[start:] + backward[:start] == forward
    choices = [each for each in controls if isinstance(each, QComboBox | QAbstractSpinBox | QSlider)]
    assert [name_of(each) for each in choices if turn_wheel(each)] == []
    return [name_of(each) for each in forward]


def focused():
    return name_of(QApplication.focusWidget())


def tab_to(user, name):
    for _ in range(100):
        user.press("Tab")
        if focused() == name:
            return
    raise AssertionError(f"Tab does not reach {name}")


def press(user, keys):
    for key in keys.split(", "):
        user.press(key)


def make_two_versions(user):
    user.send("Hello")
    user.click("Edit")
    user.type("Edit your message", "Goodbye", enter=True)
    user.until_idle()


def show_models(user):
    surveys = []
    user.workspace.loader.surveyed.connect(lambda: surveys.append(True))
    user.press("Ctrl+L")
    user.until(lambda: surveys and user.all("Unload"))


def show(user, messages):
    user.workspace.chats.add(Conversation(messages=messages, title="A chat"))
    user.window.show_chat(user.workspace.chat.id)


def test_every_control_of_every_page_is_named_and_reached_by_tab(chatting):
    user = chatting
    assert "Write some code" in check(user)
    make_two_versions(user)
    user.window.banners.notice("A notice")
    user.window.page.composer.attach(Attachment("notes.txt", "A note"))
    assert {"Previous version", "Dismiss", "Compare with Plain Decoding"} <= set(check(user))
    show(user, MESSAGES)
    for name in ("Thinking", "notes.txt", "Edit"):
        user.click(name)
        check(user)
    show_models(user)
    assert "Precision" in check(user)


@pytest.mark.parametrize("button", ["Chat settings", "Server settings"])
def test_every_control_of_a_dialog_is_named_and_reached_by_tab(user, button):
    user.window.pages.show_chat()
    user.click(button)
    assert "Save" in check(user)
    QTest.keyClick(QApplication.focusWidget(), Qt.Key.Key_Escape)
    assert not user.all("Save")


def test_tab_follows_the_page_and_not_the_order_in_which_it_was_made(user):
    show(user, MESSAGES)
    order = ["Search chats", "Chat settings", "Your message", "Result of the tool", "Thinking", "Reply", "Message"]
    assert [name for name in check(user) if name in order] in [order[at:] + order[:at] for at in range(len(order))]
    # PySide is not told when Qt deletes a layout's item, so a wrapper of one would point at freed memory.
    assert not any(isinstance(each, QWidgetItem) for each in shiboken6.getAllValidWrappers())


def test_a_reply_is_read_by_keyboard(user, monkeypatch):
    opened = []
    monkeypatch.setattr(QDesktopServices, "openUrl", lambda url: opened.append(url.toString()))
    show(user, MESSAGES)
    press(user, "Ctrl+[, Return, Tab")
    assert focused() == "Thoughts"
    press(user, "Tab, Shift+Right, Shift+Right, Ctrl+C")
    assert QGuiApplication.clipboard().text() == "Se"
    press(user, "Tab, Tab, Return")
    assert opened == ["https://example.com/2"]
    press(user, "Tab, Space")
    assert QGuiApplication.clipboard().text() == "code"
    user.press("Ctrl+]")
    assert focused() == "Message"


def test_keys_go_through_a_long_chat_and_between_the_panes(user):
    show(user, tuple(Message(("user", "assistant")[count % 2], f"Text {count}") for count in range(20)))
    for count in [*reversed(range(20)), 0]:
        user.press("Ctrl+[")
        assert QApplication.focusWidget().toPlainText() == f"Text {count}"
        assert not QApplication.focusWidget().visibleRegion().isEmpty()
    user.press("F6")
    assert focused() == "Message"
    for pane in (user.window.speed, user.window.sidebar, user.window.pages):
        user.press("F6")
        assert pane.isAncestorOf(QApplication.focusWidget())
    user.press("Shift+F6")
    assert user.window.sidebar.isAncestorOf(QApplication.focusWidget())


def test_the_focus_stays_on_the_versions_and_on_the_models_page(chatting):
    make_two_versions(chatting)
    tab_to(chatting, "Previous version")
    for place, following in (("1/2", "Next version"), ("2/2", "Previous version")):
        chatting.press("Space")
        chatting.until(lambda place=place: chatting.sees(place))
        chatting.until(lambda following=following: focused() == following)
    show_models(chatting)
    tab_to(chatting, "Unload")
    chatting.workspace.loader.changed.emit()
    chatting.until(lambda: focused() == "Unload")
    assert QApplication.focusWidget().isVisible()
    chatting.type("Search the Hub", "qwen")
    press(chatting, "Shift+Left")
    chatting.workspace.loader.changed.emit()
    assert focused() == "Search the Hub" and QApplication.focusWidget().selectedText() == "n"


def test_a_held_return_presses_a_button_once(qtbot):
    presses = []
    button = Button("Allow", lambda: presses.append(True))
    qtbot.addWidget(button)
    for repeats in (False, True, True):
        event = QKeyEvent(QEvent.Type.KeyPress, Qt.Key.Key_Return, Qt.KeyboardModifier.NoModifier, "\r", repeats)
        QApplication.sendEvent(button, event)
    assert presses == [True]


def test_alt_with_an_arrow_is_left_to_the_caret(qtbot):
    """A Mac moves it by a word."""

    class View(PlainView):
        went_forward = False

        def forward(self):
            self.went_forward = True

    qtbot.addWidget(view := View("Text"))
    QTest.keyClick(view, Qt.Key.Key_Right, Qt.KeyboardModifier.AltModifier)
    assert not view.went_forward


def test_the_ring_follows_its_control_and_outlasts_a_menu(qtbot):
    window, menu = QWidget(), QMenu()
    qtbot.addWidget(window)
    first, second = Button("First", print), Button("Second", print)
    for button in (first, second):
        button.setParent(window)
    window.resize(300, 200)
    window.show()
    window.activateWindow()
    qtbot.waitUntil(first.hasFocus)
    second.setFocus()
    menu.addAction("An item")
    menu.popup(QPoint())
    menu.close()
    second.move(100, 100)
    assert window.grab().toImage().pixelColor(98, 100 + second.height() // 2) == theme.colour("accent")
    assert sum(ring.isVisible() for ring in window.findChildren(FocusRing)) == 1
