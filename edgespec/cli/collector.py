"""Keeping the garbage collector away from what the imports make, which lives as long as the process."""

import gc

_is_paused = False


def pause() -> None:
    """Only for a process of our own, whose command goes on to call `resume`."""
    global _is_paused
    _is_paused = True
    gc.disable()


def resume() -> None:
    """After a `pause`, nothing that exists by now is ever collected. So no model may be loaded yet."""
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.freeze()
        gc.enable()
