"""The speed panel. Every figure is the engine's own, the one that `--json` prints."""

from __future__ import annotations

from typing import TYPE_CHECKING

from PySide6.QtCore import Qt, QTimer, Signal
from PySide6.QtGui import QPainter, QPaintEvent
from PySide6.QtWidgets import QLayout, QWidget

from edgespec import Comparison, Stats

from ..trace import drafted_share, level_points, mean_draft_length, tokens_by_source
from ..wording import duration, size, source_name
from ..workspace import Workspace
from .controls import Box, Button, Label, Scroller, ShortLabel, Switch, clear, column, row
from .theme import source_colour, theme

if TYPE_CHECKING:
    from .plots import Plots

_NOTHING = "–"
_PLAIN = "╌  Without drafting"  # the key to the dashed line
_ALIKE = 0.05  # the most by which two rates differ that are called about the same
_MEANINGS = {
    "From drafts": "A drafter guesses the next tokens (word pieces). The model keeps those it would have written.",
    "Guesses kept": "The bars show how often the first, second and later guesses of a draft were right.",
    "Draft length": "How many tokens were guessed at a time.",
    "First token": "The wait until the reply began.",
    "Prompt reading": "How fast the model read the chat and files.",
    "Reused from cache": "Tokens that it had read already.",
    "Memory": "The loaded model and its caches.",
    "Exact rows": "If so, drafting cannot change the answer.",
}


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
        self._headline = Label(look="lead", wrap=True)
        self._headline.setAlignment(Qt.AlignmentFlag.AlignTop)
        self._headline.setMinimumHeight(54)  # three lines, so that the plots stand still as its words change
        self._pacing = Label(look="note", wrap=True)
        self._slots = [column() for _ in range(4)]
        self.tint = Switch("Colour tokens by source")
        self._legend, self._counts = column(spacing=5), dict[str, Label]()
        self._compare = Button("Compare with Plain Decoding", self.compare_clicked.emit)
        self._verdict = Label(look="caption", wrap=True)
        speeds = (self._figure("With drafting"), self._figure("Plain decoding"))
        self._result = Box(column(*speeds, self._verdict, spacing=5, margins=(12, 10, 12, 10)), "card")

        body = column(
            self._headline,
            self._figure("Speed"),
            self._figure(_PLAIN),
            self._slots[0],
            4,
            self._figure("From drafts", self._slots[1]),
            *_divider(),
            row(Label("Colour tokens by source"), None, self.tint),
            _meaning("Shows in the reply who wrote each token."),
            self._legend,
            *_divider(),
            self._figure("Guesses kept", self._slots[2]),
            4,
            self._figure("Draft length", self._slots[3]),
            self._pacing,
            *_divider(),
            column(*map(self._figure, ("First token", "Prompt reading", "Reused from cache", "Memory", "Exact rows"))),
            *_divider(),
            self._compare,
            _meaning("Writes the reply again with no drafter, to measure the gain and compare the text."),
            self._result,
            None,
            spacing=5,
            margins=(18, 0, 8, 14),
        )
        self._scroller = Scroller(body)
        self._scroller.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOn)  # it is the right margin
        self.setLayout(column(row(self._title, margins=(18, 16, 18, 6)), self._scroller, spacing=0))

    def build_plots(self) -> None:
        from .plots import Plots

        self.plots = Plots(self)
        for slot, plot in zip(self._slots, self.plots.all, strict=True):
            slot.addWidget(plot)

    def present(self, workspace: Workspace) -> None:
        chat, loaded, job = workspace.chat, workspace.loader.loaded, workspace.job
        served = workspace.serving.selected
        trace, stats = (served.trace, served.trace.stats) if served else (chat.trace, chat.stats or Stats())
        self._title.setText(f"Request {served.number}" if served else "Speed")
        self._headline.setText(_headline(stats))
        self._pacing.setText(stats.pacing)
        self._pacing.setVisible(bool(stats.pacing))
        for name, known, text in (
            (_PLAIN, stats.plain_tps, f"{stats.plain_tps:.1f} tokens/s"),
            ("Speed", stats.decode_tps, f"{stats.decode_tps:.1f} tokens/s"),
            ("From drafts", stats.generated_tokens, f"{drafted_share(stats):.0%} of the reply"),
            ("Guesses kept", stats.drafted, f"{stats.accepted:,} of {stats.drafted:,}"),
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
                name = ShortLabel(source_name(source), "caption")
                self._legend.addWidget(Box(row(Swatch(source), name, None, count)))
        for source, count in self._counts.items():
            count.setText(f"{counts[source]:,}")

    def _present_comparison(self, comparison: Comparison | None) -> None:
        if comparison:
            self.figures["With drafting"].setText(f"{comparison.drafted.stats.decode_tps:.1f} tokens/s")
            self.figures["Plain decoding"].setText(f"{comparison.plain.stats.decode_tps:.1f} tokens/s")
            self._verdict.setText(f"{comparison.speedup:.2f}× the speed. {_difference(comparison)}")
            if self._result.isHidden():
                QTimer.singleShot(50, self, lambda: self._scroller.ensureWidgetVisible(self._result))
        self._result.setVisible(comparison is not None)

    def _figure(self, name: str, *plot: QLayout) -> Box:
        self.figures[name] = value = Label(_NOTHING, "value")
        value.setAlignment(Qt.AlignmentFlag.AlignRight)
        value.setAccessibleDescription(name)
        meaning = [_meaning(_MEANINGS[name])] if name in _MEANINGS else []
        return Box(column(row(Label(name, "name"), value), *plot, *meaning, spacing=2))


def _headline(stats: Stats) -> str:
    if not stats.decode_tps:
        return "The speed of a reply shows here as soon as the model begins to write."
    rate = f"The model writes {stats.decode_tps:.1f} tokens a second"
    if not stats.drafted:
        return f"{rate}, with no drafting."
    if not stats.plain_tps:
        return f"{rate}."
    gain = stats.decode_tps / stats.plain_tps
    if gain < 1 - _ALIKE:
        return f"{rate}, about {1 - gain:.0%} slower than without drafting."
    return f"{rate}, about {f'{gain:.1f} times ' if gain > 1 + _ALIKE else ''}as fast as without drafting."


def _meaning(sentence: str) -> Label:
    return Label(sentence, "note", wrap=True)


def _divider() -> tuple[int, Box, int]:
    return 4, Box(look="rule"), 4


def _difference(comparison: Comparison) -> str:
    if comparison.first_difference is None:
        return "The text is identical."
    margin = "" if comparison.logit_gap is None else f", by a logit gap of {comparison.logit_gap:.3g}"
    return f"The texts part at token {comparison.first_difference + 1:,}{margin}."
