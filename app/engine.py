"""The one thread that touches models. Jobs begin on it in order, and their results come back on the GUI thread."""

from __future__ import annotations

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from PySide6.QtCore import QCoreApplication, QObject, Qt, Signal

import edgespec

from .model_host import ModelHost
from .turns import Steps, Turns

Done = Callable[[Any], None]
Failed = Callable[[str], None]  # gets a sentence for the user, which is empty if the user cancelled


def sentence_for(error: BaseException) -> str:
    """What to tell the user. The traceback of a fault in the program goes to standard error."""
    if isinstance(error, edgespec.EdgespecError):
        return str(error)
    traceback.print_exception(error)
    return f"Something unexpected went wrong ({type(error).__name__}: {error}). If it recurs, restart the app."


class Engine(QObject):
    _posted = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self.worker, self._aside, self._host = edgespec.Worker(), edgespec.Worker(), ModelHost()
        self._turns, self._searcher = Turns(self.worker), edgespec.Worker()
        self._writer = edgespec.Worker()
        self._searched: edgespec.Library | None = None  # which belongs to the searcher's thread
        self._closing = self._closed = False
        self._finished = threading.Event()
        self._posted.connect(self._call, Qt.ConnectionType.QueuedConnection)

    @property
    def pool(self) -> edgespec.ModelPool:
        """For a server, and for reading what is loaded. Ask only once a model has been, since it imports much."""
        return self._host.pool

    def submit(
        self, job: Callable[[ModelHost], Any], done: Done, failed: Failed, *, aside: bool = False, alone: bool = False
    ) -> None:
        """A job runs between two steps of the replies, or after their end if it must be `alone`.

        One that runs `aside` has a worker of its own, so the loaded model goes on serving meanwhile.
        """
        if self._closing:
            return
        if aside:
            self._aside.call(self._run, partial(job, self._host), done, failed)
        else:
            self._turns.add(_one_step(self._run, partial(job, self._host), done, failed), alone=alone)

    def start(self, job: Callable[[ModelHost], Steps], done: Done, failed: Failed) -> None:
        """Run a long job, which takes turns with the others wherever it yields."""

        def steps() -> Steps:
            with self._reporting(failed):
                yield from job(self._host)
                self.post(done, None)

        if not self._closing:
            self._turns.add(steps())

    def read(self, job: Callable[[], Any], done: Done, failed: Failed) -> None:
        """Run a job that needs no model on a thread of its own, so that it waits for no download or reply."""
        threading.Thread(target=self._run, args=(job, done, failed), daemon=True).start()

    def write(self, job: Callable[[], Any], done: Done, failed: Failed) -> None:
        """As `read`, for a job that must be finished before the app quits."""
        if not self._closing:
            self._writer.call(self._run, job, done, failed)

    def search(self, job: Callable[[edgespec.Library], Any], done: Done, failed: Failed) -> None:
        """Run a job on the saved chats, on a thread that does nothing else."""

        def run() -> Any:
            self._searched = self._searched or edgespec.Library()
            return job(self._searched)

        if not self._closing:
            self._searcher.call(self._run, run, done, failed)

    def post(self, function: Callable[[Any], object], argument: object) -> None:
        """Have the GUI thread make a call. Any thread may ask."""
        self._posted.emit(partial(function, argument))

    def close(self, seconds: float) -> bool:
        """Finish the jobs and keep the open chats' caches. Returns whether the thread ended in time."""
        if not self._closing:
            self.submit(ModelHost.close, lambda _: None, lambda _: None, alone=True)
            self._turns.add(_one_step(self._finished.set))
            self._searcher.call(lambda: self._searched.close() if self._searched else None)
            self._closing = True
        workers = self.worker, self._aside, self._searcher, self._writer
        ended = self._finished.wait(seconds) and all(worker.close(seconds) for worker in workers)
        QCoreApplication.sendPostedEvents(self)  # the jobs' last results
        self._closed = ended
        return ended

    def _run(self, job: Callable[[], Any], done: Done, failed: Failed) -> None:
        with self._reporting(failed):
            self.post(done, job())

    @contextlib.contextmanager
    def _reporting(self, failed: Failed) -> Iterator[None]:
        try:
            yield
        except edgespec.CancelledError:
            self.post(failed, "")
        except Exception as error:  # the thread must outlive any fault, or the window would wait for ever
            self.post(failed, sentence_for(error))

    def _call(self, call: Callable[[], None]) -> None:
        if not self._closed:  # a reading thread may outlive the window and its library
            call()


def _one_step(function: Callable[..., object], *arguments: object) -> Steps:
    function(*arguments)
    yield from ()
