import contextlib
import json
import os

from PySide6.QtWidgets import QFileDialog

import edgespec
from tests.app.test_keyboard import check
from tests.office_files import saved, workbook


def test_a_dropped_project_is_one_chip_that_shows_its_files_and_is_removed_by_another_button(user, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "chat.json").write_text(json.dumps([{"role": "user", "content": "Hi"}]))
    (folder / "costs.xlsx").write_bytes(saved(workbook(*([f"row {index}"] for index in range(1200)))))
    (folder / ".env").write_text("Secret")
    user.drop(folder)
    user.until(lambda: not user.find("Show project/").visibleRegion().isEmpty())
    check(user)
    user.click("Show project/")
    check(user)
    assert user.find("Files of project/").toPlainText() == "Left out .env (hidden)\nTook chat.json\nTook costs.xlsx"
    first = user.find("Text of project/").toPlainText()
    user.click("Next part of Text of project/")
    assert first + user.find("Text of project/").toPlainText() == user.workspace.chat.unsent.files[0].text
    user.click("Close")
    user.restart()
    user.choose("New Chat")
    user.click("Remove project/")
    assert not user.workspace.chat.unsent and not user.workspace.library.chats()


def test_file_dialogs_open_where_the_last_one_was(user, tmp_path, monkeypatch):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_text("A")
    user.will_pick(tmp_path / "notes/a.txt")
    user.choose("Attach Files…")
    user.find("Show a.txt")
    user.restart()
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda window, title, start: start)
    user.choose("New Chat")
    user.click("Attach a folder")
    assert user.sees("Reading…")
    user.find("Show notes/")
    user.until(lambda: not user.sees("Reading…"))


def test_a_message_is_not_sent_while_its_file_is_read_and_the_reading_can_be_stopped(user, tmp_path):
    os.mkfifo(endless := tmp_path / "endless.txt")
    user.choose("New Chat")
    user.drop(endless)
    user.type("Message", "Why?", enter=True)
    assert user.sees("Wait until the files have been read") and user.workspace.chat.unsent.text == "Why?"
    with contextlib.ExitStack() as stack:

        def is_being_read():
            with contextlib.suppress(OSError):
                return stack.enter_context(os.fdopen(os.open(endless, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0))

        user.until(is_being_read)
        check(user)
        user.click("Stop reading")
        user.until(lambda: not user.sees("Reading…"))
        assert not is_being_read() and not user.sees("failed")


def test_a_file_goes_to_the_chat_that_it_was_dropped_on(user, tmp_path):
    (file := tmp_path / "long.txt").write_text("Words")
    user.choose("New Chat")
    user.workspace.chats.add(edgespec.Conversation(messages=(edgespec.Message(role="user", content="Hi"),)))
    meant = user.workspace.chat.id
    user.window.files.attach([file])
    user.workspace.show(None)
    user.until(lambda: not user.workspace.reader.busy)
    assert meant and not user.workspace.chat.unsent and user.sees("Attached in the chat that you left")
    user.workspace.show(meant)
    user.find("Show long.txt")
