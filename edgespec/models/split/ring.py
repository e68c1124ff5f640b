"""This rank's place in MLX's ring. It sends only to the next rank, and hears only from the previous one.

MLX's sends and receives have no timeout, so each has a thread of its own, and the caller waits on a queue. Every rank
sends heartbeats and listens for the previous one's. So the rank after one that is lost can name it, and passes that on.
"""

import atexit
import contextlib
import copy
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any, ClassVar

import mlx.core as mx

from edgespec.errors import EdgespecError, InputError, ModelError, RankError, UsageError, cause_of
from edgespec.models.split.frames import Frame, Kind, decode, encode

_DEADLINE = 30.0  # seconds of silence after which a rank is lost, unless EDGESPEC_RANK_DEADLINE says otherwise
_DEADLINES_A_COMMAND = 20  # after which a rank that is still at one command stops its heartbeats
_HEARTBEAT = 0.1  # seconds apart
_EAGER = 1.0  # seconds for which a wait keeps a receive posted. MLX's socket thread spins on a core meanwhile
_EARLY = 0.002  # seconds by which a receive is posted before a heartbeat is due
_DRIFT = 1.001  # the most by which this machine's clock can outrun another's
_FAREWELL = 2.0  # seconds for which closing waits for each thread


class Ring:
    _in_use: ClassVar[bool] = False

    def __init__(self) -> None:
        """Wait until all the ranks have started."""
        if Ring._in_use:
            raise UsageError("These ranks hold another model, or have lost a rank. A launch runs one model at a time.")
        self._deadline, self._group = _deadline(), _group()
        Ring._in_use = True
        self.rank, self.size = self._group.rank(), self._group.size()
        self.failure: EdgespecError | None = None
        self._previous, self._next = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        self._outbox, self._inbox = SimpleQueue[Frame](), SimpleQueue[Frame | None]()
        self._wanted, self._ended = threading.Event(), threading.Event()
        self._lock = threading.Lock()  # of ending
        self._silent_beats = 0  # counted and not timed, so that a machine that has slept blames nobody
        self._stuck_at = math.inf
        self._is_drained = False
        self._sender, self._receiver = _started(self._send_all), _started(self._receive_all)
        threading.Thread(target=self._watch, name="edgespec-ring", daemon=True).start()
        atexit.register(self.close)

    def send(self, frame: Frame) -> None:
        """It returns once the arrays are evaluated, and they are sent meanwhile."""
        self.require_open()
        mx.eval(dict(frame.arrays))
        self._outbox.put(frame)

    def receive(self) -> Frame:
        self.require_open()
        if self._inbox.empty():
            self._wanted.set()
        try:
            frame = self._inbox.get(timeout=_EAGER)
        except Empty:
            self._wanted.clear()
            frame = self._inbox.get()
        self.require_open()
        assert frame is not None
        return frame

    def gather(self, value: object) -> list[Any]:
        """Every rank's value, in order, as JSON gives it back. All ranks must call this together."""
        values, held = {}, value
        for hops in range(1, self.size + 1):  # the last brings this rank's own value home
            self.send(Frame({"value": held}))
            held = values[(self.rank - hops) % self.size] = self.receive().info["value"]
        return [values[rank] for rank in range(self.size)]

    def require_open(self) -> None:
        if self.failure:
            raise copy.copy(self.failure).with_traceback(None)  # or one traceback would grow with every request
        if self._ended.is_set():
            raise RingClosedError("This session is closed. Load the model again.")

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """A rank that never leaves this block falls silent, as one that has hung would."""
        self._stuck_at = time.monotonic() + _DEADLINES_A_COMMAND * self._deadline
        try:
            yield
        finally:
            self._stuck_at = math.inf

    def close(self, failure: EdgespecError | None = None) -> None:
        """End the ring for every rank. If nobody is lost, the ranks can then make another."""
        self._end(failure)
        self._sender.join(_FAREWELL)
        if not self._is_silent:
            self._receiver.join(_FAREWELL)
        atexit.unregister(self.close)
        if self._is_drained and not self._sender.is_alive():
            Ring._in_use = self._is_drained = False

    @property
    def _is_silent(self) -> bool:
        return self._silent_beats * _HEARTBEAT > self._deadline

    def _end(self, failure: EdgespecError | None) -> None:
        """The first cause stands, and goes round the ring."""
        with self._lock:
            if self._ended.is_set():
                return
            self.failure = failure
            self._ended.set()
        info = {"reason": str(failure), "of_model": isinstance(failure, InputError)} if failure else {}
        if isinstance(failure, RankError):
            info["rank"] = failure.rank
        self._outbox.put(Frame(info, kind=Kind.END))
        self._inbox.put(None)
        self._wanted.set()

    def _lose_previous(self, how: str) -> None:
        self._end(RankError(f"Rank {self._previous} {how}. Launch the ranks again.", self._previous))

    # The threads

    def _send_all(self) -> None:
        frame, due = Frame(), time.monotonic()
        with contextlib.suppress(RuntimeError):  # the next rank is gone, and the one after it will say so
            while frame.kind != Kind.END:
                if (now := time.monotonic()) >= due:
                    due = now + _HEARTBEAT
                    if now < self._stuck_at:
                        self._write(Frame(kind=Kind.HEARTBEAT))
                with contextlib.suppress(Empty):
                    self._write(frame := self._outbox.get(timeout=max(0, due - time.monotonic())))
                    frame = Frame(kind=frame.kind)  # which lets go of its arrays

    def _write(self, frame: Frame) -> None:
        for array in encode(frame):  # one at a time, since MLX may evaluate several in any order
            mx.eval(mx.distributed.send(array, self._next, group=self._group, stream=mx.cpu))

    def _receive_all(self) -> None:
        """Unless a message is wanted, a receive is posted only when a heartbeat is about to end it."""
        sent, arrived = 0.0, math.inf  # of the latest heartbeat: when it came, even if it was read later
        while True:
            if arrived < math.inf and not self._ended.is_set():
                self._wanted.wait(arrived + _HEARTBEAT - _EARLY - time.monotonic())
            try:
                frame = decode(self._read)
            except RuntimeError:
                return self._lose_previous("has stopped, or its connection broke")
            except ValueError as error:
                return self._lose_previous(f"sent a frame that cannot be read ({cause_of(error)})")
            if frame.kind == Kind.END:
                self._is_drained = True
                return self._end(_failure_in(frame))
            if frame.kind == Kind.HEARTBEAT:
                sent, arrived = frame.sent, min(time.monotonic(), arrived + (frame.sent - sent) * _DRIFT)
            else:
                self._wanted.clear()
                self._inbox.put(frame)
            del frame

    def _read(self, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
        if math.prod(shape):
            array = mx.distributed.recv(shape, dtype, self._previous, group=self._group, stream=mx.cpu)
        else:
            array = mx.zeros(shape, dtype, stream=mx.cpu)
        mx.eval(array)
        self._silent_beats = 0
        return array

    def _watch(self) -> None:
        while not self._ended.wait(_HEARTBEAT):
            self._silent_beats += 1
            if self._is_silent:
                self._lose_previous(f"has been silent for {self._deadline:g} s")


class RingClosedError(UsageError):
    """A rank has closed the ring, and nothing went wrong."""


@cache
def _group() -> Any:
    """Only the ring is used: MLX's other back ends are not known to take a send and a receive at once."""
    if not (os.environ.get("MLX_HOSTFILE") and os.environ.get("MLX_RANK")):
        raise InputError(f"A split needs ranks to run on. {_HOW}")
    try:
        return mx.distributed.init(strict=True, backend="ring")
    except (RuntimeError, ValueError) as error:
        raise InputError(f"The ranks could not connect ({cause_of(error)}). {_HOW}") from error


_HOW = "Start two or more with mlx.launch --backend ring, as docs/distributed.md shows."


def _deadline() -> float:
    given = os.environ.get("EDGESPEC_RANK_DEADLINE") or _DEADLINE
    with contextlib.suppress(ValueError):
        if 1 <= float(given) < math.inf:
            return float(given)
    raise InputError(f"EDGESPEC_RANK_DEADLINE must be a number of seconds, at least 1, not {given!r}.")


def _failure_in(end: Frame) -> EdgespecError | None:
    if "reason" not in end.info:
        return None
    reason = str(end.info["reason"])
    return ModelError(reason) if end.info.get("of_model") else RankError(reason, end.info.get("rank", 0))


def _started(work: Callable[[], None]) -> threading.Thread:
    """A thread that uses MLX."""

    def run() -> None:
        try:
            work()
        finally:
            mx.clear_streams()

    thread = threading.Thread(target=run, name="edgespec-ring", daemon=True)
    thread.start()
    return thread
