"""One-sentence notices of fallbacks and rebuilds, sent to the `edgespec` logger."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger("edgespec")
said_once: set[str] = set()
_unasked = ContextVar("unasked", default=False)
_recipient = ContextVar("recipient", default=logger)
_collecting: ContextVar[tuple[list[str], bool] | None] = ContextVar("collecting", default=None)


def notice(sentence: str) -> None:
    collected, quietly = _collecting.get() or ([], False)
    collected.append(sentence)
    if not quietly:
        _recipient.get().warning("%s", sentence)


def notice_once(sentence: str) -> None:
    """Say something about the machine or the installation, once in a process."""
    if not (_unasked.get() or sentence in said_once):
        said_once.add(sentence)
        notice(sentence)


@contextmanager
def client_work() -> Iterator[None]:
    """In this block notices go to `edgespec.server`, so that a program which also chats can tell them from its own."""
    token = _recipient.set(logger.getChild("server"))
    try:
        yield
    finally:
        _recipient.reset(token)


@contextmanager
def collected_notices(*, quietly: bool) -> Iterator[list[str]]:
    """The list gets the notices of this block. Unless `quietly`, they are said too."""
    collected: list[str] = []
    token = _collecting.set((collected, quietly))
    try:
        yield collected
    finally:
        _collecting.reset(token)


@contextmanager
def unasked_work() -> Iterator[None]:
    """In this block `notice_once` says nothing, and leaves each sentence to the first request that it concerns."""
    token = _unasked.set(True)
    try:
        yield
    finally:
        _unasked.reset(token)
