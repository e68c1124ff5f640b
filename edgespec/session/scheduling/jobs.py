"""A request's output queue, and the `Job` that reads a submitted one. Nothing here touches MLX."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Self

from edgespec.session.request import Request
from edgespec.session.results import Chunk, Reply


class OutputQueue:
    """The chunks on their way from the scheduler to the caller, which may be on another thread."""

    def __init__(self, request: Request, *, streams: bool = True) -> None:
        """Unless it `streams`, only the end is kept."""
        self.request = request
        self.submitted = time.perf_counter()
        self.cancelled = False
        self.end: Reply | Exception | None = None
        self._streams = streams
        self._chunks: deque[Chunk] = deque()
        self._listeners: list[Callable[[], object]] = []
        self._lock = threading.Lock()

    def deliver(self, result: list[Chunk] | Exception) -> None:
        with self._lock:
            if isinstance(result, Exception):
                self.end = result
            elif result:
                self._chunks += result if self._streams else ()
                self.end = result[-1].reply
            listeners, self._listeners = self._listeners, []
        for listener in listeners:
            listener()

    def take(self) -> Chunk | None:
        with self._lock:
            return self._chunks.popleft() if self._chunks else None

    def is_ready(self, listener: Callable[[], object] | None = None) -> bool:
        """Whether there is a chunk to take, or will be no more. If not, `listener` is called at the next delivery."""
        with self._lock:
            ready = bool(self._chunks) or self.end is not None
            if listener and not ready:
                self._listeners.append(listener)
            return ready


class Job:
    """A request from `Session.submit`. `for` and `async for` yield its chunks, and `result` waits for its reply."""

    def __init__(self, output: OutputQueue, step_if_owner: Callable[[], bool]) -> None:
        self._output, self._step_if_owner = output, step_if_owner

    @property
    def prompt_tokens(self) -> int:
        """The length of the prompt, template included, which is known before any of it is read."""
        return len(self._output.request.prompt)

    def cancel(self) -> None:
        """End the reply as "cancelled" within a round. Any thread may call this."""
        self._output.cancelled = True

    def result(self) -> Reply:
        """Wait for the end, dropping any chunks that were not read."""
        deque(self, maxlen=0)
        assert isinstance(self._output.end, Reply)
        return self._output.end

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        while not self._output.is_ready():
            if not self._step_if_owner() and not self._output.is_ready((delivered := threading.Event()).set):
                delivered.wait()
        return self._take(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        """No chunk is lost if the wait is cancelled or times out."""
        import asyncio  # which a program without an event loop is spared

        while not self._output.is_ready():
            if self._step_if_owner():
                await asyncio.sleep(0)
            else:
                await self._delivery()
        return self._take(StopAsyncIteration)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    async def _delivery(self) -> None:
        import asyncio

        loop, delivered = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody is waiting
                loop.call_soon_threadsafe(delivered.set)

        if not self._output.is_ready(wake):
            await delivered.wait()

    def _take(self, stop: type[Exception]) -> Chunk:
        if chunk := self._output.take():
            return chunk
        raise self._output.end if isinstance(self._output.end, Exception) else stop
