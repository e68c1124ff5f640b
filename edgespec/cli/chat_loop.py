"""The terminal chat's loop: each line is a message or a command."""

import re
from functools import partial

from edgespec.cli import chat_input
from edgespec.cli.chat_commands import current, saved, tools
from edgespec.cli.chat_room import Commands, Room
from edgespec.cli.terminal import say, table
from edgespec.errors import EdgespecError, InputError

_COMMAND = re.compile(r"/([a-z?]+)(?:\s+(.*))?", re.DOTALL)  # so a message may begin with a path
_ALIASES = {"?": "help", "exit": "quit", "bye": "quit", "clear": "new", "reset": "new", "regenerate": "retry"}


def converse(room: Room) -> None:
    split = room.pool.split
    for line in chat_input.forwarded(split) if split else chat_input.messages(COMMANDS, partial(_read_ahead, room)):
        try:
            if command := _COMMAND.fullmatch(line.strip()):
                name = _ALIASES.get(command[1], command[1])
                if name not in COMMANDS:
                    raise InputError(
                        f"There is no command /{name}. /help lists them; begin with // to send it as text."
                    )
                COMMANDS[name][1](room, command[2] or "")
            elif line.strip():
                current.send(room, _unescaped(line))
        except _Quit:
            return
        except (EdgespecError, KeyboardInterrupt) as error:
            if not room.pool.session:  # neither the new model nor the old one could be loaded
                raise
            if split and (split.failure or isinstance(error, KeyboardInterrupt)):  # after which no input is forwarded
                raise
            say(str(error) or "Interrupted.")


def _read_ahead(room: Room, line: str) -> bool:
    text = "" if _COMMAND.fullmatch(line.strip()) else _unescaped(line)
    return room.chat.read_ahead(text, files=room.attached.files, images=room.attached.pictures)


def _unescaped(line: str) -> str:
    return line[1:] if _COMMAND.fullmatch(line[1:]) and line[0] == "/" else line


class _Quit(Exception):
    pass


def _help(room: Room, argument: str) -> None:
    """Show this list."""
    say(table([(f"/{name} {usage}", command.__doc__ or "") for name, (usage, command) in COMMANDS.items()]))
    say("Enter sends. Alt-Enter, or \\ before Enter, starts a new line. Ctrl-C stops a reply.")


def _quit(room: Room, argument: str) -> None:
    """Leave, as Ctrl-D does."""
    raise _Quit


COMMANDS: Commands = current.COMMANDS | saved.COMMANDS | tools.COMMANDS | {"help": ("", _help), "quit": ("", _quit)}
