"""The Tools page: the MCP servers that have been added, and a place to add more."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from PySide6.QtGui import QFontDatabase, QShowEvent
from PySide6.QtWidgets import QFileDialog, QPlainTextEdit, QWidget

import edgespec

from ..tool_servers import ToolServers
from ..wording import counted
from .controls import Box, Button, Label, Scroller, ShortLabel, Switch, centred, clear, column, row
from .dialog_folder import DialogFolder
from .keyboard import keep_focus
from .model_rows import MARGINS, button, caption, section

_EXAMPLE = '{"mcpServers": {\n  "NAME": {"command": "PROGRAM", "args": []},\n  "OTHER": {"url": "https://…"}\n}}'
_PITCH = "MCP servers let the model read files, search or use other programs. You are asked before each call."
_WARNING = "Adding a server runs its program with your rights, now and when the app starts. Add only what you trust."
_NAMED_TOOLS = 30


class ToolsPage(Scroller):
    def __init__(self, servers: ToolServers, folder: DialogFolder) -> None:
        self._servers, self._folder, self._list = servers, folder, column()
        self._json = QPlainTextEdit(placeholderText=_EXAMPLE, tabChangesFocus=True)
        self._json.setAccessibleName("Servers as JSON")
        self._json.setFont(QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont))
        self._json.setFixedHeight(120)
        buttons = row(Button("Add from File…", self._browse), None, Button("Add and Start", self._add, "primary"))
        how = caption("Paste the JSON that Claude Desktop, Cursor or LM Studio takes.")
        adding = section("Add servers", Box(column(how, self._json, caption(_WARNING), buttons, margins=MARGINS)))
        body = column(Label(_PITCH, "muted", wrap=True), self._list, adding)
        super().__init__(column(centred(Box(body), 580, (28, 20, 28, 28)), None))
        servers.changed.connect(self._present)

    def showEvent(self, event: QShowEvent) -> None:
        self._present()

    def _present(self) -> None:
        if self.isVisible():
            keep_focus(self)
            clear(self._list)
            if entries := [self._entry(server) for server in self._servers.servers.values()]:
                self._list.addWidget(section("Servers", *entries))

    def _entry(self, server: edgespec.MCPServer) -> QWidget:
        servers, name = self._servers, server.name
        switch = Switch(f"Use {name}")
        switch.setChecked(not server.disabled)
        switch.clicked.connect(lambda: servers.turn(name, switch.isChecked()))
        title = ShortLabel(name, "strong")
        retry = [button("Try Again", name, lambda name: servers.turn(name, True))] if server.error else []
        top = row(title, *retry, button("Remove", name, servers.remove, "quiet"), switch, grow=title)
        target = [ShortLabel(server.target, "caption")] if server.target else []
        allowed = []
        for tool in server.always_allowed:
            withdraw = Button("Ask Again", partial(servers.withdraw, server, tool), "link")
            withdraw.setAccessibleName(f"Ask again for {tool} of {name}")
            label = ShortLabel(f"Always allowed: {tool}")
            allowed.append(row(label, withdraw, grow=label))
        return Box(column(top, *target, self._state(server), *allowed, spacing=2, margins=MARGINS))

    def _state(self, server: edgespec.MCPServer) -> Label:
        if server.disabled or self._servers.is_starting(server):
            return caption("Off" if server.disabled else "Starting…")
        if server.error:
            return caption(server.error, look="danger")
        names = [*server.tools][:_NAMED_TOOLS] + ["…"] * (len(server.tools) > _NAMED_TOOLS)
        return caption(counted(len(server.tools), "tool"), ", ".join(names))

    def _add(self) -> None:
        text = self._json.toPlainText() + "\n"  # with a line end, it cannot be taken for a path
        self._servers.add(text, self._json.clear)  # it may hold keys

    def _browse(self) -> None:
        name, _ = QFileDialog.getOpenFileName(self, "Add Servers", self._folder.path, "JSON (*.json);;All files (*)")
        if self._folder.chosen([name]):
            self._servers.add(Path(name))
