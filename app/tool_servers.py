"""The MCP servers that the user has added, and a call's question to the user."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from PySide6.QtCore import QFileDevice, QIODevice, QObject, QSaveFile, Signal

import edgespec

Answer = Literal["allow", "always", "deny"]


@dataclass(frozen=True, eq=False)
class Question:
    request: edgespec.ToolRequest
    answer: Future[Answer] = field(default_factory=Future)


@dataclass(frozen=True)
class Toolkit:
    """What the engine thread needs to give a chat its tools."""

    servers: dict[edgespec.MCPServer, Future[None]]  # with their starts
    ask: Callable[[Question], object] | None

    @property
    def is_starting(self) -> bool:
        return any(not (start.done() or server.disabled) for server, start in self.servers.items())

    def equip(self, chat: edgespec.Chat) -> None:
        if self.servers or chat.conversation.served_tools:
            chat.tools = [*chat.conversation.own_tools, *self.servers]
            chat.approve = self._approve if self.ask else None

    def _approve(self, request: edgespec.ToolRequest) -> Future[Answer]:
        assert self.ask
        self.ask(question := Question(request))
        return question.answer


class ToolServers(QObject):
    """They are kept in `mcp.json` beside the library, which only its owner can read."""

    changed = Signal()  # from any thread
    failed = Signal(str)

    def __init__(self, folder: Path, read: Callable[..., None]) -> None:
        """`read` is `Engine.read`, which runs a job off the GUI thread."""
        super().__init__()
        self._read, self._path = read, folder / "mcp.json"
        self._starts: dict[edgespec.MCPServer, Future[None]] = {}
        self._has_started = False
        self.servers: dict[str, edgespec.MCPServer] = {}

    def start(self) -> None:
        """Start those that were on, unless that has been done."""
        if not self._has_started:
            self._has_started = True
            for name, entry in (self._stored("No tool server was started.") or {}).items():
                self._put(edgespec.MCPServer(name, entry))
            self.changed.emit()

    def toolkit(self, ask: Callable[[Question], object] | None = None) -> Toolkit:
        return Toolkit(dict(self._starts), ask)

    def is_starting(self, server: edgespec.MCPServer) -> bool:
        return server in self._starts and not self._starts[server].done()

    def add(self, source: str | Path, added: Callable[[], None] = lambda: None) -> None:
        """Add and start the servers in some JSON, in place of any of the same names, and then call `added`."""

        def keep(servers: list[edgespec.MCPServer]) -> None:
            # An app has no folder that it was started in, to speak of.
            if self._change({each.name: each.entry | {"cwd": each.entry.get("cwd") or "~"} for each in servers}):
                added()

        self._read(lambda: edgespec.mcp_servers(source), keep, self.failed.emit)

    def turn(self, name: str, on: bool) -> None:
        """Turning on one that is on starts it again."""
        entry = {key: value for key, value in self.servers[name].entry.items() if key not in ("enabled", "disabled")}
        self._change({name: entry if on else entry | {"disabled": True}})

    def remove(self, name: str) -> None:
        server = self.servers[name]
        for tool in server.always_allowed:
            self.withdraw(server, tool)
        self._change({name: None})

    def withdraw(self, server: edgespec.MCPServer, tool: str) -> None:
        try:
            server.set_always_allowed(tool, False)
        except edgespec.EdgespecError as error:
            self.failed.emit(str(error))
        self.changed.emit()

    def close(self) -> None:
        for server in self.servers.values():
            self._end(server)

    def _change(self, changes: dict[str, dict[str, Any] | None]) -> bool:
        """Store new entries, or None for one that goes, and then act on them."""
        self.start()
        stored = self._stored("Nothing was changed.")  # again, since it may have been edited by hand
        is_stored = stored is not None and self._store(
            {name: each for name, each in (stored | changes).items() if each}
        )
        for name, entry in changes.items() if is_stored else ():
            if name in self.servers:
                self._end(self.servers[name])
            if entry:
                self._put(edgespec.MCPServer(name, entry))
            else:
                del self.servers[name]
        self.changed.emit()
        return is_stored

    def _stored(self, outcome: str) -> dict[str, dict[str, Any]] | None:
        """None if the file cannot be read, which is reported with the `outcome`."""
        try:
            text = self._path.read_text("utf-8") if self._path.exists() else ""
            is_empty = "".join(text.split()) in ("", '{"mcpServers":{}}')
            # As text, since finding a file's encoding would stall the window.
            return {} if is_empty else {server.name: server.entry for server in edgespec.mcp_servers(text + "\n")}
        except (OSError, UnicodeError, edgespec.EdgespecError) as error:
            self.failed.emit(f"{outcome} Mend {self._path}: {error}")
            return None

    def _store(self, entries: dict[str, dict[str, Any]]) -> bool:
        file = QSaveFile(os.fspath(self._path))
        if file.open(QIODevice.OpenModeFlag.WriteOnly):
            file.setPermissions(QFileDevice.Permission.ReadOwner | QFileDevice.Permission.WriteOwner)
            file.write(json.dumps({"mcpServers": entries}, indent=2).encode())
            if file.commit():
                return True
        self.failed.emit(f"{self._path} could not be written, so nothing was changed: {file.errorString()}.")
        return False

    def _put(self, server: edgespec.MCPServer) -> None:
        self.servers[server.name] = server
        if not server.disabled:
            self._starts[server] = server.start()
            self._starts[server].add_done_callback(lambda _: None if server.disabled else self.changed.emit())

    def _end(self, server: edgespec.MCPServer) -> None:
        server.entry["disabled"] = True  # or a request that still holds it would start it again
        self._starts.pop(server, None)
        server.close(wait=False)
