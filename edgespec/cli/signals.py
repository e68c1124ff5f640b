"""Ctrl-C and termination as a request to stop a reply, so that what was said so far is kept."""

import signal
import threading
from collections.abc import Iterator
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

    # A signal that is ignored, as under nohup, stays so.
    heeded = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, handle) for number in heeded}
    try:
        yield cancel
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
