"""Faster answers from local language models, by speculative decoding on MLX. See docs/python.md."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

# Names load on first use, so that `--help` and the app's window do not wait for the model libraries.
_PUBLIC = {
    "errors": (
        "CancelledError",
        "EdgespecError",
        "InputError",
        "MemoryLimitError",
        "ModelError",
        "QueueFullError",
        "StateError",
        "UsageError",
    ),
    "pictures": ("Picture",),
    "models.loading.progress": ("Progress",),
    "models.loading.presets": ("Preset", "default_model", "presets", "recommended_preset", "set_default_model"),
    "models.catalogue.facts": ("ModelFacts",),
    "models.catalogue.local": ("LocalModel", "local_models", "pull_model", "remove_model"),
    "models.catalogue.search": ("search_models",),
    "session.settings": ("Settings",),
    "session.results": ("Activity", "Beam", "Chunk", "Comparison", "DrafterStats", "Logprobs", "Reply", "Stats"),
    "session.handles.sequence": ("Checkpoint", "Sequence"),
    "chat.messages": ("Conversation", "Message"),
    "chat.attachments": ("Attachment",),
    "chat.chat": ("Chat",),
    "chat.session": ("Session", "load"),
    "chat.pool": ("ModelPool",),
    "session.scheduling.jobs": ("Job",),
    "session.scheduling.worker": ("Worker", "release_thread"),
    "chat.library.library": ("Library",),
    "chat.library.listing": ("SavedChat",),
    "server.listening": ("allow_more_open_files",),
    "server.server": ("Server",),
    "chat.formats.importing": ("import_conversations",),
    "chat.formats.exporting": ("export_conversation",),
    "chat.documents.text_files": ("read_text",),
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_HOMES)  # noqa: PLE0605

if TYPE_CHECKING:
    from edgespec.chat.attachments import Attachment as Attachment
    from edgespec.chat.chat import Chat as Chat
    from edgespec.chat.documents.text_files import read_text as read_text
    from edgespec.chat.formats.exporting import export_conversation as export_conversation
    from edgespec.chat.formats.importing import import_conversations as import_conversations
    from edgespec.chat.library.library import Library as Library
    from edgespec.chat.library.listing import SavedChat as SavedChat
    from edgespec.chat.messages import Conversation as Conversation, Message as Message
    from edgespec.chat.pool import ModelPool as ModelPool
    from edgespec.chat.session import Session as Session, load as load
    from edgespec.errors import (
        CancelledError as CancelledError,
        EdgespecError as EdgespecError,
        InputError as InputError,
        MemoryLimitError as MemoryLimitError,
        ModelError as ModelError,
        QueueFullError as QueueFullError,
        StateError as StateError,
        UsageError as UsageError,
    )
    from edgespec.models.catalogue.facts import ModelFacts as ModelFacts
    from edgespec.models.catalogue.local import (
        LocalModel as LocalModel,
        local_models as local_models,
        pull_model as pull_model,
        remove_model as remove_model,
    )
    from edgespec.models.catalogue.search import search_models as search_models
    from edgespec.models.loading.presets import (
        Preset as Preset,
        default_model as default_model,
        presets as presets,
        recommended_preset as recommended_preset,
        set_default_model as set_default_model,
    )
    from edgespec.models.loading.progress import Progress as Progress
    from edgespec.pictures import Picture as Picture
    from edgespec.server.listening import allow_more_open_files as allow_more_open_files
    from edgespec.server.server import Server as Server
    from edgespec.session.handles.sequence import Checkpoint as Checkpoint, Sequence as Sequence
    from edgespec.session.results import (
        Activity as Activity,
        Beam as Beam,
        Chunk as Chunk,
        Comparison as Comparison,
        DrafterStats as DrafterStats,
        Logprobs as Logprobs,
        Reply as Reply,
        Stats as Stats,
    )
    from edgespec.session.scheduling.jobs import Job as Job
    from edgespec.session.scheduling.worker import Worker as Worker, release_thread as release_thread
    from edgespec.session.settings import Settings as Settings
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'edgespec' has no attribute {name!r}")
        return getattr(import_module(f"edgespec.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
