"""While the user writes, the model reads."""

from dataclasses import replace

import pytest

import edgespec
from edgespec import Conversation, Message, Settings
from tests.app.conftest import LETTERS
from tests.chat.test_reading_ahead import FILE, QUESTION, TAIL, unread

SETTINGS = Settings(max_tokens=4, logit_bias=LETTERS)
EARLIER = Conversation(messages=(Message("user", FILE.text), Message("assistant", "Noted.")), settings=SETTINGS)


@pytest.fixture
def opened(monkeypatch):
    """Returns the ids of the chats that were opened, with their caches."""
    ids, open_chat = [], edgespec.Library.open
    monkeypatch.setattr(edgespec.Library, "open", lambda self, id, *rest: ids.append(id) or open_chat(self, id, *rest))
    return ids


def pause(user):
    user.until(lambda: user.workspace.ahead.is_done)


def send(user):
    user.click("Send")
    user.until_idle()
    return user.saved().messages[-1]


def test_a_file_and_the_text_so_far_are_read_and_nothing_is_stored(chatting, tmp_path, home):
    (tmp_path / FILE.name).write_text(FILE.text)
    chatting.drop(str(tmp_path / FILE.name))
    chatting.find(f"Remove {FILE.name}")
    chatting.type("Message", QUESTION)
    pause(chatting)
    assert not chatting.workspace.library.chats() and not list(home.rglob("*.edgespec"))
    reply = send(chatting)
    assert unread(reply) == TAIL and reply.stats.cached_tokens > len(FILE.text)


def test_a_chat_with_no_cache_is_read_under_its_new_system_prompt(chatting):
    chatting.workspace.chats.add(EARLIER)
    pause(chatting)
    chatting.workspace.configure("Be brief.", SETTINGS)
    chatting.type("Message", QUESTION)
    pause(chatting)
    assert unread(send(chatting)) == TAIL


def test_looking_at_a_chat_changes_nothing_that_another_process_does_to_it(chatting, model):
    workspace = chatting.workspace
    workspace.chats.add(EARLIER)
    pause(chatting)
    id, longer = workspace.chat.id, replace(EARLIER, messages=EARLIER.messages * 2)
    with edgespec.Library() as other:
        other.revert(id, longer)
    chatting.send(QUESTION)
    assert (workspace.chat.id, len(chatting.saved().messages)) == (id, 6)

    workspace.chats.add(EARLIER)
    workspace.library.configure(workspace.chat.id, system="Set elsewhere.", settings=SETTINGS)
    pause(chatting)
    assert chatting.saved().system == "Set elsewhere."


def test_a_chat_that_was_changed_elsewhere_is_not_opened_at_each_pause(chatting, opened):
    workspace = chatting.workspace
    workspace.chats.add(EARLIER)
    workspace.library.revert(workspace.chat.id, replace(EARLIER, messages=EARLIER.messages * 2))
    chatting.until(lambda: workspace.messages == EARLIER.messages * 2)
    for word in ("One", "One two"):
        chatting.type("Message", word)
        pause(chatting)
    assert opened == [workspace.chat.id]


def test_no_chat_is_opened_while_a_client_s_request_runs(chatting, opened):
    workspace = chatting.workspace
    session, calls = workspace.loader.loaded.session, []
    job = session.submit("Hello", logit_bias=LETTERS)
    workspace.chats.add(EARLIER)
    submit = workspace._engine.submit
    workspace._engine.submit = lambda *given, **options: calls.append(1) or submit(*given, **options)
    chatting.until(lambda: len(calls) > 2)
    assert not opened
    job.cancel()
    pause(chatting)
    assert opened == [workspace.chat.id]


def test_a_chat_is_read_again_after_the_model_changes(chatting, model, opened):
    chatting.send(QUESTION)
    chatting.workspace.load(None)
    chatting.load(model)
    for words in ("And which", QUESTION):
        chatting.type("Message", words)
        pause(chatting)
    assert unread(send(chatting)) == TAIL and len(opened) == 1


def test_a_damaged_cache_is_mentioned_only_when_a_reply_needs_it(chatting, tmp_path):
    (tmp_path / "damaged").write_bytes(b"?")
    workspace, noticed = chatting.workspace, []
    workspace.noticed.connect(noticed.append)
    workspace.show(workspace.library.add(EARLIER, caches=tmp_path / "damaged").id)
    chatting.type("Message", QUESTION)
    pause(chatting)
    assert not noticed
    assert unread(send(chatting)) == TAIL and ["cache is damaged" in each for each in noticed] == [True]


def test_turning_to_another_version_and_back_keeps_one_chat(chatting):
    workspace = chatting.workspace
    workspace.chats.add(EARLIER)
    pause(chatting)
    for version in (replace(EARLIER, messages=EARLIER.messages * 2), EARLIER):
        workspace.show_version(version)
    chatting.send(QUESTION)
    assert len(workspace.library.chats()) == 1
