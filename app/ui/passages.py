"""Files that are too long for the context: what a reply had of them, and what can be done about it."""

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QBoxLayout

import edgespec
from edgespec import Excerpts, Passage

from ..wording import counted, size
from ..workspace import Workspace
from .controls import Box, Button, Label, ShortLabel, Symbol, clear, column, discard, row
from .message_parts import TextBox

_LONGEST_SOURCE = 280  # pixels
_START = 120  # characters of a passage that are shown beside its source
_SENTENCE = "Too long to fit: a question gets what matches it."
_BATCH = 24  # passages that are listed at a time


class PassageRow(Box):
    """A passage's file and page. A click shows or hides its text."""

    def __init__(self, passage: Passage) -> None:
        super().__init__()
        self._passage = passage
        self._box: TextBox | None = None
        label = self.fontMetrics().elidedText(passage.source, Qt.TextElideMode.ElideMiddle, _LONGEST_SOURCE)
        button = Button(label, self._toggle, "quiet", "file")
        button.setAccessibleName(passage.source)
        start = ShortLabel(" ".join(passage.text[:_START].split()), "caption")
        self._layout = column(row(button, start, grow=start), spacing=2)
        self.setLayout(self._layout)

    def _toggle(self) -> None:
        if self._box:
            discard(self._box)
            self._box = None
        else:
            self._box = TextBox(self._passage.source, self._passage.text)
            self._box.expand()
            self._layout.addWidget(self._box)
            self._box.show()


class ExcerptsView(Box):
    """Under a reply: a sentence on how much the model saw, which unfolds to the passages."""

    whole_asked = Signal()

    def __init__(self) -> None:
        super().__init__(look="card")
        self._passages: tuple[Passage, ...] = ()
        self._label, self._is_open = "", False
        self._notice = Label(look="caption", wrap=True)
        self._notice.setMinimumWidth(1)  # or a long name would widen the window
        self._disclose = Button("", self._toggle, "quiet")
        self._whole = Button("Read All of It", self.whole_asked.emit, "quiet", "file")
        self._whole.setToolTip("Answer again from notes on every part, as for a summary. It takes longer.")
        self._rows = column(spacing=0)
        self._more = Button("Show more", self._list_more, "quiet", "down")
        self._more.hide()
        buttons = row(self._disclose, self._whole, None, spacing=0)
        notice = row(self._notice, margins=(6, 0, 0, 0))
        self.setLayout(column(notice, buttons, self._rows, row(self._more, None), spacing=2, margins=(8, 9, 8, 4)))

    def present(self, excerpts: Excerpts, *, can_ask: bool) -> None:
        self._notice.setText(excerpts.notice)
        self._whole.setVisible(can_ask and not excerpts.whole)
        self._disclose.setVisible(bool(excerpts.passages))
        if excerpts.passages != self._passages:
            if excerpts.passages[: len(self._passages)] != self._passages:  # else notes have only been added
                clear(self._rows)
            self._passages = excerpts.passages
            self._label = counted(len(self._passages), "note" if excerpts.whole else "passage")
            self._present_list()

    def _toggle(self) -> None:
        self._is_open = not self._is_open
        clear(self._rows)
        self._present_list()

    def _present_list(self) -> None:
        self._disclose.present(self._label, "down" if self._is_open else "right")
        self._list(_BATCH if self._is_open else 0)

    def _list_more(self) -> None:
        self._list(self._rows.count() + _BATCH)

    def _list(self, count: int) -> None:
        for passage in self._passages[self._rows.count() : count]:
            self._rows.addWidget(PassageRow(passage))
        self._more.setVisible(0 < self._rows.count() < len(self._passages))


class LongFilesBar(Box):
    """Above the composer, while a message would be answered from passages."""

    whole_asked = Signal()

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(look="notice")
        self._loader = workspace.loader
        self._text = ShortLabel(look="caption")
        self.setToolTip(_SENTENCE)
        self._whole = Button("Send and Read All", self.whole_asked.emit, "quiet", "send")
        self._whole.setToolTip("Answer from notes on every part, as for a summary. It takes longer.")
        self._get = Button("Add Search by Meaning", self._download, "quiet", "search")
        self._get.setToolTip(f"Download {edgespec.SUGGESTED_EMBEDDER}, of about 90 MB.")
        self._sentence = row(Symbol("info", "accent"), self._text, margins=(8, 6, 0, 6), grow=self._text)
        self._buttons = row(self._get, self._whole, None, spacing=0)
        self._layout = column(self._sentence, self._buttons, spacing=0, margins=(4, 1, 4, 1), grow=self._sentence)
        self.setLayout(self._layout)
        for signal in (self._loader.surveyed, self._loader.downloads.changed, self._loader.downloads.progressed):
            signal.connect(self._present_offer)
        self.hide()

    def present(self, applies: bool, *, can_send: bool) -> None:
        if applies and self.isHidden():
            self._loader.survey()
            self._present_offer()
        self.setVisible(applies)
        self._whole.setEnabled(can_send)

    def _present_offer(self) -> None:
        catalogue, download = self._loader.catalogue, self._loader.downloads.running.get(edgespec.SUGGESTED_EMBEDDER)
        lacks = catalogue is not None and not any(model.kind == "embedder" for model in catalogue.on_disk)
        self._get.setVisible(lacks and not download)
        progress = download.progress if download else None
        done = f" {size(progress.done)} of {size(progress.total)}" if progress else ""
        self._text.setText(f"Downloading the model for meaning…{done}" if download else _SENTENCE)
        self._arrange()

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._arrange()

    def _arrange(self) -> None:
        """The buttons go under the sentence where they would cut it short."""
        fits = self._sentence.sizeHint().width() + self._buttons.sizeHint().width() + 16 <= self.width()
        self._layout.setDirection(QBoxLayout.Direction.LeftToRight if fits else QBoxLayout.Direction.TopToBottom)

    def _download(self) -> None:
        self._loader.downloads.start(edgespec.SUGGESTED_EMBEDDER)
