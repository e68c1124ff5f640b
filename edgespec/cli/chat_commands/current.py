"""Messages, and the commands that act on the current chat."""

import contextlib
import json
import re
import signal
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from edgespec import Chunk
from edgespec.chat.attachments import Attachment
from edgespec.cli.attached import Attached
from edgespec.cli.chat_commands import arguments
from edgespec.cli.chat_room import Commands, Room
from edgespec.cli.models import on_disk_table
from edgespec.cli.replies import show_passages, show_reply, show_sources
from edgespec.cli.signals import cancelling
from edgespec.cli.terminal import figures, remark, say
from edgespec.errors import InputError
from edgespec.models.catalogue.local import local_models
from edgespec.session.output.tool_calls import call_text
from edgespec.session.settings import Settings


def send(room: Room, text: str, *, whole: bool = False) -> None:
    count = len(room.chat.messages)
    try:
        _reply(room, partial(room.chat.stream, room.attached.message(text), images=room.attached.pictures, whole=whole))
    finally:
        if len(room.chat.messages) > count:
            room.attached = Attached()


def _reply(room: Room, start: Callable[..., Generator[Chunk, None, None]]) -> None:
    with cancelling() as cancel:
        reply = show_reply(room.tool_servers.watch(room.chat, start(cancel=cancel)))
    ending = "\nStopped. /continue goes on." if reply.finish_reason in ("cancelled", "length") else ""
    if reply.finish_reason == "tool_calls":
        ending = "\nThese calls were not run. /result TEXT gives the model a call's result."
    show_sources(room.chat.conversation.excerpts, passages="/passages", whole="/whole")
    remark(f"{figures(reply.stats)}{ending}\n", dim=True)
    room.show_view()
    if cancel.number != signal.SIGINT or room.pool.split:  # Ctrl-C ends mlx.launch too
        cancel.exit_if_signalled()


def _attach(room: Room, argument: str) -> None:
    """Send a document, a folder or a picture with your next message. No file takes back those attached."""
    room.attached = room.attached.adding([arguments.path(argument)]) if argument else Attached()
    say(f"Attached: {room.attached or 'nothing'}", dim=True)


def _model(room: Room, argument: str) -> None:
    """List the models on disk, or carry this chat on with another."""
    if argument:
        room.switch_model(str(arguments.path(argument)))
    else:
        say(on_disk_table([model for model in local_models() if model.kind == "model"]))
    say(f"Chatting with {room.caption}.", dim=True)


def _retry(room: Room, argument: str) -> None:
    """Answer the last message again."""
    _reply(room, room.chat.regenerate)


def _continue(room: Room, argument: str) -> None:
    """Carry on a reply that was stopped."""
    _reply(room, room.chat.continue_reply)


def _whole(room: Room, argument: str) -> None:
    """Answer from all of a long file, read in parts, as for a summary. No text answers the last message again."""
    if argument or room.attached:
        send(room, argument, whole=True)
    else:
        _reply(room, partial(room.chat.regenerate, whole=True))


def _passages(room: Room, argument: str) -> None:
    """Print what the last reply, or number N of /history, was given of long files."""
    given = {str(number): each.excerpts for number, each in enumerate(room.chat.messages, 1)}
    if not (excerpts := given.get(argument.removeprefix("#")) if argument else room.chat.conversation.excerpts):
        raise InputError("That reply had no passages. Only files that are too long for the context give them.")
    show_passages(excerpts)
    say(excerpts.notice, dim=True)


def _result(room: Room, argument: str) -> None:
    """Give the result of the next call that waits for one."""
    if not (calls := room.chat.conversation.pending_calls):
        raise InputError("No call is waiting for its result.")
    room.chat.add_result(calls[0]["id"], arguments.needed(argument, "/result TEXT"))
    if len(calls) > 1:
        return say(f"Now give the result of {call_text(calls[1])}.", dim=True)
    return _reply(room, room.chat.continue_reply)


def _edit(room: Room, argument: str) -> None:
    """Replace your last message, or number N of /history, and answer it. Its files stay."""
    yours = [index for index, message in enumerate(room.chat.messages) if message.role == "user"]
    numbered = re.fullmatch(r"#(\d{1,9})\s+(.*)", argument, re.DOTALL)
    index, text = (int(numbered[1]) - 1, numbered[2]) if numbered else (max(yours, default=0), argument)
    if index not in yours:
        raise InputError("There is no such message of yours. /history shows their numbers.")
    content = Attachment.join(arguments.needed(text, "/edit [#N] TEXT"), room.chat.messages[index].files)
    _reply(room, partial(room.chat.edit, index, content))


def _history(room: Room, argument: str) -> None:
    """Show the whole chat, numbered."""
    room.show(0)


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
        value: Any = text or vars(Settings()).get(name)
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads("0" + text if text.startswith(".") else text)
        room.chat.settings = room.chat.settings.replace(**{name: value})
    settings = ", ".join(f"{name} {json.dumps(value)}" for name, value in room.chat.settings.to_dict().items())
    say(settings or "Every setting is at its default.", dim=True)


def _think(room: Room, argument: str) -> None:
    """Turn thinking on or off, or limit it to N tokens. No value leaves it to the model."""
    if argument not in ("", "on", "off") and not re.fullmatch(r"\d{1,9}", argument):
        raise InputError("That command is written /think on, /think off or /think N.")
    budget = int(argument) if argument.isdecimal() else None
    room.chat.settings = room.chat.settings.replace(think=argument != "off" if argument else None, think_budget=budget)
    _set(room, "")


COMMANDS: Commands = {
    "attach": ("[FILE]", _attach),
    "model": ("[NAME]", _model),
    "retry": ("", _retry),
    "continue": ("", _continue),
    "whole": ("[TEXT]", _whole),
    "passages": ("[#N]", _passages),
    "result": ("TEXT", _result),
    "edit": ("[#N] TEXT", _edit),
    "history": ("", _history),
    "system": ("[TEXT]", _system),
    "set": ("[NAME [VALUE]]", _set),
    "think": ("[on|off|N]", _think),
}
