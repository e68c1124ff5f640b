"""The state behind the window: the chat on show, and the requests that the engine is working on."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject, QTimer, Signal

import edgespec
from edgespec import Comparison, Conversation, Message, SavedChat, Settings

from .chat_list import ChatList
from .counting import TokenCounter
from .engine import Engine, ModelChoice, ModelHost, Request, Update
from .loader import Loader
from .open_chat import Job, OpenChat
from .preferences import Preferences, Unsent
from .profiles import Profile, Profiles
from .reading import Reader
from .reading_ahead import ReadAhead
from .searching import version_with
from .serving import Serving
from .titles import Titles
from .tool_servers import Answer, Question, ToolServers
from .trace import Trace
from .versions import branch_title, versions_by_message

_LOOK_EVERY = 1000  # milliseconds, at whether another program has changed the chat on show


class _Notices(logging.Handler):
    def __init__(self, workspace: "Workspace") -> None:
        super().__init__(logging.WARNING)
        self._workspace = workspace

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "edgespec.server":
            self._workspace.serving.note(record.getMessage())
        elif record.name != "edgespec.long_files":  # whose advice is shown above the composer
            self._workspace.noticed.emit(record.getMessage())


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
        self._engine, self._counter = Engine(), TokenCounter()
        self.loader = Loader(self._engine, self.preferences)
        self.loader.changed.connect(self._model_changed)
        self.profiles = Profiles(self.preferences)
        self.serving = Serving(self._engine, self.loader, self.preferences)
        self.reader = Reader(self._engine, self.failed.emit)
        self.chats = ChatList(self.library, self.preferences, self._engine)
        self.chats.wants_shown.connect(self.show)
        self.chats.failed.connect(self.failed)
        self.chats.forget_unsent_of_erased()
        self.tools = ToolServers(self.library.folder, self._engine.read)
        self.tools.failed.connect(self.failed)
        self.jobs: list[Job] = []  # at most one for each chat
        self._unread: dict[int, OpenChat] = {}  # those whose reply ended out of sight, with its plots
        self.chat = self._opened(None)
        self.ahead = ReadAhead(
            self._engine, self.tools, lambda: self.chat if self.loader.loaded and not self.jobs else None
        )
        self.changed.connect(self.ahead.after_pause)
        self.tools.changed.connect(self.ahead.after_pause)
        self.titles = Titles(self._engine, self.chats, self.preferences, self._is_idle)
        self._looking = QTimer(self, interval=_LOOK_EVERY)
        self._looking.timeout.connect(self.catch_up)
        self._looking.start()
        self._notices = _Notices(self)
        logging.getLogger("edgespec").addHandler(self._notices)

    @property
    def job(self) -> Job | None:
        """That of the chat on show."""
        return self._job_of(self.chat)

    @property
    def signs(self) -> dict[int | None, str]:
        """What to say of each chat that is busy, or has a reply that has not been seen."""
        return {**dict.fromkeys(self._unread, "New reply"), **{job.chat.id: job.sign for job in self.jobs}}

    @property
    def entry(self) -> SavedChat | None:
        """That of the chat on show in the list, unless it is new or has been erased."""
        return self._entry_of(self.chat)

    @property
    def title(self) -> str:
        return self._title_of(self.chat)

    @property
    def messages(self) -> tuple[Message, ...]:
        """The chat's messages, as they will be once the engine has taken the request."""
        messages, job = self.chat.conversation.messages, self.job
        if job and job.taken and messages and messages[-1].role == "tool":  # a call that is running has no result yet
            return (*messages[: -1 if messages[-1].finish_reason else None], Message("assistant", ""))
        if not job or job.request.action in ("compare", "continue"):
            return messages
        if not job.taken and (job.request.text or job.request.files or job.request.pictures):
            kept = messages[: job.request.index] if job.request.action == "edit" else messages
            messages = (*kept, job.request.message)
        return (*messages, Message("assistant", "")) if messages and messages[-1].role == "user" else messages

    def show(self, chat_id: int | None) -> None:
        """Show a saved chat, or a new one. A reply to the chat that is left goes on."""
        if self.chat.id is None and self.job and not self.job.submitted:
            self._store_waiting(self.chat)
        if busy := [job.chat for job in self.jobs if job.chat.id == chat_id]:
            chat = busy[0]
            if chat_id is None:
                self.noticed.emit("This new chat is not stored yet. Wait a moment, or stop it, to begin another.")
        elif chat_id == self.chat.id and (chat_id or not self.chat.conversation.messages):
            chat = self.chat
        else:
            chat = self._opened(chat_id)
            unread = self._unread.pop(chat_id or 0, None)
            if unread and unread.stats == chat.stats:
                chat.trace, chat.comparison = unread.trace, unread.comparison
        self._keep_unsent(self.chat)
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
        if not self.job and self._revision_of(chat) != chat.revision:
            try:
                self._reload()
            except edgespec.EdgespecError as error:
                self.failed.emit(str(error))
        return chat.conversation.messages != before

    def write(self, unsent: Unsent) -> None:
        """Keep the message that is being written."""
        self.chat.unsent = unsent
        self.ahead.after_pause()

    def add_unsent(self, chat_id: int | None, unsent: Unsent) -> None:
        """Add to the unsent message of a chat that is not on show."""
        if chat := next((job.chat for job in self.jobs if job.chat.id == chat_id), None):
            chat.unsent = chat.unsent.followed_by(unsent)
            self._keep_unsent(chat)
        else:
            self.preferences.set_unsent(chat_id, self.preferences.unsent(chat_id).followed_by(unsent))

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
        self.jobs.append(job := Job(self.chat, request, unsent or Unsent(request.text, request.files)))
        self.serving.select(None)
        self.chats.forget_deletions()
        if not self.loader.loaded:  # else the library has it in a moment
            self._keep_unsent(self.chat)
        if self.loader.loaded or self.loader.loading:
            self._model_changed()
        elif not self.loader.load_last():
            self._end_job(job)
            self.needs_model.emit()

    def stop(self) -> None:
        """Stop the request of the chat on show."""
        if self.job:
            self._stop(self.job)

    def answer(self, answer: Answer) -> None:
        """Answer the question about a tool call in the chat on show."""
        if self.job and (question := self.job.question):
            self.job.question = None
            question.answer.set_result(answer)
            self.changed.emit()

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

    def save_with_caches(self, path: Path, done: Callable[[], None]) -> None:
        chat_id, shown = self.chat.id, replace(self.chat.conversation, title=self.title)
        self._engine.submit(lambda host: host.save(chat_id, shown, path), lambda _: done(), self.failed.emit)

    def close(self, seconds: float = 30) -> bool:
        """Stop and save everything. Returns whether the engine thread ended in time."""
        for job in self.jobs.copy():
            self._stop(job)
        self._looking.stop()
        self.titles.give_way()
        self.loader.cancel()
        self.serving.close()
        self.tools.close()
        ended = self._engine.close(seconds)
        self._keep_unsent(self.chat)
        self.reader.stop()
        self.preferences.flush()
        logging.getLogger("edgespec").removeHandler(self._notices)
        return ended

    def _opened(self, chat_id: int | None) -> OpenChat:
        chat = OpenChat(chat_id, self.profiles.new_conversation(), self.preferences.unsent(chat_id))
        self._read(chat)
        return chat

    def _store_waiting(self, chat: OpenChat) -> None:
        """List a new chat whose first message waits for the model, so that it can be left and found again."""
        saved = self.library.add(chat.conversation)
        chat.id, chat.revision = saved.id, saved.revision
        self._keep_unsent(chat)
        self.preferences.set_unsent(None, Unsent())
        self.chats.join_listed_group(chat.id)
        self.chats.changed.emit()

    def _read(self, chat: OpenChat) -> None:
        if chat.id is not None:
            chat.revision = self._revision_of(chat)  # first, so that a change in between is noticed later
            chat.conversation = self.library.load(chat.id)
            self._find_versions(chat)

    def _reload(self) -> None:
        chat, before = self.chat, self.chat.conversation.messages
        self._read(chat)
        if chat.conversation.messages != before:
            chat.trace = chat.comparison = None
        self.chats.changed.emit()
        self.changed.emit()

    def _revision_of(self, chat: OpenChat) -> int:
        return saved.revision if (saved := self._entry_of(chat)) else chat.revision

    def _entry_of(self, chat: OpenChat) -> SavedChat | None:
        with contextlib.suppress(edgespec.EdgespecError):  # it has been erased, and what is on show is all there is
            if chat.id is not None:
                return self.library.get(chat.id)
        return None

    def _is_idle(self) -> bool:
        return self.loader.loaded is not None and not self.jobs and self.ahead.is_done

    def _find_versions(self, chat: OpenChat) -> None:
        if chat.id is not None:
            with contextlib.suppress(edgespec.InputError):  # the chat has been erased, or an old version is damaged
                chat.versions = versions_by_message(chat.conversation, self.library.earlier_versions(chat.id))

    def _title_of(self, chat: OpenChat) -> str:
        return saved.title if (saved := self._entry_of(chat)) else "New chat"

    def _job_of(self, chat: OpenChat) -> Job | None:
        return next((job for job in self.jobs if job.chat is chat), None)

    def _keep_unsent(self, chat: OpenChat) -> None:
        job = self._job_of(chat)
        waiting = job.unsent if job and not job.taken else Unsent()
        self.preferences.set_unsent(chat.id, waiting.followed_by(chat.unsent))

    def _model_changed(self) -> None:
        for job in [job for job in self.jobs if not job.submitted]:
            if self.loader.loaded:
                self._submit(job)
            elif not self.loader.loading:
                self._end_job(job)
        self.changed.emit()

    def _submit(self, job: Job) -> None:
        job.submitted = True
        chat_id, shown = job.chat.id, job.chat.conversation
        report, failed = partial(self._engine.post, partial(self._update, job)), partial(self._fail, job)
        loaded = self.loader.loaded if job.request.action == "regenerate" and not job.request.whole else None
        if loaded and (warning := Profile.of(shown).why_it_repeats(loaded.recommended)):
            self.noticed.emit(warning)
        if job.request.action == "compare":
            compared = partial(self._compared, job)
            self._engine.submit(lambda host: host.compare(chat_id, shown, job.cancel), compared, failed)
        else:
            self.tools.start()
            tools = self.tools.toolkit(partial(self._engine.post, partial(self._ask_about_call, job)))
            self._engine.start(
                lambda host: host.reply(chat_id, shown, job.request, job.cancel, report, tools),
                lambda _: self._end_job(job),
                failed,
            )

    def _ask_about_call(self, job: Job, question: Question) -> None:
        job.question = question
        self.changed.emit()

    def _stop(self, job: Job) -> None:
        if job.submitted:
            job.cancel.set()
        else:
            self._end_job(job)

    def _update(self, job: Job, update: Update) -> None:
        chat = job.chat
        if not job.taken:
            earlier = chat.conversation.messages[-1].stats if job.request.action == "continue" else None
            job.taken, chat.trace, chat.comparison = True, Trace(earlier), None
        # The settings may have been changed here since the engine was given them.
        chat.conversation = Profile.of(chat.conversation).applied_to(update.conversation)
        if update.chunk and chat.trace and update.chat_id == chat.id:
            if chat.trace.latest.reply:  # this is the reply to its tools' results
                chat.trace = Trace()
            chat.trace.add(update.chunk)
            if chat is self.chat:
                self.streamed.emit()
            if chat is self.chat and update.chunk.reply:
                self.replied.emit(update.chunk.reply)
        else:
            self.preferences.set_unsent(chat.id, Unsent())
            is_new, chat.id = chat.id is None, update.chat_id
            if is_new:
                self.chats.join_listed_group(chat.id)
            self.preferences.set("chat", self.chat.id)
            self._keep_unsent(chat)
            self.chats.changed.emit()
            self.changed.emit()

    def _compared(self, job: Job, comparison: Comparison) -> None:
        if not job.cancel.is_set():
            job.chat.comparison = comparison
        self._end_job(job)

    def _fail(self, job: Job, sentence: str) -> None:
        self._end_job(job)
        if sentence:
            self.failed.emit(sentence if job.chat is self.chat else f"In “{self._title_of(job.chat)}”: {sentence}")

    def _end_job(self, job: Job) -> None:
        self.jobs.remove(job)
        chat = job.chat
        if not job.taken:
            chat.unsent = job.unsent.followed_by(chat.unsent)
        elif job.request.action != "send":
            self._find_versions(chat)
        if job.taken and chat.id:
            chat.revision = self._revision_of(chat)
            self.titles.want(chat.id, chat.conversation)
            if chat is not self.chat:
                self._unread[chat.id] = chat
        self.changed.emit()
