"""The terminal chat's loop and its slash commands. A command is a function in `COMMANDS`; its docstring is its help."""

import contextlib
import json
import os
import re
import signal
import time
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from edgespec.chat.formats.exporting import SUFFIXES, export_conversation
from edgespec.chat.formats.importing import import_conversations
from edgespec.chat.formats.text_files import starts_with
from edgespec.chat.library.library import SavedChat
from edgespec.cli import chat_input
from edgespec.cli.attached import Attached
from edgespec.cli.chat_room import Room
from edgespec.cli.models import on_disk_table
from edgespec.cli.replies import show_reply
from edgespec.cli.saved import save_state
from edgespec.cli.signals import cancelling
from edgespec.cli.terminal import figures, remark, say, table
from edgespec.errors import EdgespecError, InputError
from edgespec.models.catalogue.local import local_models
from edgespec.session.output.tool_calls import call_text
from edgespec.session.saving.state_file import MAGIC
from edgespec.session.settings import Settings

if TYPE_CHECKING:
    from edgespec import Chunk

_COMMAND = re.compile(r"/([a-z?]+)(?:\s+(.*))?", re.DOTALL)  # so a message may begin with a path
_ALIASES = {"?": "help", "exit": "quit", "bye": "quit", "clear": "new", "reset": "new", "regenerate": "retry"}
_LISTED = 20


def converse(room: Room) -> None:
    for line in chat_input.messages(COMMANDS):
        try:
            if command := _COMMAND.fullmatch(line.strip()):
                name = _ALIASES.get(command[1], command[1])
                if name not in COMMANDS:
                    raise InputError(
                        f"There is no command /{name}. /help lists them; begin with // to send it as text."
                    )
                COMMANDS[name][1](room, command[2] or "")
            elif line.strip():
                _send(room, line[1:] if _COMMAND.fullmatch(line[1:]) and line[0] == "/" else line)
        except _Quit:
            return
        except (EdgespecError, KeyboardInterrupt) as error:
            if not room.is_open:
                raise
            say(str(error) or "Interrupted.")


class _Quit(Exception):
    pass


def _reply(start: Callable[..., Generator["Chunk", None, None]]) -> None:
    with cancelling() as cancel:
        reply = show_reply(start(cancel=cancel))
    ending = "\nStopped. /continue goes on." if reply.finish_reason in ("cancelled", "length") else ""
    if reply.finish_reason == "tool_calls":
        ending = "\nNothing was run. /result TEXT gives the model a call's result."
    remark(f"{figures(reply.stats)}{ending}\n", dim=True)
    if cancel.number != signal.SIGINT:
        cancel.exit_if_signalled()


def _send(room: Room, text: str) -> None:
    count = len(room.chat.messages)
    try:
        _reply(partial(room.chat.stream, room.attached.message(text), images=room.attached.pictures))
    finally:
        if len(room.chat.messages) > count:
            room.attached = Attached()


def _attach(room: Room, argument: str) -> None:
    """Send a text file, a PDF or a picture with your next message. No file takes back those attached."""
    room.attached = room.attached.adding([_path(argument)]) if argument else Attached()
    say(f"Attached: {room.attached or 'nothing'}", dim=True)


def _model(room: Room, argument: str) -> None:
    """List the models on disk, or carry this chat on with another."""
    if argument:
        room.switch_model(str(_path(argument)))
    else:
        say(on_disk_table([model for model in local_models() if model.kind == "model"]))
    say(f"Chatting with {room.caption}.", dim=True)


def _retry(room: Room, argument: str) -> None:
    """Answer the last message again."""
    _reply(room.chat.regenerate)


def _continue(room: Room, argument: str) -> None:
    """Carry on a reply that was stopped."""
    _reply(room.chat.continue_reply)


def _result(room: Room, argument: str) -> None:
    """Give the result of the next call that waits for one."""
    if not (calls := room.chat.conversation.pending_calls):
        raise InputError("No call is waiting for its result.")
    room.chat.add_result(calls[0]["id"], _needed(argument, "/result TEXT"))
    if len(calls) > 1:
        return say(f"Now give the result of {call_text(calls[1])}.", dim=True)
    return _reply(room.chat.continue_reply)


def _think(room: Room, argument: str) -> None:
    """Turn thinking on or off, or limit it to N tokens. No value leaves it to the model."""
    if argument not in ("", "on", "off") and not re.fullmatch(r"\d{1,9}", argument):
        raise InputError("That command is written /think on, /think off or /think N.")
    budget = int(argument) if argument.isdecimal() else None
    room.chat.settings = room.chat.settings.replace(think=argument != "off" if argument else None, think_budget=budget)
    _set(room, "")


def _edit(room: Room, argument: str) -> None:
    """Replace your last message, or number N of /history, and answer it."""
    yours = [index for index, message in enumerate(room.chat.messages) if message.role == "user"]
    numbered = re.fullmatch(r"#(\d{1,9})\s+(.*)", argument, re.DOTALL)
    index, text = (int(numbered[1]) - 1, numbered[2]) if numbered else (max(yours, default=0), argument)
    if index not in yours:
        raise InputError("There is no such message of yours. /history shows their numbers.")
    _reply(partial(room.chat.edit, index, text))


def _history(room: Room, argument: str) -> None:
    """Show the whole chat, numbered."""
    room.show(0)


def _versions(room: Room, argument: str) -> None:
    """List what /edit and /retry replaced, or open version N as a new chat."""
    versions = room.library.earlier_versions(room.saved_id) if room.saved_id else []
    if argument:
        if not 1 <= (number := _number(argument)) <= len(versions):
            raise InputError(f"There is no version {number}. /versions lists them.")
        return room.enter(room.session.chat(versions[number - 1]))
    rows = [(n, f"{len(each.messages)} messages", each.messages[-1].content[:60]) for n, each in enumerate(versions, 1)]
    return say(table(rows) or "This chat has no earlier version.")


def _branch(room: Room, argument: str) -> None:
    """Go on in a copy of this chat, or of its first N messages."""
    room.enter(room.chat.branch(_number(argument) if argument else None))
    say("This is a copy of the chat.", dim=True)


def _new(room: Room, argument: str) -> None:
    """Start a new chat with the same system prompt, tools and settings."""
    room.enter(room.session.chat(system=room.chat.system, tools=room.chat.tools, **room.chat.settings.to_dict()))
    say("This is a new chat.", dim=True)


def _system(room: Room, argument: str) -> None:
    """Show or set the system prompt; "none" removes it."""
    if argument:
        room.chat.system = None if argument == "none" else argument
    say(room.chat.system or "There is no system prompt.", dim=True)


def _set(room: Room, argument: str) -> None:
    """Show the settings, or change one, as in /set temp 0.7. No value resets it."""
    if argument:
        name, text = [*re.split(r"\s*=\s*|\s+", argument, maxsplit=1), ""][:2]
        name = "temperature" if name == "temp" else name.replace("-", "_")
        value: object = text or vars(Settings()).get(name)
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads("0" + text if text.startswith(".") else text)
        room.chat.settings = room.chat.settings.replace(**{name: value})
    settings = ", ".join(f"{name} {json.dumps(value)}" for name, value in room.chat.settings.to_dict().items())
    say(settings or "Every setting is at its default.", dim=True)


def _title(room: Room, argument: str) -> None:
    """Rename this chat."""
    room.chat.title = _needed(argument, "/title TEXT")


def _list(room: Room, argument: str) -> None:
    """List saved chats, newest first."""
    page = max(_number(argument or "1"), 1)
    _show(room.library.chats(limit=_LISTED, offset=(page - 1) * _LISTED))


def _search(room: Room, argument: str) -> None:
    """Find saved chats."""
    _show(room.library.search(_needed(argument, "/search WORDS"), limit=_LISTED))


def _open(room: Room, argument: str) -> None:
    """Carry on a saved chat."""
    room.open(_number(_needed(argument, "/open ID")))


def _delete(room: Room, argument: str) -> None:
    """Move this chat, or another, to the trash."""
    if (id := _number(argument) if argument else room.saved_id) is None:
        raise InputError("This chat is not stored. /new starts another.")
    room.library.delete(id)
    say(f"Chat {id} is in the trash. /restore {id} brings it back.", dim=True)
    if id == room.saved_id:
        _new(room, "")


def _restore(room: Room, argument: str) -> None:
    """List the trash, or bring a chat back from it."""
    if argument:
        room.library.restore(_number(argument))
    _show([room.library.get(_number(argument))] if argument else room.library.chats(limit=_LISTED, deleted=True))


def _save(room: Room, argument: str) -> None:
    """Write this chat as Markdown (.md), as JSON (.json), or else as a state file."""
    path = _path(_needed(argument, "/save FILE"))
    if SUFFIXES.get(path.suffix.lower(), "edgespec") == "edgespec":
        save_state(room.chat, path)
    else:
        export_conversation(room.chat.conversation, path)
    say(f"Wrote {path}.", dim=True)


def _import(room: Room, argument: str) -> None:
    """Add the chats in a file, from edgespec or another program."""
    path = _path(_needed(argument, "/import FILE"))
    conversations, skipped = import_conversations(path)
    for sentence in skipped:
        say(sentence)
    if len(conversations) == 1:
        room.enter(room.session.resume(path) if starts_with(path, MAGIC) else room.session.chat(conversations[0]))
    elif room.store:
        say(f"Added {len(room.library.add_all(conversations)):,} chats. /list shows them.", dim=True)
    else:
        raise InputError(f"{path} holds {len(conversations):,} chats, and storing is off.")


def _help(room: Room, argument: str) -> None:
    """Show this list."""
    say(table([(f"/{name} {usage}", command.__doc__ or "") for name, (usage, command) in COMMANDS.items()]))
    say("Enter sends. Alt-Enter, or \\ before Enter, starts a new line. Ctrl-C stops a reply.")


def _quit(room: Room, argument: str) -> None:
    """Leave, as Ctrl-D does."""
    raise _Quit


COMMANDS: dict[str, tuple[str, Callable[[Room, str], None]]] = {
    "attach": ("[FILE]", _attach),
    "model": ("[NAME]", _model),
    "retry": ("", _retry),
    "continue": ("", _continue),
    "result": ("TEXT", _result),
    "edit": ("[#N] TEXT", _edit),
    "history": ("", _history),
    "versions": ("[N]", _versions),
    "branch": ("[N]", _branch),
    "new": ("", _new),
    "system": ("[TEXT]", _system),
    "set": ("[NAME [VALUE]]", _set),
    "think": ("[on|off|N]", _think),
    "title": ("TEXT", _title),
    "list": ("[PAGE]", _list),
    "search": ("WORDS", _search),
    "open": ("ID", _open),
    "delete": ("[ID]", _delete),
    "restore": ("[ID]", _restore),
    "save": ("FILE", _save),
    "import": ("FILE", _import),
    "help": ("", _help),
    "quit": ("", _quit),
}


def _show(chats: list[SavedChat]) -> None:
    rows = [(c.id, time.strftime("%Y-%m-%d %H:%M", time.localtime(c.updated)), c.title[:60], c.snippet) for c in chats]
    say(table(rows) or "No chat was found.")


def _needed(argument: str, usage: str) -> str:
    if not argument:
        raise InputError(f"That command is written {usage}.")
    return argument


def _number(argument: str) -> int:
    if not re.fullmatch(r"#?\d{1,15}", argument):
        raise InputError(f"That command takes a number, not {argument!r}.")
    return int(argument.lstrip("#"))


def _path(argument: str) -> Path:
    """A path as it is typed, or as a terminal spells one that is dropped on it."""
    return Path(os.path.expanduser(argument.strip("'\"").replace("\\ ", " ")))  # noqa: PTH111 (Path's raises at ~nobody)
