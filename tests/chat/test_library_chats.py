"""The library with live chats: streaming, conflicts, failures and caches."""

import contextlib
import random
import resource
import sqlite3
from dataclasses import replace
from itertools import islice

import pytest

import edgespec
from edgespec import Library, Settings, StateError, UsageError
from tests.session.test_state_file import damage, record_end
from tests.tiny import END, make_model

# Plain letters, so that every token shows as text at once.
LETTERS = {"max_tokens": 8, "logit_bias": dict.fromkeys(b"abcdefgh", 30.0) | {END: -99.0}}


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with edgespec.load(make_model(tmp_path_factory.mktemp("model")), prefix_cache_bytes=0) as session:
        yield session


@pytest.fixture
def library():
    with Library() as library:
        yield library


@pytest.fixture
def other():
    with Library() as library:
        yield library


@pytest.fixture
def chat(library, session):
    with library.track(session.chat(**LETTERS)) as chat:
        yield chat


def texts(conversation):
    return [message.content for message in conversation.messages]


def test_each_chunk_is_stored_before_it_is_yielded(library, other, chat):
    chat.system = "Be brief."
    assert (library.id_of(chat), other.chats()) == (None, [])
    for stream in (lambda: chat.stream("Hi"), chat.continue_reply, lambda: chat.stream("More")):
        for _ in stream():
            assert texts(other.load(library.id_of(chat))) == texts(chat.conversation)
        assert other.load(library.id_of(chat)) == chat.conversation
    assert other.search(chat.messages[1].content) and not other.earlier_versions(library.id_of(chat))


@pytest.mark.parametrize("chunks", [0, 4])
def test_an_abandoned_reply_is_stored_with_its_tokens(library, chat, chunks):
    with contextlib.closing(chat.stream("Hi")) as stream:
        list(islice(stream, chunks))
    assert chat.messages[1].stats.generated_tokens == len(chat.messages[1].tokens) == max(0, chunks - 1)
    assert library.load(library.id_of(chat)) == chat.conversation


def test_opening_the_library_in_mid_reply_disturbs_nothing(library, chat, notices):
    for _ in chat.stream("Hi"):
        with Library() as opened:
            assert texts(opened.load(opened.latest().id)) == texts(chat.conversation)
    assert (len(library.chats()), notices()) == (1, [])


def test_whatever_an_edit_or_a_regeneration_drops_can_be_had_back(library, chat):
    rng, dropped = random.Random(0), []
    for step in range(25):
        action = rng.choice(["send", "send", "edit", "regenerate"]) if step else "send"
        if action == "send":
            chat.send(f"message {step}.")
            continue
        dropped.append(chat.messages)
        index = rng.randrange(0, len(chat.messages), 2)
        list(chat.regenerate() if action == "regenerate" else chat.edit(index, f"message {step}."))
    assert [version.messages for version in library.earlier_versions(library.id_of(chat))] == dropped[::-1]
    assert library.load(library.id_of(chat)) == chat.conversation
    said = [message.content for messages in (*dropped, chat.messages) for message in messages]
    for step in range(25):
        assert bool(library.search(f"{step}.")) == any(f"{step}." in text for text in said)


def test_a_rename_or_new_settings_from_elsewhere_outlast_a_streaming_reply(library, other, chat):
    for _ in islice(stream := chat.stream("Hi"), 3):
        other.rename(other.latest().id, "Mine")
        other.configure(other.latest().id, system="New", settings=Settings(top_k=2))
    list(stream)
    assert library.leave(chat)
    assert other.load(other.latest().id) == replace(
        chat.conversation, title="Mine", system="New", settings=Settings(top_k=2)
    )


def test_two_writers_of_one_chat_both_keep_everything(library, other, chat, session, notices):
    chat.send("Hi")
    with other.open(library.id_of(chat), session) as twin:
        list(zip(chat.stream("Left"), twin.stream("Right"), strict=True))
        assert library.load(library.id_of(chat)) == chat.conversation
        assert library.load(other.id_of(twin)) == twin.conversation
    assert ["separate saved chat" in sentence for sentence in notices()] == [True]


def test_a_deleted_chat_comes_back_only_for_a_new_message(library, other, chat):
    for _ in chat.stream("Hi"):
        other.delete(library.id_of(chat))
    assert other.chats() == []
    chat.send("Still here")
    assert other.load(other.latest().id) == chat.conversation
    other.delete(library.id_of(chat))
    other.empty_trash()
    chat.send("And here")
    assert other.load(other.latest().id) == chat.conversation


@contextlib.contextmanager
def locked(folder):
    with contextlib.closing(sqlite3.connect(folder / "chats.sqlite")) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@contextlib.contextmanager
def full(folder):
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((folder / "chats.sqlite-wal").stat().st_size, limit[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)


@pytest.mark.parametrize("trouble", [locked, full])
def test_a_failure_to_store_is_said_once_and_made_up_for(session, monkeypatch, home, notices, trouble):
    monkeypatch.setattr("edgespec.chat.library.database.LOCK_SECONDS", 0)
    with Library() as library, library.track(session.chat(**LETTERS)) as chat:
        chat.send("Hi")
        earlier = chat.conversation
        with trouble(home):
            assert [len(chat.send(text).text) for text in ("Two", "Three")] == [8, 8]
            assert library.load(library.id_of(chat)) == earlier
            assert ["not being stored" in sentence for sentence in notices()] == [True]
        assert library.leave(chat)
        assert library.load(library.latest().id) == chat.conversation


def test_leaving_writes_the_caches_and_opening_uses_them(library, session, home):
    chat = library.track(session.chat(**LETTERS))
    chat.send("Hi")
    assert not list(home.rglob("*.edgespec"))
    library.leave(chat)
    expected = chat.send("More")
    for saved in (library.latest(), library.duplicate(library.latest().id)):
        reply = library.open(saved.id, session).send("More")
        assert (reply.tokens, reply.stats.cached_tokens) == (expected.tokens, expected.stats.cached_tokens)
    with pytest.raises(UsageError, match="not tracked"):
        library.leave(chat)


def test_closing_the_library_leaves_its_chats(other, session):
    with Library() as library:
        chat = library.track(session.chat(**LETTERS))
        chat.send("Hi")
        with pytest.raises(UsageError, match="Another Library"):
            other.track(chat)
    assert other.open(other.latest().id, session).send("More").stats.cached_tokens


def test_a_chat_that_is_dropped_gives_up_its_place_in_the_session(library, chat, session, notices):
    chat.send("Hi")
    library.leave(chat)
    assert all(library.open(library.latest().id, session).context_tokens for _ in range(65))
    assert not notices()


def test_ctrl_c_while_the_caches_are_written_leaves_the_chat_tracked(library, chat, monkeypatch):
    def interrupt(path):
        raise KeyboardInterrupt

    chat.send("Hi")
    monkeypatch.setattr(chat, "save_caches", interrupt)
    with pytest.raises(KeyboardInterrupt):
        library.leave(chat)
    chat.send("More")
    assert library.load(library.id_of(chat)) == chat.conversation


def test_the_cap_evicts_the_least_recently_used_caches_and_no_text(library, chat, session, home, notices):
    chat.send("Hi")
    chat.save(home / "file")
    with Library(cache_bytes=int((home / "file").stat().st_size * 2.5)) as capped:
        ids = [capped.add(chat.conversation, caches=home / "file").id for _ in range(2)]
        capped.leave(capped.open(ids[0], session))
        ids.append(capped.add(chat.conversation, caches=home / "file").id)
        assert [capped.load(id) for id in ids] == [chat.conversation] * 3
        assert [capped.open(id, session).send("More").stats.cached_tokens > 0 for id in ids] == [True, False, True]
    with Library(cache_bytes=0) as off:
        off.leave(off.track(chat.branch()))
    assert not list(home.rglob("*.edgespec")) and not notices()


def test_a_ruined_cache_costs_only_time(library, chat, session, home, notices):
    chat.send("Hi")
    library.leave(chat)
    next(home.rglob("*.edgespec")).write_bytes(b"ruined")
    assert library.open(library.latest().id, session).send("More").tokens == chat.send("More").tokens
    assert ["read again" in sentence for sentence in notices()] == [True]


def test_a_thousand_damaged_files_resume_exactly_or_are_refused(tmp_path, notices):
    folder, path = make_model(tmp_path / "model", "lfm2"), tmp_path / "chat.edgespec"
    with edgespec.load(folder, draft=folder, prefix_cache_bytes=0) as session:
        chat = session.chat(draft_tokens=2, **LETTERS)
        chat.send("Hi")
        chat.save(path)
        data, conversation = path.read_bytes(), chat.conversation
        expected = chat.send("More", max_tokens=1, logprobs=3).logprobs[0].top
        outcomes = set()
        for seed in range(1000):
            changed, place = damage(data, random.Random(seed), within=2 * record_end(data) if seed % 2 else len(data))
            path.write_bytes(changed)
            if place < record_end(data):
                with pytest.raises(StateError):
                    session.resume(path)
                continue
            said = len(notices())
            with session.resume(path) as resumed:
                assert resumed.conversation == conversation
                assert len(notices()) == said + 1 or changed.startswith(data)
                if seed % 10 == 0:
                    reply = resumed.send("More", max_tokens=1, logprobs=3)
                    assert dict(reply.logprobs[0].top) == pytest.approx(dict(expected), abs=1e-3)
                    outcomes.add(reply.stats.cached_tokens > 0)
        assert outcomes == {True, False}
