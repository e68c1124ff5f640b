"""`--distributed`: rank 0 runs the command, and the other ranks only follow it."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import typer

from edgespec.cli import signals, terminal

if TYPE_CHECKING:
    from edgespec.models.split.ring import Ring

_ring: "Ring | None" = None


@contextlib.contextmanager
def joined(load: Callable[[dict[str, Any]], object]) -> Iterator[None]:
    """Join the ring before all else, so that whatever ends rank 0 ends the others. They `load` what it announces."""
    from edgespec.models.split.ring import Ring

    global _ring
    with signals.handling([signal.SIGINT], signal.SIG_DFL):  # MLX lets no Python run while it connects
        _ring = ring = Ring()
    if ring.rank:
        _follow(ring, load)
    signals.outlive_termination(lambda: _has_failed(ring))
    with contextlib.closing(ring):
        yield


def announce(model: str | None, bits: int | None, **options: Any) -> None:
    """On rank 0, tell the others what to load. Their own default model, or saved chats, might be different ones."""
    from edgespec.models.loading.presets import target_and_bits

    if _ring and _ring.rank == 0:
        model, bits = target_and_bits(model, bits)
        _ring.gather({"model": model, "bits": bits, **options})


def exit_at_once(status: int) -> None:
    """A rank skips Python's teardown. mlx.launch would kill it there, or a thread that still waits in MLX abort it."""
    if _ring and (_ring.rank or _ring.failure or _ring.is_blocked):
        os._exit(status)


def _follow(ring: "Ring", load: Callable[[dict[str, Any]], object]) -> None:
    from edgespec.models.split.loading import follow

    try:
        # Ctrl-C reaches every rank on the machine, and rank 0 needs the others until it has saved its caches.
        with signals.handling([signal.SIGINT], signal.SIG_IGN), terminal.quietened(True):
            follow(ring, lambda: load(ring.gather(None)[0]))
    except SystemExit:
        raise typer.Exit from None


def _has_failed(ring: "Ring") -> bool:
    """mlx.launch terminates the other ranks as soon as one dies, and may be quicker than the ring."""
    if not ring.failure:
        time.sleep(ring.delay)
    return ring.failure is not None
