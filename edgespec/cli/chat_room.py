"""The terminal chat's model, its current chat, and that chat's place in the library."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from edgespec.chat.formats.exporting import SUFFIXES, export_conversation
from edgespec.chat.library.library import Library
from edgespec.cli import terminal
from edgespec.cli.attached import Attached, shown
from edgespec.cli.destination import Destination
from edgespec.cli.options import ModelOptions
from edgespec.cli.saved import save_state
from edgespec.errors import EdgespecError
from edgespec.models.loading.hub import fetch
from edgespec.models.loading.presets import lasting_name
from edgespec.session.output.tool_calls import call_text

if TYPE_CHECKING:
    from edgespec import Chat, Conversation

Commands = dict[str, tuple[str, Callable[["Room", str], None]]]  # name: (how its argument is written, its function)

_RECAP_MESSAGES = 4


class Room:
    """Holds one model and one chat at a time. With `store` off, only a command that needs it opens the library."""

    def __init__(self, options: ModelOptions, *, store: bool) -> None:
        self.session, self.store = options.load(remember=True), store
        self.attached = Attached()  # for the next message
        self._needs_rescue = False  # whether chats were to be stored, but the library could not be opened
        self._destinations: dict[Path, Destination] = {}  # of the files that this chat was read from or written to
        self.is_open = True  # False while it has no model
        self._first = self._options = replace(options, model=self.session.model)
        self._closing = ExitStack()
        self._closing.callback(lambda: self.session.close())
        self.chat = self.session.chat(**self.session.recommended_settings.to_dict())
        try:
            self._track()
        except EdgespecError as error:
            terminal.say(f"{error} Chats are not stored; each is written to a temporary file when you leave it.")
            self.store, self._needs_rescue = False, True

    @cached_property
    def library(self) -> Library:
        return self._closing.enter_context(Library())

    @property
    def saved_id(self) -> int | None:
        return self.library.id_of(self.chat) if self.store else None

    @property
    def caption(self) -> str:
        drafters = " and ".join(self.session.drafters)
        return f"{self.session.model}, drafted by {drafters}" if drafters else self.session.model

    def switch_model(self, name: str) -> None:
        """Carry the chat on with another model. Two may not fit in memory, so a failure loads the old one again."""
        name = lasting_name(name)
        if name == self.session.model:
            return
        try:
            fetch(name, terminal.LoadReport(), pickled=False)  # a wrong name or a failed download changes nothing
        finally:
            terminal.status("")
        options = self._first if name == self._first.model else self._first.for_another(name)
        conversation, advised, id = self.chat.conversation, self.session.recommended_settings, self.saved_id
        self._leave()
        self.session.close()
        self.is_open = False
        try:
            self.session, self._options = options.load(remember=True), options
        except (EdgespecError, KeyboardInterrupt):
            self.session = self._options.load()
            self._reopen(conversation, id)
            raise
        self._reopen(conversation, id)
        chosen = {key: value for key, value in vars(self.chat.settings).items() if value != vars(advised)[key]}
        self.chat.settings = self.session.recommended_settings.replace(**chosen)

    def open(self, id: int) -> None:
        if id != self.saved_id:
            self.enter(self.library.open(id, self.session) if self.store else self.session.chat(self.library.load(id)))

    def resume(self, path: Path) -> None:
        destination = Destination(path)
        self.enter(self.session.resume(path))
        self._destinations[path.resolve()] = destination

    def save(self, path: Path) -> Path:
        """Write the chat in the format that the suffix names, or else as a state file. Returns where it went."""
        format = SUFFIXES.get(path.suffix.lower(), "edgespec")
        destination = self._destinations.get(path.resolve()) or Destination(path)
        destination.check(format)
        if format == "edgespec":
            destination.write(partial(save_state, self.chat))
        else:
            destination.write(partial(export_conversation, self.chat.conversation))
        self._destinations[path.resolve()] = destination
        return destination.path

    def enter(self, chat: "Chat") -> None:
        """Leave the current chat for this one, and show where it stands."""
        self._leave()
        self.chat = chat
        self._destinations.clear()
        self._track()
        self.show(max(len(chat.messages) - _RECAP_MESSAGES, 0))

    def show(self, start: int) -> None:
        for number, message in enumerate(self.chat.messages[start:], start + 1):
            is_dropped = number <= self.chat.conversation.first_in_view
            terminal.say(f"{number}. {message.role}{' (out of view)' if is_dropped else ''}", dim=True)
            terminal.say(
                "\n".join(filter(None, [*map(shown, message.parts), *map(call_text, message.tool_calls)])) + "\n"
            )
        self.show_view()

    def show_view(self) -> None:
        """Say what the model no longer sees, if anything."""
        if sentence := self.chat.conversation.view_notice:
            terminal.remark(sentence + "\n", dim=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._closing:
            if self.is_open:
                self._leave()

    def _reopen(self, conversation: "Conversation", id: int | None) -> None:
        """The chat that was left, in the new session. Its stored copy may be behind, if the disk is full."""
        if id is not None and self.library.load(id).messages == conversation.messages:
            self.chat = self.library.open(id, self.session)
        else:
            self.chat = self.session.chat(conversation)
            self._track()
        self.is_open = True

    def _track(self) -> None:
        if self.store:
            self.library.track(self.chat)

    def _leave(self) -> None:
        is_stored = self.library.leave(self.chat) if self.store else not self._needs_rescue
        if self.chat.messages and not is_stored:
            self._rescue()
        self.chat.close()

    def _rescue(self) -> None:
        """The last chance of a chat that the library could not take. If that fails too, the chat stays current."""
        try:
            path = Path(tempfile.mkdtemp(prefix="edgespec-")) / "chat.edgespec"
            export_conversation(self.chat.conversation, path)
        except (OSError, EdgespecError) as error:
            self._track()
            raise EdgespecError(
                "This chat could not be stored anywhere. Free some space, or /save it on another disk."
            ) from error
        terminal.say(f"This chat could not be stored, so it is in {path}. Carry it on with --resume.")
