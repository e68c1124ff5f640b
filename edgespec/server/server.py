"""Starting and stopping: a socket, a thread for HTTP, and the worker that owns the models."""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import Callable, Iterable
from typing import Self, Unpack

import anyio
import uvicorn

from edgespec.chat.pool import ModelPool
from edgespec.chat.session import Session
from edgespec.closing import Closing
from edgespec.errors import EdgespecError, InputError, UsageError
from edgespec.notices import client_work
from edgespec.server.connections import accept
from edgespec.server.exchange import Service, Watch
from edgespec.server.guards import checked_access
from edgespec.server.leases import Leases
from edgespec.server.listening import HOST, PORT, listen, url_of
from edgespec.server.meter import Meter
from edgespec.server.models import ServedModels
from edgespec.server.routes import Routes
from edgespec.session.scheduling.worker import Dispatcher, Worker
from edgespec.session.settings import Settings, SettingsArguments

_logger = logging.getLogger("edgespec.server")
_GRACE_SECONDS = 2  # for the last bytes to reach slow clients
_KEEP_ALIVE_SECONDS = 120  # longer than clients keep a connection, so that none is closed as they reuse it


class Server(Closing):
    """Serves a session or a pool over HTTP. It holds its port from the start. docs/server.md describes it."""

    def __init__(
        self,
        session: Session | ModelPool,
        *,
        host: str = HOST,
        port: int = PORT,
        api_key: str | None = None,
        allow_origins: Iterable[str] = (),
        allow_hosts: Iterable[str] = (),
        load: Callable[[str], Session] | None = None,
        idle_unload: float | None = None,
        log: Callable[[str], None] = _logger.info,
        watch: Watch | None = None,
        **settings: Unpack[SettingsArguments],
    ) -> None:
        Settings().replace(**settings)
        self._access = checked_access(host, api_key, allow_origins, allow_hosts)
        if isinstance(session, ModelPool) and (load or not session.model):
            raise UsageError("Give a server a pool that has loaded a model, and no `load`.")
        self._pool = session if isinstance(session, ModelPool) else ModelPool(session, load=load)
        self._switches = self._pool is session or load is not None
        self._keeps_main = self._pool is session  # whichever that is at the end
        main = self._pool.model if self._keeps_main else None
        self._given = [model for name, model in self._pool.loaded.items() if name != main]
        self._idle_unload = idle_unload
        if not (idle_unload is None or (isinstance(idle_unload, int | float) and idle_unload >= 0)):
            raise InputError(f"idle_unload must be a number of seconds, of at least 0, not {idle_unload!r}.")
        if idle_unload is not None and not self._switches:
            raise UsageError("idle_unload needs a pool or `load`, with which to load the model again.")
        self._split = self._pool.split
        if idle_unload is not None and self._split:
            raise UsageError("A split model cannot be loaded again, so leave out idle_unload.")
        self._log, self._watch, self._settings = log, watch, dict(settings)
        self._socket: socket.socket = listen(host, port)
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self.url = url_of(self._socket)

    def start(self, worker: Worker) -> Self:
        """Serve in the background, on the worker that loaded the session."""
        self._require_unstarted()

        def unload() -> None:
            if self._failure:
                self._log(str(self._failure))
            with contextlib.suppress(UsageError):  # a worker that has ended has closed its sessions
                worker.call(self._unload_own)

        self._start(worker, self._closing, afterwards=unload)
        return self

    def run(self, cancel: threading.Event | None = None) -> None:
        """Serve on the thread that loaded the session, until `cancel` is set or `close` is called.

        If a split model loses a rank, it ends the open requests and raises `RankError`.
        """
        self._require_unstarted()
        dispatcher = Dispatcher()
        self._start(dispatcher, cancel or self._closing, afterwards=dispatcher.stop)
        try:
            dispatcher.run()
        finally:
            self.close()
            self._unload_own()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """End the open requests, each with an error, and free the port."""
        self._closing.set()
        if self._thread:
            self._thread.join()
        self._socket.close()

    @property
    def _failure(self) -> EdgespecError | None:
        return self._split.failure if self._split else None

    def _require_unstarted(self) -> None:
        if self._thread or self._closing.is_set():
            raise UsageError("A server starts only once. Make a new one.")

    def _unload_own(self) -> None:
        """On the worker's thread: close what requests have loaded. What the server was given stays its caller's."""
        for resident in self._pool.residents:
            resident.keep_alive = None
            is_given = resident.model in self._given or (self._keeps_main and resident.name == self._pool.model)
            if not (is_given or resident.users):  # which are another server's
                self._pool.residents.unload(resident, even_in_use=True)

    def _start(self, worker: Worker | Dispatcher, cancel: threading.Event, afterwards: Callable[[], object]) -> None:
        leases = Leases(self._pool, worker, self._log, self._idle_unload)
        models = ServedModels(self._pool, leases, switches=self._switches)
        service = Service(models, Meter(self._log), self._settings, self._watch)

        @client_work()
        def serve() -> None:
            try:
                asyncio.run(self._serve(service, leases, cancel))
            finally:
                leases.close()
                afterwards()

        self._thread = threading.Thread(target=serve, name="edgespec-http", daemon=True)
        self._thread.start()

    async def _serve(self, service: Service, leases: Leases, cancel: threading.Event) -> None:
        config = uvicorn.Config(
            Routes(service, self._access),
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            log_config=None,
            log_level="critical",  # its lines would hold what clients sent
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        config.load()
        http = uvicorn.Server(config)
        serving = asyncio.create_task(http.serve(sockets=[]))
        accepting = asyncio.create_task(accept(self._socket, http, self._log))
        while not (cancel.is_set() or self._closing.is_set() or self._failure or serving.done() or accepting.done()):
            leases.poll()
            await asyncio.sleep(0.1)
        accepting.cancel()
        await asyncio.wait([accepting])
        self._socket.close()
        with anyio.move_on_after(_GRACE_SECONDS):  # a lost rank fails each request by itself, after its last text
            while self._failure and any(resident.is_split and resident.in_use for resident in self._pool.residents):
                await asyncio.sleep(0.01)
        service.stopping.set()
        http.should_exit = True
        await serving
