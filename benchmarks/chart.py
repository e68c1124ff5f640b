"""Draws the speed comparisons that peers.py wrote. It needs matplotlib.

python benchmarks/chart.py RESULTS.json docs/speed.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

SHOWN = ("Plain, 1.7B", "Plain at", "Temperature")


def main() -> None:
    rows = [row for row in json.loads(Path(sys.argv[1]).read_text())["rows"] if row["measure"].startswith(SHOWN)]
    rows = [row for row in rows if not row["measure"].startswith("Temperature 0.7") or "mean" in row["measure"]]
    plt.rcParams |= {"svg.fonttype": "none", "font.family": "sans-serif", "svg.hashsalt": "edgespec"}
    figure, axes = plt.subplots(figsize=(8, 0.45 * len(rows) + 0.8), layout="constrained")
    for shift, side, name, colour in ((-0.19, "ours", "edgespec", "#3b6fe0"), (0.19, "theirs", "llama.cpp", "#a9afba")):
        places = [index + shift for index in range(len(rows))]
        bars = axes.barh(places, [row[side] for row in rows], 0.36, color=colour, label=name)
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row["measure"].replace("Temperature", "Drafted, temperature") for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("tokens/s, SmolLM2-1.7B")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
