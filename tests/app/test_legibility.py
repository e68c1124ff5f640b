"""What a reply or a panel holds can be read, in any direction, width and theme."""

from dataclasses import replace

import pytest
from PySide6.QtCore import QPoint, QPointF, Qt
from PySide6.QtGui import QWheelEvent
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QFileDialog, QScrollBar, QToolButton, QToolTip

from app.searching import Phrase
from app.ui.theme import theme
from edgespec import Attachment, Message, Stats
from tests.app.test_keyboard import check, show

ROW = "|" + "|".join(f"Measurement{column}" for column in range(12)) + "|\n"
WIDE = f"{'Some words. ' * 20}\n\n{ROW}|{'-|' * 12}\n{ROW.replace('Measurement11', 'Last')}\nAfter"
STATS = Stats(prompt_tokens=9, generated_tokens=40, rounds=20, drafted=30, accepted=20, decode_tps=20, plain_tps=8)


def start_of(view, text):
    cursor = view.document().find(text)
    cursor.setPosition(cursor.selectionStart())
    return view.cursorRect(cursor)


def test_a_right_to_left_list_mirrors_a_left_to_right_one(view):
    view.set_text("1. one\n   - two\n\n> three\n\n1. אחת\n   - שתיים\n\n> שלוש\n\n- ראשון Python\n- Python היא שפה")
    for left, right in (("one", "אחת"), ("two", "שתיים"), ("three", "שלוש")):
        assert view.viewport().width() - start_of(view, right).x() == pytest.approx(start_of(view, left).x(), abs=2)
    assert view.document().lastBlock().textDirection() == Qt.LayoutDirection.RightToLeft


def test_code_stays_left_to_right(view):
    view.set_text("```\nשלום עולם = 1\n```")
    assert view.document().find("=").block().textDirection() == Qt.LayoutDirection.LeftToRight


def test_a_wide_table_keeps_its_words_whole_and_scrolls_alone(view):
    for end in range(0, len(WIDE) + 50, 50):
        view.set_text(WIDE[:end])
    assert view.document().find("Measurement7").block().layout().lineCount() == 1
    assert view.document().begin().layout().boundingRect().width() <= 500 < start_of(view, "Last").x()
    (bar,) = (bar for bar in view.viewport().findChildren(QScrollBar) if bar.isVisible())
    assert start_of(view, "Last").bottom() < bar.y() < bar.geometry().bottom() < start_of(view, "After").top()
    place, none = QPointF(50, start_of(view, "Last").y()), (Qt.MouseButton.NoButton, Qt.KeyboardModifier.NoModifier)
    for turn, scrolled in ((QPoint(0, -120), 0), (QPoint(-120, 0), 120)):
        event = QWheelEvent(place, place, QPoint(), turn, *none, Qt.ScrollPhase.NoScrollPhase, False)
        QApplication.sendEvent(view.viewport(), event)
        assert bar.value() == scrolled
    QTest.keyClick(bar, Qt.Key.Key_End)
    assert 0 < start_of(view, "Last").x() < 500 and start_of(view, "After").x() == 0
    view.highlight("Measurement5")
    assert 0 < start_of(view, "Measurement5").x() < 500
    view.highlight("Measurement")
    view.single_out(10)
    assert 0 < start_of(view, "Measurement10").x() < 500
    view.resize(3000, 100)
    assert not bar.isVisible() and 0 < start_of(view, "Measurement0").x() < 20


def test_a_large_table_is_drawn_in_steps_but_searched_whole(view, qtbot):
    table = f"{ROW}|{'-|' * 12}\n{ROW * 30}\nAfter"
    view.set_text(table)
    assert "Measurement11" in view.toPlainText() and "After" not in view.toPlainText()
    qtbot.waitUntil(lambda: "After" in view.toPlainText())
    assert view.toPlainText().count("Measurement11") == 31
    view.set_text(f"Another\n\n{table}")
    assert view.highlight("After") is not None


def test_a_table_that_streams_past_its_first_part_keeps_every_row_once(view):
    table = f"{ROW}|{'-|' * 12}\n{ROW * 40}"
    view.set_text(table)
    view.highlight("")
    for end in range(0, len(ROW) * 3, 50):
        view.set_text(table + (ROW * 3)[:end])
    view.set_text(f"{table}{ROW * 3}\nAfter")
    parts = view.document().rootFrame().childFrames()
    assert [part.rows() for part in parts] == [42, 2]
    assert view.toPlainText().count("Measurement11") == 44 and view.toPlainText().endswith("After")


def test_the_file_dialog_s_arrows_show_in_the_dark(user):
    user.window.restyle(appearance="dark")
    dialog = QFileDialog(user.window, options=QFileDialog.Option.DontUseNativeDialog)
    for name in ("backButton", "forwardButton", "toParentButton"):
        image = dialog.findChild(QToolButton, name).icon().pixmap(32).toImage()
        inks = [image.pixelColor(x, y) for x in range(image.width()) for y in range(image.height())]
        assert min(ink.lightness() for ink in inks if ink.alpha() == 255) > theme.colour("page").lightness() + 100


def test_the_smallest_speed_panel_shows_its_sentence_and_both_plots(user):
    user.window.panels.want("speed")
    user.window.resize(1, 1)
    for stats, sentence in (
        (replace(STATS, drafted=0, accepted=0), "20.0 tokens a second, with no drafting."),
        (replace(STATS, plain_tps=25), "about 20% slower than without drafting."),
        (replace(STATS, plain_tps=20.5), "about as fast as without drafting."),
        (STATS, "20.0 tokens a second, about 2.5 times as fast as without drafting."),
    ):
        show(user, (Message("user", "Hi"), Message("assistant", WIDE, stats=stats)))
        assert user.sees(sentence)
    QTest.qWait(20)
    for name in ("Share of tokens from drafts over time", "Tokens a second over time"):
        plot = user.find(name)
        assert plot.visibleRegion().boundingRect() == plot.rect()
    plot.setFocus()
    user.press("Left")
    assert QToolTip.text() == "At 2.0 s: 20.0 tokens/s, plain 8.0"
    assert "Scroll the table" in check(user)


def test_a_very_long_file_is_never_laid_out_whole(user):
    file = Attachment("long.txt", "Owl.\n" + "🦉 A line.\n" * 2000 + "The néedle.\n" + "A line.\n" * 900 + "line. End")
    show(user, (Message("user", Attachment.join("Read it", [file])),))
    for query, text in (("a needle", "The néedle."), ("owl", "Owl."), (Phrase("line. end"), "line. End")):
        user.window.page.transcript.show_match(query)
        assert text in (excerpt := user.find("Text of long.txt").toPlainText()) and len(excerpt) < 2000
    user.click("Show all")
    assert "Next part of Text of long.txt" in check(user)
    user.click("Close")
