"""The library as text alone. test_library_chats.py has it with live chats."""

import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from edgespec import Conversation, InputError, Library, Message, Settings, StateError, UsageError
from tests.chat.test_json_form import FULL


def talk(*texts, **more):
    messages = (Message(("user", "assistant")[turn % 2], text) for turn, text in enumerate(texts))
    return Conversation(messages=tuple(messages), **more)


def titles(chats):
    return [chat.title for chat in chats]


@pytest.fixture
def library():
    with Library() as library:
        yield library


def test_a_conversation_comes_back_equal_in_a_private_file(library, home):
    conversation = replace(FULL, title="a\0b \ud83e")
    saved = library.add(conversation)
    assert (saved.title, saved.model, saved.message_count) == (conversation.title, "m", 2)
    with Library(home) as other:
        assert other.load(saved.id) == conversation
    assert (home / "chats.sqlite").stat().st_mode & 0o077 == 0


def test_a_chat_is_configured_without_a_model(library):
    saved = library.add(FULL)
    library.configure(saved.id, system=None, settings=Settings(top_k=3))
    assert library.configuration(saved.id) == Conversation(settings=Settings(top_k=3))
    assert library.load(saved.id) == replace(FULL, system=None, settings=Settings(top_k=3))


def test_chats_are_listed_newest_first_in_pages(library):
    assert library.latest() is None
    saved = library.add_all(talk(f"  chat\n{number}") for number in range(5))
    library.rename(saved[2].id, "renamed")
    assert titles(library.chats(limit=2, offset=1)) == ["chat 3", "renamed"]
    assert library.latest() == library.get(saved[4].id)


@pytest.mark.parametrize(
    ("query", "found"),
    [
        *[(query, ["tea"]) for query in ("CAFE", "afé", "東京", "京", "東京タワー", "strasse 東京", "tea lait", "🦉")],
        *[(query, ["code"]) for query in ('"hi"', "a%_b", "NEAR(x*", "' OR", "-x:y", "%", "after\0nul", "\ud83e nul")],
        *[
            (query, [])
            for query in ("tea NEAR", "a%b", "c_f", "zz", "xnul", "afterter", " ".join(map(str, range(5000))))
        ],
        (" ", ["code", "tea"]),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_search_finds_every_word_as_plain_text(library, query, found):
    library.add(talk("Café au lait, Straße", "東京タワーです🦉", title="tea"))
    library.add(talk('say "hi" a%_b NEAR(x* \' OR -x:y', "\ud83e after\0nul", title="code"))
    assert titles(library.search(query)) == found


def test_a_snippet_shows_the_match_as_it_was_written(library):
    library.add(talk("Hi", "ß" * 300 + " The\nNeedle " + "x" * 300))
    (found,) = library.search("needle")
    assert "The Needle" in found.snippet and len(found.snippet) < 120


def test_a_duplicate_is_a_chat_of_its_own(library):
    saved = library.add(talk("Hi", "Hello"))
    copy = library.duplicate(saved.id)
    library.delete(saved.id)
    library.empty_trash()
    assert library.load(copy.id) == talk("Hi", "Hello", title="Hi (copy)")
    assert titles(library.search("hello")) == ["Hi (copy)"]


def test_a_deleted_chat_can_be_restored_for_thirty_days(library, monkeypatch):
    saved, now = library.add(talk("secret")), time.time()
    library.delete(saved.id)
    assert library.chats() == library.search("secret") == []
    library.restore(saved.id)
    assert library.chats() == [saved]
    library.delete(saved.id)
    for days, left in ((29, [saved]), (31, [])):
        monkeypatch.setattr(time, "time", lambda days=days: now + days * 86400)
        with Library() as later:
            assert later.chats(deleted=True) == left
    assert library.add(talk("new")).id != saved.id


def test_misuse_is_a_clear_error(library):
    for id in (1, 2**70, "1"):
        with pytest.raises(InputError, match="no saved chat"):
            library.rename(id, "x")
    with pytest.raises(InputError, match="limit"):
        library.chats(limit=-1)
    with ThreadPoolExecutor(1) as pool, pytest.raises(UsageError, match="another thread"):
        pool.submit(library.chats).result()
    library.close()
    with pytest.raises(UsageError, match="closed"):
        library.chats()


def test_a_newer_or_foreign_database_is_refused_unchanged(home):
    path = home / "chats.sqlite"
    with closing(sqlite3.connect(path)) as newer:
        newer.execute("PRAGMA user_version = 99")
    for data, reason in ((path.read_bytes(), "version 99.*Upgrade"), (b"my notes" * 99, "move it aside")):
        path.write_bytes(data)
        with pytest.raises(StateError, match=reason):
            Library()
        assert path.read_bytes() == data


def test_processes_create_and_fill_one_library_at_once_without_mlx():
    script = """
import sys, edgespec
input()
library = edgespec.Library()
for _ in range(20):
    library.add(edgespec.Conversation(messages=(edgespec.Message("user", "Hi"),)))
    library.search("hi", limit=1)
assert "mlx.core" not in sys.modules
"""
    writers = [subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) for _ in range(3)]
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    with Library() as library:
        assert len(library.chats()) == 60
