"""The speed panel's plots. Importing pyqtgraph is slow, so this module loads after the window is up."""

import math
from collections.abc import Sequence

import pyqtgraph as pg
from PySide6.QtCore import QObject, Qt
from PySide6.QtWidgets import QSizePolicy

from edgespec import Stats

from ..trace import Point, acceptance_by_position
from .theme import font, theme

_POSITIONS = 16  # the most bars drawn


class Plot(pg.PlotWidget):
    """A bare plot from zero to a round number, with that number and its half as the only ticks."""

    def __init__(self, name: str, height: int, tick_format: str) -> None:
        super().__init__(background=None, enableMenu=False)
        self.setAccessibleName(name)
        self.setMinimumHeight(height)
        self.setMaximumHeight(round(height * 1.5))
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Ignored)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.setAcceptDrops(False)
        self.setStyleSheet("background: transparent")
        self.hideButtons()
        self.hideAxis("bottom")
        self.disableAutoRange()
        self.plotItem.layout.setContentsMargins(0, 0, 2, 0)
        for side in ("left", "bottom"):
            axis = self.getAxis(side)
            axis.setStyle(tickFont=font(10), tickLength=0, tickAlpha=0, hideOverlappingLabels=False)
            axis.setPen(pg.mkPen((0, 0, 0, 0)))
        self.getAxis("left").setWidth(34)
        self._rules = pg.PlotCurveItem(connect="pairs")
        self.addItem(self._rules)
        self._tick_format, self._top = tick_format, 0.0
        self.setXRange(0, 1, padding=0)

    def restyle(self) -> None:
        self._rules.setPen(theme.colour("line"))
        for side in ("left", "bottom"):
            self.getAxis(side).setTextPen(theme.colour("faint"))

    def scale_to(self, top: float) -> None:
        if top != self._top:
            self._top = top
            levels = (0, top / 2, top) if self.minimumHeight() > 70 else (0, top)
            margin = 7 / self.minimumHeight() * top * 1.3  # room for half a tick label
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

    def draw(self, times: list[float], values: list[float], top: float) -> None:
        self.scale_to(top)
        self.curve.setData(times, values)
        self._area.setData(times, [0 if math.isnan(value) else value for value in values])


class Plots(QObject):
    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.rate = TimePlot("Tokens a second over time", 92, "g", "accent")
        self.acceptance = TimePlot("Acceptance over time", 48, ".0%", "green")
        self.length = TimePlot("Draft length over time", 42, "g", "amber")
        self.positions = Plot("Acceptance by draft position", 62, ".0%")
        self.positions.showAxis("bottom")
        self.positions.getAxis("bottom").setStyle(tickTextOffset=0)
        self.positions.getAxis("bottom").setHeight(14)
        self.positions.scale_to(1)
        self.bars = pg.BarGraphItem(x=[], height=[], width=0, pen=pg.mkPen(None))
        self.positions.addItem(self.bars)
        self._slots = 0
        self.plain = pg.PlotCurveItem()
        self.rate.addItem(self.plain)
        self.all = self.rate, self.acceptance, self.positions, self.length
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
        times = [(point.seconds - start) / span for point in points]
        rates, lengths = [point.rate for point in points], [point.draft_length for point in points]
        self.rate.draw(times, rates, _round_up(max([10, stats.plain_tps, *rates])))
        self.plain.setData([0, 1], [stats.plain_tps] * 2)
        self.plain.setVisible(stats.plain_tps > 0)
        self.acceptance.draw(times, [math.nan if p.acceptance is None else p.acceptance for p in points], 1)
        self.length.draw(times, lengths, _round_up(max([4, *lengths])))

        shares = acceptance_by_position(stats)[:_POSITIONS]
        slots = 8 if len(shares) <= 8 else _POSITIONS
        centres = [(position + 0.5) / slots for position in range(slots)]
        self.bars.setOpts(x=centres[: len(shares)], height=shares, width=0.62 / slots)
        if slots != self._slots:
            self._slots = slots
            ticks = [(centre, str(position)) for position, centre in enumerate(centres, 1)]
            self.positions.getAxis("bottom").setTicks([ticks[:: slots // 8]])


def _round_up(value: float) -> float:
    power = 10 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 3, 4, 6, 8, 10) if step * power >= value)
