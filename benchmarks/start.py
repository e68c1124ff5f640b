"""Times a later start, from the process's birth to its first token, with the preset's drafter.

python benchmarks/start.py [--other FOLDER]

The folder is a checkout of another version, with its kernels built into it. The two then take turns.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

STAGES = ("imports", "loading", "first token")
PROGRAM = """
import sys, time
from edgespec import load
print(time.time())
session = load(sys.argv[1], bits=8)
print(time.time())
next(chunk for chunk in session.chat().stream("What is the capital of France?") if chunk.token is not None)
print(time.time())
"""


def seconds_to_stages(model: str, folder: Path) -> list[float]:
    began = time.time()
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, model], cwd=folder)
    return [float(line) - began for line in output.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--other", type=Path, metavar="FOLDER")
    parser.add_argument("--repeats", type=int, default=3, help="turns, after one that fills the caches")
    options = parser.parse_args()
    folders = [Path(__file__).parents[1], *([options.other] if options.other else [])]
    turns = [[seconds_to_stages(options.model, folder) for folder in folders] for _ in range(1 + options.repeats)][1:]
    for index, folder in enumerate(folders):
        ends = [f"{name} {median(turn[index][stage] for turn in turns):.1f}" for stage, name in enumerate(STAGES)]
        print(f"{folder}: seconds to the end of {', '.join(ends)}")
    if options.other:
        print(f"The other takes {median(other[-1] / ours[-1] for ours, other in turns):.2f} times as long.")


if __name__ == "__main__":
    main()
