"""Attachments, saved settings, versions, search and the keys."""

import json

from PySide6.QtCore import QPoint
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QToolTip

from edgespec import Attachment, Conversation, Message
from tests.chat.dialects import write_dialect
from tests.pdfs import make_pdf
from tests.tiny import make_model


def add(user, title, *texts):
    messages = [Message(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]
    user.workspace.library.add(Conversation(title=title, messages=messages))
    user.window.sidebar.reload()


def test_a_pdf_is_counted_sent_as_text_and_shown_as_a_chip_that_outlives_an_edit(chatting, tmp_path):
    chatting.drop(make_pdf(tmp_path / "locked.pdf", "One", password="secret"))
    chatting.until(lambda: chatting.sees("locked with a password"))
    chatting.drop(make_pdf(tmp_path / "owls.pdf", "Owls hunt at night"))
    chatting.find("Remove owls.pdf")
    chatting.type("Message", "When?")
    content = Attachment.join("When?", [Attachment("owls.pdf", "Owls hunt at night")])
    chatting.until(lambda: chatting.sees(f"{len(content)} / 65,536"))  # a token is a byte
    chatting.click("Send")
    chatting.until_idle()
    assert chatting.saved().messages[0].content == content
    assert (chatting.titles(), chatting.find("Your message").toPlainText()) == (["When?"], "When?")
    chatting.click("owls.pdf")
    assert chatting.find("Text of owls.pdf").toPlainText() == "Owls hunt at night"
    chatting.click("Edit")
    chatting.type("Edit your message", "Why?", enter=True)
    chatting.until_idle()
    assert chatting.saved().messages[0].content == content.replace("When?", "Why?")


def test_what_the_model_no_longer_sees_shows_for_as_long_as_it_is_so(user, tiny, tmp_path):
    user.load(str(tiny(max_position_embeddings=400)))
    user.configure({"Longest reply, in tokens": "4"})
    for name in ("a.txt", "b.txt"):
        assert not user.sees("no longer sees")
        (tmp_path / name).write_text("x" * 270)
        user.drop(tmp_path / name)
        user.find(f"Remove {name}")
        user.send("What?")
    user.send("Why?")
    user.restart()
    assert user.sees("first 2 messages or the file a.txt") and user.sees("no longer sees the messages above")
    user.until_idle()
    user.click("Edit", 0)
    user.type("Edit your message", "Who?", enter=True)
    user.until_idle()
    assert not user.sees("no longer sees")


def test_versions_are_paged_in_place_and_the_chat_goes_on_from_the_one_shown(chatting):
    chatting.send("One")
    first = chatting.replies()
    chatting.press("Ctrl+R")
    chatting.until_idle()
    assert chatting.sees("This chat is greedy") and not chatting.all("Previous version")
    chatting.configure({"Temperature": "5"})
    chatting.press("Ctrl+R")
    chatting.until_idle()
    second = chatting.replies()
    assert chatting.sees("2/2") and not chatting.sees("greedy")
    chatting.click("Previous version")
    assert chatting.replies() == first and chatting.sees("1/2")
    chatting.send("Two")
    longer = chatting.replies()
    chatting.click("Next version")
    assert chatting.replies() == second
    chatting.restart()
    chatting.click("Previous version")
    assert chatting.replies() == longer and chatting.titles() == ["One"]


def test_a_reply_names_its_model_and_continuing_it_keeps_its_totals(chatting, tmp_path):
    chatting.send("One")
    before = chatting.saved().messages[-1].stats
    chatting.click("Continue")
    chatting.until_idle()
    stats = chatting.saved().messages[-1].stats
    assert stats == chatting.workspace.chat.stats
    assert (stats.prompt_tokens, stats.generated_tokens) == (before.prompt_tokens, 24)
    assert stats.accepted == stats.drafters["model"].accepted > before.accepted
    chatting.load(str(make_model(tmp_path / "other")))
    chatting.send("Two")
    chatting.restart()
    assert chatting.sees("tiny  ·  24 tokens") and chatting.sees("other  ·  12 tokens")


def test_a_plot_gives_its_value_under_the_pointer(chatting):
    chatting.send("One")
    plot, last = chatting.find("Tokens a second over time"), chatting.workspace.chat.trace.points[-1]
    QTest.mouseMove(plot.viewport(), QPoint(plot.width() - 3, 20))
    chatting.until(QToolTip.isVisible)
    assert QToolTip.text() == f"At {last.seconds:.1f} s: {last.rate:.1f} tokens/s, plain {last.plain_rate:.1f}"


def test_saved_settings_start_new_chats_and_can_turn_off_a_recommended_penalty(user, tmp_path):
    folder = make_model(tmp_path / "advised")
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.3}))
    user.load(str(folder))
    user.click("Chat settings")
    typed = {
        "System prompt": "Be brief",
        "Repetition penalty": "1",
        "Longest reply, in tokens": "2",
        "Save as": "Terse",
    }
    for name, text in typed.items():
        user.type(name, text)
    user.click("Default for new chats")
    user.click("Save")
    user.restart()
    user.send("One")
    assert (user.saved().system, user.saved().messages[-1].settings.repetition_penalty) == ("Be brief", 1)
    user.configure({"Repetition penalty": ""})
    user.send("Two")
    assert user.saved().messages[-1].settings.repetition_penalty == 1.3

    user.press("Ctrl+N")
    user.click("Chat settings")
    assert (user.find("Saved settings").currentText(), user.find("Repetition penalty").text()) == ("Terse", "1.0")
    user.click("Forget")
    user.click("Cancel")
    user.restart()
    assert user.workspace.chat.conversation.system is None


def test_only_a_model_that_thinks_has_the_switch(chatting, tmp_path):
    assert not chatting.all("Think")
    chatting.load(str(write_dialect(tmp_path / "thinker", "tagged")))
    assert chatting.find("Think").isChecked()
    chatting.click("Think")
    chatting.send("One")
    assert chatting.saved().messages[-1].settings.think is False and not chatting.find("Think").isChecked()


def test_search_goes_to_the_match_by_keys_alone(user):
    add(user, "Long", *(f"Line\n\n{'🦉 a Café' if index == 5 else index}" for index in range(60)))
    add(user, "Short", "A cafe")
    user.press("Ctrl+F")
    user.type("Search chats", "cafe")
    user.press("Down")
    user.until(lambda: user.workspace.title == "Short")
    user.press("Down")
    user.press("Return")
    assert user.workspace.title == "Long" and QApplication.focusWidget() is user.find("Message")
    (marked,) = (view for view in user.all("Reply") if view.extraSelections())
    assert marked.extraSelections()[0].cursor.selectedText() == "Café" and not marked.visibleRegion().isEmpty()
    user.click("Scroll to the end")
    assert user.replies()[-1] == "Line\n59"
    user.type("Search chats", "cafe", enter=True)
    user.until(lambda: user.workspace.title == "Short")


def test_undo_takes_back_typing_and_then_a_deletion(user):
    add(user, "Kept", "One")
    user.open_chat("Kept")
    user.press("Ctrl+Shift+Backspace")
    user.type("Message", "a")
    user.press("Ctrl+Z")
    assert (user.titles(), user.find("Message").toPlainText()) == ([], "")
    user.press("Ctrl+Z")
    assert user.titles() == ["Kept"]


def test_banners_show_one_at_a_time_and_stay_on_their_page(user):
    user.press("Esc")
    assert user.all("Message")
    user.workspace.failed.emit("The first")
    user.workspace.noticed.emit("The second")
    assert user.sees("The second") and not user.sees("The first")
    user.click("Dismiss")
    assert user.sees("The first")
    user.press("Ctrl+L")
    assert not user.sees("The first")
