"""Line icons on a 20-unit grid, drawn in the theme's colours."""

from functools import cache
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtGui import QIcon, QImage, QPainter, QPixmap
from PySide6.QtSvg import QSvgRenderer
from PySide6.QtWidgets import QProxyStyle, QStyle, QStyleOption, QWidget

from .theme import theme

_FRAME = '<rect x="2.5" y="3.5" width="15" height="13" rx="2.5"/>'
_RING = '<circle cx="10" cy="10" r="7.5"/>'
_SHAPES = {
    "alert": _RING + '<path d="M10 6v4.6M10 13.6v.1"/>',
    "attach": '<path d="M16.3 9.6l-6 6a3.9 3.9 0 0 1-5.5-5.5l6.3-6.3a2.6 2.6 0 0 1 3.7 3.7l-6.2 6.2'
    'a1.3 1.3 0 0 1-1.9-1.9l5.6-5.6"/>',
    "branch": '<circle cx="6" cy="15" r="2"/><circle cx="14" cy="5.5" r="2"/><path d="M6 13V3M14 7.5c0 4-8 2-8 5.5"/>',
    "check": '<path d="M4.5 10.5l3.7 3.7 7.3-8.4"/>',
    "close": '<path d="M5.5 5.5l9 9M14.5 5.5l-9 9"/>',
    "compose": '<path d="M9 3.5H6A2.5 2.5 0 0 0 3.5 6v8A2.5 2.5 0 0 0 6 16.5h8a2.5 2.5 0 0 0 2.5-2.5v-3'
    'M8 12l.6-2.8 6.2-6.2a1.5 1.5 0 0 1 2.2 2.2l-6.2 6.2z"/>',
    "continue": '<path d="M6 4.5v11l9.5-5.5z"/>',
    "copy": '<rect x="7" y="7" width="9.5" height="9.5" rx="2"/>'
    '<path d="M13 4.5a2 2 0 0 0-1.5-1h-6a2 2 0 0 0-2 2v6a2 2 0 0 0 1 1.5"/>',
    "down": '<path d="M5.5 8l4.5 4.5L14.5 8"/>',
    "edit": '<path d="M3.5 16.5l.9-3.8 8.7-8.7a2 2 0 0 1 2.9 2.9l-8.7 8.7zM11.8 5.3l2.9 2.9"/>',
    "file": '<path d="M11.5 2.5H6A1.5 1.5 0 0 0 4.5 4v12A1.5 1.5 0 0 0 6 17.5h8a1.5 1.5 0 0 0 1.5-1.5V6.5z'
    'M11.5 2.5v4h4M7.5 10.5h5M7.5 13.5h5"/>',
    "folder": '<path d="M3 6a2 2 0 0 1 2-2h2.6l1.9 2H15a2 2 0 0 1 2 2v6a2 2 0 0 1-2 2H5a2 2 0 0 1-2-2z"/>',
    "info": _RING + '<path d="M10 9.4V14M10 6.3v.1"/>',
    "left": '<path d="M12 5.5L7.5 10l4.5 4.5"/>',
    "model": '<path d="M10 2.5l6.5 3.7v7.6L10 17.5l-6.5-3.7V6.2zM3.7 6.4L10 10l6.3-3.6M10 10v7.3"/>',
    "pin": '<path d="M7 3h6M8 3v5l-2.5 4h9L12 8V3M10 12v5"/>',
    "regenerate": '<path d="M16 10a6 6 0 1 1-2-4.5l2 1.8M16.2 3.5v4h-4"/>',
    "right": '<path d="M8 5.5l4.5 4.5L8 14.5"/>',
    "search": '<circle cx="9" cy="9" r="5"/><path d="M12.8 12.8l3.7 3.7"/>',
    "send": '<path d="M10 16V4.5M5 9.2l5-5 5 5" stroke-width="2"/>',
    "settings": '<path d="M3 6.5h7.5M14.5 6.5H17M3 13.5h2.5M9.5 13.5H17"/><circle cx="12.5" cy="6.5" r="2"/>'
    '<circle cx="7.5" cy="13.5" r="2"/>',
    "sidebar": _FRAME + '<path d="M7.7 3.5v13"/>',
    "speed": '<path d="M4.3 15.8a7.5 7.5 0 1 1 11.4 0M10 11.5l3.3-4"/><circle cx="10" cy="11.5" r=".8"/>',
    "stop": '<rect x="5.5" y="5.5" width="9" height="9" rx="1.5" fill="currentColor"/>',
    "tool": '<path d="M7.5 2.5v4M12.5 2.5v4M5 6.5h10V9a5 5 0 0 1-10 0zM10 14v3.5"/>',
    "up": '<path d="M5.5 12L10 7.5l4.5 4.5"/>',
}
_STANDARD = {
    QStyle.StandardPixmap.SP_ArrowBack: "left",
    QStyle.StandardPixmap.SP_ArrowForward: "right",
    QStyle.StandardPixmap.SP_FileDialogToParent: "up",
    QStyle.StandardPixmap.SP_LineEditClearButton: "close",
}


class Style(QProxyStyle):
    """Fusion, on which the style sheet gives one look everywhere. Its own arrows are black in a dark theme too."""

    def __init__(self) -> None:
        super().__init__("Fusion")

    def standardIcon(
        self, which: QStyle.StandardPixmap, option: QStyleOption | None = None, widget: QWidget | None = None
    ) -> QIcon:
        return icon(_STANDARD[which]) if which in _STANDARD else super().standardIcon(which, option, widget)


def icon(name: str, colour: str = "muted") -> QIcon:
    return _icon(name, theme.colour(colour).name(), theme.colour("faint").name())


def logo(pixels: int) -> QImage:
    """The app's icon. This needs no running application."""
    return _render(Path(__file__).with_name("icon.svg").read_bytes(), pixels)


@cache
def _icon(name: str, colour: str, disabled_colour: str) -> QIcon:
    result = QIcon()
    for mode, ink in ((QIcon.Mode.Normal, colour), (QIcon.Mode.Disabled, disabled_colour)):
        svg = (
            f'<svg viewBox="0 0 20 20" color="{ink}" fill="none" stroke="{ink}" stroke-width="1.5" '
            f'stroke-linecap="round" stroke-linejoin="round">{_SHAPES[name]}</svg>'
        )
        for pixels in (16, 32):
            result.addPixmap(QPixmap.fromImage(_render(svg.encode(), pixels)), mode)
    return result


def _render(svg: bytes, pixels: int) -> QImage:
    image = QImage(pixels, pixels, QImage.Format.Format_ARGB32_Premultiplied)
    image.fill(Qt.GlobalColor.transparent)
    with QPainter(image) as painter:
        QSvgRenderer(svg).render(painter)
    return image
