"""Leaving the host process as it was, which mlx-lm's import and MLX's layers would not."""

import logging
import os
import random
import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_importing = threading.RLock()


@contextmanager
def harmless_imports() -> Iterator[None]:
    """For importing Transformers, or any part of mlx-lm but its layers, without the side effects.

    mlx-lm sets the limits on open files to 2,048 and 4,096. That fails under a lower hard limit, and a hard limit that
    has been lowered cannot be raised again. Threads take turns, or one would restore what the other had put in place.
    """
    with _importing, _limits_kept(), _no_advice(), _python_random_kept():
        yield


@contextmanager
def mlx_random_kept() -> Iterator[None]:
    """Each new layer draws initial weights from this thread's generator, which the host may have seeded."""
    import mlx.core as mx

    high, low = mx.random.state[0].tolist()  # type: ignore[index]
    try:
        yield
    finally:
        mx.random.seed(high << 32 | low)  # a key is the two halves of its seed


@contextmanager
def setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    """The variable has this value in the block, on this thread."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def quietly() -> Iterator[None]:
    """For reading files with Transformers, which remarks on parts of a config that only its own models would use."""
    with harmless_imports():
        from transformers.utils.logging import get_logger

        logger = get_logger()  # whose level the import has set
        level = logger.level
        logger.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            logger.setLevel(level)


@contextmanager
def _limits_kept() -> Iterator[None]:
    """This thread's calls of `setrlimit` do nothing. Those of the host's other threads still work."""
    setrlimit, importer = resource.setrlimit, threading.current_thread()

    def unless_importing(kind: int, limits: tuple[int, int], /) -> None:
        if threading.current_thread() is not importer:
            setrlimit(kind, limits)

    resource.setrlimit = unless_importing
    try:
        yield
    finally:
        resource.setrlimit = setrlimit


@contextmanager
def _no_advice() -> Iterator[None]:
    """Transformers warns that PyTorch is missing unless this variable is set. mlx-lm sets it for good."""
    name = "TRANSFORMERS_NO_ADVISORY_WARNINGS"
    before, os.environ[name] = os.environ.get(name), "1"
    try:
        yield
    finally:
        os.environ.pop(name, None)
        if before is not None:
            os.environ[name] = before


@contextmanager
def _python_random_kept() -> Iterator[None]:
    """Importing rich draws from Python's shared generator."""
    state = random.getstate()
    try:
        yield
    finally:
        if threading.active_count() == 1:  # or another thread could be given the same numbers twice
            random.setstate(state)
