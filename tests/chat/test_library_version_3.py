"""What version 3 of the library added: pins, groups, long files and search in earlier versions. And the way there."""

import contextlib
import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

import edgespec
from edgespec import Attachment, Conversation, EdgespecError, InputError, Library, Message, Picture, StateError
from tests.chat.test_full_disk import full_disk
from tests.chat.test_version_1 import KILLED_AT

REPORT = Attachment("report.txt", "x" * (2**16 - 4) + " Zürich \ud800 " + "lorem ipsum\n" * 20_000 + "the end")
UPGRADING = """
import sqlite3
import edgespec
from edgespec.chat.library import database

connect, database.LOCK_SECONDS = sqlite3.connect, 60

def watched(*arguments, **options):
    connection = connect(*arguments, **options)
    connection.set_trace_callback(lambda text: text == "BEGIN IMMEDIATE" and print("waiting", flush=True))
    return connection

sqlite3.connect = watched
with edgespec.Library() as library:
    print(library.search("oops")[0].snippet)
"""


def asking(text, *files):
    return Conversation(messages=(Message("user", Attachment.join(text, files)), Message("assistant", "So.")))


def ids(chats):
    return [chat.id for chat in chats]


def stored_bytes(home):
    return b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())


def old_library(home, version):
    shutil.copy(Path(__file__).with_name(f"version_{version}") / "chats.sqlite", home)


def assert_upgraded(library):
    (saved,) = library.search("oops 東京")
    assert (saved.title, saved.snippet, saved.pinned, saved.group) == ("Owl 🦉", "Oops", False, "")
    assert len(library.earlier_versions(saved.id)) == 1
    added = library.add(asking("More", REPORT))
    assert library.load(added.id) == asking("More", REPORT)


@pytest.mark.parametrize("version", [1, 2])
def test_two_processes_may_upgrade_a_library_at_once(home, version):
    old_library(home, version)
    with contextlib.closing(sqlite3.connect(home / "chats.sqlite")) as sql:
        sql.execute("BEGIN IMMEDIATE")  # until both have seen the old version
        children = [subprocess.Popen([sys.executable, "-c", UPGRADING], stdout=subprocess.PIPE) for _ in range(2)]
        assert [child.stdout.readline() for child in children] == [b"waiting\n"] * 2
    for child in children:
        assert (child.communicate()[0].split()[-1], child.returncode) == (b"Oops", 0)
    with Library() as library:
        assert_upgraded(library)


@pytest.mark.parametrize("room", [0, 40_000, 1_000_000])
@pytest.mark.parametrize("version", [1, 2])
def test_an_upgrade_that_fills_the_disk_loses_nothing_and_is_done_once_there_is_room(home, version, room):
    old_library(home, version)
    with contextlib.closing(sqlite3.connect(home / "chats.sqlite")) as sql, sql:
        query = "SELECT chat, dropped, record FROM messages WHERE dropped IS NOT NULL AND position = 1"
        chat, dropped, record = sql.execute(query).fetchone()
        record = json.dumps(json.loads(record) | {"content": "x" * 100_000}).encode()
        rows = [(chat, dropped, record)] * 30  # more than SQLite's cache, so that it writes before the commit
        sql.executemany("INSERT INTO messages (chat, position, dropped, record) VALUES (?, 1, ?, ?)", rows)
    with full_disk(room, is_shown=False), Library() as library:
        before = library.load(chat), library.earlier_versions(chat)
        with pytest.raises(EdgespecError, match=r"their disk is full.*Free some space"):
            library.pin(chat)
    with Library() as library:
        assert (library.load(chat), library.earlier_versions(chat)) == before
        assert_upgraded(library)


@pytest.mark.parametrize(("version", "statement"), [(1, "INTO earlier"), (2, "COLUMN group_name"), (2, "COMMIT")])
def test_a_kill_in_the_upgrade_leaves_the_old_version_whole(home, version, statement):
    old_library(home, version)
    assert subprocess.run([sys.executable, "-c", KILLED_AT, statement]).returncode == -signal.SIGKILL
    with contextlib.closing(sqlite3.connect(home / "chats.sqlite")) as sql:
        assert sql.execute("PRAGMA user_version").fetchone() == (version,)
    with Library() as library:
        assert_upgraded(library)


def test_a_damaged_earlier_version_does_not_stop_the_upgrade(home):
    old_library(home, 2)
    with contextlib.closing(sqlite3.connect(home / "chats.sqlite")) as sql, sql:
        sql.execute("UPDATE messages SET record = x'00' WHERE dropped IS NOT NULL AND position = 1")
    with Library() as library:
        (saved,) = library.search("oops")
        assert len(library.load(saved.id).messages) == 6


@pytest.mark.parametrize("table", ["messages", "fragments", "pictures"])
def test_a_damaged_page_does_not_stop_the_upgrade(home, table):
    old_library(home, 2)
    with contextlib.closing(sqlite3.connect(home / "chats.sqlite")) as sql:
        (page,) = sql.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (table,)).fetchone()
        (size,) = sql.execute("PRAGMA page_size").fetchone()
    with (home / "chats.sqlite").open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(bytes(size))
    with Library() as library:
        assert "Owl 🦉" in [chat.title for chat in library.chats()]


def test_pins_and_groups():
    with Library() as library:
        one, two, three = ids(library.add_all(map(asking, "abc")))
        library.pin(one)
        for id, group in ((one, " Work\n"), (two, "Work"), (three, "été")):
            library.set_group(id, group)
        assert (ids(library.chats()), ids(library.chats(pinned_first=True))) == ([three, two, one], [one, three, two])
        assert (library.groups(), ids(library.chats(group="Work"))) == (["été", "Work"], [two, one])
        copy = library.duplicate(one)
        assert (copy.group, copy.pinned, library.get(one).pinned) == ("Work", False, True)
        library.rename_group("Work", "")
        library.delete(three)
        assert (library.groups(), ids(library.chats(group=""))) == ([], [copy.id, two, one])
        for wrong in (lambda: library.set_group(one, "g" * 101), lambda: library.rename_group("Work", "Play")):
            with pytest.raises(InputError, match="group"):
                wrong()


def test_a_title_that_was_given_stays_if_asked():
    with Library() as library:
        id = library.add(asking("a")).id
        for title in ("First", "Second"):
            library.rename(id, title, if_untitled=True)
        assert library.get(id).title == "First"


def test_a_long_file_is_written_once_searched_and_erased_with_its_last_chat(home):
    with Library() as library:
        one, two = ids(library.add_all([asking("Sum it up", REPORT), asking("", Attachment("a", "b"), REPORT, REPORT)]))
        library.revert(one, asking("Edited", REPORT))
        assert library.load(two) == asking("", Attachment("a", "b"), REPORT, REPORT)
        assert library.earlier_versions(one) == [asking("Sum it up", REPORT)]
        found = library.search("zurich")
        assert ids(found) == [two, one] and "Zürich" in found[0].snippet
        assert [chat.snippet[-9:] for chat in library.search("sum up")] == ["Sum it up"]
        library.delete(one)
        library.empty_trash()
        assert library.load(two).messages[0].files[-1] == REPORT
    assert len(stored_bytes(home)) < 3 * len(REPORT.text)  # the text, and the same folded for search
    with Library() as library:
        library.delete(two)
        library.empty_trash()
    assert not any(word in stored_bytes(home).lower() for word in (b"lorem", b"sum it up"))


def test_a_long_file_is_read_once_for_all_versions_and_keeps_its_pictures_in_place():
    content = Attachment.join("Before after", [REPORT])
    question = Message("user", content, images=[Picture(b"any")], image_places=(len(content) - 5,))
    with Library() as library:
        id = library.add(Conversation(messages=(question, Message("assistant", "So.")))).id
        library.revert(id, Conversation(messages=(question, Message("assistant", "No."))))
        assert library.load(id).messages[0] is library.earlier_versions(id)[0].messages[0] == question


def test_a_damaged_long_file_refuses_its_chat_until_it_is_attached_again(home):
    with Library() as library:
        id = library.add(asking("a", REPORT)).id
        with contextlib.closing(sqlite3.connect(home / "chats.sqlite")) as sql, sql:
            sql.execute("UPDATE file_parts SET data = zeroblob(length(data)) WHERE number = 1")
        with pytest.raises(StateError, match="attached files"):
            library.load(id)
        library.add(asking("b", REPORT))
        assert library.load(id) == asking("a", REPORT)


def test_a_chat_s_caches_hold_no_copy_of_its_files_and_it_knows_when_it_is_behind(tiny, home):
    with edgespec.load(tiny()) as session, Library() as library:
        chat = library.open(library.add(asking("a", Attachment("a", "lorem"))).id, session)
        chat.send("More", max_tokens=1)
        assert not library.is_behind(chat)
        library.revert(library.id_of(chat), asking("b"))
        assert library.is_behind(chat)
        library.leave(chat)
    (caches,) = home.rglob("*.edgespec")
    assert b"lorem" not in caches.read_bytes()
