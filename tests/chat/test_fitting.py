"""A chat that outgrows the context gives up its turns first, then room for the reply, and its files last."""

from dataclasses import replace

import pytest

import edgespec
from edgespec import Attachment, Conversation, Library, Message
from tests.chat.test_chat import SETTINGS, computed, fresh, last

CONTEXT = 1024  # a token is a byte
PAPER, NOTES = Attachment("paper.pdf", "P" * 800), Attachment("notes.txt", "N" * 40)


@pytest.fixture
def session(tiny, request):
    with edgespec.load(tiny(getattr(request, "param", "llama"), max_position_embeddings=CONTEXT)) as session:
        yield session


def prompt_of(session, chat):
    return session.decode(chat._replier.sequence.state.tokens)


def outgrown(session, *files):
    chat = session.chat(**SETTINGS)
    chat.send(Attachment.join("question 0", files))
    for number in range(1, 9):
        chat.send(f"question {number}")
    assert chat.conversation.first_in_view > 2
    return chat


@pytest.mark.parametrize("session", ["llama", "qwen3_5"], indirect=True)
def test_another_question_about_a_file_does_not_read_the_file_again(session):
    with session.chat(**SETTINGS) as chat:
        chat.send(Attachment.join("Who wrote it?", [PAPER]))
    assert computed(session.chat(**SETTINGS).send(Attachment.join("And when?", [PAPER]))) < 30


def test_the_room_for_a_reply_shrinks_before_a_follow_up_loses_anything(session, notices):
    chat = session.chat(**SETTINGS)
    chat.send(Attachment.join("What?", [PAPER]))
    list(chat.branch().stream("Why?", max_tokens=None))
    assert not notices()


@pytest.mark.parametrize("session", ["llama", "qwen3_5"], indirect=True)
def test_a_file_outlasts_the_turns_after_it_and_is_never_read_again(session, notices):
    chat = outgrown(session, PAPER)
    prompt, first = prompt_of(session, chat), chat.conversation.first_in_view
    assert PAPER.text in prompt
    assert [f"question {number}" in prompt for number in range(9)] == [2 * number >= first for number in range(9)]
    assert max(computed(message) for message in chat.messages[3::2]) < CONTEXT - len(PAPER.text)
    assert notices()[-1].endswith(f"no longer sees its first {first} messages, but still sees the file paper.pdf.")
    assert list(chat.messages[-1].tokens) == fresh(session, chat)


def test_a_file_is_searched_only_while_it_cannot_fit_and_a_smaller_file_stays_whole(session, notices):
    chat = outgrown(session, NOTES, PAPER)
    chat.embedder = None
    chat.send("long " * 60)
    assert (chat.conversation.excerpts.names, chat.conversation.dropped_files) == ((PAPER.name,), ())
    assert [file.text in prompt_of(session, chat) for file in (NOTES, PAPER)] == [True, False]
    assert notices()[-1].endswith("messages, but still sees the file notes.txt.")
    chat.send("short")
    assert (chat.conversation.excerpts, chat.conversation.dropped_files) == (None, ())
    assert [file.text in prompt_of(session, chat) for file in (NOTES, PAPER)] == [True, True]


def test_of_two_files_that_do_not_fit_together_the_newer_stays_until_the_older_is_attached_again(session):
    chat, other = outgrown(session, PAPER), Attachment("other.pdf", "O" * 800)
    for text in (Attachment.join("And this?", [other]), "Why?"):
        chat.send(text)
        assert chat.conversation.dropped_files == (PAPER,)
    chat.send(Attachment.join("Again?", [PAPER]))
    assert chat.conversation.dropped_files == (other,)


def test_a_reply_that_is_continued_takes_the_room_of_other_turns_before_that_of_a_file(session):
    chat = session.chat(**SETTINGS | {"max_tokens": None})
    chat.send(Attachment.join("What?", [PAPER]), max_tokens=40)
    chat.send("Why?")
    views = []
    for _ in range(2):
        assert last(chat.continue_reply()).text
        views.append((chat.conversation.first_in_view, chat.conversation.dropped_files))
    assert views == [(2, ()), (2, (PAPER,))]


def test_the_view_holds_through_a_comparison_a_branch_an_edit_a_file_and_the_library(session, tmp_path):
    with Library(tmp_path) as library:
        chat = library.track(outgrown(session, PAPER))
        conversation = chat.conversation
        chat.save(tmp_path / "a.edgespec")
        copies = [session.resume(tmp_path / "a.edgespec"), session.chat(library.load(1)), chat.branch()]
    for copy in copies:
        assert (copy.conversation.in_view, copy.compare().identical) == (conversation.in_view, True)
    assert len({tuple(copy.send("More?").tokens) for copy in copies}) == 1
    assert chat.branch(2).conversation.view_notice == ""
    list(chat.edit(2, "Instead?"))
    assert chat.conversation.in_view == chat.messages


def test_a_file_that_follows_its_question_and_was_dropped_with_its_turn_comes_back(session):
    asked = Message("user", f"What?\n\nAttached file: paper.pdf\n```\n{PAPER.text}\n```")
    messages = (asked, Message("assistant", "That."), Message("user", "Why?"), Message("assistant", "So."))
    stored = Conversation(messages=messages, first_in_view=2, model=session.model)
    assert stored.view_notice.endswith("its first 2 messages or the file paper.pdf.")
    chat = session.chat(stored)
    chat.send("Sure?", **SETTINGS)
    assert PAPER.text in prompt_of(session, chat)


@pytest.mark.parametrize("context", [CONTEXT, 400])
def test_turns_that_a_small_context_dropped_come_back_in_a_larger_one(tiny, context):
    folder = tiny(max_position_embeddings=CONTEXT)
    chat = edgespec.load(folder, context=128).chat(**SETTINGS)
    for number in range(12):
        chat.send(f"question {number}")
    larger = edgespec.load(folder, context=context).chat(chat.conversation)
    larger.send("More?")
    assert larger.conversation.first_in_view < chat.conversation.first_in_view
    assert (larger.conversation.first_in_view == 0) == (context == CONTEXT)


def test_the_notice_names_only_a_few_files():
    files = [replace(NOTES, name=name) for name in "abcde"]
    messages = Message("user", Attachment.join("", files)), Message("user", "Hi")
    assert Conversation(messages=messages, first_in_view=1).view_notice.endswith("the files a, b, c and 2 more.")
