"""What each part of the stress prints, and how it fails."""

import re
import time
from pathlib import Path


def report(name: str, began: float) -> None:
    print(f"{name}: {time.perf_counter() - began:.3g} s, {megabytes()} MB", flush=True)


def megabytes(field: str = "VmRSS") -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) // 1000


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise SystemExit(f"Failed: {otherwise}.")
