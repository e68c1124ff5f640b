"""The speed panel. Every figure is the engine's own, the one that `--json` prints."""

from __future__ import annotations

from typing import TYPE_CHECKING

from PySide6.QtCore import Qt, QTimer, Signal
from PySide6.QtGui import QPainter, QPaintEvent
from PySide6.QtWidgets import QWidget

from edgespec import Comparison, Stats

from ..trace import drafted_share, level_points, mean_draft_length, tokens_by_source
from ..wording import duration, size, source_name
from ..workspace import Workspace
from .controls import Box, Button, Label, Scroller, Switch, clear, column, row
from .theme import source_colour, theme

if TYPE_CHECKING:
    from .plots import Plots

_NOTHING = "–"
_PLAIN = "╌  Plain decoding"  # the key to the dashed line


class Swatch(QWidget):
    """The tint of a source's tokens. The target's have none."""

    def __init__(self, source: str) -> None:
        super().__init__()
        self._source = source
        self.setFixedSize(12, 12)

    def paintEvent(self, event: QPaintEvent) -> None:
        colour = source_colour(self._source)
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(theme.colour(colour))
            painter.setBrush(theme.colour(colour, 0 if self._source == "target" else 0.35))
            painter.drawRoundedRect(self.rect().toRectF().adjusted(1.5, 1.5, -0.5, -0.5), 3, 3)


class SpeedPanel(Box):
    compare_clicked = Signal()

    def __init__(self) -> None:
        super().__init__(look="panel")
        self.setFixedWidth(288)
        self.plots: Plots | None = None
        self.figures: dict[str, Label] = {}
        self._title = Label("Speed", "title")
        self._title.setFixedHeight(23)  # with or without the badge
        self._share, self._gain = Label(look="figure"), Label(look="badge")
        self._share.setAccessibleDescription("Share of tokens from drafts")
        self._gain.setToolTip("This reply's rate over the engine's estimate of its rate with no drafting")
        self._pacing = Label(look="caption", wrap=True)
        self._slots = [column() for _ in range(4)]
        self.tint = Switch("Colour tokens by source")
        self._legend, self._counts = column(spacing=5), dict[str, Label]()
        self._compare = Button("Compare with Plain Decoding", self.compare_clicked.emit)
        self._verdict = Label(look="caption", wrap=True)
        speeds = (self._figure("With drafting"), self._figure("Without drafting"))
        self._result = Box(column(*speeds, self._verdict, spacing=5, margins=(12, 10, 12, 10)), "card")

        unit = row(Label("from drafts", "muted"), margins=(0, 13, 0, 0))
        body = column(
            row(self._share, unit, None, spacing=6),
            self._pacing,
            self._slots[0],
            *_divider(),
            self._figure("Speed"),
            self._figure(_PLAIN),
            self._slots[1],
            *_divider(),
            self._figure("Accepted, by position"),
            self._slots[2],
            self._figure("Draft length"),
            self._slots[3],
            *_divider(),
            *map(self._figure, ("First token", "Prompt reading", "Reused from cache", "Memory", "Exact rows")),
            *_divider(),
            row(Label("Colour tokens by source"), None, self.tint),
            self._legend,
            6,
            self._compare,
            self._result,
            None,
            spacing=5,
            margins=(18, 0, 18, 12),
        )
        for slot in self._slots:
            body.setStretchFactor(slot, 100)
        self._scroller = Scroller(body)
        self.setLayout(column(row(self._title, None, self._gain, margins=(18, 14, 18, 2)), self._scroller, spacing=0))

    def build_plots(self) -> None:
        from .plots import Plots

        self.plots = Plots(self)
        for slot, plot in zip(self._slots, self.plots.all, strict=True):
            slot.addWidget(plot)

    def present(self, workspace: Workspace) -> None:
        chat, loaded, job = workspace.chat, workspace.loader.loaded, workspace.shown_job
        served = workspace.serving.selected
        trace, stats = (served.trace, served.trace.stats) if served else (chat.trace, chat.stats or Stats())
        self._title.setText(f"Request {served.number}" if served else "Speed")
        self._share.setText(f"{drafted_share(stats):.0%}")
        self._share.setEnabled(stats.generated_tokens > 0)
        self._pacing.setText(stats.pacing)
        self._pacing.setVisible(bool(stats.pacing))
        self._gain.setVisible(bool(stats.decode_tps and stats.plain_tps and stats.drafted))
        self._gain.setText(f"{stats.decode_tps / (stats.plain_tps or 1):.2f}× plain")
        for name, known, text in (
            (_PLAIN, stats.plain_tps, f"{stats.plain_tps:.1f} tokens/s"),
            ("Speed", stats.decode_tps, f"{stats.decode_tps:.1f} tokens/s"),
            ("Accepted, by position", stats.drafted, f"{stats.accepted:,} of {stats.drafted:,}"),
            ("Draft length", stats.drafted, f"{mean_draft_length(stats):.1f} on average"),
            ("First token", stats.first_token_seconds, duration(stats.first_token_seconds)),
            ("Prompt reading", stats.prefill_tps, f"{stats.prefill_tps:,.0f} tokens/s"),
            ("Reused from cache", stats.prompt_tokens, f"{stats.cached_tokens:,} of {stats.prompt_tokens:,}"),
            ("Memory", loaded, size(loaded.session.memory_bytes if loaded else 0)),
            ("Exact rows", stats.backend, "Yes" if stats.exact else "No"),
        ):
            self.figures[name].setText(text if known else _NOTHING)
            self.figures[name].setEnabled(bool(known))
        if self.plots:
            self.plots.draw(trace.points if trace else level_points(stats), stats)
        self._present_legend(tokens_by_source(stats) if stats.generated_tokens else {})
        comparing = bool(job and job.request.action == "compare")
        self._compare.present("Decoding Without Drafts…" if comparing else "Compare with Plain Decoding")
        self._compare.setEnabled(stats.generated_tokens > 0 and not (workspace.job or served))
        self._present_comparison(None if served else chat.comparison)

    def _present_legend(self, counts: dict[str, int]) -> None:
        if counts.keys() != self._counts.keys():
            clear(self._legend)
            self._counts = {source: Label(look="value") for source in counts}
            for source, count in self._counts.items():
                self._legend.addWidget(Box(row(Swatch(source), Label(source_name(source), "caption"), None, count)))
        for source, count in self._counts.items():
            count.setText(f"{counts[source]:,}")

    def _present_comparison(self, comparison: Comparison | None) -> None:
        if comparison:
            self.figures["With drafting"].setText(f"{comparison.drafted.stats.decode_tps:.1f} tokens/s")
            self.figures["Without drafting"].setText(f"{comparison.plain.stats.decode_tps:.1f} tokens/s")
            self._verdict.setText(f"{comparison.speedup:.2f}× the speed. {_difference(comparison)}")
            if self._result.isHidden():
                QTimer.singleShot(50, self, lambda: self._scroller.ensureWidgetVisible(self._result))
        self._result.setVisible(comparison is not None)

    def _figure(self, name: str) -> Box:
        self.figures[name] = value = Label(_NOTHING, "value")
        value.setAlignment(Qt.AlignmentFlag.AlignRight)
        value.setAccessibleDescription(name)
        return Box(row(Label(name, "caption"), value))


def _divider() -> tuple[int, Box, int]:
    return 4, Box(look="rule"), 4


def _difference(comparison: Comparison) -> str:
    if comparison.first_difference is None:
        return "The text is identical."
    margin = "" if comparison.logit_gap is None else f", by a logit gap of {comparison.logit_gap:.3g}"
    return f"The texts part at token {comparison.first_difference + 1:,}{margin}."
