"""Other programs' folders, dropped on the window."""

import shutil

from tests.chat.test_importing import lines, zipped
from tests.chat.test_importing_apps import EXPORTS, THREAD, jan_message, jan_text


def test_jans_folder_is_imported_and_its_newest_chat_is_shown(user, tmp_path):
    files = EXPORTS["jan"][0] | {
        "threads/z/thread.json": lines(THREAD | {"title": "Older"}),
        "threads/z/messages.jsonl": lines(jan_message("q", "user", [jan_text("Hi")], 1_600_000_000)),
        "logs/app.log": "Started.",
    }
    shutil.unpack_archive(zipped(tmp_path / "export.zip", files), tmp_path / "Jan" / "data", "zip")
    user.drop(tmp_path / "Jan" / "data")
    user.until(user.replies)
    assert (user.titles(), user.replies()) == (["Tides", "Older"], ["Looking.", "At 06:10."])


def test_both_files_of_a_thread_give_one_chat(user, tmp_path):
    shutil.unpack_archive(zipped(tmp_path / "export.zip", EXPORTS["jan"][0]), tmp_path, "zip")
    said = []
    user.window.files.done.connect(said.append)
    for name in ("thread.json", "messages.jsonl"):
        user.drop(tmp_path / "threads" / "t" / name)
    user.until(lambda: len(said) == 2)  # in either order, since each import has its own thread
    assert sorted(said) == ["Imported 0 chats; 1 here already", "Imported 1 chat"] and user.sees(said[-1])
    assert user.titles() == ["Tides"]
