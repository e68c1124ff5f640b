"""State files as `generate` and `chat` use them."""

from pathlib import Path
from typing import TYPE_CHECKING

from edgespec.chat.importing import conversation_in
from edgespec.cli.options import ModelOptions
from edgespec.errors import EdgespecError
from edgespec.notices import notice
from edgespec.session.state_file import StateFile

if TYPE_CHECKING:
    from edgespec import Chat, Sequence


def options_for(state: StateFile, asked: ModelOptions) -> ModelOptions:
    conversation = conversation_in(state)
    return asked.following(conversation.model, bits=conversation.bits, adapter=conversation.adapter)


def save_state(holder: "Chat | Sequence", path: Path) -> None:
    """Where the caches do not fit, the text still may."""
    try:
        holder.save(path)
    except EdgespecError:
        holder.save(path, caches=False)
        notice(f"The caches could not be written, so {path} holds only the text.")
