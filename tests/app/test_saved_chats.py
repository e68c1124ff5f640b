"""What the window does with no model loaded."""

import json
import sys
import threading
import time

import pytest
from PySide6.QtCore import Qt, QUrl
from PySide6.QtGui import QAction, QFileOpenEvent, QInputMethodEvent
from PySide6.QtWidgets import QApplication, QComboBox, QLabel, QLineEdit, QPlainTextEdit, QPushButton, QTextEdit

import edgespec
from app.ui.controls import Switch
from app.ui.theme import theme
from edgespec import Attachment, Conversation, Message

MARKUP = "List<int> a < b <b>c</b> & d"
EXCHANGE = [{"role": "user", "content": "Hello there"}, {"role": "assistant", "content": "Hi"}]


def add(user, title, *texts):
    messages = tuple(Message(("user", "assistant")[index % 2], text) for index, text in enumerate(texts))
    user.workspace.library.add(Conversation(title=title, messages=messages))
    user.window.sidebar.reload()
    user.open_chat(title)


def test_a_first_run_offers_the_preset_with_its_download_size(user, monkeypatch):
    monkeypatch.setattr(edgespec, "local_models", lambda partial: [], raising=False)
    user.restart()
    preset = edgespec.recommended_preset()
    assert user.find(f"Download {preset.download_bytes / 1e9:.1f} GB {preset.model.split('/')[1]}")
    assert user.sees("Welcome")


def test_search_finds_words_inside_messages(user):
    add(user, "Owls", "Tell me", "They hunt at night")
    add(user, "Cats", "Tell me", "They sleep")
    user.press("Ctrl+F")
    user.type("Search chats", "NIGHT")
    user.until(lambda: user.titles() == ["Owls"])
    user.open_chat("Owls")
    assert user.replies() == ["They hunt at night"]
    user.type("Search chats", '"*')
    user.until(lambda: user.sees("No chats match"))


def test_chats_can_be_renamed_duplicated_deleted_and_brought_back(user, qtbot):
    add(user, "Owls", "Tell me", "They hunt")
    user.choose("Rename")
    editor = user.find("Saved chats").findChild(QLineEdit)
    qtbot.keyClicks(editor, "Birds")
    qtbot.keyClick(editor, Qt.Key.Key_Return)
    user.until(lambda: user.titles() == ["Birds"])
    user.press("Ctrl+D")
    assert user.titles() == ["Birds (copy)", "Birds"]
    user.choose("Delete")
    assert (user.titles(), user.replies()) == (["Birds"], [])
    user.click("Undo")
    assert (user.titles(), user.replies()) == (["Birds (copy)", "Birds"], ["They hunt"])


def test_the_list_reads_more_chats_as_it_is_scrolled(user):
    user.workspace.library.add_all(Conversation(messages=(Message("user", f"Chat {n}"),)) for n in range(250))
    user.restart()
    assert len(user.titles()) < 250
    user.until(lambda: user.find("Saved chats").scrollToBottom() or len(set(user.titles())) == 250)


def test_markup_is_text_in_titles_messages_and_notices(user):
    add(user, MARKUP, MARKUP, MARKUP)
    user.workspace.noticed.emit(MARKUP)
    labels = [label for label in user.window.findChildren(QLabel) if label.text() == MARKUP]
    assert [label.textFormat() for label in labels] == [Qt.TextFormat.PlainText] * 2
    assert [user.find("Your message").toPlainText(), *user.replies(), *user.titles()] == [MARKUP] * 3


def test_scrolling_up_reaches_the_first_of_many_messages(user):
    add(user, "Long", *(f"Message {n}" for n in range(60)))
    assert user.replies()[-1] == "Message 59" and len(user.replies()) < 30
    bar = user.find("Conversation").verticalScrollBar()
    user.until(lambda: bar.setValue(0) or len(user.replies()) == 30)
    assert user.replies() == [f"Message {n}" for n in range(1, 60, 2)]


def test_growing_text_is_followed_only_from_the_end(user, qtbot):
    add(user, "Long", "Go", "line\n\n" * 80)
    transcript = user.find("Conversation")
    bar = transcript.verticalScrollBar()

    def grow(count):
        reach = bar.maximum()
        messages = (Message("user", "Go"), Message("assistant", "line\n\n" * count))
        transcript.present(messages, {}, busy=True, status="Writing…", tinted=False)
        user.until(lambda: bar.maximum() > reach)

    grow(120)
    assert bar.value() == bar.maximum()
    bar.setValue(500)
    grow(160)
    assert bar.value() == 500
    user.click("Scroll to the end")
    grow(200)
    assert bar.value() == bar.maximum()


def test_thinking_is_folded_until_asked_for(user):
    user.workspace.library.add(Conversation(title="T", messages=(Message("assistant", "Four", thinking="Two twos"),)))
    user.window.sidebar.reload()
    user.open_chat("T")
    assert not user.all("Thoughts")
    user.click("Thinking")
    assert user.find("Thoughts").toPlainText() == "Two twos"


def test_return_sends_nothing_during_composition_or_with_shift(user, qtbot):
    user.press("Ctrl+N")
    editor, sent = user.find("Message"), []
    editor.submitted.connect(lambda: sent.append(editor.toPlainText()))
    QApplication.sendEvent(editor, QInputMethodEvent("にほん", []))
    qtbot.keyClick(editor, Qt.Key.Key_Return)
    commit = QInputMethodEvent()
    commit.setCommitString("日本")
    QApplication.sendEvent(editor, commit)
    qtbot.keyClick(editor, Qt.Key.Key_Return, Qt.KeyboardModifier.ShiftModifier)
    assert sent == []
    qtbot.keyClick(editor, Qt.Key.Key_Return)
    assert sent == ["日本\n"]


def test_unsent_text_stays_with_its_chat_and_outlives_the_app(user):
    add(user, "Owls", "Tell me", "They hunt")
    user.type("Message", "And cats?")
    user.press("Ctrl+N")
    user.send("No model yet")
    assert user.sees("Choose a model first")
    user.restart()
    user.press("Ctrl+N")
    assert user.find("Message").toPlainText() == "No model yet"
    user.open_chat("Owls")
    assert user.find("Message").toPlainText() == "And cats?"


def test_unsent_text_is_stored_while_it_is_written_where_only_the_user_can_read_it(user):
    user.window.show_chat(None)
    user.type("Message", "Half a thought")
    file = user.workspace.library.folder / "app.ini"
    user.until(lambda: "Half a thought" in file.read_text())
    assert file.stat().st_mode & 0o077 == 0


def test_settings_are_checked_and_kept_with_the_chat(user):
    add(user, "Owls", "Tell me", "They hunt")
    user.configure({"System prompt": "Be brief.", "Top-p": "2"})
    assert user.sees("Top-p must be a number from 0 to 1")
    user.type("Top-p", "0,9")
    user.click("Save")
    assert (user.saved().system, user.saved().settings) == ("Be brief.", edgespec.Settings(top_p=0.9))


@pytest.mark.parametrize("item, name", [("JSON…", "a.json"), ("edgespec, Text Only…", "a.edgespec")])
def test_an_export_imports_again(user, tmp_path, item, name):
    add(user, "Owls", "Tell me", "They hunt 🦉")
    user.will_pick(tmp_path / name)
    user.choose(item)
    user.until(lambda: user.sees(f"Exported {name}"))
    user.press("Ctrl+O")
    user.until(lambda: user.titles() == ["Owls", "Owls"])
    assert user.replies() == ["They hunt 🦉"]


def test_an_import_that_ends_after_its_window_has_closed_is_kept(user, tmp_path, monkeypatch):
    edgespec.export_conversation(Conversation(title="Owls", messages=[Message("user", "Hi")]), tmp_path / "a.json")
    read, closed, threads = edgespec.import_conversations, threading.Event(), []

    def read_late(path):
        threads.append(threading.current_thread())
        closed.wait(30)
        return read(path)

    monkeypatch.setattr(edgespec, "import_conversations", read_late)
    user.will_pick(tmp_path / "a.json")
    user.press("Ctrl+O")
    user.until(lambda: bool(threads))
    assert user.workspace.close()
    user.workspace.library.close()
    closed.set()
    threads[0].join()
    QApplication.processEvents()
    user.window.deleteLater()
    user.start()
    user.until(lambda: user.titles() == ["Owls"])


def test_markdown_is_exported_and_a_failed_export_is_reported(user, tmp_path):
    add(user, "Owls", "Tell me", "They hunt")
    user.will_pick(tmp_path / "owls.md")
    user.choose("Markdown…")
    user.until(lambda: user.sees("Exported owls.md"))
    assert "They hunt" in (tmp_path / "owls.md").read_text()
    user.will_pick(tmp_path / "missing" / "owls.md")
    user.choose("Markdown…")
    user.until(lambda: user.sees("missing"))


def test_an_export_is_finished_before_the_app_quits(user, tmp_path, monkeypatch):
    export = edgespec.export_conversation
    monkeypatch.setattr(
        "edgespec.export_conversation", lambda *given, **named: time.sleep(0.5) or export(*given, **named)
    )
    add(user, "Owls", "Tell me", "They hunt")
    user.will_pick(tmp_path / "owls.md")
    user.choose("Markdown…")
    assert user.workspace.close() and "They hunt" in (tmp_path / "owls.md").read_text()


def test_dropped_chats_are_imported_and_other_text_is_attached(user, tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps(EXCHANGE), encoding="utf-8-sig")
    (tmp_path / "data.json").write_text('{"a": 1}')
    (tmp_path / "notes.txt").write_bytes("x\r\n```\r\n".encode("utf-16"))
    (tmp_path / "photo.png").write_bytes(b"\x89PNG\0\0\0\1")
    user.drop(tmp_path / "chat.json")
    user.until(lambda: user.replies() == ["Hi"])
    for name in ("notes.txt", "photo.png", "data.json"):
        user.drop(tmp_path / name)
    user.find("Remove notes.txt")
    user.click("Remove data.json")
    assert Attachment.join("", user.workspace.chat.unsent.files) == "Attached file: notes.txt\n````\nx\n```\n````"
    user.until(lambda: user.sees("photo.png"))


def test_the_system_can_open_a_file(user, qapp, tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps(EXCHANGE))
    (tmp_path / "bad.edgespec").write_bytes(b"\0" * 100)
    qapp.sendEvent(qapp, QFileOpenEvent(QUrl.fromLocalFile(tmp_path / "chat.json")))
    qapp.open_files_with(user.window.files.open)
    qapp.sendEvent(qapp, QFileOpenEvent(QUrl.fromLocalFile(tmp_path / "bad.edgespec")))
    user.until(lambda: user.titles() == ["Hello there"] and user.sees("bad.edgespec"))


def test_qt_knows_the_arguments_that_a_mac_sends_as_files(qapp):
    assert qapp.arguments()[1:] == sys.orig_argv[1:]


def test_a_new_chat_has_no_earlier_versions(user):
    user.choose_within("Earlier Versions", 0)
    assert not user.titles()


def test_a_narrow_window_shows_the_panel_asked_for_last(user):
    def shown():
        return user.window.sidebar.isVisible(), user.window.speed.isVisible()

    user.press("Ctrl+N")
    user.window.resize(720, 500)
    user.until(lambda: shown() == (True, False))
    user.click("Show or hide speed")
    assert (shown(), user.window.width()) == ((False, True), 720)
    user.window.resize(1200, 500)
    user.until(lambda: shown() == (True, True))


def test_the_look_and_the_geometry_are_remembered(user):
    add(user, "Owls", "Tell me", "They hunt")
    height = user.find("Reply").height()
    user.press("Ctrl+=")
    user.press("Ctrl+=")
    user.choose("Dark")
    user.click("Show or hide speed")
    user.window.resize(720, 500)
    user.quit()
    user.start(size=None)
    user.open_chat("Owls")
    user.until(lambda: user.find("Reply").height() > height)
    assert (theme.dark, theme.text_size, user.window.width()) == (True, 16, 720)
    assert not user.window.speed.isVisible()


def test_only_three_items_move_to_the_app_menu_of_a_mac(user):
    items = [action for menu in user.window.menuBar().actions() for action in menu.menu().actions()]
    roles = {a.text(): a.menuRole().name for a in items if a.text() and a.menuRole() != QAction.MenuRole.NoRole}
    assert roles == {"Chat Settings…": "PreferencesRole", "Quit edgespec": "QuitRole", "About edgespec": "AboutRole"}


def test_every_control_has_an_accessible_name(user):
    add(user, "Owls", "Tell me", "```\ncode\n```")
    user.press("Ctrl+L")
    user.find("Precision")
    user.press("Ctrl+,")
    user.find("System prompt")
    kinds = (QPushButton, Switch, QLineEdit, QComboBox, QTextEdit, QPlainTextEdit)
    controls = [control for kind in kinds for control in user.window.findChildren(kind)]
    assert [c for c in controls if not c.accessibleName() and not isinstance(c.parent(), QComboBox)] == []


def test_tool_calls_and_results_show_as_plain_text_and_thinking_can_be_turned_off(user):
    call = {"id": "1", "type": "function", "function": {"name": "search", "arguments": json.dumps({"for": MARKUP})}}
    long = f"{MARKUP}\n" * 20
    messages = Message("user", "Look"), Message("assistant", "", tool_calls=[call]), Message("tool", long)
    user.workspace.chats.add(Conversation(title="Tools", messages=messages))
    user.open_chat("Tools")
    assert user.find("Call to search").toPlainText() == call["function"]["arguments"]
    user.click("Show all")
    assert user.find("Result of the tool").toPlainText() == long
    user.click("Chat settings")
    user.find("Thinking").setCurrentText("Off")
    user.click("Save")
    assert user.saved().settings.think is False


def test_a_chat_that_the_library_cannot_take_is_written_to_a_file_when_it_is_left(chatting, tmp_path, monkeypatch):
    def full(*_, **__):
        raise edgespec.EdgespecError("The disk is full.")

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    chatting.send("Stored")
    with monkeypatch.context() as patch:
        patch.setattr("edgespec.chat.library.database.Database.writing", full)
        chatting.send("Not stored")
        chatting.workspace.load(None)
        chatting.until(lambda: chatting.sees("could not be stored, so it is in"))
    (file,) = tmp_path.glob("edgespec-*/chat.edgespec")
    (rescued,), _ = edgespec.import_conversations(file)
    assert [message.content for message in rescued.messages[::2]] == ["Stored", "Not stored"]


def test_a_dropped_folder_is_imported(user, tmp_path):
    (tmp_path / "conversations.json").write_text(json.dumps(EXCHANGE))
    user.drop(tmp_path)
    user.until(lambda: user.titles() == ["Hello there"])
