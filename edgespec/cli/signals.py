"""Ctrl-C and termination as a request to stop a reply, so that what was said so far is kept."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import typer

_TERMINATIONS = (signal.SIGTERM, signal.SIGHUP)
_POLL_SECONDS = 0.2

_is_ending: Callable[[], bool] | None = None  # see `outlive_termination`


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
        if number in _TERMINATIONS and _is_ending and _is_ending():
            return
        if cancel.number:
            raise KeyboardInterrupt
        cancel.number = number
        cancel.set()

    with handling((signal.SIGINT, *_TERMINATIONS), handle):
        yield cancel


def outlive_termination(is_ending: Callable[[], bool]) -> None:
    """From now on, ignore termination if the command `is_ending` by itself, with text to keep and a cause to say."""
    global _is_ending
    _is_ending = is_ending

    def handle(number: int, frame: object) -> None:
        if not is_ending():
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in _TERMINATIONS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handle)


@contextmanager
def polling(check: Callable[[], None]) -> Iterator[None]:
    """Call `check` every so often while this block waits, as for input. What it raises ends the wait."""
    with handling([signal.SIGALRM], lambda number, frame: check()):
        signal.setitimer(signal.ITIMER_REAL, _POLL_SECONDS, _POLL_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def handling(numbers: Iterable[int], handle: Callable[[int, object], None] | signal.Handlers) -> Iterator[None]:
    """Handle these signals in this block. One that is ignored, as under nohup, stays so."""
    earlier = {n: signal.signal(n, handle) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
