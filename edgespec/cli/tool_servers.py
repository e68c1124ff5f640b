"""`--mcp`: servers' tools in the terminal, with a question before each call."""

import os
import select
import sys
import termios
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from edgespec import Chat, Chunk
from edgespec.chat.mcp.approval import Answer, ToolRequest, is_named, spelled_out
from edgespec.chat.mcp.server import mcp_servers
from edgespec.cli import terminal
from edgespec.closing import Closing
from edgespec.errors import InputError
from edgespec.session.output.tool_calls import call_text

_ANSWERS: dict[str, Answer] = {"y": "allow", "yes": "allow", "a": "always", "always": "always"}
_POLL_SECONDS = 0.1
_RESULT_CHARACTERS = 300  # shown as it comes; /history has it whole


class ToolServers(Closing):
    """The servers of a command line. With none, it leaves chats and their streams as they are."""

    def __init__(self, path: Path | None = None, allowed: Sequence[str] | None = None) -> None:
        if allowed and not path:
            raise InputError("--allow-tool names a tool of an MCP server. Give --mcp too.")
        self.servers = [server for server in mcp_servers(path) if not server.disabled] if path else []
        if path and not self.servers:
            raise InputError(f"Every server in {path} is disabled. Enable one, or leave out --mcp.")
        self._allowed = tuple(allowed or ())
        self._shown = 0  # messages of the chat that is answering

    def start(self) -> None:
        """Wait for the servers."""
        for server, started in [(server, server.start()) for server in self.servers]:
            terminal.status(f"Starting the MCP server {server.name}")
            started.result()
        terminal.status("")
        if self.servers and all(server.error for server in self.servers):
            raise InputError(self.servers[0].error)
        tools = [(server, tool) for server in self.servers for tool in server.tools]
        for name in self._allowed:
            if not any(is_named(*tool, [name]) for tool in tools) and not any(each.error for each in self.servers):
                known = ", ".join(f"{server.name}/{tool}" for server, tool in tools)
                raise InputError(f"--allow-tool {name} is no tool's name. The tools are: {known or 'none'}.")

    def equip(self, chat: Chat) -> None:
        if self.servers or chat.conversation.served_tools:  # those of an absent server could never run
            chat.tools = [*chat.conversation.own_tools, *self.servers]
        if self.servers:
            chat.allow_tools = self._allowed
            can_ask = sys.stdin.isatty() and sys.stderr.isatty()
            chat.approve = partial(self._approve, chat) if can_ask else None

    def watch(self, chat: Chat, chunks: Generator[Chunk, None, None]) -> Generator[Chunk, None, None]:
        """Pass a stream on. The servers' calls and results are no part of the answer, so they go to standard error."""
        own, self._shown = {tool["function"]["name"] for tool in chat.conversation.own_tools}, len(chat.messages)
        with closing(chunks):
            for chunk in chunks:
                if self.servers:
                    self._show_results(chat)
                    for call in chunk.tool_calls:
                        if call["function"]["name"] not in own:
                            terminal.remark(f"→ {spelled_out(call_text(call))}", dim=True)
                    calls = [call for call in chunk.tool_calls if call["function"]["name"] in own]
                    goes_on = chunk.reply and chunk.reply.tool_calls and chunk.reply.text
                    chunk = replace(chunk, tool_calls=calls, text=chunk.text + "\n" if goes_on else chunk.text)
                if chunk.awaits:
                    terminal.status("Waiting for the tool. Ctrl-C stops it.")
                yield chunk

    def close(self) -> None:
        for server in self.servers:
            server.close()

    def _approve(self, chat: Chat, request: ToolRequest) -> Answer:
        self._show_results(chat)
        return _ask(request)

    def _show_results(self, chat: Chat) -> None:
        """Those that are new, and final."""
        for message in chat.messages[self._shown :]:
            if message.role == "tool":
                if message.finish_reason:
                    return
                text = " ".join(message.content.split())
                cut = "…" if len(text) > _RESULT_CHARACTERS else ""
                terminal.remark(f"← {spelled_out(text[:_RESULT_CHARACTERS])}{cut}", dim=True)
            self._shown += 1


def _ask(request: ToolRequest) -> Answer:
    """Ctrl-C only sets `cancel` while a reply runs, so the keyboard is polled."""
    again = " An earlier reply may have made the call already." if request.repeats else ""
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # what was typed before the question is no answer to it
    terminal.say(f"The model wants to call {request.label} with {request.shown_arguments}{again}")
    terminal.prompt("[y] Allow, [a] Always for this tool, [N] Deny: ")
    while not request.cancel.is_set():
        if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            return _ANSWERS.get(os.read(sys.stdin.fileno(), 4096).decode(errors="replace").strip().lower(), "deny")
    terminal.say(" ")
    return "deny"
