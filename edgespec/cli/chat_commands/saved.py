"""Commands that start, find, copy and store chats."""

import time

from edgespec.chat.documents.text_files import starts_with
from edgespec.chat.formats.importing import import_conversations
from edgespec.chat.library.listing import SavedChat
from edgespec.cli.chat_commands import arguments
from edgespec.cli.chat_room import Commands, Room
from edgespec.cli.saved import is_chat, say_branches_left
from edgespec.cli.terminal import say, table
from edgespec.errors import InputError
from edgespec.session.saving.state_file import MAGIC, read_state

_LISTED, _MOST_IN_GROUP = 20, 10_000


def _versions(room: Room, argument: str) -> None:
    """List what /edit and /retry replaced, or open version N as a new chat."""
    versions = room.library.earlier_versions(room.saved_id) if room.saved_id else []
    if argument:
        if not 1 <= (number := arguments.number(argument)) <= len(versions):
            raise InputError(f"There is no version {number}. /versions lists them.")
        return room.enter(room.session.chat(versions[number - 1]))
    rows = [(n, f"{len(each.messages)} messages", each.messages[-1].content[:60]) for n, each in enumerate(versions, 1)]
    return say(table(rows) or "This chat has no earlier version.")


def _branch(room: Room, argument: str) -> None:
    """Go on in a copy of this chat, or of its first N messages."""
    room.enter(room.chat.branch(arguments.number(argument) if argument else None))
    say("This is a copy of the chat.", dim=True)


def _new(room: Room, argument: str) -> None:
    """Start a new chat with the same system prompt, tools and settings."""
    tools = room.chat.conversation.own_tools
    room.enter(room.session.chat(system=room.chat.system, tools=tools, **room.chat.settings.to_dict()))
    say("This is a new chat.", dim=True)


def _title(room: Room, argument: str) -> None:
    """Rename this chat."""
    room.chat.title = arguments.needed(argument, "/title TEXT")


def _pin(room: Room, argument: str, pinned: bool = True) -> None:
    """Keep this chat, or another, at the top of the list."""
    room.library.pin(id := _stored_id(room, argument), pinned)
    _show([room.library.get(id)])


def _unpin(room: Room, argument: str) -> None:
    """Undo /pin."""
    _pin(room, argument, pinned=False)


def _group(room: Room, argument: str) -> None:
    """Put this chat in a group, or with no name in none."""
    room.library.set_group(id := _stored_id(room, ""), argument)
    _show([room.library.get(id)])


def _groups(room: Room, argument: str) -> None:
    """List the groups, or the chats in one."""
    if argument:
        _show(room.library.chats(limit=_MOST_IN_GROUP, group=argument, pinned_first=True))
    else:
        say(table([(name,) for name in room.library.groups()]) or "There is no group yet. /group NAME makes one.")


def _list(room: Room, argument: str) -> None:
    """List saved chats: the pinned ones, then the newest."""
    page = max(arguments.number(argument or "1"), 1)
    _show(room.library.chats(limit=_LISTED, offset=(page - 1) * _LISTED, pinned_first=True))


def _search(room: Room, argument: str) -> None:
    """Find saved chats."""
    _show(room.library.search(arguments.needed(argument, "/search WORDS"), limit=_LISTED))


def _open(room: Room, argument: str) -> None:
    """Carry on a saved chat."""
    room.open(arguments.number(arguments.needed(argument, "/open ID")))


def _delete(room: Room, argument: str) -> None:
    """Move this chat, or another, to the trash."""
    if (id := arguments.number(argument) if argument else room.saved_id) is None:
        raise InputError("This chat is not stored. /new starts another.")
    room.library.delete(id)
    say(f"Chat {id} is in the trash. /restore {id} brings it back.", dim=True)
    if id == room.saved_id:
        _new(room, "")


def _restore(room: Room, argument: str) -> None:
    """List the trash, or bring a chat back from it."""
    if argument:
        room.library.restore(arguments.number(argument))
    _show(
        [room.library.get(arguments.number(argument))] if argument else room.library.chats(limit=_LISTED, deleted=True)
    )


def _save(room: Room, argument: str) -> None:
    """Write this chat as Markdown (.md), as JSON (.json), or else as a state file."""
    say(f"Wrote {room.save(arguments.path(arguments.needed(argument, '/save FILE')))}.", dim=True)


def _import(room: Room, argument: str) -> None:
    """Add the chats in a file or a folder, from edgespec or another program."""
    path = arguments.path(arguments.needed(argument, "/import PATH"))
    conversations, skipped = import_conversations(path)
    for sentence in skipped:
        say(sentence)
    if starts_with(path, MAGIC) and is_chat(read_state(path)):
        room.resume(path)
    elif room.store and (len(conversations) > 1 or conversations[0].history):
        added, known = room.library.add_missing(conversations)
        if known:
            say(f"Skipped chats that were imported before: {len(known):,}.")
        if len(conversations) == 1:
            room.open((added or known)[0].id)
        else:
            say(f"Added {len(added):,} chats. /list shows them.", dim=True)
    elif len(conversations) == 1:
        say_branches_left(conversations)
        room.enter(room.session.chat(conversations[0]))
    else:
        raise InputError(f"{path} holds {len(conversations):,} chats, and storing is off.")


def _stored_id(room: Room, argument: str) -> int:
    if (id := arguments.number(argument) if argument else room.saved_id) is None:
        raise InputError("This chat is not stored. It is from its first message on, unless --no-store was given.")
    return id


def _show(chats: list[SavedChat]) -> None:
    rows = [(c.id, time.strftime("%Y-%m-%d %H:%M", time.localtime(c.updated)), _label(c), c.snippet) for c in chats]
    say(table(rows) or "No chat was found.")


def _label(chat: SavedChat) -> str:
    marks = ", ".join(filter(None, ["pinned" * chat.pinned, chat.group]))
    return f"{chat.title[:60]} [{marks}]" if marks else chat.title[:60]


COMMANDS: Commands = {
    "versions": ("[N]", _versions),
    "branch": ("[N]", _branch),
    "new": ("", _new),
    "title": ("TEXT", _title),
    "pin": ("[ID]", _pin),
    "unpin": ("[ID]", _unpin),
    "group": ("[NAME]", _group),
    "groups": ("[NAME]", _groups),
    "list": ("[PAGE]", _list),
    "search": ("WORDS", _search),
    "open": ("ID", _open),
    "delete": ("[ID]", _delete),
    "restore": ("[ID]", _restore),
    "save": ("FILE", _save),
    "import": ("PATH", _import),
}
