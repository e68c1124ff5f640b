"""Sharing the engine's thread between replies, and the short jobs that come meanwhile."""

import threading
import time
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass

import edgespec

REST = 0.02  # seconds
Steps = Generator[float | None, None, None]  # yields None after some work, or REST if it can only wait

_TURN = 0.05  # seconds, within the time between redraws


@dataclass(eq=False)
class _Task:
    steps: Steps
    alone: bool
    seconds: float = 0.0  # of the thread's time
    rests_until: float = 0.0


class Turns:
    """Jobs begin in order. Those that have begun get equal time, so one's long prompt does not starve another.

    All of it is one call of the worker, so a server's client loads no model in the middle of a reply.
    """

    def __init__(self, worker: edgespec.Worker) -> None:
        self._worker = worker
        self._new: deque[_Task] = deque()
        self._begun: list[_Task] = []
        self._alarm: threading.Timer | None = None

    def add(self, steps: Steps, *, alone: bool = False) -> None:
        """From any thread. One that runs `alone` waits for those before it to end. `steps` must not raise."""
        self._new.append(_Task(steps, alone))
        self._worker.call(self._run)

    def _run(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        while task := self._next():
            self._give_turn(task)
        if self._begun:  # they all rest, and the worker is free for a server's requests
            self._alarm = threading.Timer(REST, self._worker.call, (self._run,))
            self._alarm.daemon = True
            self._alarm.start()

    def _next(self) -> _Task | None:
        least = min((task.seconds for task in self._begun if not task.rests_until), default=0.0)
        if self._can_begin():
            self._begun.append(task := self._new.popleft())
            task.seconds = least
            return task
        now = time.monotonic()
        for task in self._begun:
            if 0 < task.rests_until <= now:
                task.rests_until, task.seconds = 0.0, least  # resting earns it no time
        return min((task for task in self._begun if not task.rests_until), key=lambda task: task.seconds, default=None)

    def _can_begin(self) -> bool:
        return bool(self._new) and not (self._new[0].alone and self._begun)

    def _give_turn(self, task: _Task) -> None:
        began = time.monotonic()
        for rest in task.steps:
            now = time.monotonic()
            if rest or now > began + _TURN or self._can_begin():
                task.seconds += now - began
                task.rests_until = now + rest if rest else 0.0
                return
        self._begun.remove(task)
