"""Draws the rates that mix.py wrote, as geometric means for each kind of prompt. It needs matplotlib.

python benchmarks/chart.py RESULTS.json ... docs/speed.svg
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

SIDES = {"edgespec, auto": "#3b6fe0", "edgespec, plain": "#a9c0f5", "llama.cpp's best": "#8d939e"}


def rates_by_kind(rows: list[dict]) -> dict[str, list[float]]:
    """In the order of SIDES."""
    kinds = defaultdict(list)
    for row in rows:
        ours, kind = row["edgespec"], row["prompt"].partition("-")[0]
        kinds[kind].append((ours["auto"], ours["none"], max(row["llama.cpp"].values())))
    return {kind: list(map(geometric_mean, zip(*rates, strict=True))) for kind, rates in kinds.items()}


def main(*paths: str) -> None:
    results = [json.loads(Path(path).read_text()) for path in paths[:-1]]
    plt.rcParams |= {"svg.fonttype": "none", "font.family": "sans-serif", "svg.hashsalt": "edgespec"}
    figure, panels = plt.subplots(1, len(results), figsize=(8, 4.4), layout="constrained", squeeze=False)
    for axes, result in zip(panels[0], results, strict=True):
        kinds = rates_by_kind(result["rows"])
        for side, colour in enumerate(SIDES.values()):
            places = [index + 0.27 * (side - 1) for index in range(len(kinds))]
            bars = axes.barh(places, [rates[side] for rates in kinds.values()], 0.25, color=colour)
            axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
        axes.set_yticks(range(len(kinds)), [kind.capitalize() for kind in kinds])
        axes.invert_yaxis()
        axes.set_xlabel(f"tokens/s, {Path(result['model']).name}")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(panels[0][0].containers, SIDES, loc="outside upper center", ncols=len(SIDES), frameon=False)
    figure.savefig(paths[-1], metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
