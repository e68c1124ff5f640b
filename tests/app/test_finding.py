from PySide6.QtGui import QTextCursor

from app.ui.plain_text import TextView
from app.ui.theme import theme
from edgespec import Attachment, Conversation, Message


def singled_out(user):
    """The strong mark's text, and the rest of its line."""
    (cursor,) = (
        QTextCursor(mark.cursor)
        for view in user.window.findChildren(TextView)
        for mark in view.extraSelections()
        if view.isVisible() and mark.format.background().color() == theme.colour("solid")
    )
    found = cursor.selectedText()
    cursor.setPosition(cursor.selectionEnd())
    cursor.movePosition(cursor.MoveOperation.EndOfBlock, cursor.MoveMode.KeepAnchor)
    return found + cursor.selectedText()


def test_find_goes_to_each_match_in_a_long_file(user):
    filler = "🦉 hoots\n" * 12_499  # the first match lies across two pieces
    long = Attachment("long.txt", f"{filler}Well, Réd fox 1\nred fox 2\n{filler}RED FOX 3")
    question = Message("user", "red fox 5").with_files([Attachment("short.txt", "red fox 4"), long])
    user.workspace.chats.add(Conversation(messages=(question,)))
    user.press("Ctrl+Shift+F")
    user.type("Find in this chat", "red fox", enter=True)
    user.until(lambda: user.sees("1 of 5"))
    for text in ("Réd fox 1", "red fox 2", "RED FOX 3", "red fox 4", "red fox 5", "Réd fox 1"):
        assert singled_out(user) == text
        user.press("Return")
    user.type("Find in this chat", "wolf", enter=True)
    user.until(lambda: user.sees("No match"))
