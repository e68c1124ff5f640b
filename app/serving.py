"""Sharing the loaded model over HTTP, and the requests that come in."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from PySide6.QtCore import QObject, Signal

import edgespec
from edgespec import Chunk

from .engine import Engine, sentence_for
from .loader import Loader
from .preferences import Preferences
from .trace import Trace

PORT = 8080
_KEPT = 20  # requests that are over


@dataclass(eq=False)
class Served:
    """One request from a client. Its text is not shown or stored."""

    number: int
    route: str
    trace: Trace = field(default_factory=Trace)
    live: bool = True


class Serving(QObject):
    """While it is `wanted`, a server runs for whichever model is loaded."""

    changed = Signal()  # the switch, the address, the list or the selection
    streamed = Signal()
    failed = Signal(str)
    noticed = Signal(str)

    def __init__(self, engine: Engine, loader: Loader, preferences: Preferences) -> None:
        super().__init__()
        self.wanted = False
        self.url = ""  # empty until it listens
        self.requests: list[Served] = []  # newest first
        self.selected: Served | None = None
        self._engine, self._loader = engine, loader
        self._port = preferences.get("port", PORT)
        self._live: dict[edgespec.Job, Served] = {}
        self._count = 0
        self._session: edgespec.Session | None = None  # that is being served
        self._run = threading.Event()  # set to end the present server
        self._thread = ThreadPoolExecutor(1)  # so that one server has freed the port before the next takes it
        loader.changed.connect(self._follow_model)

    def want(self, wanted: bool) -> None:
        self.wanted = wanted
        if not wanted:
            self.requests, self.selected = [], None
        self._follow_model()

    def select(self, request: Served | None) -> None:
        if request is not self.selected:
            self.selected = request
            self.changed.emit()

    def close(self) -> None:
        self.want(False)
        self._thread.shutdown()

    def _follow_model(self) -> None:
        session = self._loader.loaded.session if self.wanted and self._loader.loaded else None
        undecided = self.wanted and self._loader.loading  # a model that is refused must not close the port
        if session is not self._session and not undecided:
            self._run.set()
            self._session, self._run, self.url = session, threading.Event(), ""
            if session:
                self._thread.submit(self._serve, session, self._run)
        self.changed.emit()

    def _serve(self, session: edgespec.Session, stop: threading.Event) -> None:
        """On the thread of its own."""
        post = self._engine.post
        try:
            with self._listen(session).start(self._engine.worker) as server:
                post(partial(self._listening, stop), server.url)
                stop.wait()
        except Exception as error:  # or the switch would stay on with nothing behind it
            post(self._fail, sentence_for(error))

    def _listen(self, session: edgespec.Session) -> edgespec.Server:
        def watch(route: str, job: edgespec.Job, chunk: Chunk | None) -> None:
            self._engine.post(partial(self._record, route, job), chunk)

        try:
            server = edgespec.Server(session, port=self._port, watch=watch)
        except edgespec.InputError:
            server = edgespec.Server(session, port=0, watch=watch)
            self._engine.post(self.noticed.emit, f"Port {self._port} is not free, so the server is at {server.url}.")
        self._port = int(server.url.rpartition(":")[2])  # clients keep their address when the model changes
        return server

    def _listening(self, run: threading.Event, url: str) -> None:
        if run is self._run:
            self.url = url
            self.changed.emit()

    def _fail(self, sentence: str) -> None:
        self.want(False)
        self.failed.emit(sentence)

    def _record(self, route: str, job: edgespec.Job, chunk: Chunk | None) -> None:
        if chunk is None:
            if request := self._live.pop(job, None):
                request.live = False
                old = [each for each in self.requests if not each.live and each is not self.selected][_KEPT:]
                self.requests = [each for each in self.requests if each not in old]
        elif job in self._live:
            self._live[job].trace.add(chunk)
        elif self.wanted:
            self._count += 1
            self._live[job] = Served(self._count, route)
            self._live[job].trace.add(chunk)
            self.requests.insert(0, self._live[job])
        self.streamed.emit()
