"""The machines and workloads on which recorded replies are replayed."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.pacing.simulator import Machine, Workload

TRACES = Path(__file__).with_name("traces")
# Published times of a pass for 1, 2, 4, 8 and 16 rows. Where a source has none, the line goes on straight.
PUBLISHED = {
    "M3 Max": (1, 1, 1.28, 2.5, 3.95),
    "M3 Ultra": (1, 1.83, 3.26, 6.12, 6.32),
    "M3 Ultra, exact kernels": (1, 1.3, 2.01, 3.82, 7.44),
    "M4 Pro": (1, 0.99, 1.43, 2.84, 4.5),
    "M4 Pro, 8 bits": (1, 1.05, 1.1, 1.71, 2.93),
    "M4 Pro, matrix kernels": (1, 0.99, 1.4, 1.4, 2.4),
    "M5 Max": (1, 1.07, 1.5, 2.64, 3.42),
    "M5 Max, tensor kernels": (1, 1.01, 1.03, 1.06, 1.15),
    "M5 Ultra": (1, 1.28, 1.13, 1.35, 1.79),
}
PROSE = "chat|summary|prose|translation"  # where n-grams find little
WORKLOADS = {
    "chat": Workload(),
    "n-grams alone": Workload(draft_model=False),
    "useless drafter": Workload(useless=lambda reply: True),
    "drafter useless at times": Workload(useless=lambda reply: reply % 3 == 1),
    "costly drafter": Workload(draft_cost=6),
    "drafter as large as the target": Workload(replies=PROSE, draft_cost=12),
    "block drafter": Workload(block=8, draft_cost=1.5),
    "block drafter, mixed contexts": Workload(replies="", block=8, draft_cost=1.5),
    "long prompts": Workload(replies="document"),
    "short reply to a long prompt": Workload(replies="document-(short|orchard)"),
    "short reply to a cached prompt": Workload(replies="document-(short|orchard)", cached=True),
    "prose": Workload(replies=PROSE),
    "prose, useless drafter": Workload(replies=PROSE, useless=lambda reply: True),
    "mixed contexts": Workload(replies="", attention=5e-4),
    "recurrent layers": Workload(rollback=0.5),
    "batch of 4": Workload(batch=4),
    "batch of 10": Workload(batch=10),
    "all replies in one batch": Workload(replies="", batch=20),
    "busy spells": Workload(busy=True),
    "slow moment": Workload(slow_for=10),
    "slow start": Workload(slow_for=40),
    "slow start, n-grams alone": Workload(slow_for=40, draft_model=False, restarts=True, remembers=False),
    "one long reply": Workload(joined=True, attention=1e-4),
    "new process": Workload(restarts=True),
    "new machine": Workload(restarts=True, remembers=False),
}
WITH_EVERY_WORKLOAD = ("CPU", "CPU, 4 bits", "M4 Pro", "M5 Ultra")
ON_EVERY_MACHINE = ("chat", "block drafter", "all replies in one batch")


def cost_curve(rows: Sequence[int], costs: Sequence[float]) -> Callable[[int], float]:
    slope = (costs[-1] - costs[-2]) / (rows[-1] - rows[-2])
    return cache(lambda count: float(np.interp(count, rows, costs)) + slope * max(0, count - rows[-1]))


def published_curve(name: str) -> Callable[[int], float]:
    return cost_curve((1, 2, 4, 8, 16), PUBLISHED[name])


def machines() -> dict[str, Machine]:
    """The recorded CPU, and the published GPUs. Those borrow its noise, and price a draft model by its size."""
    timings = json.loads((TRACES / "timings.json").read_text())
    size, noise = timings["size"], np.divide(timings["noise"], np.mean(timings["noise"])).tolist()
    target, drafter = (cost_curve(timings["rows"], timings[model]) for model in ("target", "drafter"))
    cpu = Machine(
        target=target, drafter=drafter, backlog_row=timings["backlog_row"], size=size, noise=noise, is_gpu=False
    )

    def gpu(curve: Callable[[int], float]) -> Machine:
        row = size * curve(128) / 128
        return Machine(
            target=curve, drafter=lambda rows: size * curve(rows), backlog_row=row, size=size, noise=noise, is_gpu=True
        )

    steep = replace(cpu, target=cost_curve((1, 4, 8), (1, 1.6, 3.05)))  # recorded on a CPU, at 4 bits
    # From the rounds of chats on a CPU whose kernels took three rows as long as four.
    stepped = replace(cpu, target=cost_curve((1, 2, 3, 4, 5, 6, 8), (1, 1.07, 1.43, 1.45, 1.74, 1.99, 2.5)))
    cpus = {"CPU": cpu, "CPU, 4 bits": steep, "CPU, stepped": stepped}
    return cpus | {name: gpu(published_curve(name)) for name in PUBLISHED}


def scenarios() -> dict[str, tuple[Machine, Workload]]:
    return {
        f"{name}: {work}": (machine, workload)
        for name, machine in machines().items()
        for work, workload in WORKLOADS.items()
        if work in ON_EVERY_MACHINE or name in WITH_EVERY_WORKLOAD
    }
