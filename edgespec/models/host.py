"""Leaving the host process as it was, which mlx-lm's import and MLX's layers would not."""

import logging
import os
import random
import resource
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class MlxLmImport:
    """A finder that runs the first import of mlx-lm without its side effects, and then leaves `sys.meta_path`.

    That import sets the limits on open files to 2,048 and 4,096. It fails under a lower hard limit, and a hard limit
    that it has lowered cannot be raised again. Any of many modules can be the first to import mlx-lm, and importing it
    ahead of them all would cost `--help` and the app's window a second or two.
    """

    _is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """The usual spec of mlx-lm, with a guarded loader. None for any other module."""
        if name != "mlx_lm" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_guarded(module: ModuleType) -> None:
                with _limits_kept(), _variable_kept("TRANSFORMERS_NO_ADVISORY_WARNINGS"), _python_random_kept():
                    run(module)
                    import_module("mlx_lm.tuner")  # for adapters; it is the part that imports rich
                sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

            spec.loader.exec_module = run_guarded  # type: ignore[method-assign]
        return spec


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
    """Transformers remarks on parts of a config that only its own models would use."""
    logger = logging.getLogger("transformers")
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
def _variable_kept(name: str) -> Iterator[None]:
    before = os.environ.get(name)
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
