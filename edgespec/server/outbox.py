"""An answer on its way to the client. Writing to it never waits, so a slow reader holds up nothing else."""

import asyncio
import time
from collections.abc import Iterable

import anyio
from starlette.types import Send

from edgespec.server.dialects.writing import Json

STALL_SECONDS = 60.0  # a client that takes nothing for this long is dropped


class Outbox:
    def __init__(self) -> None:
        self.last_written = time.monotonic()
        self._start: Json | None = None
        self._pieces: list[str] = []
        self._ended = self._broken = False
        self._changed = asyncio.Event()

    @property
    def opened(self) -> bool:
        """Whether the status is settled."""
        return self._start is not None

    def open(self, status: int = 200, headers: dict[str, str] | None = None) -> None:
        """The answer is JSON, unless the headers name another type."""
        given = {"content-type": "application/json", **(headers or {})}
        listed = [(name.encode(), value.encode()) for name, value in given.items()]
        self._start = {"type": "http.response.start", "status": status, "headers": listed}
        self._changed.set()

    def write(self, pieces: Iterable[str]) -> None:
        for piece in pieces:
            self._pieces.append(piece)
            self.last_written = time.monotonic()
            self._changed.set()

    def end(self, *, broken: bool = False) -> None:
        """A `broken` answer is cut off, which is the only way left to fail once its status has gone out."""
        self._ended, self._broken = True, broken
        self._changed.set()

    async def deliver(self, send: Send) -> None:
        """Send what is written until the end, or until the client stops taking it."""
        await self._changed.wait()
        assert self._start is not None
        await send(self._start)
        while True:
            self._changed.clear()
            body, ended, self._pieces = "".join(self._pieces).encode(), self._ended, []
            with anyio.move_on_after(STALL_SECONDS) as stall:
                await send({"type": "http.response.body", "body": body, "more_body": not ended or self._broken})
            if ended or stall.cancelled_caught:
                return
            await self._changed.wait()
