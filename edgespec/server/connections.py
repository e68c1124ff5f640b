"""Accepting connections, and dropping those that hold an open file and ask for nothing."""

import asyncio
import errno
import socket
import time
from collections.abc import Callable
from functools import partial

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_SECONDS = 10.0  # for a request's headers, from the start of the connection or from their first byte
CROWDED_SECONDS = 1.0  # how long a connection may be idle once the process has run out of open files
_RETRY_SECONDS = 0.1
_OUT_OF_FILES = "The server ran out of open files, so it drops idle connections, and new ones wait. See ulimit -n."


class _Connection(H11Protocol):
    """uvicorn times a connection only from the end of an answer to the next byte, and this class times the rest."""

    _header_timer: asyncio.TimerHandle | None = None
    _idle_since = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle_since = time.monotonic()
        self._time_headers()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._time_headers()

    def on_response_complete(self) -> None:
        self._idle_since = time.monotonic()
        super().on_response_complete()

    def drop_if_idle_for(self, seconds: float) -> None:
        """Close the connection unless it has a request, or had one within that time."""
        if self._is_idle and time.monotonic() - self._idle_since >= seconds:
            self.transport.close()

    @property
    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _time_headers(self) -> None:
        if self._is_idle and not self._header_timer:
            self._header_timer = self.loop.call_later(HEADER_SECONDS, self.drop_if_idle_for, 0)
        elif self._header_timer and not self._is_idle:
            self._header_timer.cancel()
            self._header_timer = None


async def accept(listener: socket.socket, http: uvicorn.Server, log: Callable[[str], None]) -> None:
    """Hand connections to uvicorn until cancelled. asyncio's own loop for this spins when no file can be opened."""
    loop, has_warned = asyncio.get_running_loop(), False
    new_protocol = partial(_Connection, config=http.config, server_state=http.server_state, app_state={})
    listener.setblocking(False)
    while True:
        try:
            connected, _ = await loop.sock_accept(listener)
            await loop.connect_accepted_socket(new_protocol, connected)
        except OSError as error:  # any other cause is a client that left before it was accepted
            if error.errno in (errno.EMFILE, errno.ENFILE):
                if not has_warned:
                    log(_OUT_OF_FILES)
                has_warned = True
                _drop_idle(http)
            await asyncio.sleep(_RETRY_SECONDS)


def _drop_idle(http: uvicorn.Server) -> None:
    for connection in list(http.server_state.connections):
        assert isinstance(connection, _Connection)
        connection.drop_if_idle_for(CROWDED_SECONDS)
