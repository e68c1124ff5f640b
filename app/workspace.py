"""The state behind the window: the chat on show, and what can be done with it."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from PySide6.QtCore import QObject, QTimer, Signal

import edgespec
from edgespec import Chunk, Conversation, Message, SavedChat, Settings

from .chat_list import ChatList
from .counting import TokenCounter
from .engine import Engine
from .jobs import Jobs
from .loader import Loader
from .model_host import ModelChoice, ModelHost, Request
from .notices import Notices
from .open_chat import Job, OpenChat
from .preferences import Preferences
from .profiles import Profile, Profiles
from .reading import Reader
from .reading_ahead import ReadAhead
from .searching import version_with
from .serving import Serving
from .stored_chats import StoredChats
from .titles import Titles
from .tool_servers import Answer, ToolServers
from .unsent import Unsent, UnsentStore
from .versions import branch_title

T = TypeVar("T")

_POLL_INTERVAL = 1000  # milliseconds between checks for another program's changes to the chat on show
_AUTOSAVE_DELAY = 2000  # milliseconds from a change of the unsent message until it is stored


class Workspace(QObject):
    changed = Signal()  # anything but the growth of a reply
    streamed = Signal()
    replied = Signal(object)  # Reply
    needs_model = Signal()
    failed = Signal(str)
    noticed = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        self.library = edgespec.Library()
        self.preferences = Preferences(self.library.folder)
        self.unsent = UnsentStore(self.preferences)
        self._engine, self._counter = Engine(), TokenCounter()
        self.loader = Loader(self._engine, self.preferences)
        self.profiles = Profiles(self.preferences)
        self.serving = Serving(self._engine, self.loader, self.preferences)
        self.reader = Reader(self._engine, self.failed.emit)
        self.chats = ChatList(self.library, self.unsent, self._engine)
        self.chats.wants_shown.connect(self.show)
        self.chats.failed.connect(self.failed)
        self.chats.forget_unsent_of_erased()
        self.tools = ToolServers(self.library.folder, self._engine.read)
        self.tools.failed.connect(self.failed)
        self._stored = StoredChats(self.library, self.unsent, self.profiles)
        self.jobs = Jobs(self._engine, self.loader, self.tools, self._stored, self.unsent)
        self.jobs.changed.connect(self.changed)
        self.jobs.noticed.connect(self.noticed)
        self.jobs.stored.connect(self._chat_stored)
        self.jobs.grew.connect(self._reply_grew)
        self.jobs.ended.connect(self._job_ended)
        self.jobs.failed.connect(self._job_failed)
        self._unread: dict[int, OpenChat] = {}  # chats whose reply ended out of sight, kept for its plots
        self.chat = self._stored.open(None)
        self.ahead = ReadAhead(
            self._engine, self.tools, lambda: self.chat if self.loader.loaded and not self.jobs else None
        )
        self.changed.connect(self.ahead.after_pause)
        self.tools.changed.connect(self.ahead.after_pause)
        self.titles = Titles(self._engine, self.chats, self.preferences, self._is_idle)
        self._poll = QTimer(self, interval=_POLL_INTERVAL)
        self._poll.timeout.connect(self.catch_up)
        self._poll.start()
        self._autosave = QTimer(self, singleShot=True, interval=_AUTOSAVE_DELAY)
        self._autosave.timeout.connect(lambda: self.jobs.keep_unsent(self.chat))
        self._notices = Notices(self.noticed.emit, self.serving.note)

    @property
    def job(self) -> Job | None:
        """The request that the chat on show is waiting for or answering."""
        return self.jobs.of(self.chat)

    @property
    def statuses(self) -> dict[int | None, str]:
        """What to say of each chat that is busy, or has a reply that has not been seen."""
        return {**dict.fromkeys(self._unread, "New reply"), **{job.chat.id: job.status for job in self.jobs}}

    @property
    def entry(self) -> SavedChat | None:
        """The library's entry for the chat on show, unless it is new or has been erased."""
        return self._stored.entry_of(self.chat)

    @property
    def title(self) -> str:
        return self._stored.title_of(self.chat)

    @property
    def messages(self) -> tuple[Message, ...]:
        """The chat's messages, as they will be once the engine has taken the request."""
        return job.messages if (job := self.job) else self.chat.conversation.messages

    def show(self, chat_id: int | None) -> None:
        """Show a saved chat, or a new one. A reply to the chat that is left goes on."""
        if self.chat.id is None and self.job and not self.job.submitted:
            self.jobs.store_waiting(self.chat)
        if chat := self.jobs.busy_chat(chat_id):
            if chat_id is None:
                self.noticed.emit("This new chat is not stored yet. Wait a moment, or stop it, to begin another.")
        elif chat_id == self.chat.id and (chat_id or not self.chat.conversation.messages):
            chat = self.chat
        else:
            chat = self._stored.open(chat_id)
            unread = self._unread.pop(chat_id or 0, None)
            if unread and unread.stats == chat.stats:
                chat.trace, chat.comparison = unread.trace, unread.comparison
        self.jobs.keep_unsent(self.chat)
        self.chat = chat
        self.preferences.set("chat", chat_id)
        self.serving.select(None)
        self.changed.emit()

    def show_last(self) -> None:
        """Show the chat that was open when the app last quit, unless it has been deleted since."""
        chat_id = self.preferences.get("chat", 0)
        if chat_id and chat_id not in [chat.id for chat in self.library.chats(limit=10_000, deleted=True)]:
            with contextlib.suppress(edgespec.InputError):
                self.show(chat_id)

    def show_version(self, version: Conversation) -> None:
        if not self.job and self.chat.id is not None:
            self.library.revert(self.chat.id, version)
            self._engine.submit(ModelHost.leave, lambda _: None, self.failed.emit)  # its copy is now out of date
            self._reload()

    def show_version_with(self, query: str) -> bool:
        """If a search's words are in another version of the chat on show, show that, and say so."""
        chat = self.chat
        if not (query and chat.versions and chat.id) or self.job:
            return False
        if version := version_with(query, chat.conversation, self.library.earlier_versions(chat.id)):
            self.show_version(version)
        return version is not None

    def catch_up(self) -> bool:
        """Take what another program has changed in the chat on show. Returns whether it has other messages now."""
        chat, before = self.chat, self.chat.conversation.messages
        if not self.job and self._stored.revision_of(chat) != chat.revision:
            try:
                self._reload()
            except edgespec.EdgespecError as error:
                self.failed.emit(str(error))
        return chat.conversation.messages != before

    def write(self, unsent: Unsent) -> None:
        """Keep the message that is being written."""
        if unsent != self.chat.unsent and not self._autosave.isActive():
            self._autosave.start()
        self.chat.unsent = unsent
        self.ahead.after_pause()

    def send(self, *, whole: bool = False) -> None:
        if self.chat.unsent and not self.job:
            unsent, self.chat.unsent = self.chat.unsent, Unsent()
            self.ask(Request("send", unsent.typed, pictures=unsent.pictures, files=unsent.files, whole=whole), unsent)

    def ask(self, request: Request, unsent: Unsent | None = None) -> None:
        """Run a request as soon as a model is loaded."""
        if self.job:
            return
        if self.catch_up() and request.action not in ("send", "edit"):
            self.noticed.emit("This chat has just been changed elsewhere. Look at it, and then try again.")
            return
        self.titles.give_way()
        self.serving.select(None)
        self.chats.forget_deletions()
        if not self.jobs.add(Job(self.chat, request, unsent or Unsent(request.text, request.files))):
            self.needs_model.emit()
        self.jobs.keep_unsent(self.chat)  # the library has it only once the engine's thread is free

    def stop(self) -> None:
        """Stop the request of the chat on show."""
        if self.job:
            self.jobs.stop(self.job)

    def answer(self, answer: Answer) -> None:
        """Answer the question about a tool call in the chat on show."""
        if self.job:
            self.jobs.answer(self.job, answer)

    def load(self, choice: ModelChoice | None) -> None:
        """Load a model, or with None unload the one that is."""
        self.titles.give_way()
        for job in self.jobs:
            if job.submitted:
                job.cancel.set()
        if choice:
            self.loader.load(choice)
        else:
            self.loader.unload()

    def configure(self, system: str | None, settings: Settings, kept_defaults: tuple[str, ...] = ()) -> None:
        if self.chat.id is not None:
            self.library.configure(self.chat.id, system=system, settings=settings, kept_defaults=kept_defaults)
        self.chat.conversation = Profile(system, settings, kept_defaults).applied_to(self.chat.conversation)
        self.changed.emit()

    def think(self, think: bool) -> None:
        chat = self.chat.conversation
        self.configure(chat.system, chat.settings.replace(think=think), chat.kept_defaults)

    def count_tokens(self, messages: Sequence[Message], unsent: Unsent, done: Callable[[int], None]) -> None:
        """Count their text and pictures off the GUI thread. Nothing comes of it if the model goes meanwhile."""
        if loaded := self.loader.loaded:
            self._engine.read(partial(self._counter.count, loaded.session, messages, unsent), done, lambda _: None)

    def read(self, job: Callable[[], T], done: Callable[[T], None]) -> None:
        """Run a job that needs no model off the GUI thread."""
        self._engine.read(job, done, self.failed.emit)

    def duplicate(self) -> None:
        assert self.chat.id is not None
        self.chats.duplicate(self.chat.id)

    def delete(self) -> None:
        assert self.chat.id is not None
        self.stop()
        self.chats.delete(self.chat.id)

    def branch(self, count: int) -> None:
        """Carry on from the first `count` messages in a new chat."""
        chat_id, shown = self.chat.id, self.chat.conversation
        title = branch_title(self.title, self.library)
        if self.loader.loaded and not self.job:  # the engine can copy the cache too
            self._engine.submit(
                lambda host: host.branch(chat_id, shown, count, title), self.chats.adopt, self.failed.emit
            )
        else:
            self.chats.add(replace(shown, messages=shown.messages[:count], title=title, first_in_view=0))

    def export(self, path: Path, kind: str, done: Callable[[], None]) -> None:
        """`kind` is a format of `export_conversation`, or "caches"."""
        chat_id, shown = self.chat.id, replace(self.chat.conversation, title=self.title)
        if kind == "caches":
            self._engine.submit(lambda host: host.save(chat_id, shown, path), lambda _: done(), self.failed.emit)
        else:
            write = partial(edgespec.export_conversation, shown, path, format=kind)
            self._engine.write(write, lambda _: done(), self.failed.emit)

    def close(self, seconds: float = 30) -> bool:
        """Stop and save everything. Returns whether the engine thread ended in time."""
        for job in self.jobs:
            self.jobs.stop(job)
        self.titles.give_way()
        self.loader.cancel()
        self.serving.close()
        self.tools.close()
        ended = self._engine.close(seconds)
        for part in (self, self.ahead, self.titles):  # last, since a job's end starts some of them
            for timer in part.findChildren(QTimer):
                timer.stop()
        self.jobs.keep_unsent(self.chat)
        self.reader.stop()
        self.unsent.flush()
        self._notices.close()
        return ended

    def _reload(self) -> None:
        chat, before = self.chat, self.chat.conversation.messages
        self._stored.read(chat)
        if chat.conversation.messages != before:
            chat.trace = chat.comparison = None
        self.chats.changed.emit()
        self.changed.emit()

    def _is_idle(self) -> bool:
        return self.loader.loaded is not None and not self.jobs and self.ahead.is_done

    def _chat_stored(self, chat: OpenChat, earlier_id: int | None) -> None:
        if earlier_id is None:
            self.chats.join_listed_group(chat.id)
        self.preferences.set("chat", self.chat.id)
        self.chats.changed.emit()
        self.changed.emit()

    def _reply_grew(self, chat: OpenChat, chunk: Chunk) -> None:
        if chat is self.chat:
            self.streamed.emit()
            if chunk.reply:
                self.replied.emit(chunk.reply)

    def _job_failed(self, chat: OpenChat, sentence: str) -> None:
        self.failed.emit(sentence if chat is self.chat else f"In “{self._stored.title_of(chat)}”: {sentence}")

    def _job_ended(self, job: Job) -> None:
        chat = job.chat
        if job.taken and chat.id:
            self.titles.want(chat.id, chat.conversation)
            if chat is not self.chat:
                self._unread[chat.id] = chat
        self.changed.emit()
