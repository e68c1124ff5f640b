"""Pins, groups, titles, finding, and chats that come from elsewhere."""

import threading
from dataclasses import replace

import pytest
from PySide6.QtWidgets import QInputDialog

import edgespec
from app import titles
from edgespec import Conversation, Library, Message
from tests.app.test_keyboard import check


def chat_of(*texts, **details):
    messages = [Message(("user", "assistant")[place % 2], text) for place, text in enumerate(texts)]
    return Conversation(messages=messages, **details)


def test_chats_are_pinned_and_grouped(user):
    for text in ("Old", "Middle", "New"):
        user.workspace.chats.add(chat_of(text))
    user.open_chat("Old")
    user.choose("Pin")
    user.choose_within("Group", -1)
    user.type("Name of the group", "R&D")
    user.window.findChild(QInputDialog).accept()
    assert user.titles() == ["Old", "New", "Middle"]
    check(user)
    user.find("Group").setFocus()
    user.press("Down")
    user.workspace.branch(1)
    assert user.titles() == ["Old", "Branch: Old"]
    user.choose_within("Group", 0)
    user.open_chat("Old")
    user.choose("Unpin")
    user.choose_within("Group", 0)
    assert user.titles() == ["Branch: Old", "New", "Middle", "Old"] and not user.all("Group")


def test_a_phrase_is_found_in_the_open_chat_forwards_and_backwards(user):
    def singled_out():
        views = user.all("Your message") + user.all("Reply")
        marks = [(view, mark) for view in views for mark in view.extraSelections()]
        (found,) = ((view, mark) for view, mark in marks if mark.format.background().color().alpha() == 255)
        assert not found[0].visibleRegion().isEmpty()
        return found[0].toPlainText()[:5], found[1].cursor.selectedText()

    user.workspace.chats.add(chat_of("First red fox", *["A red hen, a fox"] * 30, "Last: **Réd fox**, RED FOX"))
    user.press("Ctrl+Shift+F")
    user.type("Find in this chat", "red fox", enter=True)
    assert user.sees("1 of 3") and singled_out() == ("First", "red fox")
    user.press("Shift+Return")
    assert user.sees("3 of 3") and singled_out() == ("Last:", "RED FOX")
    user.click("Previous match")
    assert singled_out() == ("Last:", "Réd fox")
    user.type("Find in this chat", "wolf", enter=True)
    assert user.sees("No match")
    user.press("Esc")
    assert not user.all("Next match") and user.find("Message").hasFocus()


def test_a_search_opens_the_version_that_has_its_words(user):
    library = user.workspace.library
    id = library.add(chat_of("Name a bird", "The heron")).id
    library.revert(id, chat_of("Name a bird", "The wren"))
    user.type("Search chats", "bird", enter=True)
    user.until(lambda: user.replies() == ["The wren"])
    user.type("Search chats", "bird heron", enter=True)
    user.until(lambda: user.replies() == ["The heron"])
    assert user.find("Reply").extraSelections()
    user.click("Next version")
    assert user.replies() == ["The wren"]


def test_a_slow_search_holds_up_nothing_and_never_replaces_a_later_list(user, monkeypatch):
    began, go, ended = threading.Event(), threading.Event(), []

    def search(*_, **__):
        began.set()
        go.wait(60)
        return []

    monkeypatch.setattr(Library, "search", search)
    user.workspace.chats.add(chat_of("Wren"))
    user.type("Search chats", "heron", enter=True)
    user.until(began.is_set)
    assert user.titles() == ["Wren"]
    user.type("Search chats", "", enter=True)
    go.set()
    user.workspace._engine.search(Library.groups, ended.append, ended.append)
    user.until(lambda: ended)
    assert user.titles() == ["Wren"]


def test_a_chat_on_show_that_is_erased_elsewhere_can_be_carried_on(chatting):
    chatting.send("One")
    with Library() as library:
        library.delete(1)
        library.empty_trash()
    chatting.send("Two")
    assert [message.content for message in chatting.saved().messages[::2]] == ["One", "Two"]


@pytest.mark.parametrize("is_noticed", [True, False])
def test_a_chat_that_the_terminal_has_carried_on_is_not_forked(chatting, model, monkeypatch, is_noticed):
    user = chatting
    user.send("One")
    user.type("Message", "Three")
    if not is_noticed:  # as when it changes just after the message is sent
        monkeypatch.setattr(user.workspace._stored, "revision_of", lambda chat: chat.revision)
    with Library() as library:
        saved = user.saved()
        library.revert(1, replace(saved, messages=saved.messages + chat_of("Two", "Elsewhere").messages))
    if is_noticed:
        user.until(lambda: user.replies()[-1] == "Elsewhere")
    user.click("Send")
    user.until_idle()
    assert [message.content for message in user.saved().messages[::2]] == ["One", "Two", "Three"]
    assert user.titles() == ["One"] and len(user.replies()) == 3


def test_the_model_that_wrote_a_chat_is_offered_and_never_loaded_unasked(chatting, model):
    user, loader = chatting, chatting.workspace.loader
    user.until(lambda: loader.catalogue)
    unoffered = dict.fromkeys((model, "gpt-4o", "/" + "x" * 5000, "me/owl:latest"))
    for name, offer in (unoffered | {"a/b-GGUF:Q4_0": "Download It"}).items():
        user.workspace.chats.add(chat_of("Hi", "Hello", model=name))
        assert user.sees("Written by") == bool(offer) and not loader.loading
    check(user)
    user.click("Keep the present model")
    assert not user.all("Download It")
    user.workspace.chats.add(chat_of("Hi", "Hello", model=model, bits=8))
    assert user.sees("Written by tiny at 8 bits.")
    user.click("Load It")
    user.until_idle()
    assert loader.loaded.choice.bits == 8 and not user.sees("Written by")


@pytest.mark.parametrize(
    ("answer", "title"),
    [
        ('Title: "why skies are blue."\nMore', "Why skies are blue"),
        ("**天空的颜色**", "天空的颜色"),
        ("Sure, the sky is blue", ""),
        ("Fixing flat sourdough", ""),
        ("blue blue blue", ""),
        ("<b>Blue sky</b>", ""),
        ("The sky is blue since the blue light is scattered", ""),
        ("...", ""),
    ],
)
def test_a_junk_title_is_dropped(answer, title):
    assert titles.title_in(answer, "Why is the sky blue? 天空是什么颜色") == title


def test_a_chat_gets_a_title_unless_the_user_gave_one_and_keeps_its_cache(chatting, monkeypatch):
    user, workspace = chatting, chatting.workspace
    monkeypatch.setattr(titles, "_SETTINGS", edgespec.Settings(regex="About wrens"))
    workspace.titles._pause.setInterval(10)
    user.choose("Let the Model Title Chats")
    settings = workspace.chat.conversation.settings
    user.send("wrens too")
    workspace.chats.rename(1, "Mine")
    user.click("New chat")
    workspace.configure(None, settings)
    user.send("wrens")
    user.until(lambda: workspace.titles.is_done)
    assert user.titles() == ["About wrens", "Mine"]
    first = workspace.chat.stats
    user.send("more")
    assert workspace.chat.stats.cached_tokens >= first.prompt_tokens + first.generated_tokens - 1
    assert (user.saved().title, len(user.saved().messages)) == ("About wrens", 4)
