"""An erased chat is in no byte of any file of the library."""

import random
import sqlite3
import time
from contextlib import closing

import pytest

import edgespec
from edgespec import Conversation, EdgespecError, Library, Message, Picture
from tests.tiny import END

SECRET = "鼠麒麟"  # one trigram, whose first byte no other word here shares, so the search index holds it whole
KEPT = Conversation(messages=(Message("user", "an ordinary chat"),))


def holding(folder, *needles):
    needles = [needle.encode() if isinstance(needle, str) else needle for needle in needles]
    files = {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return {name for name, data in files.items() if any(needle in data for needle in needles)}


@pytest.fixture(autouse=True)
def sqlite_keeps_freed_bytes(monkeypatch):
    """As it does by default on macOS, but not on Debian."""
    connect = sqlite3.connect

    def plain(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA secure_delete = OFF")
        return connection

    monkeypatch.setattr(sqlite3, "connect", plain)


def test_no_text_title_version_or_picture_is_left_while_others_have_the_library_open(tmp_path):
    picture = Picture(random.Random(0).randbytes(9000))
    first = Message("user", f"{SECRET} at first " * 2000, images=(picture,))
    with Library(tmp_path) as library, Library(tmp_path) as other:
        kept, saved = library.add_all([KEPT, Conversation(messages=(first,), title=SECRET, system=SECRET)])
        library.revert(saved.id, Conversation(messages=(Message("user", f"{SECRET} edited"),)))
        library.delete(saved.id)
        assert other.search("ordinary") and holding(tmp_path, SECRET) and holding(tmp_path, picture.data[:99])
        library.empty_trash()
        assert not holding(tmp_path, SECRET, picture.data[:99], picture.data[-99:])
        assert other.load(kept.id) == KEPT and [each.id for each in other.search("ordinary")] == [kept.id]


@pytest.mark.parametrize("still_open", [False, True])
def test_a_streamed_reply_and_its_cache_are_erased(tiny, tmp_path, still_open):
    with edgespec.load(tiny()) as session, Library(tmp_path) as library:
        chat = library.track(session.chat())
        reply = chat.send(SECRET, max_tokens=40, logit_bias={ord("q"): 99, END: -99})
        library.delete(library.id_of(chat))
        if not still_open:
            library.leave(chat)
            (tmp_path / "cache" / "chats" / ".edgespec-killed.partial").write_text(SECRET)
            assert (tmp_path / "cache" / "chats" / "1.edgespec").exists()  # with its text as token ids
        library.empty_trash()
    assert reply.text == "q" * 40 and not holding(tmp_path, SECRET, "q" * 8)


def test_text_that_an_earlier_release_left_in_free_pages_goes_with_the_old_trash(tmp_path, monkeypatch):
    with Library(tmp_path) as library:
        library.delete(library.add(KEPT).id)
    with closing(sqlite3.connect(tmp_path / "chats.sqlite", isolation_level=None)) as sql:
        sql.execute("INSERT INTO fragments VALUES (1, 1, ?, x'')", (SECRET.encode() * 9000,))
        sql.execute("DELETE FROM fragments WHERE id = 1")
    assert holding(tmp_path, SECRET)
    later = time.time() + 31 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    with Library(tmp_path):
        assert not holding(tmp_path, SECRET)


def test_an_erasure_that_a_reader_holds_up_says_so_and_is_finished_at_the_next_opening(tmp_path, monkeypatch):
    monkeypatch.setattr("edgespec.chat.library.database.LOCK_SECONDS", 0)
    with Library(tmp_path) as library, closing(sqlite3.connect(tmp_path / "chats.sqlite")) as reader:
        library.delete(library.add(Conversation(title=SECRET)).id)
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM chats").fetchall()
        with pytest.raises(EdgespecError, match="traces of their text remain"):
            library.empty_trash()
        reader.rollback()
        assert holding(tmp_path, SECRET)
        with Library(tmp_path):
            assert not holding(tmp_path, SECRET)


def test_sqlite_is_told_to_flush_the_drive_of_a_mac(tmp_path, monkeypatch):
    connect, connections = sqlite3.connect, []
    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: connections.append(connect(*a, **k)) or connections[-1])
    with Library(tmp_path):
        (sql,) = connections
        assert [sql.execute(f"PRAGMA {name}").fetchone()[0] for name in ("fullfsync", "checkpoint_fullfsync")] == [1, 1]
