"""-q, -f, -s, /attach and /model."""

import json
import shutil

import pytest

from edgespec import Attachment, Library, load
from tests.cli.conftest import ENDLESS, assert_refused
from tests.pdfs import make_pdf
from tests.tiny import make_model


def chat(edgespec, model, *lines, flags=()):
    result = edgespec("chat", "-m", model, "--max-tokens", 4, *ENDLESS, *flags, stdin="\n".join(lines))
    assert result.status == 0, result.err
    return result


def only_chat():
    with Library() as library:
        (saved,) = library.chats()
        return library.load(saved.id)


def test_quiet_leaves_only_the_answer_and_errors(edgespec, model):
    command = ("generate", "-m", model, "--max-tokens", 4, *ENDLESS, "--draft", model, "Fix this.")
    quiet, usual = edgespec(*command, "-q", stdin="text\n"), edgespec(*command, stdin="text\n")
    assert (quiet.status, quiet.out, quiet.err) == (0, usual.out, "")
    assert "no smaller than the target" in usual.err and "tokens/s" in usual.err
    assert_refused(edgespec(*command, "-q", "-f", "absent.txt"), "absent.txt")
    assert chat(edgespec, model, "Hi", "/system Brief", flags=["-q"]).err == "Brief\n"


def test_files_and_piped_text_go_before_the_prompt(edgespec, answer, tmp_path):
    (tmp_path / "notes.txt").write_bytes("\ufeffOne\r\nTwo\r\n".encode())
    make_pdf(tmp_path / "paper.pdf", "A finding")
    answer("Sum up", "-s", "Brief", "-f", "notes.txt", "-f", "paper.pdf", "--save", "out.edgespec", stdin="Piped")
    system, asked, _ = json.loads(edgespec("state", "out.edgespec", "--to", "json").out)["messages"]
    files = Attachment("notes.txt", "One\nTwo"), Attachment("paper.pdf", "A finding")
    assert (system["content"], Attachment.split(asked["content"])) == ("Brief", ("Piped\n\nSum up", files))
    assert asked["content"].endswith("Sum up")
    assert answer("-f", "notes.txt")["tokens"]
    assert_refused(edgespec("generate", "-f", "notes.txt", "--input", "notes.txt"), "--file")


def test_attached_files_go_with_the_next_message_only(edgespec, model, tmp_path):
    for name in ("a.txt", "b c.md"):
        (tmp_path / name).write_text("Secret")
    lines = "/attach absent", "/attach b\\ c.md", "What?", "Why?", "/history"
    result = chat(edgespec, model, *lines, flags=["-f", "a.txt"])
    assert "[a.txt, 6 characters] [b c.md, 6 characters]\nWhat?" in result.err and "Secret" not in result.err
    first, _, second, _ = only_chat().messages
    assert (first.content.count("Secret"), second.content) == (2, "Why?")


def test_an_edit_keeps_the_files_of_its_message(edgespec, model, tmp_path):
    (tmp_path / "a.txt").write_text("Secret")
    chat(edgespec, model, "What?", "/edit Why?", "/edit", flags=["-f", "a.txt"])
    assert Attachment.split(only_chat().messages[0].content) == ("Why?", (Attachment("a.txt", "Secret"),))


def test_what_the_model_no_longer_sees_is_said_after_each_reply_and_on_reopening(edgespec, tmp_path):
    short = make_model(tmp_path / "short", max_position_embeddings=400)
    for name in "ab":
        (tmp_path / name).write_text(name * 200)
    sentence = "no longer sees its first 2 messages or the file a."
    said = chat(edgespec, short, "One", "/attach b", "Two", "Three", flags=["-f", "a"]).err
    assert [sentence in after for after in said.split("| prompt")[2:]] == [True, True]
    assert sentence in chat(edgespec, short, flags=["-c"]).err
    history = chat(edgespec, short, "/history", flags=["-c"]).err
    assert "2. assistant (out of view)\n" in history and "3. user\n" in history


def test_another_model_carries_the_chat_on_with_its_own_advice_and_drafter(edgespec, model, tmp_path):
    first, second = shutil.copytree(model, tmp_path / "first"), make_model(tmp_path / "second", seed=1)
    (first / "generation_config.json").write_text('{"temperature": 0.3, "top_k": 5}')
    (second / "generation_config.json").write_text('{"temperature": 0.9}')
    lines = "One", "/model second", "Two", "/set", "/model first", "/model second"
    result = chat(edgespec, first, *lines, flags=["--draft", model, "--top-p", 0.5])
    assert f"with {second}, drafted by ngram." in result.err and f"with {first}, drafted by model." in result.err
    saved = only_chat()
    assert (saved.model, len(saved.messages)) == (str(second), 4)
    assert (saved.settings.temperature, saved.settings.top_p, "top_k" in saved.settings.to_dict()) == (0.9, 0.5, False)


@pytest.mark.parametrize("flags", [[], ["--no-store"]])
def test_a_model_that_cannot_be_loaded_leaves_the_chat_as_it_was(edgespec, hub, model, tmp_path, flags):
    (shutil.copytree(model, tmp_path / "broken") / "tokenizer.json").write_text("{")
    result = chat(edgespec, model, "One", "/model nothing", "/model broken", "Two", "/model", "/history", flags=flags)
    for said in ("is named nothing", "tokenizer in", f"Chatting with {model},", "3. user\nTwo"):
        assert said in result.err
    assert flags or len(only_chat().messages) == 4


@pytest.mark.parametrize("flags", [[], ["--no-store"]])
def test_a_load_that_is_interrupted_brings_back_the_model_and_its_chat(edgespec, model, tiny, monkeypatch, flags):
    def interrupt_the_second(name, **options):
        if name == str(tiny(seed=1)):
            raise KeyboardInterrupt
        return load(name, **options)

    monkeypatch.setattr("edgespec.chat.pool.load", interrupt_the_second)
    result = chat(edgespec, model, "One", f"/model {tiny(seed=1)}", "Two", "/model", "/history", flags=flags)
    for said in ("Interrupted.", f"Chatting with {model},", "3. user\nTwo"):
        assert said in result.err
    assert flags or len(only_chat().messages) == 4
