"""The middle of the window: a header and the banners, above the chat or another page."""

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QStackedWidget, QWidget

from ..wording import model_name
from ..workspace import Workspace
from .banners import Banners, Toast
from .chat_page import ChatPage
from .controls import Box, Button, ShortLabel, centred, column, row
from .dialog_folder import DialogFolder
from .models import ModelsPage
from .tools import ToolsPage
from .transcript import TEXT_WIDTH


class Pages(Box):
    turned = Signal()
    settings_clicked = Signal()
    panel_clicked = Signal(str)

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace, self._loader = workspace, workspace.loader
        self.chat, self.banners = ChatPage(workspace), Banners(self._loader)
        self.models = ModelsPage(self._loader, DialogFolder(workspace.preferences, "models_folder"))
        self.tools = ToolsPage(workspace.tools, DialogFolder(workspace.preferences, "tools_folder"))
        self._title = ShortLabel(look="strong")
        self._model = Button("", self._toggle, "chip", "model")
        sidebar = Button("Show or hide chats", lambda: self.panel_clicked.emit("sidebar"), "icon", "sidebar")
        settings = Button("Chat settings", self.settings_clicked.emit, "icon", "settings")
        speed = Button("Show or hide speed", lambda: self.panel_clicked.emit("speed"), "icon", "speed")
        tools = Button("Tools", self.show_tools, "icon", "tool")
        self._chat_tools = Box(row(4, tools, settings, speed, spacing=2))
        header = row(
            sidebar, 4, self._title, None, 8, self._model, self._chat_tools, spacing=2, margins=(12, 11, 12, 11)
        )
        self._stack = QStackedWidget()
        self._stack.addWidget(self.chat)
        self._stack.addWidget(self.models)
        self._stack.addWidget(self.tools)
        banners = centred(self.banners, TEXT_WIDTH + 16, (20, 0, 20, 0))
        self.setLayout(column(header, Box(look="rule"), banners, self._stack, spacing=0, grow=self._stack))
        self.toast = Toast(self)

        workspace.changed.connect(self._present_header)
        workspace.chats.changed.connect(self._present_header)
        workspace.needs_model.connect(self._ask_for_model)
        for source in (workspace, workspace.serving):
            source.failed.connect(self.banners.error)
            source.noticed.connect(self.banners.notice)
        self._loader.failed.connect(self._explain_load)
        self._loader.changed.connect(self._present_models)
        self._loader.surveyed.connect(self._present_models)
        self._present_header()

    @property
    def on_models(self) -> bool:
        return self._stack.currentWidget() is self.models

    @property
    def on_chat(self) -> bool:
        return self._stack.currentWidget() is self.chat

    def show_chat(self, *, keep_banners: bool = False) -> None:
        self._show(self.chat, keep_banners)

    def show_models(self, *, survey: bool = True) -> None:
        if survey:
            self._loader.survey()
        self._show(self.models)

    def show_tools(self) -> None:
        self._show(self.tools)

    def _show(self, page: QWidget, keep_banners: bool = False) -> None:
        if page is not self._stack.currentWidget():
            if not keep_banners:
                self.banners.dismiss_all()
            self._stack.setCurrentWidget(page)
            page.setFocus()
            self.turned.emit()
        self._present_models()
        self._present_header()

    def _toggle(self) -> None:
        if self.on_chat:
            self.show_models()
        else:
            self.show_chat()

    def _explain_load(self, sentence: str) -> None:
        """The remedy is on the Models page. A user who is reading a chat, or has begun to write, is left there."""
        if not (self._workspace.messages or self._workspace.chat.unsent):
            self.show_models(survey=False)
        self.banners.error(sentence)

    def _ask_for_model(self) -> None:
        self.show_models()
        self.banners.notice("Choose a model first. Anything you wrote is still in the chat.")

    def _present_models(self) -> None:
        if self.on_models:
            self.models.present()

    def _present_header(self) -> None:
        self._chat_tools.setVisible(self.on_chat)
        page = "Models" if self.on_models else "Tools"
        self._title.setText(" ".join(self._workspace.title.split()) if self.on_chat else page)
        choice = self._loader.loaded.choice if self._loader.loaded else self._loader.loading
        name = model_name(choice.model) if choice else "Choose a Model"
        name = self.fontMetrics().elidedText(name, Qt.TextElideMode.ElideMiddle, 220)
        self._model.present(*((name, "model") if self.on_chat else ("Back to the Chat", "close")))
