"""Ctrl-C and termination as a request to stop a reply, so that what was said so far is kept."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import typer


class Cancel(threading.Event):
    """An event that remembers the signal that set it."""

    number = 0

    def exit_if_signalled(self) -> None:
        if self.number == signal.SIGINT:
            raise KeyboardInterrupt
        if self.number:
            raise typer.Exit(128 + self.number)


@contextmanager
def cancelling() -> Iterator[Cancel]:
    """In this block a first signal only sets the event. A second interrupts whatever is running."""
    cancel = Cancel()

    def handle(number: int, frame: object) -> None:
        if cancel.number:
            raise KeyboardInterrupt
        cancel.number = number
        cancel.set()

    with handling((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), handle):
        yield cancel


@contextmanager
def handling(numbers: Iterable[int], handle: Callable[[int, object], None]) -> Iterator[None]:
    """Handle these signals in this block. One that is ignored, as under nohup, stays so."""
    earlier = {n: signal.signal(n, handle) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
