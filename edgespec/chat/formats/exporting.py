"""A conversation as a file for people or for other programs."""

import json
import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgespec import limits
from edgespec.chat.attachments import fenced
from edgespec.chat.documents.text_files import read_bytes
from edgespec.chat.formats.json_form import conversation_to_dict, excerpts_to_dict
from edgespec.chat.messages import Conversation
from edgespec.chat.openai_form import message_to_openai
from edgespec.errors import EdgespecError, InputError
from edgespec.pictures import Picture, without_metadata
from edgespec.session.output.tool_calls import call_text
from edgespec.session.saving.state_file import check_replaceable, check_state_path, write_state, writing

SUFFIXES = {".md": "markdown", ".markdown": "markdown", ".txt": "markdown", ".json": "json", ".edgespec": "edgespec"}
_FENCE = re.compile(r"^ {0,3}(`{3,}(?=[^`]*?$)|~{3,})(.*)$", re.MULTILINE)
_MARKDOWN_START = re.compile(rb"(# .*\n\n)?## (System|User|Assistant|Tool)\n|\n\Z")  # an empty chat is one line end
_JSON_KEYS = {"title", "model", "tools", "messages"}


def export_conversation(conversation: Conversation, path: str | os.PathLike[str], *, format: str | None = None) -> None:
    """Write "markdown", "json" or an "edgespec" file without caches. By default the suffix names the format.

    An existing file is replaced only if it is empty, or is a chat in that format.
    """
    path = Path(path)
    format = format or SUFFIXES.get(path.suffix.lower(), "")
    check_destination(path, format)
    if format == "edgespec":
        write_state(path, {"kind": "chat", "conversation": conversation_to_dict(conversation)}, {})
    else:
        write_text(path, to_markdown(conversation) if format == "markdown" else to_json(conversation))


def rescue_conversation(conversation: Conversation) -> Path:
    """Export a chat that the library could not store to a new temporary folder, and return the file's path."""
    try:
        path = Path(tempfile.mkdtemp(prefix="edgespec-")) / "chat.edgespec"
        export_conversation(conversation, path)
    except (OSError, EdgespecError) as error:
        raise EdgespecError(
            "The chat could not be stored anywhere. Free some space, or save it on another disk."
        ) from error
    return path


def check_destination(path: Path, format: str) -> None:
    """Refuse a path that cannot be written, or a file of another kind than this format."""
    if format == "edgespec":
        check_state_path(path)
    elif format == "markdown":
        check_replaceable(path, "a chat that edgespec wrote as Markdown", _is_markdown_chat)
    elif format == "json":
        check_replaceable(path, "a chat in JSON", _is_json_chat)
    else:
        raise InputError(f"Cannot tell how to write {path}. Use Markdown (.md), JSON (.json) or .edgespec.")


def write_text(path: Path, text: str) -> None:
    with writing(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # which is also how JSON spells a lone surrogate


def to_json(conversation: Conversation, *, indent: int | None = 2) -> str:
    conversation = _for_sharing(conversation)
    messages: list[dict[str, Any]] = (
        [] if conversation.system is None else [{"role": "system", "content": conversation.system}]
    )
    for message in conversation.messages:
        own = {"excerpts": excerpts_to_dict(message.excerpts)} if message.excerpts else {}
        messages.append(message_to_openai(message) | own)
    beside = {"title": conversation.title, "model": conversation.model, "tools": conversation.own_tools}
    whole = {name: value for name, value in beside.items() if value} | {"messages": messages}
    return json.dumps(whole, ensure_ascii=False, indent=indent) + "\n"


def to_markdown(conversation: Conversation) -> str:
    conversation = _for_sharing(conversation)
    blocks = [f"# {' '.join(conversation.title.split())}"] if conversation.title else []
    if conversation.system:
        blocks += ["## System", _closed(conversation.system)]
    for message in conversation.messages:
        blocks.append(f"## {message.role.capitalize()}")
        if message.thinking:
            blocks.append("\n".join(f"> {line}".rstrip() for line in f"*Thinking*\n\n{message.thinking}".split("\n")))
        as_text = fenced if message.role == "tool" else _closed
        blocks += [as_text(part) if isinstance(part, str) else f"![Picture][{_label(part)}]" for part in message.parts]
        blocks += [fenced(call_text(call)) for call in message.tool_calls]
        if excerpts := message.excerpts:
            passages = (f"[{passage.source}]\n{passage.text}" for passage in excerpts.passages)
            blocks.append(fenced("\n\n".join([excerpts.notice, *passages])))
    blocks += [f"[{_label(picture)}]: {picture.data_url}" for picture in conversation.pictures.values()]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _for_sharing(conversation: Conversation) -> Conversation:
    """Its pictures do not tell where or by whom they were taken."""
    plain = {digest: without_metadata(picture) for digest, picture in conversation.pictures.items()}
    messages = (replace(each, images=tuple(plain[it.digest] for it in each.images)) for each in conversation.messages)
    return replace(conversation, messages=tuple(messages))


def _is_markdown_chat(path: Path) -> bool:
    return bool(_MARKDOWN_START.match(read_bytes(path, limits.IMPORT_BYTES)))


def _is_json_chat(path: Path) -> bool:
    data = read_bytes(path, limits.IMPORT_BYTES)
    try:
        whole = json.JSONDecoder().raw_decode(data.decode())[0] if path.suffix.lower() == ".jsonl" else json.loads(data)
    except (ValueError, RecursionError):
        return False
    first = whole[0] if isinstance(whole, list) and whole else whole
    return isinstance(first, dict) and "messages" in first and first.keys() <= _JSON_KEYS


def _label(picture: Picture) -> str:
    return f"picture-{picture.digest[:12]}"


def _closed(text: str) -> str:
    """A reply that stopped inside a code block must not swallow the messages after it."""
    opened = ""
    for fence, rest in _FENCE.findall(text):
        if not opened:
            opened = fence
        elif fence.startswith(opened) and not rest.strip():
            opened = ""
    return f"{text}\n{opened}" if opened else text
