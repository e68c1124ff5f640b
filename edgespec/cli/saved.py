"""State files as the commands use them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import edgespec
from edgespec.chat.formats.importing import conversation_in
from edgespec.cli import terminal
from edgespec.errors import EdgespecError
from edgespec.notices import notice
from edgespec.session.saving.state_file import StateFile

_ORIGIN = {"model": str, "bits": int, "kv_bits": int, "adapter": str, "context": int}


def origin_of(state: StateFile) -> dict[str, Any]:
    """The arguments of `load` that the file was made with, as far as it records them."""
    recorded = {**sequence_in(state), **(vars(conversation_in(state)) if is_chat(state) else {})}
    origin = {name: recorded[name] for name, kind in _ORIGIN.items() if type(recorded.get(name)) is kind}
    if isinstance(vectors := recorded.get("control_vectors"), list | tuple) and vectors:
        origin["control_vectors"] = [vector for vector in vectors if isinstance(vector, list | tuple)]
    return origin


def is_chat(state: StateFile) -> bool:
    return state.record.get("kind") != "sequence"


def sequence_in(state: StateFile) -> dict[str, Any]:
    sequence = state.record.get("sequence")
    return sequence if isinstance(sequence, dict) else {}


def say_branches_left(conversations: Iterable["edgespec.Conversation"]) -> None:
    """For imported chats that are not going into the library, which alone holds other versions."""
    if count := sum(len(each.history.versions) for each in conversations if each.history):
        terminal.say(f"Skipped other branches, which only the library of saved chats holds: {count:,}.")


def save_state(holder: "edgespec.Chat | edgespec.Sequence", path: Path) -> None:
    """Where the caches do not fit, the text still may."""
    try:
        holder.save(path)
    except EdgespecError:
        holder.save(path, caches=False)
        notice(f"The caches could not be written, so {path} holds only the text.")
