"""What this machine is, and how much memory a model may have on it."""

import contextlib
import os
import platform
import re
import resource
import sys
import weakref
from pathlib import Path
from typing import Any, Literal

import psutil

Fit = Literal["fits", "tight", "too big"]

MOST_WEIGHTS_SHARE = 0.9  # of memory, past which a model is refused
_SPARE_SHARE = 0.1  # of memory, left to other programs and to the passing arrays of a round
_LEAST_SPARE = 2**28
_wired_before: list[int] = []  # the wired limit that each holder found


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def apple_generation() -> int | None:
    """1 for an M1 of any size, 2 for an M2, and so on. None for any other chip."""
    if not is_apple_silicon():
        return None
    import mlx.core as mx

    found = re.match(r"Apple M(\d+)", str(mx.device_info().get("device_name")))
    return int(found[1]) if found else None


def total_memory() -> int:
    """Bytes of RAM, or the container's limit if that is lower."""
    sizes = [psutil.virtual_memory().total]
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path(limit).read_text()))
    return min(sizes)


def fit_of(memory_bytes: int) -> Fit:
    """Loading refuses weights past 90% of the memory, and macOS may let the GPU hold as little as two thirds of it."""
    share = memory_bytes / total_memory()
    return "too big" if share > MOST_WEIGHTS_SHARE else "tight" if share > 2 / 3 else "fits"


def gpu_working_set() -> int | None:
    """The bytes that an Apple GPU can keep resident, or None on any other machine."""
    if not is_apple_silicon():
        return None
    import mlx.core as mx

    size = mx.device_info().get("max_recommended_working_set_size")
    return int(size) if size else None


def usable_memory() -> int:
    """The bytes that weights and caches have between them, however full the caches are now."""
    import mlx.core as mx

    from edgespec.models.memory import weight_bytes

    device, taken = mx.device_info(), psutil.Process().memory_info()
    room = total_memory() - taken.rss
    if size := device.get("max_recommended_working_set_size") or device.get("total_memory"):
        room = int(size) - mx.get_active_memory()
    elif sys.platform == "linux":
        for kind, counted in ((resource.RLIMIT_DATA, taken.data), (resource.RLIMIT_AS, taken.vms)):
            if (cap := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                room = min(room, cap - counted)
    room += mx.get_active_memory() - weight_bytes()
    return weight_bytes() + max(0, room - max(_LEAST_SPARE, int(_SPARE_SHARE * room)))


def memory_shortfall() -> int:
    """How much should be given back now, because the machine as a whole is about to swap."""
    machine = psutil.virtual_memory()
    return max(0, int(_SPARE_SHARE * machine.total) - machine.available)


class WiredMemory:
    """Keeps a GPU's weights resident while work runs, without which macOS pages them."""

    def __init__(self, *, enabled: bool) -> None:
        import mlx.core as mx

        self._size = int(mx.device_info().get("max_recommended_working_set_size") or 0) if enabled else 0
        self._unwire: weakref.finalize[Any, Any] | None = None

    def hold(self) -> None:
        if self._size and not self._unwire:
            import mlx.core as mx

            mx.synchronize()  # the limit must not change while anything runs
            _wired_before.append(mx.set_wired_limit(self._size))
            # A session that is dropped in mid-reply may be collected on a thread that has no streams.
            self._unwire = weakref.finalize(self, lambda: mx.set_wired_limit(_wired_before.pop()))
            self._unwire.atexit = False

    def release(self) -> None:
        if self._unwire:
            import mlx.core as mx

            mx.synchronize()
            self._unwire()
            self._unwire = None


def machine_key() -> str:
    """Tells apart the machines, and thread counts, that may share one home folder."""
    if is_apple_silicon():  # whose host name changes with the network
        import mlx.core as mx

        return f"{mx.device_info().get('device_name')} {os.cpu_count()}"
    return f"{platform.node()} {platform.machine()} {os.cpu_count()} {os.environ.get('EDGESPEC_THREADS', '')}".strip()
