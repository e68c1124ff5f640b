"""The one thread that touches models. Jobs run on it in order, and their results come back on the GUI thread."""

from __future__ import annotations

import contextlib
import gc
import logging
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from PySide6.QtCore import QCoreApplication, QObject, Qt, Signal

import edgespec
from edgespec import Chunk, Comparison, Conversation, Progress

from .profiles import Profile

Done = Callable[[Any], None]
Failed = Callable[[str], None]  # gets a sentence for the user, which is empty if the user cancelled


@dataclass(frozen=True)
class ModelChoice:
    model: str
    draft: str = "auto"
    bits: int | None = None
    exact: bool | None = None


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


@dataclass(frozen=True)
class Update:
    """A chat as the engine now has it."""

    chat_id: int | None
    conversation: Conversation
    chunk: Chunk | None = None


def sentence_for(error: BaseException) -> str:
    """What to tell the user. The traceback of a fault in the program goes to standard error."""
    if isinstance(error, edgespec.EdgespecError):
        return str(error)
    traceback.print_exception(error)
    return f"Something unexpected went wrong ({type(error).__name__}: {error}). If it recurs, restart the app."


class ModelHost:
    """The session and the one chat that is open in it. Only the engine thread uses it, but for `check` and `pool`."""

    def __init__(self) -> None:
        self._choice = ModelChoice("")
        self._chat: edgespec.Chat | None = None
        self._unasked: list[logging.LogRecord] | None = None  # the notices of opening it, until a request needs it

    @cached_property
    def pool(self) -> edgespec.ModelPool:  # which imports the model libraries, so the window must not wait for it
        return edgespec.ModelPool(on_unload=self._before_unload)

    @property
    def _session(self) -> edgespec.Session:
        if not self.pool.session:
            raise edgespec.UsageError("No model is loaded. Choose one under Models.")
        return self.pool.session

    @cached_property
    def _library(self) -> edgespec.Library:
        return edgespec.Library()

    def catalogue(self) -> Catalogue:
        recommended = edgespec.recommended_preset()  # on a Mac, this asks the GPU
        return Catalogue(edgespec.local_models(partial=True), recommended)

    def check(self, choice: ModelChoice, progress: Callable[[Progress], None]) -> edgespec.CheckedModel | None:
        """Before a first model there is none to lose, and no client to keep waiting."""
        return self.pool.check(**vars(choice), progress=progress) if self._choice.model else None

    def load(
        self, choice: ModelChoice, progress: Callable[[Progress], None], checked: edgespec.CheckedModel | None = None
    ) -> LoadedModel | None:
        wanted = {"model": checked} if checked else vars(choice)
        self.pool.load(**wanted, progress=progress, restore=False)  # another load may be next
        self._choice = replace(choice, model=self.pool.model)  # a short name is now the whole id
        return self.loaded()

    def loaded(self) -> LoadedModel | None:
        """After a load that failed, the model from before it."""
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
    ) -> None:
        chat = self._open(chat_id, shown)
        chunks = self._start(chat, request, cancel)
        try:
            report(self._update(chat))
            for chunk in self.pool.take_turns(chunks):
                report(self._update(chat, chunk))
        finally:
            report(self._update(chat))

    def read_ahead(
        self, chat_id: int | None, shown: Conversation, text: str, pictures: tuple[edgespec.Picture, ...]
    ) -> bool:
        """Read a little of what sending this would need, and say whether there is more."""
        if not self._holds(chat_id, shown):
            activity = self._session.activity
            if activity.running or activity.waiting or activity.paused:
                return True  # writing one chat's caches and loading another's would stall a client's reply
            if not self._is_stored_as(chat_id, shown):
                return False
            self.leave()
            with _withheld_notices() as notices:
                self._enter(chat_id, shown)
            self._unasked = notices
        if not (self._holds(chat_id, shown) and self._is_set_as_stored(chat_id, shown)):
            return False  # it has been changed since, and only a request may store anything over that
        chat = self._configured(shown)
        return chat.read_ahead(text, images=pictures, **self._settings(chat))

    def compare(self, chat_id: int | None, shown: Conversation, cancel: threading.Event) -> Comparison:
        if shown.model != self._session.model:
            raise edgespec.UsageError(f"This reply came from {shown.model}. Load that model to compare it.")
        return self._open(chat_id, shown).compare(cancel=cancel)

    def branch(self, chat_id: int | None, shown: Conversation, count: int, title: str) -> int | None:
        branch = self._open(chat_id, shown).branch(count)
        branch.title = title
        self.leave()
        self._chat = self._library.track(branch)
        return self._library.id_of(branch)

    def save(self, chat_id: int | None, shown: Conversation, path: Path) -> None:
        chat = self._open(chat_id, shown)
        chat.title = shown.title
        chat.save(path)

    def leave(self) -> None:
        """Close the open chat. One that can be stored nowhere stays open."""
        if chat := self._chat:
            if not self._library.leave(chat):
                self._rescue(chat)
            self._chat = self._unasked = None
            chat.close()

    def close(self) -> None:
        self.leave()
        self._library.close()

    def _before_unload(self) -> None:
        self.leave()
        gc.unfreeze()  # or closing the session could not collect its model

    def _start(self, chat: edgespec.Chat, request: Request, cancel: threading.Event) -> Iterator[Chunk]:
        settings = self._settings(chat)
        match request.action:
            case "send":
                if request.pictures and not self._session.sees:
                    # The session's own refusal, before the chat keeps a message that goes back to the composer.
                    self._session.count_tokens({"messages": [edgespec.Message("user", "", images=request.pictures)]})
                return chat.stream(request.text, images=request.pictures, cancel=cancel, **settings)
            case "edit":
                return chat.edit(request.index, request.text, cancel=cancel, **settings)
            case "regenerate":
                return chat.regenerate(cancel=cancel, **settings)
        return chat.continue_reply(cancel=cancel)  # with the settings that the reply began with

    def _settings(self, chat: edgespec.Chat) -> dict[str, Any]:
        return Profile.of(chat.conversation).over(self._session.recommended_settings)

    def _update(self, chat: edgespec.Chat, chunk: Chunk | None = None) -> Update:
        return Update(self._library.id_of(chat), chat.conversation, chunk)

    def _open(self, chat_id: int | None, shown: Conversation) -> edgespec.Chat:
        """The chat that the window shows. One that was opened only to read ahead may have changed since."""
        if self._choice.model and not self.pool.session:  # a client's model has taken its place just now
            self.pool.load(**vars(self._choice))
        is_held = self._holds(chat_id, shown)
        if not is_held or (self._unasked is not None and not self._is_stored_as(chat_id, shown)):
            self.leave()
            self._enter(chat_id, shown)
        notices, self._unasked = self._unasked or [], None
        for record in notices:
            logging.getLogger("edgespec").handle(record)
        return self._configured(shown)

    def _holds(self, chat_id: int | None, shown: Conversation) -> bool:
        """The messages are compared too, since another process may have added some."""
        chat, wanted = self._chat, (chat_id, shown.messages, shown.kept_defaults)
        return (
            chat is not None and (self._library.id_of(chat), chat.messages, chat.conversation.kept_defaults) == wanted
        )

    def _is_stored_as(self, chat_id: int | None, shown: Conversation) -> bool:
        return chat_id is None or self._library.load(chat_id).messages == shown.messages

    def _is_set_as_stored(self, chat_id: int | None, shown: Conversation) -> bool:
        assert self._chat
        if chat_id is None or Profile.of(self._chat.conversation) == Profile.of(shown):
            return True
        return Profile.of(self._library.load(chat_id)) == Profile.of(shown)

    def _enter(self, chat_id: int | None, shown: Conversation) -> None:
        if chat_id is None:
            self._chat = self._library.track(self._session.chat(shown))
        else:
            self._chat = self._library.open(chat_id, self._session)

    def _configured(self, shown: Conversation) -> edgespec.Chat:
        chat = self._chat
        assert chat
        if (chat.system, chat.settings) != (shown.system, shown.settings):
            chat.system, chat.settings = shown.system, shown.settings
        return chat

    def _rescue(self, chat: edgespec.Chat) -> None:
        try:
            path = Path(tempfile.mkdtemp(prefix="edgespec-")) / "chat.edgespec"
            edgespec.export_conversation(chat.conversation, path)
        except (OSError, edgespec.EdgespecError) as error:
            self._library.track(chat)
            raise edgespec.EdgespecError("The last chat could not be stored anywhere. Free some space.") from error
        sentence = f"The last chat could not be stored, so it is in {path}. Import that to carry it on."
        logging.getLogger("edgespec").warning(sentence)
        print(sentence, file=sys.stderr)  # when the app is quitting, there is no window to say it in


@contextlib.contextmanager
def _withheld_notices() -> Iterator[list[logging.LogRecord]]:
    """Collect this thread's notices, instead of showing them."""
    logger, thread, withheld = logging.getLogger("edgespec"), threading.get_ident(), []

    def is_shown(record: logging.LogRecord) -> bool:
        if record.thread == thread:
            withheld.append(record)
        return record.thread != thread

    logger.addFilter(is_shown)
    try:
        yield withheld
    finally:
        logger.removeFilter(is_shown)


class Engine(QObject):
    _posted = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self.worker, self._aside, self._host = edgespec.Worker(), edgespec.Worker(), ModelHost()
        self._closing = self._closed = False
        self._posted.connect(self._call, Qt.ConnectionType.QueuedConnection)

    @property
    def pool(self) -> edgespec.ModelPool:
        """For a server, and for reading what is loaded. Ask only once a model has been, since it imports much."""
        return self._host.pool

    def submit(self, job: Callable[[ModelHost], Any], done: Done, failed: Failed, *, aside: bool = False) -> None:
        """A job that runs `aside` has a worker of its own, so the loaded model goes on serving meanwhile."""
        if not self._closing:
            (self._aside if aside else self.worker).call(self._run, partial(job, self._host), done, failed)

    def read(self, job: Callable[[], Any], done: Done, failed: Failed) -> None:
        """Run a job that needs no model on a thread of its own, so that it waits for no download or reply."""
        threading.Thread(target=self._run, args=(job, done, failed), daemon=True).start()

    def post(self, function: Callable[[Any], object], argument: object) -> None:
        """Have the GUI thread make a call. Any thread may ask."""
        self._posted.emit(partial(function, argument))

    def close(self, seconds: float) -> bool:
        """Finish the jobs and keep the open chat's caches. Returns whether the thread ended in time."""
        if not self._closing:
            self._closing = True
            self.worker.call(self._run, self._host.close, lambda _: None, lambda _: None)
        ended = all([self.worker.close(seconds), self._aside.close(seconds)])
        QCoreApplication.sendPostedEvents(self)  # the jobs' last results
        self._closed = ended
        return ended

    def _run(self, job: Callable[[], Any], done: Done, failed: Failed) -> None:
        try:
            self.post(done, job())
        except edgespec.CancelledError:
            self.post(failed, "")
        except Exception as error:  # the thread must outlive any fault, or the window would wait for ever
            self.post(failed, sentence_for(error))

    def _call(self, call: Callable[[], None]) -> None:
        if not self._closed:  # a reading thread may outlive the window and its library
            call()
