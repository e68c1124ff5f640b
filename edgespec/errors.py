"""The errors that edgespec raises. Each message names the cause and, where there is one, the remedy."""

import contextlib
from collections.abc import Iterator


class EdgespecError(Exception):
    """The base of every error that edgespec raises."""


class InputError(EdgespecError, ValueError):
    """A prompt, setting or file cannot be used as given. The command line exits 2."""


class ModelError(InputError):
    """A model, drafter or adapter cannot be found, read or combined as asked."""


class StateError(InputError):
    """A state file is damaged, or is not one that this version can read."""


class UsageError(EdgespecError, RuntimeError):
    """A call was made out of order, or on something that is closed."""


class ParseError(EdgespecError, ValueError):
    """A reply has no `parsed` object: it was cut short, called a tool, or fails a validator of its pydantic model."""


class QueueFullError(EdgespecError):
    """Too many requests are waiting for another to be submitted."""


class MemoryLimitError(EdgespecError):
    """A sequence does not fit in memory, even by itself. `text` is its reply so far."""

    text = ""


class RankError(EdgespecError):
    """A rank of a split model has failed or fallen silent. `rank` is its number, and `text` the reply so far."""

    text = ""

    def __init__(self, message: str, rank: int = 0) -> None:
        super().__init__(message)
        self.rank = rank


class CancelledError(EdgespecError):
    """The caller cancelled a download or a load."""


def is_device_error(error: BaseException) -> bool:
    """MLX raises RuntimeError for a failed command buffer or allocation, and ValueError for a bad argument."""
    return isinstance(error, RuntimeError | MemoryError) and not isinstance(error, EdgespecError)


def is_out_of_memory(error: Exception) -> bool:
    """MLX's words for it differ by device."""
    words = f"{type(error).__name__} {error}".lower()
    return is_device_error(error) and ("alloc" in words or "memory" in words)


def cause_of(error: BaseException) -> str:
    """An unforeseen error, in one short line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:240]


@contextlib.contextmanager
def loading(name: str, remedy: str) -> Iterator[None]:
    """A checkpoint can be odd in more ways than are checked for, so any failure in this block is a `ModelError`."""
    try:
        yield
    except EdgespecError:
        raise
    except Exception as error:
        raise ModelError(f"{name} cannot be loaded ({cause_of(error)}). {remedy}") from error
