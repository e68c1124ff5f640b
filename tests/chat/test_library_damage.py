"""A damaged chat is refused with its cause, the others open, and nothing comes back changed."""

import contextlib
import random
import sqlite3
from dataclasses import replace

import pytest

from edgespec import Conversation, Library, Message, Picture, StateError
from edgespec.notices import said_once

PAGE, SECTOR = 4096, 512
PICTURE = Picture(random.Random(0).randbytes(6000))


def chat(number):
    question = Message("user", f"question {number} " + "lorem " * 30, images=(PICTURE,) if number == 2 else ())
    answer = Message("assistant", "ipsum " * (900 if number == 3 else 30))
    return Conversation(messages=(question, answer), system="Be brief. " * 40, title="t" * 900 if number == 4 else "")


CHATS = {number: chat(number) for number in range(1, 13)}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The bytes of a library that holds CHATS, and the root page of each of its tables and indexes."""
    folder = tmp_path_factory.mktemp("whole")
    with Library(folder) as library:
        library.add_all([replace(CHATS[1], messages=(Message("user", "at first"),)), *list(CHATS.values())[1:]])
        library.revert(1, CHATS[1])
    with contextlib.closing(sqlite3.connect(folder / "chats.sqlite")) as sql:
        roots = dict(sql.execute("SELECT name, rootpage FROM sqlite_master"))
    return (folder / "chats.sqlite").read_bytes(), roots


def overwritten(folder, data, start, junk):
    (folder / "chats.sqlite").write_bytes(data[:start] + junk + data[start + len(junk) :])
    return Library(folder)


def zeroed(folder, data, start, size):
    return overwritten(folder, data, start, bytes(size))


def refused(library):
    """The chats that are refused. All the others must be whole."""
    numbers = set()
    for number, conversation in CHATS.items():
        try:
            assert library.load(number) == conversation
        except StateError as error:
            assert f"Saved chat {number} is damaged: " in str(error)
            numbers.add(number)
    return numbers


@pytest.mark.parametrize("size", [PAGE, SECTOR])
def test_with_any_part_zeroed_each_chat_is_listed_and_is_whole_or_refused(whole, tmp_path, size):
    data, roots = whole
    vital = {1, roots["chats"], roots["messages"]}
    starts = [start for start in range(PAGE, len(data), size) if any(data[start : start + size])]
    counts = set()
    for start in starts:
        with zeroed(tmp_path, data, start, size) as library:
            assert sorted(each.id for each in library.chats()) == list(CHATS)
            lost = refused(library)
            assert len(lost) < len(CHATS) or start // PAGE + 1 in vital
            assert {each.id for each in library.search("lorem ipsum")} >= CHATS.keys() - lost
            counts.add(len(lost))
    assert {0, 1} < counts


@pytest.mark.parametrize(("text", "number"), [(b"ipsum " * 200, 3), (b"t" * 900, 4)], ids=["message", "title"])
def test_text_with_a_sector_of_erased_flash_in_it_is_refused(whole, tmp_path, text, number):
    with overwritten(tmp_path, whole[0], whole[0].index(text), b"\xff" * SECTOR) as library:
        assert refused(library) == {number}


def test_no_later_write_hides_a_loss_or_adds_to_it(whole, tmp_path):
    data, _ = whole
    for start in range(PAGE, len(data), PAGE):
        with zeroed(tmp_path, data, start, PAGE) as library:
            lost = refused(library)
            for number in lost:
                with pytest.raises(StateError, match="damaged"):
                    library.revert(number, CHATS[5])
            for write in (lambda: library.add(CHATS[5]), library.empty_trash):
                with contextlib.suppress(StateError):
                    write()
        with Library(tmp_path) as library:
            assert refused(library) == lost


def test_a_write_into_a_page_with_random_bytes_loses_neither_its_own_chat_nor_another(whole, tmp_path):
    data, _ = whole
    last_page = data.index(b'"question 12 ') // PAGE * PAGE  # of the messages, where new ones go
    for start in range(last_page, last_page + PAGE, SECTOR):
        with overwritten(tmp_path, data, start, random.Random(0).randbytes(SECTOR)) as library:
            lost, added = refused(library), []
            with contextlib.suppress(StateError):
                added = library.add_all([CHATS[5]] * 4)
            assert refused(library) == lost
            assert [library.load(each.id) for each in added] == [CHATS[5]] * len(added)


def test_damage_to_the_first_page_never_shows_an_empty_library(whole, tmp_path):
    starts = [start for start in range(0, PAGE, SECTOR) if any(whole[0][start : start + SECTOR])]
    assert starts
    for start in starts:
        with contextlib.suppress(StateError), zeroed(tmp_path, whole[0], start, SECTOR) as library:
            assert len(library.chats()) == len(CHATS)


@pytest.mark.parametrize("name", ["chats_by_time", "messages_in_order", "search_data", "sqlite_autoindex_pictures_1"])
def test_a_damaged_index_costs_no_chat(whole, tmp_path, name):
    data, roots = whole
    with zeroed(tmp_path, data, (roots[name] - 1) * PAGE, PAGE) as library:
        assert not refused(library)
        assert [each.id for each in library.chats(limit=2, offset=1)] == [11, 10]
        assert [(each.id, each.snippet[:11]) for each in library.search("question 11")] == [(11, "question 11")]
        assert [version.messages[0].content for version in library.earlier_versions(1)] == ["at first"]


@pytest.mark.parametrize("junk", [b"\xff" * SECTOR, random.Random(0).randbytes(SECTOR)], ids=["flash", "random"])
def test_search_finds_a_word_whose_place_in_the_index_is_overwritten(tmp_path, junk):
    words = ["".join(random.Random(number).choices("abcdefghijklmnop", k=7)) for number in range(600)]
    with Library(tmp_path) as library:
        library.add(Conversation(messages=(Message("user", " ".join(words).upper()),)))
    with contextlib.closing(sqlite3.connect(tmp_path / "chats.sqlite")) as sql:
        (block,) = sql.execute("SELECT block FROM search_data ORDER BY length(block) DESC").fetchone()
    data = (tmp_path / "chats.sqlite").read_bytes()
    for part in (block[1000:1040], words[400].encode()):  # of the trigrams, and of the text that they lead to
        with overwritten(tmp_path, data, data.index(part), junk) as library:
            assert all(library.search(" ".join(words[start : start + 60])) for start in range(0, 600, 60))


def test_damage_that_is_read_around_is_said_once(whole, tmp_path, notices):
    said_once.clear()
    with zeroed(tmp_path, whole[0], (whole[1]["messages_in_order"] - 1) * PAGE, PAGE) as library:
        assert not refused(library)
    assert ["partly damaged" in sentence for sentence in notices()] == [True]


def test_a_damaged_picture_is_named_and_is_mended_by_adding_it_again(whole, tmp_path):
    with zeroed(tmp_path, whole[0], whole[0].index(PICTURE.data[-200:]), 100) as library:
        with pytest.raises(StateError, match="chat 2 is damaged: one of its pictures"):
            library.load(2)
        library.add(CHATS[2])
        assert not refused(library)


def test_a_reply_that_was_left_in_pieces_is_not_joined_with_some_missing(tmp_path):
    path, unfinished = tmp_path / "chats.sqlite", Message("assistant", "", finish_reason="cancelled")
    with Library(tmp_path) as library:
        library.add_all([Conversation(messages=(unfinished,)), CHATS[5]])
    with contextlib.closing(sqlite3.connect(path)) as sql, sql:
        sql.executemany("INSERT INTO fragments VALUES (NULL, 1, ?, x'')", [(b"piece%d " % n,) for n in range(150)])
    data = path.read_bytes()
    with zeroed(tmp_path, data, data.index(b"piece70 ") // SECTOR * SECTOR, SECTOR) as library:
        assert library.load(2) == CHATS[5]
        with pytest.raises(StateError, match="the end of an unfinished reply"):
            library.load(1)
