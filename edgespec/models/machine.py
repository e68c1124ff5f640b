"""What this machine is, and how much memory a model may have on it."""

import contextlib
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path

_wired_before: list[int] = []  # the wired limit that each holder found


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def total_memory() -> int:
    """Bytes of RAM, or the container's limit if that is lower."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path(limit).read_text()))
    return min(sizes)


def gpu_working_set() -> int | None:
    """The bytes that an Apple GPU can keep resident, or None on any other machine."""
    if not is_apple_silicon():
        return None
    import mlx.core as mx

    size = mx.device_info().get("max_recommended_working_set_size")
    return int(size) if size else None


def wire_memory() -> Callable[[], object]:
    """Keep a GPU's weights resident, without which macOS pages them, until every holder has called the result."""
    import mlx.core as mx

    size = mx.device_info().get("max_recommended_working_set_size")
    if size is None:
        return lambda: None
    mx.synchronize()  # the limit must not change while anything runs
    _wired_before.append(mx.set_wired_limit(int(size)))
    return lambda: mx.set_wired_limit(_wired_before.pop())  # which may be called on a thread that has no streams


def machine_key() -> str:
    """Tells apart the machines, and thread counts, that may share one home folder."""
    if is_apple_silicon():  # whose host name changes with the network
        import mlx.core as mx

        return f"{mx.device_info().get('device_name')} {os.cpu_count()}"
    return f"{platform.node()} {platform.machine()} {os.cpu_count()} {os.environ.get('EDGESPEC_THREADS', '')}".strip()
