"""The middle of the window between its two side panels, which give way when it is narrow."""

from PySide6.QtCore import QSize, Signal
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QWidget

from ..preferences import Preferences
from .controls import Box, row

_SMALLEST_MIDDLE = QSize(430, 420)  # with one panel, half of a small laptop's screen


class Panels(Box):
    """Shows the panels that were asked for. Where only one fits, that is the one asked for last."""

    changed = Signal()

    def __init__(self, sidebar: QWidget, middle: QWidget, speed: QWidget, preferences: Preferences) -> None:
        super().__init__(row(sidebar, middle, speed, spacing=0, grow=middle))
        self._panels, self._preferences = {"speed": speed, "sidebar": sidebar}, preferences
        self._wanted = [
            name for name in map(str, preferences.get("panels", list(self._panels))) if name in self._panels
        ]
        self._withheld = ""
        middle.setMinimumSize(_SMALLEST_MIDDLE)
        self.setMinimumSize(_SMALLEST_MIDDLE + QSize(max(sidebar.minimumWidth(), speed.minimumWidth()), 0))

    def toggle(self, name: str) -> None:
        self.want(name, self._panels[name].isHidden())

    def want(self, name: str, shown: bool = True) -> None:
        self._wanted = [other for other in self._wanted if other != name] + [name] * shown
        self._preferences.set("panels", self._wanted)
        self._fit()

    def withhold(self, name: str) -> None:
        """Hide a panel, wanted or not, until another name or none is given."""
        self._withheld = name
        self._fit()

    def _fit(self) -> None:
        shown = [name for name in self._wanted if name != self._withheld]
        if sum(self._panels[name].minimumWidth() for name in shown) + _SMALLEST_MIDDLE.width() > self.width():
            shown = shown[-1:]
        for name, panel in self._panels.items():
            if panel.isHidden() == (name in shown):
                panel.setVisible(name in shown)
                self.changed.emit()

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._fit()
