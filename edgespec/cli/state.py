"""`edgespec state`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import edgespec
from edgespec.cli import terminal
from edgespec.cli.options import flag
from edgespec.errors import InputError, StateError

if TYPE_CHECKING:
    from edgespec.session.saving.state_file import StateFile


def state(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A state file, or another program's export or its folder.")
    ],
    to: Annotated[
        Literal["markdown", "json", "edgespec"] | None,
        flag("FORMAT", "Convert to markdown, json (OpenAI-style) or edgespec.", "--to"),
    ] = None,
    output: Annotated[
        Path | None, flag("FILE", "Convert into this file. Its suffix is the default format.", "--output", "-o")
    ] = None,
    number: Annotated[int | None, flag("N", "Take only the Nth chat of a file with several.", "--chat")] = None,
    as_json: Annotated[bool, flag(None, "Print the description, not the chat, as JSON.", "--json")] = False,
) -> None:
    """Describe or convert a saved chat, without loading a model."""
    from edgespec.chat.documents.text_files import starts_with
    from edgespec.cli.saved import say_branches_left
    from edgespec.session.saving.state_file import MAGIC, read_state

    converting = to is not None or output is not None
    if not converting and starts_with(file, MAGIC):
        description = _describe_state(read_state(file))
        return terminal.write(json.dumps(description) + "\n" if as_json else _state_table(description))
    if output and output.exists() and file.exists() and output.samefile(file):
        raise InputError(f"{output} is the file being converted. Give the output another name.")
    conversations, skipped = edgespec.import_conversations(file)
    for sentence in skipped:
        terminal.say(sentence)
    chats = dict(enumerate(conversations, 1))
    if number is not None:
        if number not in chats:
            raise InputError(f"--chat must be from 1 to {len(chats):,} for {file}, not {number}.")
        chats = {number: chats[number]}
    if converting:
        say_branches_left(chats.values())
        return _convert(list(chats.values()), to, output)
    listing = [{"chat": n, "messages": len(chat.messages), "title": chat.title} for n, chat in chats.items()]
    rows = [("CHAT", "MESSAGES", "TITLE"), *(tuple(entry.values()) for entry in listing)]
    return terminal.write(json.dumps({"chats": listing}) + "\n" if as_json else terminal.table(rows))


def _convert(conversations: list["edgespec.Conversation"], format: str | None, output: Path | None) -> None:
    from edgespec.chat.formats.exporting import SUFFIXES, check_destination, to_json, to_markdown, write_text

    suffix = output.suffix.lower() if output else ""
    format = format or (SUFFIXES | {".jsonl": "json"}).get(suffix)
    if output and format:
        check_destination(output, format)
    if format == "markdown":
        text = "\n---\n\n".join(map(to_markdown, conversations))
    elif format == "json" and suffix == ".jsonl":
        text = "".join(to_json(conversation, indent=None) for conversation in conversations)
    elif format == "json":
        texts = [to_json(conversation) for conversation in conversations]
        text = texts[0] if len(texts) == 1 else f"[\n{','.join(texts)}]\n"
    elif output and len(conversations) == 1:
        return edgespec.export_conversation(conversations[0], output, format=format)
    else:
        raise InputError("Give --output a name that ends in .md, .json or .jsonl, or in .edgespec for one --chat.")
    return write_text(output, text) if output else terminal.write(text)


def _describe_state(state: "StateFile") -> dict[str, Any]:
    from edgespec.chat.formats.importing import conversation_in
    from edgespec.cli.saved import is_chat, origin_of, sequence_in

    description = {"version": state.version, "kind": "chat" if is_chat(state) else "sequence"} | origin_of(state)
    if is_chat(state):
        chat = conversation_in(state)
        description |= {"title": chat.title, "messages": len(chat.messages), "settings": chat.settings.to_dict()}
    runs = [sequence_in(state).get(part) for part in ("prompt", "reply")]
    description["tokens"] = sum(len(run) for run in runs if isinstance(run, list))
    caches = {
        name: {"bytes": stored.size, "intact": _is_intact(state, name)} for name, stored in state.sections.items()
    }
    return description | {"caches": caches, "damaged": state.damaged or not all(c["intact"] for c in caches.values())}


def _is_intact(state: "StateFile", name: str) -> bool:
    try:
        state.check(name)
    except StateError:
        return False
    return True


def _state_table(description: dict[str, Any]) -> str:
    caches, damaged = description.pop("caches"), description.pop("damaged")
    description["settings"] = ", ".join(f"{name} {value}" for name, value in description.get("settings", {}).items())
    rows = [(name, value) for name, value in description.items() if value not in (None, "")]
    rows += [
        ("cache", f"{name}, {terminal.size(cache['bytes'])}, {'intact' if cache['intact'] else 'damaged'}")
        for name, cache in caches.items()
    ] or [("cache", "damaged" if damaged else "none")]
    comfort = "The text is whole. Damaged caches are rebuilt when it is resumed.\n" if damaged else ""
    return terminal.table(rows) + comfort
