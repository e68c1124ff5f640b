"""A line that offers the model that wrote the chat on show. Nothing is loaded or downloaded without a click."""

from PySide6.QtCore import Signal

from ..origin import Origin, origin_to_offer
from ..wording import model_name
from ..workspace import Workspace
from .controls import Box, Button, Label, Symbol, row

_LONGEST = 120  # characters of a name


class OriginOffer(Box):
    accepted = Signal(object)  # a ModelChoice

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(look="notice")
        self._workspace = workspace
        self._origin: Origin | None = None
        self._declined: set[tuple[int | None, Origin | None]] = set()
        self._text = Label(look="caption", wrap=True)
        self._text.setMinimumWidth(1)  # or a long name would widen the window
        self._load = Button("Load It", self._accept, "link")
        decline = Button("Keep the present model", self._decline, "icon", "close")
        self.setLayout(
            row(Symbol("model", "accent"), self._text, self._load, decline, margins=(12, 3, 4, 3), grow=self._text)
        )
        self.hide()
        workspace.changed.connect(self._present)
        workspace.loader.surveyed.connect(self._present)

    def _present(self) -> None:
        chat = self._workspace.chat
        self._origin = origin = (
            None if self._workspace.job else origin_to_offer(chat.conversation, self._workspace.loader)
        )
        if not origin or (chat.id, origin) in self._declined:
            self.hide()
            return
        choice, is_tuned = origin.choice, chat.conversation.adapter or chat.conversation.control_vectors
        name = model_name(choice.model) if origin.is_on_disk else choice.model  # whose owner a download must show
        sentence = f"Written by {name[:_LONGEST]}" + (f" at {choice.bits} bits" if choice.bits else "")
        self._text.setText(sentence + (", with tuning that only the terminal loads." if is_tuned else "."))
        self._load.present("Load It" if origin.is_on_disk else "Download It")
        self.show()

    def _accept(self) -> None:
        assert self._origin
        self.accepted.emit(self._origin.choice)

    def _decline(self) -> None:
        self._declined.add((self._workspace.chat.id, self._origin))
        self._present()
