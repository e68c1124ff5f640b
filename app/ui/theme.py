"""Colours and fonts, in light and dark. style.qss applies them to the widgets."""

import sys
import zlib
from functools import cache
from pathlib import Path
from string import Template

from PySide6.QtCore import QObject, Qt, Signal
from PySide6.QtGui import QColor, QFont, QFontDatabase, QGuiApplication, QPalette
from PySide6.QtWidgets import QApplication

TEXT_SIZES = range(11, 25)  # pixels
DEFAULT_TEXT_SIZE = 14

# name: (light, dark)
_COLOURS = {
    "page": ("#ffffff", "#1d1d20"),
    "sidebar": ("#f4f4f6", "#161618"),
    "panel": ("#fafafb", "#19191c"),
    "card": ("#ffffff", "#26262a"),
    "code": ("#f6f6f8", "#161618"),
    "fill": ("#efeff3", "#2e2e33"),
    "hover": ("#0c000018", "#12ffffff"),
    "pressed": ("#15000018", "#1effffff"),
    "line": ("#e7e7eb", "#2d2d32"),
    "outline": ("#d8d8de", "#3d3d44"),
    "text": ("#1c1c21", "#ececf0"),
    "muted": ("#6a6a75", "#a0a0ab"),
    "faint": ("#9c9ca6", "#6e6e79"),
    "accent": ("#4c58e0", "#939cff"),
    "solid": ("#4c58e0", "#5b66ea"),
    "solid_hover": ("#3f4ad0", "#6b75f2"),
    "tint": ("#eef0fe", "#292b47"),
    "selection": ("#ccd2fb", "#414888"),
    "danger": ("#c3322e", "#ff8a84"),
    "danger_tint": ("#fdf0ef", "#3a2324"),
    "toast": ("#26262b", "#3a3a41"),
    "white": ("#ffffff", "#ffffff"),
    "green": ("#12805c", "#54d1a1"),
    "amber": ("#b26205", "#f2b45c"),
    "pink": ("#bb2f7c", "#f58cc4"),
    "blue": ("#1769c4", "#72b7fb"),
    "violet": ("#8040cf", "#c6a0fa"),
}
_SOURCE_COLOURS = {"target": "faint", "ngram": "amber", "model": "green"}
_OTHER_SOURCES = ("blue", "pink", "violet")


class Theme(QObject):
    """The look of the whole app. Widgets that paint themselves redraw on `changed`."""

    changed = Signal()
    dark = False
    text_size = DEFAULT_TEXT_SIZE

    def apply(self, appearance: str, text_size: int) -> None:
        """`appearance` is "system", "light" or "dark"."""
        schemes = {"light": Qt.ColorScheme.Light, "dark": Qt.ColorScheme.Dark}
        hints = QGuiApplication.styleHints()
        hints.setColorScheme(schemes.get(appearance, Qt.ColorScheme.Unknown))  # the title bar and native dialogs
        self.dark = schemes.get(appearance, hints.colorScheme()) == Qt.ColorScheme.Dark
        self.text_size = text_size

        application = QApplication.instance()
        assert isinstance(application, QApplication)
        template = Template(Path(__file__).with_name("style.qss").read_text(encoding="utf-8"))
        sheet = template.substitute({name: pair[self.dark] for name, pair in _COLOURS.items()})
        if sheet != application.styleSheet():
            palette = QPalette(self.colour("fill"), self.colour("page"))
            palette.setColor(QPalette.ColorRole.Base, self.colour("card"))  # the lists of Qt's own file dialog
            application.setPalette(palette)
            application.setFont(font(13))
            application.setStyleSheet(sheet)
        self.changed.emit()

    def colour(self, name: str, opacity: float | None = None) -> QColor:
        colour = QColor(_COLOURS[name][self.dark])
        if opacity is not None:
            colour.setAlphaF(opacity)
        return colour

    def tint(self, name: str) -> QColor:
        """A pale background of this colour. It is opaque, since those of neighbouring words overlap."""
        inks, pages = (bytes.fromhex(_COLOURS[key][self.dark][1:]) for key in (name, "page"))
        return QColor(*(round(0.16 * ink + 0.84 * page) for ink, page in zip(inks, pages, strict=True)))


def source_colour(source: str) -> str:
    """The name of a drafter's colour, which is the same in every chat."""
    return _SOURCE_COLOURS.get(source) or _OTHER_SOURCES[zlib.crc32(source.encode()) % len(_OTHER_SOURCES)]


def font(pixels: int, weight: QFont.Weight = QFont.Weight.Normal) -> QFont:
    result = QFontDatabase.systemFont(QFontDatabase.SystemFont.GeneralFont)
    if _prefers_inter():
        result.setFamily("Inter")
        result.setHintingPreference(QFont.HintingPreference.PreferVerticalHinting)
    result.setPixelSize(pixels)
    result.setWeight(weight)
    return result


@cache
def _prefers_inter() -> bool:
    return sys.platform != "darwin" and QFontDatabase.hasFamily("Inter")


@cache
def code_family() -> str:
    installed = filter(QFontDatabase.hasFamily, ("SF Mono", "Menlo", "JetBrains Mono"))
    return next(installed, QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont).family())


theme = Theme()
