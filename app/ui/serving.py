"""The foot of the sidebar: the server's switch, its address, its models and its requests."""

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QListWidget, QListWidgetItem

from ..serving import Served, Serving
from ..wording import counted, model_name
from .controls import Box, Button, CopyButton, Label, ShortLabel, Switch, column, row
from .server_settings import ServerSettings

_ROW_HEIGHT, _MOST_ROWS = 40, 3  # pixels; rows shown without scrolling


class ServingBox(Box):
    chosen = Signal()  # a request

    def __init__(self, serving: Serving) -> None:
        super().__init__()
        self._serving = serving
        self._shown: list[Served] = []
        self.switch = Switch("Serve models")
        self.switch.setToolTip("Let other programs on this computer use any model on disk")
        self.switch.clicked.connect(serving.want)
        self._address = ShortLabel(look="caption")
        self._copy = CopyButton(lambda: f"{serving.url}/v1", "icon", "Copy the address")
        self._where = Box(row(self._address, None, self._copy, margins=(20, 0, 12, 0)))
        self._where.setFixedHeight(28)
        self._models = Label(look="caption", wrap=True)
        self._models.setAccessibleName("Loaded models")
        self._models.setContentsMargins(20, 0, 12, 6)
        self._notes = Button("", self._open_settings, "quiet", "info")
        self._list = QListWidget()
        self._list.setProperty("look", "requests")
        self._list.setAccessibleName("Requests")
        self._list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self._list.itemSelectionChanged.connect(self._choose)
        settings = Button("Server settings", self._open_settings, "icon", "settings")
        top = row(Label("Serve models"), None, settings, self.switch, spacing=4, margins=(20, 6, 14, 0))
        notes = row(self._notes, None, margins=(12, 0, 12, 0))
        self.setLayout(
            column(Box(look="rule"), top, self._where, self._models, notes, self._list, spacing=0, margins=(0, 0, 1, 2))
        )
        self.present()

    def present(self) -> None:
        serving = self._serving
        self.switch.setChecked(serving.wanted)
        self._where.setVisible(serving.wanted)
        self._address.setText(f"{serving.url}/v1" if serving.url else "Waiting for a model…")
        self._copy.setVisible(bool(serving.url))
        self._models.setText(f"Loaded: {', '.join(map(model_name, serving.models)) or 'none'}")
        self._models.setVisible(bool(serving.url))
        self._notes.present(f"{counted(len(serving.notes), 'notice')} about clients", "info")
        self._notes.setVisible(bool(serving.notes))
        self._shown = serving.requests.copy()
        self._list.blockSignals(True)
        while self._list.count() > len(self._shown):
            self._list.takeItem(0)
        while self._list.count() < len(self._shown):
            self._list.addItem(QListWidgetItem())
        for place, request in enumerate(self._shown):
            self._list.item(place).setText(f"{request.number}   {request.route}\n{_progress(request)}")
        self._list.setCurrentRow(self._shown.index(serving.selected) if serving.selected in self._shown else -1)
        self._list.blockSignals(False)
        self._list.setVisible(bool(self._shown))
        self._list.setFixedHeight(_ROW_HEIGHT * min(len(self._shown), _MOST_ROWS))

    def _open_settings(self) -> None:
        ServerSettings(self.window(), self._serving).open()

    def _choose(self) -> None:
        for index in self._list.selectedIndexes():
            self._serving.select(self._shown[index.row()])
            self.chosen.emit()


def _progress(request: Served) -> str:
    chunk = request.trace.latest
    tokens = counted(chunk.stats.generated_tokens, "token")
    if not request.live:
        return f"Done · {tokens} at {chunk.stats.decode_tps:.0f}/s" if chunk.reply else f"Ended early · {tokens}"
    if chunk.stats.generated_tokens:
        return f"Writing · {tokens} at {chunk.stats.decode_tps:.0f}/s"
    return f"Reading · {chunk.prompt_read:,} of {chunk.stats.prompt_tokens:,}" if chunk.prompt_read else "Waiting"
