"""The speed panel's plots. Importing pyqtgraph is slow, so this module loads after the window is up."""

import math
from collections.abc import Callable, Sequence

import pyqtgraph as pg
from PySide6.QtCore import QEvent, QObject, QPointF, Qt
from PySide6.QtGui import QFocusEvent, QKeyEvent, QMouseEvent, QWheelEvent
from PySide6.QtWidgets import QSizePolicy, QToolTip

from edgespec import Stats

from ..trace import Point, acceptance_by_position
from .banners import announce
from .theme import font, theme

_POSITIONS = 16  # the most bars drawn
_STEPS: dict[int, int] = {Qt.Key.Key_Left: -1, Qt.Key.Key_Right: 1}


class Plot(pg.PlotWidget):
    """A bare plot from zero to a round number, with that number and its half as the only ticks."""

    def __init__(self, name: str, height: int, tick_format: str) -> None:
        super().__init__(background=None, enableMenu=False)
        self.setAccessibleName(name)
        self.setFixedHeight(height)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.setInteractive(False)
        self.readings: list[tuple[float, str]] = []  # what to say of each place across it, from 0 to 1
        self._reading = 0  # the one that is marked
        self.setAcceptDrops(False)
        self.setStyleSheet("background: transparent")
        self.hideButtons()
        self.getAxis("bottom").setStyle(tickTextOffset=0)
        self.getAxis("bottom").setHeight(14)
        self.disableAutoRange()
        self.plotItem.layout.setContentsMargins(0, 0, 2, 0)
        for side in ("left", "bottom"):
            axis = self.getAxis(side)
            axis.setStyle(tickFont=font(10), tickLength=0, tickAlpha=0, hideOverlappingLabels=False)
            axis.setPen(pg.mkPen((0, 0, 0, 0)))
        self.getAxis("left").setWidth(38)
        self._rules = pg.PlotCurveItem(connect="pairs")
        self.addItem(self._rules)
        self._marker = pg.InfiniteLine()
        self._marker.hide()
        self.addItem(self._marker)
        self._tick_format, self._top = tick_format, 0.0
        self.setXRange(0, 1, padding=0)

    def restyle(self) -> None:
        self._rules.setPen(theme.colour("line"))
        self._marker.setPen(theme.colour("faint"))
        for side in ("left", "bottom"):
            self.getAxis(side).setTextPen(theme.colour("muted"))

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if self.readings:
            across = self.plotItem.vb.mapSceneToView(self.mapToScene(event.position().toPoint())).x()
            self._read_out(min(range(len(self.readings)), key=lambda index: abs(self.readings[index][0] - across)))

    def keyPressEvent(self, event: QKeyEvent) -> None:
        """Left and Right go through the values. Other keys scroll the panel."""
        step = _STEPS.get(event.key(), 0)
        event.setAccepted(bool(step))
        if step and self.readings:
            start = self._reading if self._marker.isVisible() else -1 if step > 0 else 0
            announce(self, self._read_out((start + step) % len(self.readings)))

    def _read_out(self, index: int) -> str:
        self._reading, (place, text) = index, self.readings[index]
        self._marker.setValue(place)
        self._marker.show()
        point = self.mapFromScene(self.plotItem.vb.mapViewToScene(QPointF(place, 0)))
        QToolTip.showText(self.mapToGlobal(point), text, self)
        return text

    def leaveEvent(self, event: QEvent) -> None:
        self._marker.hide()

    def focusOutEvent(self, event: QFocusEvent) -> None:
        self._marker.hide()

    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()  # so that the panel scrolls

    def scale_to(self, top: float) -> None:
        if top != self._top:
            self._top = top
            levels = (0, top / 2, top) if self.minimumHeight() > 90 else (0, top)
            margin = 7 / (self.minimumHeight() - 14) * top * 1.3  # room for half a tick label
            self.setYRange(-margin, top + margin, padding=0)
            self.getAxis("left").setTicks([[(level, format(level, self._tick_format)) for level in levels]])
            self._rules.setData([0, 1] * len(levels), [level for level in levels for _ in range(2)])


class TimePlot(Plot):
    def __init__(self, name: str, height: int, tick_format: str, colour: str) -> None:
        super().__init__(name, height, tick_format)
        self._colour = colour
        self._area = pg.PlotCurveItem(pen=None, fillLevel=0)
        self.curve = pg.PlotCurveItem(antialias=True, connect="finite")
        self.addItem(self._area)
        self.addItem(self.curve)

    def restyle(self) -> None:
        super().restyle()
        self._area.setBrush(theme.colour(self._colour, 0.12))
        self.curve.setPen(theme.colour(self._colour), width=2)

    def draw(self, places: list[float], values: list[float], top: float, readings: list[str]) -> None:
        self.scale_to(top)
        self.curve.setData(places, values)
        self._area.setData(places, values)
        self.readings = list(zip(places, readings, strict=True))


class Plots(QObject):
    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.rate = TimePlot("Tokens a second over time", 100, "g", "accent")
        self.share = TimePlot("Share of tokens from drafts over time", 70, ".0%", "green")
        self.length = TimePlot("Draft length over time", 54, "g", "amber")
        self.positions = Plot("Acceptance by draft position", 58, ".0%")
        self.positions.scale_to(1)
        self.bars = pg.BarGraphItem(x=[], height=[], width=0, pen=pg.mkPen(None))
        self.positions.addItem(self.bars)
        self._slots = 0
        self.plain = pg.PlotCurveItem(antialias=True, connect="finite")
        self.rate.addItem(self.plain)
        self.all = self.rate, self.share, self.positions, self.length
        theme.changed.connect(self._restyle)
        self._restyle()

    def _restyle(self) -> None:
        for plot in self.all:
            plot.restyle()
        self.bars.setOpts(brush=theme.colour("green", 0.75))
        self.plain.setPen(theme.colour("muted"), dash=[4, 4])

    def draw(self, points: Sequence[Point], stats: Stats) -> None:
        start = points[0].seconds if points else 0
        span = (points[-1].seconds - start if points else 0) or 1
        places = [(point.seconds - start) / span for point in points]
        rates, lengths = [point.rate for point in points], [point.draft_length for point in points]
        plain = [point.plain_rate or math.nan for point in points]

        def said(reading: Callable[[Point], str]) -> list[str]:
            return [f"At {point.seconds:.1f} s: {reading(point)}" for point in points]

        self.rate.draw(places, rates, _round_up(max([10, *rates, *filter(math.isfinite, plain)])), said(_rates))
        self.plain.setData(places, plain)
        from_drafts = said(lambda point: f"{point.drafted_share:.0%} from drafts")
        self.share.draw(places, [point.drafted_share for point in points], 1, from_drafts)
        drafted = said(lambda point: f"{point.draft_length:.2g} drafted")
        self.length.draw(places, lengths, _round_up(max([4, *lengths])), drafted)
        for plot in (self.share, self.rate, self.length):
            plot.getAxis("bottom").setTicks([_time_ticks(start, start + span) if points else []])

        shares = acceptance_by_position(stats)[:_POSITIONS]
        slots = 8 if len(shares) <= 8 else _POSITIONS
        centres = [(position + 0.5) / slots for position in range(slots)]
        self.positions.readings = [
            (centres[index], f"Position {index + 1}: {share:.0%} accepted") for index, share in enumerate(shares)
        ]
        self.bars.setOpts(x=centres[: len(shares)], height=shares, width=0.62 / slots)
        if slots != self._slots:
            self._slots = slots
            ticks = [(centre, str(position)) for position, centre in enumerate(centres, 1)]
            self.positions.getAxis("bottom").setTicks([ticks[:: slots // 8]])


def _rates(point: Point) -> str:
    return f"{point.rate:.1f} tokens/s" + (f", plain {point.plain_rate:.1f}" if point.plain_rate else "")


def _time_ticks(start: float, end: float) -> list[tuple[float, str]]:
    """Round numbers of seconds since the request, away from the edges, where a label would be cut."""
    step = _round_up((end - start) / 4)
    times = [count * step for count in range(math.ceil(start / step), math.floor(end / step) + 1)]
    ticks = [((time - start) / (end - start), f"{time:g} s") for time in times]
    return [tick for tick in ticks if 0.06 < tick[0] < 0.94]


def _round_up(value: float) -> float:
    power = 10 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 3, 4, 6, 8, 10) if step * power >= value)
