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

    servers: dict[edgespec.MCPServer, Future[None]] | None  # with their starts; None if none was ever added
    ask: Callable[[Question], object] | None

    @property
    def is_starting(self) -> bool:
        return any(not (start.done() or server.disabled) for server, start in (self.servers or {}).items())

    def equip(self, chat: edgespec.Chat) -> None:
        if self.servers is not None:
            chat.tools, chat.approve = list(self.servers), self._approve if self.ask else None

    def _approve(self, request: edgespec.ToolRequest) -> Future[Answer]:
        assert self.ask
        self.ask(question := Question(request))
        return question.answer


class ToolServers(QObject):
    """They are kept in `mcp.json` beside the library, which only its owner can read."""

    changed = Signal()  # from any thread
    failed = Signal(str)

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._path = folder / "mcp.json"
        self._starts: dict[edgespec.MCPServer, Future[None]] = {}
        self._is_read = self._is_used = False
        self.servers: dict[str, edgespec.MCPServer] = {}

    def start(self) -> None:
        """Start those that were on, unless that has been done."""
        if not self._is_read:
            self._is_read, self._is_used = True, self._path.exists()
            try:
                has_some = self._is_used and self._path.read_bytes() != _contents({})
                for server in edgespec.mcp_servers(self._path) if has_some else ():
                    self._put(server)
                self.changed.emit()
            except (OSError, edgespec.EdgespecError) as error:
                self._is_read = self._is_used = False  # so that nothing is written over it
                self.failed.emit(f"No tool server was started. {error}")

    def toolkit(self, ask: Callable[[Question], object] | None = None) -> Toolkit:
        return Toolkit(dict(self._starts) if self._is_used else None, ask)

    def is_starting(self, server: edgespec.MCPServer) -> bool:
        return server in self._starts and not self._starts[server].done()

    def add(self, source: str | Path) -> bool:
        """Add and start the servers in some JSON, in place of any of the same names. Returns whether it could."""
        try:
            added = edgespec.mcp_servers(source)
        except edgespec.EdgespecError as error:
            self.failed.emit(str(error))
            return False
        # An app has no folder that it was started in, to speak of.
        return self._change({each.name: each.entry | {"cwd": each.entry.get("cwd") or "~"} for each in added})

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
        entries = {name: server.entry for name, server in self.servers.items()} | changes
        is_stored = self._is_read and self._store({name: entry for name, entry in entries.items() if entry})
        for name, entry in changes.items() if is_stored else ():
            if name in self.servers:
                self._end(self.servers[name])
            if entry:
                self._put(edgespec.MCPServer(name, entry))
            else:
                del self.servers[name]
        self.changed.emit()
        return is_stored

    def _store(self, entries: dict[str, dict[str, Any]]) -> bool:
        file = QSaveFile(os.fspath(self._path))
        if file.open(QIODevice.OpenModeFlag.WriteOnly):
            file.setPermissions(QFileDevice.Permission.ReadOwner | QFileDevice.Permission.WriteOwner)
            file.write(_contents(entries))
            if file.commit():
                self._is_used = True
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


def _contents(entries: dict[str, dict[str, Any]]) -> bytes:
    return json.dumps({"mcpServers": entries}, indent=2).encode()
