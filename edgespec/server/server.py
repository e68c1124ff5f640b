"""Starting and stopping: a socket, a thread for HTTP, and the worker that owns the model."""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import Callable, Iterable
from typing import Any, Self

import uvicorn

from edgespec.chat.session import Session
from edgespec.errors import UsageError
from edgespec.server.connections import accept
from edgespec.server.exchange import Service, Watch
from edgespec.server.guards import checked_access
from edgespec.server.listening import HOST, PORT, listen, url_of
from edgespec.server.meter import Meter
from edgespec.server.routes import Routes
from edgespec.server.slot import Load, Slot
from edgespec.session.scheduling.worker import Dispatcher, Worker
from edgespec.session.settings import Settings

_logger = logging.getLogger("edgespec.server")
_GRACE_SECONDS = 2  # for the last bytes to reach slow clients
_KEEP_ALIVE_SECONDS = 120  # longer than clients keep a connection, so that none is closed as they reuse it


class Server:
    """Serves a loaded session over HTTP. It holds its port from the start. docs/server.md describes its arguments."""

    def __init__(
        self,
        session: Session,
        *,
        host: str = HOST,
        port: int = PORT,
        api_key: str | None = None,
        allow_origins: Iterable[str] = (),
        allow_hosts: Iterable[str] = (),
        load: Load | None = None,
        log: Callable[[str], None] = _logger.info,
        watch: Watch | None = None,
        **settings: Any,
    ) -> None:
        Settings().replace(**settings)
        self._access = checked_access(host, api_key, allow_origins, allow_hosts)
        self._session: Session | None = session  # until it starts
        self._load, self._log, self._watch, self._settings = load, log, watch, settings
        self._socket: socket.socket = listen(host, port)
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self.url = url_of(self._socket)

    def start(self, worker: Worker) -> Self:
        """Serve in the background, on the worker that loaded the session."""
        slot = Slot(self._take_session(), worker, self._load)

        def unload() -> None:
            with contextlib.suppress(UsageError):  # a worker that has ended has closed its sessions
                worker.call(slot.close)

        self._start(slot, self._closing, afterwards=unload)
        return self

    def run(self, cancel: threading.Event | None = None) -> None:
        """Serve on the thread that loaded the session, until `cancel` is set or `close` is called."""
        session, dispatcher = self._take_session(), Dispatcher()
        slot = Slot(session, dispatcher, self._load)
        self._start(slot, cancel or self._closing, afterwards=dispatcher.stop)
        try:
            dispatcher.run()
        finally:
            self.close()
            slot.close()

    def close(self) -> None:
        """End the open requests, each with an error, and free the port."""
        self._closing.set()
        if self._thread:
            self._thread.join()
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _take_session(self) -> Session:
        if self._session is None or self._closing.is_set():
            raise UsageError("A server starts only once. Make a new one.")
        session, self._session = self._session, None
        return session

    def _start(self, slot: Slot, cancel: threading.Event, afterwards: Callable[[], object]) -> None:
        def serve() -> None:
            try:
                asyncio.run(self._serve(Service(slot, Meter(self._log), self._settings, self._watch), cancel))
            finally:
                afterwards()

        self._thread = threading.Thread(target=serve, name="edgespec-http", daemon=True)
        self._thread.start()

    async def _serve(self, service: Service, cancel: threading.Event) -> None:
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
        while not (cancel.is_set() or self._closing.is_set() or serving.done() or accepting.done()):
            await asyncio.sleep(0.1)
        accepting.cancel()
        await asyncio.wait([accepting])
        self._socket.close()
        service.stopping.set()
        http.should_exit = True
        await serving
