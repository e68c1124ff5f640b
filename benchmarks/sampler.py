"""Times edgespec's sampler against mlx-lm's, and the share of a round that sampling and verification take.

python benchmarks/sampler.py [--model ID --draft ID --bits 8]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import mlx.core as mx
from mlx_lm.sample_utils import make_sampler

import edgespec
from edgespec.cli.terminal import table
from edgespec.mlx_kernels import RowSettings, sample, verify
from edgespec.mlx_kernels.backend import backend

ROWS, WIDTH, RUNS = 8, 151_936, 7
FILTERS: dict[str, dict] = {
    "greedy": {},
    "temperature 0.7": {"temperature": 0.7},
    "top-k 50, top-p 0.9": {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    "top-p 0.9": {"temperature": 0.7, "top_p": 0.9},
}
# The spread of the logits decides how many candidates top-p keeps: tens at 4, tens of thousands at 1.
SPREADS = (4, 1)
PROMPT = "Write a Python function that merges two sorted lists, and explain how it works."


def seconds(run: Callable[[], mx.array]) -> float:
    start = time.perf_counter()
    mx.eval(run())
    return time.perf_counter() - start


def against_mlx_lm(spread: float, settings: dict) -> list[str]:
    logits = mx.random.normal((ROWS, WIDTH), scale=spread, key=mx.random.key(0)).astype(mx.bfloat16)
    logprobs = logits - mx.logsumexp(logits, axis=1, keepdims=True)  # what mlx-lm's sampler takes; not timed
    mx.eval(logits, logprobs)
    rows = [RowSettings(**settings, position=row) for row in range(ROWS)]
    theirs = partial(make_sampler(rows[0].temperature, top_p=rows[0].top_p, top_k=rows[0].top_k), logprobs)

    def ours() -> mx.array:
        return sample(logits, rows, confidence=False).tokens

    pairs = [(seconds(ours), seconds(theirs)) for _ in range(RUNS + 1)][1:]
    medians = [f"{statistics.median(times) * 1000:.2f} ms" for times in zip(*pairs, strict=True)]
    return [*medians, f"{statistics.median(slow / fast for fast, slow in pairs):.1f}×"]


def share_of_round(session: edgespec.Session, settings: dict) -> list[str]:
    """Times each call from ready inputs to ready outputs, so Python's part counts, and so do the drafter's draws."""
    spent = []

    def timed(operation: Callable, *arguments: Any, **options: Any) -> Any:
        mx.eval(arguments[0])
        start = time.perf_counter()
        result = operation(*arguments, **options)
        mx.eval(result.table if operation is verify else result.tokens)
        spent.append(time.perf_counter() - start)
        return result

    with (
        patch.multiple(
            "edgespec.session.round.verifying", sample=partial(timed, sample), verify=partial(timed, verify)
        ),
        patch("edgespec.session.round.drafting.sample", partial(timed, sample)),
    ):
        job = session.submit(PROMPT, scope=repr(settings), max_tokens=96, draft_tokens=4, seed=1, **settings)
        stats = job.result().stats
    sampling, whole = sum(spent) / stats.rounds, stats.generated_tokens / stats.decode_tps / stats.rounds
    return [f"{sampling * 1000:.2f} ms", f"{whole * 1000:.1f} ms", f"{sampling / whole:.2%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="measure the share of this model's rounds instead")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--bits", type=int, default=8)
    options = parser.parse_args()
    if options.model:
        with edgespec.load(options.model, draft=options.draft, bits=options.bits) as session:
            rows = [[name, *share_of_round(session, settings)] for name, settings in FILTERS.items()]
        print(table([["SETTINGS", "SAMPLE AND VERIFY", "ROUND", "SHARE"], *rows]), end="")
    else:
        rows = [[name, str(at), *against_mlx_lm(at, settings)] for name, settings in FILTERS.items() for at in SPREADS]
        print(f"{ROWS} rows of {WIDTH:,} bfloat16 logits on the {backend()} back end; medians of {RUNS}")
        print(table([["SETTINGS", "SPREAD", "EDGESPEC", "MLX-LM", "RATIO"], *rows]), end="")


if __name__ == "__main__":
    main()
