"""Reports of a download or a load."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far one model has got, in bytes or a check's steps. A callback that raises `CancelledError` stops it."""

    stage: Literal["download", "hash", "convert", "quantize", "load", "check"]
    model: str
    done: int
    total: int


Report = Callable[[Progress], None]


def ignore(progress: Progress) -> None:
    """The report of a caller who wants none."""
