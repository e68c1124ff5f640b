"""Finds the conversations in a file, whatever its name, encoding or packing."""

import json
import os
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from edgespec.chat.documents.text_files import decode_text, starts_with
from edgespec.chat.formats.json_form import conversation_from_dict
from edgespec.chat.formats.packing import files_in
from edgespec.chat.formats.readers import FORMATS, gathered, read_conversation
from edgespec.chat.formats.readers.openai import is_message
from edgespec.chat.formats.readers.turns import MALFORMED, Skipped
from edgespec.chat.messages import Conversation, Message
from edgespec.errors import InputError
from edgespec.session.saving.state_file import MAGIC, StateFile, read_state

_GAP = re.compile(r"[\s\ufeff\x1a]*")  # joined files have byte-order marks inside, and DOS ends one with Ctrl-Z
_OPEN_DOCUMENT = re.compile(r"\s*[\[{]\s*\n")


def import_conversations(path: str | os.PathLike[str]) -> tuple[list[Conversation], list[str]]:
    """The conversations in a file, a zip or a folder, and sentences that say what was left out."""
    path = Path(path)
    if starts_with(path, MAGIC):
        return [conversation_in(read_state(path))], []
    conversations, skipped = [], Skipped()
    faults: list[str] = []
    for value in gathered(_values_in(path, faults)):
        try:
            conversation = read_conversation(value, skipped)
        except MALFORMED:
            skipped["entries that are not conversations"] += 1
            continue
        if conversation.messages:
            conversations.append(conversation)
        else:
            skipped["conversations with no text"] += 1
    if not conversations:
        formats = f"It must be a chat from edgespec, {', '.join(format.name for format in FORMATS[:-1])}"
        cause = f"{formats}, or {FORMATS[-1].name}."
        if empty := skipped["conversations with no text"]:
            cause = f"It has {empty:,} with no text. Export them again."
        raise InputError(f"{path} holds no conversation. {faults[0] if faults else cause}")
    report = [f"Skipped {what}: {count:,}." for what, count in skipped.items() if count]
    if faults:
        report.append(f"Skipped unreadable parts: {len(faults):,}. {faults[0]}")
    return conversations, report


def conversation_in(state: StateFile) -> Conversation:
    """A bare sequence has no turns, so its text becomes one message."""
    match state.record:
        case {"kind": "sequence", "sequence": {"text": str(text)}}:
            return Conversation(messages=(Message("user", text),))
    return conversation_from_dict(state.record.get("conversation"))


def _values_in(path: Path, faults: list[str]) -> Iterator[Any]:
    for name, data in files_in(path):
        try:
            yield from _candidates(_json_values(decode_text(data, name), faults))
        except InputError as error:
            faults.append(str(error))


def _json_values(text: str, faults: list[str]) -> list[Any]:
    """Each JSON value in a document or in JSON Lines. A line that cannot be read is added to `faults`."""
    decoder, values = json.JSONDecoder(strict=False), []
    try:
        start = after_gap(text, 0)
        while start < len(text):
            value, end = decoder.raw_decode(text, start)
            values.append(value)
            start = after_gap(text, end)
        return values
    except (ValueError, RecursionError) as error:
        fault = f"It is not valid JSON: {error}."
    values, broken = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if (start := after_gap(line, 0)) < len(line):
            try:
                values.append(decoder.decode(line[start:]))
            except (ValueError, RecursionError):
                broken.append(f"Line {number} is not valid JSON.")
    # A few lines of a broken document may parse alone, and must not pass for all of it.
    is_lines = len(values) >= len(broken) and not _OPEN_DOCUMENT.match(text)
    faults += broken if is_lines else [fault]
    return values if is_lines else []


def after_gap(text: str, start: int) -> int:
    return gap.end() if (gap := _GAP.match(text, start)) else start


def _candidates(values: list[Any]) -> Iterator[Any]:
    """Each conversation of a file, or each part of one, however the file groups them."""
    match values:
        case [{"conversations": [dict() as first, *_] as wrapped}] if not is_message(first):  # unlike ShareGPT's turns
            values = [wrapped]
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    for are_messages, run in groupby(values, is_message):
        for value in [{"messages": list(run)}] if are_messages else run:
            is_batch_request = isinstance(value, dict) and "custom_id" in value  # for OpenAI's Batch API
            yield value.get("body") if is_batch_request else value
