"""Other processes, under a cap on memory and time."""

import multiprocessing
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.stresses.reporting import require

MEMORY_CAP = 6 << 30  # bytes of data
TIME_CAP = 300  # seconds


def command(name: str, status: int, *arguments: object, stdin: str | Path = os.devnull) -> str:
    """Run edgespec, which must end with `status`, and return its output."""
    began = time.perf_counter()
    program = ["/usr/bin/time", "-qf%M", "timeout", str(TIME_CAP), sys.executable, "-m", "edgespec"]
    with Path(stdin).open("rb") as file:
        result = subprocess.run(
            [*program, *map(str, arguments)], stdin=file, capture_output=True, text=True, preexec_fn=_cap_memory
        )
    *said, peak = result.stderr.splitlines()
    require(result.returncode == status, f"{name} gave status {result.returncode}: {said}")
    refusal = said[-1] if status else ""
    print(f"{name}: {time.perf_counter() - began:.3g} s, peak {int(peak) // 1000} MB", refusal, flush=True)
    return result.stdout


def call(function: Callable[[Path], None], folder: Path) -> None:
    process = multiprocessing.get_context("spawn").Process(target=_call_capped, args=(function, folder))
    process.start()
    process.join(TIME_CAP)
    process.kill()
    process.join()
    require(process.exitcode == 0, f"{function.__name__} ended with status {process.exitcode}")


def _call_capped(function: Callable[[Path], None], folder: Path) -> None:
    _cap_memory()
    function(folder)


def _cap_memory() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
