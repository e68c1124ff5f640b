"""Files of format version 1 must open for ever. Those in version_1/ are never made again."""

import math
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import edgespec
from edgespec import Library, Settings
from edgespec.session.saving.state_file import read_state
from tests.tiny import END, make_model

FILES = Path(__file__).with_name("version_1")
SETTINGS = Settings(max_tokens=4, temperature=0.5, seed=7, logit_bias={97: 99.0, END: -math.inf})


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with edgespec.load(make_model(tmp_path_factory.mktemp("model"))) as session:
        yield session


def texts(conversation):
    return [message.content for message in conversation.messages]


def test_a_chat_resumes(session):
    chat = session.resume(FILES / "chat.edgespec")
    assert (chat.title, chat.system, chat.settings, texts(chat)) == ("Owl 🦉", "Brief.", SETTINGS, ["東京?", "aaaa"])
    assert (chat.messages[1].tokens, chat.messages[1].stats.generated_tokens) == ((97,) * 4, 4)
    resumed, fresh = (each.send("More", logit_bias={}) for each in (chat, session.chat(chat.conversation)))
    assert resumed.tokens == fresh.tokens


def test_a_sequence_resumes(session):
    sequence = session.resume_sequence(FILES / "sequence.edgespec")
    assert (bytes(sequence.tokens), sequence.settings.seed, sequence.reply.finish_reason) == (b"Onceaaaa", 7, "length")


def test_arrays_pass_their_checksums():
    state = read_state(FILES / "sequence.edgespec")
    assert sum(array.nbytes for array in state.read("target").values()) == state.sections["target"].size > 0


def test_a_library_opens_with_its_earlier_versions_and_a_reply_that_was_cut_off(session, home):
    shutil.copy(FILES / "chats.sqlite", home)
    with Library() as library:
        (saved,) = library.search("東京 aaa owl")
        assert [texts(version) for version in library.earlier_versions(saved.id)] == [["Oops", "aaaa"]]
        library.open(saved.id, session).send("More")
        assert texts(library.load(saved.id)) == ["東京?", "aaaa", "Cut", "aaa", "More", "aaaa"]


KILLED_AT = """
import os, signal, sqlite3, sys, edgespec
connect = sqlite3.connect

def watched(*arguments, **options):
    connection = connect(*arguments, **options)
    connection.set_trace_callback(lambda text: sys.argv[1] in text and os.kill(os.getpid(), signal.SIGKILL))
    return connection

sqlite3.connect = watched
edgespec.Library()
"""


@pytest.mark.parametrize("statement", ["CREATE TABLE shown", "PRAGMA user_version =", "COMMIT", "UPDATE messages"])
def test_a_kill_while_a_library_is_upgraded_loses_nothing(home, statement):
    shutil.copy(FILES / "chats.sqlite", home)
    assert subprocess.run([sys.executable, "-c", KILLED_AT, statement]).returncode == -signal.SIGKILL
    with Library() as library:
        (saved,) = library.search("東京 aaa owl")
        assert texts(library.load(saved.id)) == ["東京?", "aaaa", "Cut", "aaa"]
        assert [texts(version) for version in library.earlier_versions(saved.id)] == [["Oops", "aaaa"]]
        library.empty_trash()  # which needs the new tables
