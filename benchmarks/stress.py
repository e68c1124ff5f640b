"""Long and large uses of edgespec, on Linux. Each prints its time and memory, and fails if anything is lost.

    python -m benchmarks.stress [chat] [swaps] [lines] [library] [combinations] [command-limits] [request-limits] [load]

Chats and caches go to a temporary folder. It needs GNU time, and the packages of the tests.
"""

import argparse
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.stresses import combinations, limits, load, uses


def main() -> None:
    parts: dict[str, Callable[[Path], None]] = {
        "chat": uses.chat,
        "swaps": uses.swaps,
        "lines": uses.lines,
        "library": uses.library,
        "combinations": lambda folder: combinations.run(folder, range(*options.trials)),
        "command-limits": limits.commands,
        "request-limits": limits.requests,
        "load": load.run,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=[[], *parts], metavar="PART", help="default: all")
    parser.add_argument("--trials", nargs=2, type=int, default=(0, 50), metavar=("FROM", "TO"), help="of combinations")
    options = parser.parse_args()
    logging.getLogger("edgespec").setLevel(logging.ERROR)  # tiny models draw many notices
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["EDGESPEC_HOME"] = folder
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
