"""What the engine thread does with the models and the open chats, and the values that pass to and from it."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import edgespec
from edgespec import Chunk, Comparison, Conversation, Progress

from .held_chats import HeldChats
from .profiles import Profile
from .tool_servers import Toolkit
from .turns import REST, Steps
from .unsent import Unsent


@dataclass(frozen=True)
class ModelChoice:
    model: str
    draft: str = "auto"
    bits: int | None = None
    exact: bool | None = None
    context: int | None = None


@dataclass(frozen=True)
class LoadedModel:
    choice: ModelChoice
    session: edgespec.Session  # for the calls that any thread may make
    recommended: edgespec.Settings
    thinks: bool | None = None  # unless told otherwise; None if it cannot


@dataclass(frozen=True)
class Catalogue:
    on_disk: list[edgespec.LocalModel]
    recommended: edgespec.Preset


@dataclass(frozen=True)
class Request:
    action: Literal["send", "edit", "regenerate", "continue", "compare"]
    text: str = ""
    index: int = -1
    pictures: tuple[edgespec.Picture, ...] = ()
    whole: bool | None = None  # read long files in parts
    files: tuple[edgespec.Attachment, ...] = ()
    max_tokens: int | None = None  # of a reply that continues after a pause
    used_tokens: int = 0  # how many of those it has written
    used_rounds: int = 0  # of tools, before that reply

    @cached_property
    def message(self) -> edgespec.Message:
        """The user's message, to show until the engine has taken it."""
        return edgespec.Message("user", self.text, images=self.pictures).with_files(self.files)


@dataclass(frozen=True)
class Update:
    """A chat as the engine now has it."""

    chat_id: int | None
    conversation: Conversation
    chunk: Chunk | None = None
    is_paused: bool = False  # until a client's model is idle


class ModelHost:
    """The session and the chats that are open in it. Only the engine thread uses it, but for `check` and `pool`."""

    def __init__(self) -> None:
        self._choice = ModelChoice("")

    @cached_property
    def pool(self) -> edgespec.ModelPool:  # which imports the model libraries, so the window must not wait for it
        return edgespec.ModelPool(on_unload=self._before_unload)

    @property
    def _session(self) -> edgespec.Session:
        if not self.pool.session:
            raise edgespec.UsageError("No model is loaded. Choose one under Models.")
        return self.pool.session

    @cached_property
    def _chats(self) -> HeldChats:
        return HeldChats()

    def catalogue(self) -> Catalogue:
        recommended = edgespec.recommended_preset()  # on a Mac, this asks the GPU
        return Catalogue(edgespec.local_models(partial=True), recommended)

    def check(self, choice: ModelChoice, progress: Callable[[Progress], None]) -> edgespec.CheckedModel | None:
        """Download and check a model while the loaded one goes on serving. The first model needs no check."""
        return self.pool.check(**vars(choice), progress=progress) if self._choice.model else None

    def load(
        self, choice: ModelChoice, progress: Callable[[Progress], None], checked: edgespec.CheckedModel | None = None
    ) -> LoadedModel | None:
        wanted = {"model": checked} if checked else vars(choice)
        self.pool.load(**wanted, progress=progress, restore=False)  # another load may be next
        self._choice = replace(choice, model=self.pool.model)  # a short name is now the whole id
        return self.loaded()

    def loaded(self) -> LoadedModel | None:
        """The chat's model. After a failed load, the previous one is loaded again."""
        self.pool.restore()
        if self.pool.loaded.keys() <= {self.pool.model}:  # a client's model must stay free to be collected
            gc.freeze()  # a full collection would walk the model libraries' objects, and stall the window
        session = self.pool.session
        return LoadedModel(self._choice, session, session.recommended_settings, session.thinks) if session else None

    def unload(self) -> None:
        self.pool.close()

    def reply(
        self,
        chat_id: int | None,
        shown: Conversation,
        request: Request,
        cancel: threading.Event,
        report: Callable[[Update], None],
        tools: Toolkit,
    ) -> Steps:
        """A reply that lacks the memory of a client's model pauses until that is idle, and then continues."""
        while tools.is_starting:
            if cancel.is_set():
                return
            yield REST
        while True:
            chat = self._open(chat_id, shown)
            chat.batched = True
            tools.equip(chat)
            chunks, written, rounds = self._start(chat, request, cancel), request.used_tokens, request.used_rounds
            try:
                with self._chats.answering(chat):
                    report(self._update(chat))
                    for chunk in self.pool.take_turns(chunks):
                        written = 0 if chunk.reply else written + (chunk.token is not None)
                        rounds += chunk.reply is not None  # only a reply that calls tools is followed by another
                        report(self._update(chat, None if chunk.awaits else chunk))
                        yield None
                        while chunk.awaits and not (chunk.awaits.done() or cancel.is_set()):
                            yield REST
                return
            except edgespec.MemoryLimitError:
                if not self._is_another_model_in_use():
                    raise
            finally:
                report(last := self._update(chat))
            report(replace(last, is_paused=True))
            limit = request.max_tokens or self._settings(chat).get("max_tokens")
            request = Request("continue", max_tokens=limit, used_tokens=written, used_rounds=rounds)
            chat_id, shown = last.chat_id, last.conversation
            while self._is_another_model_in_use() and not cancel.is_set():
                yield REST
            if cancel.is_set():
                return
            if chat_id is not None:  # opening the chat again must not undo settings that were changed meanwhile
                shown = Profile.of(self._chats.library.configuration(chat_id)).applied_to(shown)

    def read_ahead(
        self,
        chat_id: int | None,
        shown: Conversation,
        unsent: Unsent,
        tools: Toolkit,
    ) -> bool:
        """Read a little of what sending this would need, and say whether there is more."""
        activity = self._session.activity
        if (activity.running or activity.waiting or activity.paused) and not self._chats.find(chat_id, shown):
            return True  # writing one chat's caches and loading another's would stall a client's reply
        chat = self._chats.open_unasked(chat_id, shown, self._session)
        if chat and chat_id is None and not tools.is_starting:  # only a request may change a saved chat
            tools.equip(chat)
        return chat is not None and chat.read_ahead(
            unsent.typed, files=unsent.files, images=unsent.pictures, **self._settings(chat)
        )

    def compare(self, chat_id: int | None, shown: Conversation, cancel: threading.Event) -> Comparison:
        if shown.model != self._session.model:
            raise edgespec.UsageError(f"This reply came from {shown.model}. Load that model to compare it.")
        return self._open(chat_id, shown).compare(cancel=cancel)

    def branch(self, chat_id: int | None, shown: Conversation, count: int, title: str) -> int | None:
        branch = self._open(chat_id, shown).branch(count)
        branch.title = title
        return self._chats.add(branch)

    def save(self, chat_id: int | None, shown: Conversation, path: Path) -> None:
        chat = self._open(chat_id, shown)
        chat.title = shown.title
        chat.save(path)

    def leave(self) -> None:
        self._chats.leave()

    def close(self) -> None:
        self.leave()
        self._chats.library.close()

    def _before_unload(self) -> None:
        self.leave()
        gc.unfreeze()  # or closing the session could not collect its model

    def _start(self, chat: edgespec.Chat, request: Request, cancel: threading.Event) -> Iterator[Chunk]:
        settings: dict[str, Any] = self._settings(chat) | {"whole": request.whole}
        match request.action:
            case "send":
                if request.pictures and not self._session.sees:
                    # The session's own refusal, before the chat keeps a message that goes back to the composer.
                    self._session.count_tokens({"messages": [edgespec.Message("user", "", images=request.pictures)]})
                return chat.stream(
                    request.text, files=request.files, images=request.pictures, cancel=cancel, **settings
                )
            case "edit":
                return chat.edit(request.index, request.message.content, cancel=cancel, **settings)
            case "regenerate":
                return chat.regenerate(cancel=cancel, **settings)
        limit: dict[str, Any] = {"max_tokens": request.max_tokens} if request.max_tokens else {}
        return chat.continue_reply(  # with its own settings
            used_tokens=request.used_tokens, used_rounds=request.used_rounds, cancel=cancel, **limit
        )

    def _is_another_model_in_use(self) -> bool:
        return any(resident.in_use for resident in self.pool.residents if resident.name != self.pool.model)

    def _settings(self, chat: edgespec.Chat) -> dict[str, Any]:
        return Profile.of(chat.conversation).over(self._session.recommended_settings)

    def _update(self, chat: edgespec.Chat, chunk: Chunk | None = None) -> Update:
        return Update(self._chats.library.id_of(chat), chat.conversation, chunk)

    def _open(self, chat_id: int | None, shown: Conversation) -> edgespec.Chat:
        if self._choice.model and not self.pool.session:  # a client's model has taken its place just now
            self.pool.load(**vars(self._choice))
        return self._chats.open(chat_id, shown, self._session)
