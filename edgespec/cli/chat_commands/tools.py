"""The command for the tools of `--mcp`."""

from edgespec.chat.mcp.approval import is_named, spelled_out
from edgespec.cli.chat_room import Commands, Room
from edgespec.cli.terminal import say, table
from edgespec.errors import InputError


def _tools(room: Room, argument: str) -> None:
    """List the tools of --mcp. With "ask NAME", withdraw that tool's Always."""
    tools = [(server, tool) for server in room.tool_servers.servers for tool in server.tools]
    if argument:
        verb, _, name = argument.partition(" ")
        if verb != "ask" or not (named := [tool for tool in tools if is_named(*tool, [name.strip()])]):
            raise InputError("That command is written /tools ask NAME, with a name that /tools lists.")
        for server, tool in named:
            server.set_always_allowed(tool, False)
    rows = []
    for server, tool in tools:
        kept = "always allowed" if tool in server.always_allowed else "asks first"
        is_flagged = is_named(server, tool, room.chat.allow_tools)
        rows.append((spelled_out(f"{server.name}/{tool}"), "allowed by --allow-tool" if is_flagged else kept))
    say(table(rows) or "There are no tools to run. Start the chat with --mcp FILE.")


COMMANDS: Commands = {"tools": ("[ask NAME]", _tools)}
