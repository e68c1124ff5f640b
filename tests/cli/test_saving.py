import json
import tempfile
from pathlib import Path

import pytest

import edgespec as library
from edgespec import Conversation, Message, export_conversation, import_conversations
from tests.chat.test_full_disk import full_disk
from tests.chat.test_importing import CHATGPT
from tests.cli.conftest import assert_refused

OTHERS = {"notes.txt": "My notes\n", "notes.md": "# Notes\n\n## Users\n", "a.json": json.dumps([CHATGPT]), "a": "x"}


def questions(path):
    return [message.content for message in import_conversations(path)[0][0].messages if message.role == "user"]


def test_a_file_of_another_kind_is_never_replaced(edgespec, model):
    export_conversation(Conversation(messages=(Message("user", "Hi"),)), "chat.edgespec")
    for name, text in OTHERS.items():
        Path(name).write_text(text)
        assert_refused(edgespec("generate", "Hi", "-m", "no/model", "--save", name), f"{name} exists")
        assert_refused(edgespec("state", "chat.edgespec", "-o", name, "--to", "json"), f"{name} exists")
    said = edgespec("chat", "-m", model, stdin="\n".join(f"/save {name}" for name in OTHERS)).err
    assert said.count(" exists, and is not") == len(OTHERS)
    assert {name: Path(name).read_text() for name in OTHERS} == OTHERS


def test_an_empty_file_or_one_of_the_same_kind_is_replaced(edgespec, model):
    Path("a.md").touch()
    saves = ["/save a.md", "/save a.json", "/save a"]
    for question in ("one", "two"):
        edgespec("chat", "-m", model, "--max-tokens", 1, stdin="\n".join([question, "/title T", *saves, *saves]))
    assert questions("a") == questions("a.json") == ["two"] and "two" in Path("a.md").read_text()
    assert len(list(Path().iterdir())) == 3


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_two_commands_that_carry_on_one_file_both_keep_their_turn(edgespec, answer, model, monkeypatch, command):
    answer("first", "--save", "a.edgespec")
    stream = library.Chat.stream

    def overtaken(chat, *arguments, **options):
        theirs = Conversation(messages=(*chat.messages, Message("user", "theirs")))
        export_conversation(theirs, "a.edgespec")
        return stream(chat, *arguments, **options)

    monkeypatch.setattr(library.Chat, "stream", overtaken)
    flags = ["ours", "--save", "a.edgespec"] if command == "generate" else []
    typed = "ours\n/save a.edgespec\n/save a.edgespec" if command == "chat" else ""
    result = edgespec(command, "--resume", "a.edgespec", *flags, stdin=typed)
    assert result.status == 0 and result.err.count("so this goes to a-2.edgespec") == 1
    assert (questions("a.edgespec"), questions("a-2.edgespec")) == (["first", "theirs"], ["first", "ours"])


def test_a_chat_begun_on_a_full_disk_is_left_in_a_file(edgespec, model, home, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with full_disk(room=4000):  # for the text, but not for a page of the library
        result = edgespec("chat", "-m", model, "--max-tokens", 1, stdin="Hi")
    (rescued,) = tmp_path.glob("*/*.edgespec")
    assert f"the disk that holds {home} is full" in result.err and str(rescued) in result.err
    assert questions(rescued) == ["Hi"]
