import json
import os
import pty
import select
import shutil
import signal
import sqlite3
import subprocess
import tempfile
from contextlib import closing, suppress

import pytest

from edgespec import Library, Settings, import_conversations, load
from tests.chat.test_importing import CHATGPT, TURNS
from tests.cli.conftest import ENDLESS, assert_refused


@pytest.fixture
def chat(edgespec, model):
    def call(*lines, flags=()):
        result = edgespec("chat", "-m", model, "--max-tokens", 6, *ENDLESS, *flags, stdin="\n".join(lines))
        assert result.status == 0, result.err
        return result

    return call


def stored():
    with Library() as library:
        return [library.load(saved.id) for saved in library.chats()]


def questions():
    return [[message.content for message in each.messages if message.role == "user"] for each in stored()]


def test_a_continued_chat_is_the_uninterrupted_one_and_reuses_its_cache(chat, edgespec, model):
    assert "no saved chat" in chat("Hi", flags=["--continue", "--system", "S", "--temp", 1, "--seed", 1]).err
    assert "cached" in edgespec("chat", "--continue", stdin="More\n").err
    (saved,) = stored()
    with load(model) as session:
        whole = session.chat(system="S", **saved.settings.to_dict())
        assert [reply.tokens for reply in saved.messages[1::2]] == [tuple(whole.send(t).tokens) for t in ("Hi", "More")]
    assert_refused(edgespec("chat", "--open", 9), "no saved chat")


def test_a_new_chat_starts_from_the_models_own_settings(edgespec, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20}')
    edgespec("chat", "-m", folder, "--top-k", 5, "--max-tokens", 2, stdin="Hi")
    assert stored()[0].settings == Settings(temperature=0.6, top_k=5, max_tokens=2)


def test_no_store_writes_nothing_of_the_chat(chat, home):
    chat("my secret", "/new", "my secret", "/branch", "/versions", flags=["--no-store"])
    assert not [path for path in home.rglob("*") if path.is_file() and b"secret" in path.read_bytes()]
    assert not (home / "chats.sqlite").exists()
    chat("Hi")
    assert "1. user\nHi" in chat("my secret", flags=["--no-store", "--continue"]).err
    assert questions() == [["Hi"]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_lines_become_messages(edgespec, model, encoding):
    lines = ["one\\", "twö", "", "/usr/bin is a folder", "//help me", "/quit", "unsent"]
    edgespec("chat", "-m", model, "--max-tokens", 1, stdin="\r\n".join(lines).encode(encoding))
    assert questions() == [["one\ntwö", "/usr/bin is a folder", "/help me"]]


def test_edits_keep_what_they_replace(chat):
    chat("one", "two", "/edit 2 and 2", "/retry", "/continue", "/edit #1 first")
    assert questions() == [["first"]]
    chat("/versions 1", "/branch 2", "other", flags=["-c"])
    assert questions() == [["one", "other"], ["one", "2 and 2"], ["first"]]
    assert len(stored()[1].messages[-1].tokens) == 12


def test_chats_are_pinned_and_grouped_by_commands(chat):
    said = chat("/pin", "apples", "/group Fruit", "/new", "cars", "/pin 1", "/groups", "/list").err
    assert "not stored" in said and said.rindex("apples [pinned, Fruit]") < said.rindex("cars")
    said = chat("/unpin 1", "/groups Fruit").err
    assert said.count("apples [Fruit]") == 2 and "cars" not in said


def test_saved_chats_are_managed_by_commands(chat):
    chat("apples", "/title Fruit", "/set temp=.5", "/set stop a b", "/set max-tokens 3", "/system S", "/new", "cars")
    assert "Fruit" in chat("/search APPLE").err and "cars" in chat("/list").err
    chat("/open 1", "pears", "/set stop", "/delete 2")
    assert (stored()[0].system, stored()[0].settings.temperature, stored()[0].settings.stop) == ("S", 0.5, ())
    assert questions() == [["apples", "pears"]]
    chat("/restore 2", "/open 1", "/delete", "boats")
    assert questions() == [["boats"], ["cars"]]


def test_chats_are_saved_to_files_and_imported(chat, tmp_path):
    (tmp_path / "two.json").write_text(json.dumps([CHATGPT] * 2))
    chat("Hi", "/save a b.md", "/save 'a.edgespec'", flags=["--no-store"])
    assert "## User\n\nHi" in (tmp_path / "a b.md").read_text()
    assert "cached" in chat("/import two.json", "/import a.edgespec", "More").err
    assert "cached" in chat("Again", flags=["--resume", "a.edgespec"]).err
    assert (questions()[:2], stored()[2].messages) == ([["Hi", "Again"], ["Hi", "More"]], TURNS)


def test_a_mistaken_command_is_explained_and_the_chat_goes_on(chat):
    mistakes = "/nope,/retry,/continue,/edit x,/open,/open x,/open 7,/delete,/versions 1,/branch 5,/title,/set nope 1"
    mistakes = [*mistakes.split(","), "/set top_p 2", "/save ~nobody0/a", "/import absent", "x" * 50_001]
    result = chat(*mistakes, "Hi")
    assert len(result.err.strip().splitlines()) == len(mistakes) + 3
    assert questions() == [["Hi"]]
    assert "/versions" in chat("/help").err


def test_a_library_that_cannot_be_opened_does_not_prevent_chatting(chat, home):
    (home / "chats.sqlite").write_text("not a database" * 99)
    result = chat("Hi")
    assert "not stored" in result.err and "tokens/s" in result.err


def test_a_chat_that_the_library_cannot_take_is_left_in_a_file(chat, home, monkeypatch, tmp_path):
    monkeypatch.setattr("edgespec.chat.library.database.LOCK_SECONDS", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Library().close()
    with closing(sqlite3.connect(home / "chats.sqlite")) as other:
        other.execute("BEGIN IMMEDIATE")
        result = chat("Hi")
    (rescued,) = tmp_path.glob("*/*.edgespec")
    assert str(rescued) in result.err
    assert import_conversations(rescued)[0][0].messages[1].content + "\n" == result.out


def test_a_killed_chat_keeps_all_that_it_showed(start, model):
    process = start("chat", "-m", model, "--logit-bias", "65=99", stdin=subprocess.PIPE)
    process.stdin.write(b"Hi\n")
    process.stdin.flush()
    shown = process.stdout.read(40)
    process.kill()
    shown += process.stdout.read()
    reply = stored()[0].messages[-1]
    assert reply.content.startswith(shown.decode()) and reply.finish_reason == "cancelled"
    with Library() as library:
        assert library.search("a" * 40)


def test_on_a_terminal_lines_are_edited_and_ctrl_c_stops_only_the_reply(start, model):
    ours, theirs = pty.openpty()
    process = start("chat", "-m", model, "--logit-bias", "65=99", stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)

    def wait_for(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 300)[0], seen
            seen += os.read(ours, 1)

    editing = b"\x1b[?2004h"  # the editor turns bracketed paste on
    wait_for(editing)
    os.write(ours, b"dropped\x03")
    wait_for(editing)
    os.write(ours, b"also dropped")
    wait_for(b"also dropped")
    process.send_signal(signal.SIGINT)
    wait_for(editing)
    os.write(ours, b"ne\x01o\x05\x1b\rtwo\\\r\x1b[200~3\r4\x1b[201~\r")
    wait_for(b"AAAA")
    process.send_signal(signal.SIGINT)
    wait_for(editing)
    os.write(ours, b"\x04")
    with suppress(OSError):  # how Linux reports that the other end has closed
        while os.read(ours, 1024):
            pass
    assert process.wait() == 0
    os.close(ours)
    assert (questions(), stored()[0].messages[1].finish_reason) == ([["one\ntwo\n3\n4"]], "cancelled")
