"""One model split over ranks on loopback, against the same model in one process. Every process has one thread.

python -m benchmarks.distributed [--model MODEL] [MEASURE ...]

The functions whose names begin with `on_` run on every rank. In a timing, launches of the two sides take turns.
"""

import argparse
import inspect
import json
import os
import resource
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterable
from statistics import median
from typing import Any
from unittest import mock

import edgespec
from benchmarks.stresses.reporting import require
from edgespec.cli.bench_prompts import PROMPTS
from tests.ranks import command_for, split, started

LARGE = "HuggingFaceTB/SmolLM3-3B"
TEXT = inspect.getsource(textwrap)  # real text that every Python has
_TURNS = 3


def memory(options: argparse.Namespace) -> None:
    """The peak resident memory of a load and one reply: with nothing kept on disk, and then again."""
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, EDGESPEC_HOME=home):
        for load in ("First", "Later"):
            (whole,), peaks = (_run(count, on_one_reply, count, options.bits) for count in (1, 2))
            shares = ", ".join(f"{peak:,.0f} MB ({peak / whole:.2f})" for peak in peaks)
            print(f"{load} load of {LARGE} at {options.bits} bits: {whole:,.0f} MB in one process; the ranks {shares}")


def on_one_reply(count: int, bits: int) -> float:
    for session in _loaded(count, LARGE, bits=bits, draft="ngram"):
        session.chat().send(PROMPTS["summary"], max_tokens=16)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def decoding(options: argparse.Namespace) -> None:
    """Plain decoding on two ranks, against one process."""
    _compare("Decoding", _in_turn(options.model, options.bits, decoding_rate, turns=15, repeats=2))


def reading(options: argparse.Namespace) -> None:
    """A prompt of 2,000 tokens on two ranks, against one process."""
    _compare("Reading", _in_turn(options.model, options.bits, reading_rate, turns=_TURNS, repeats=1))


def _in_turn(model: object, bits: int, rate: Callable[..., float], *, turns: int, repeats: int) -> list[list[float]]:
    """For each turn, the rate on two ranks and in one process."""
    return [
        [_run(count, on_timing, count, model, bits, rate.__name__, repeats)[0] for count in (2, 1)]
        for _ in range(turns)
    ]


def on_timing(count: int, model: str, bits: int, rate: str, repeats: int) -> float:
    for session in _loaded(count, model, bits=bits, draft="none", prefix_cache_bytes=0):
        decoding_rate(session, tokens=4)  # which touches all the weights
        return median(globals()[rate](session) for _ in range(repeats))
    return 0.0


def _loaded(count: int, model: str, **options: Any) -> Iterable[edgespec.Session]:
    return split(model, **options) if count > 1 else [edgespec.load(model, **options)]


def decoding_rate(session: edgespec.Session, tokens: int = 24) -> float:
    with session.chat() as chat:
        stream = chat.stream(PROMPTS["chat"], min_tokens=tokens, max_tokens=tokens, temperature=0)
        times = [chunk.seconds for chunk in stream if chunk.token is not None]
    return sum(each > times[0] for each in times) / (times[-1] - times[0])


def reading_rate(session: edgespec.Session) -> float:
    prompt = session.encode(TEXT)[:2000]
    began = time.perf_counter()
    with session.sequence(prompt, max_tokens=1) as sequence:
        sequence.run()
    return len(prompt) / (time.perf_counter() - began)


def _run(count: int, function: Callable[..., object], *arguments: object) -> list[Any]:
    """Each rank's result."""
    with started([command_for(function, *arguments)] * count, stderr=None) as processes:
        printed = [process.communicate()[0] for process in processes]
    require(not any(process.returncode for process in processes), "a rank ended with an error")
    return [json.loads(each) for each in printed]


def _compare(name: str, pairs: list[list[float]]) -> None:
    ranks, whole = map(median, zip(*pairs, strict=True))
    ratios = sorted(on_ranks / alone for on_ranks, alone in pairs)
    spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
    print(f"{name}: {ranks:.1f} tokens/s on two ranks and {whole:.1f} in one process, {median(ratios):.2f} ({spread})")


def main() -> None:
    measures = {each.__name__: each for each in (memory, decoding, reading)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"{', '.join(measures)}; default: all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="of the timings")
    parser.add_argument("--bits", type=int, default=8, help="default: %(default)s")
    options = parser.parse_args()
    if unknown := set(options.measures) - measures.keys():
        parser.error(f"no such measure: {', '.join(unknown)}")
    os.environ["EDGESPEC_THREADS"] = "1"
    for name in options.measures or measures:
        measures[name](options)


if __name__ == "__main__":
    main()
