"""One model split over ranks on loopback, against the same model in one process. Every process has one thread.

python -m benchmarks.distributed [--model MODEL] [MEASURE ...]

The functions whose names begin with `on_` run on every rank. In a timing, launches of the two sides take turns.
"""

import argparse
import inspect
import json
import os
import random
import resource
import tempfile
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import edgespec
from benchmarks.stresses.reporting import require
from benchmarks.stresses.requests import random_request
from edgespec.cli.bench_prompts import PROMPTS
from edgespec.models.split.frames import Frame, Kind
from edgespec.models.split.ring import Ring
from tests.chat.dialects import write_dialect
from tests.ranks import command_for, split, started
from tests.tiny import make_model

LARGE = "HuggingFaceTB/SmolLM3-3B"
TEXT = inspect.getsource(textwrap)  # real text that every Python has
_CACHES = {"llama": "full", "gemma3": "windowed", "qwen3_5": "gated delta", "lfm2": "convolution", "moe": "experts"}
_LAYERS = 6
_REQUESTS = 40  # for each kind of cache
_DELAYS = (0, 1, 10)  # milliseconds
_TURNS = 3


def same(options: argparse.Namespace) -> None:
    """200 random requests with drafters, against the tokens that each gets alone and undrafted in one process."""
    with tempfile.TemporaryDirectory() as folder:
        layers = {"lfm2": {"layer_types": ["conv", "full_attention"] * (_LAYERS // 2)}}
        models = [
            write_dialect(Path(folder, kind), "tagged", kind, num_hidden_layers=_LAYERS, **layers.get(kind, {}))
            for kind in _CACHES
        ]
        for count in (2, 3):
            print(f"{count} ranks: {_run(count, on_random_requests, models, count)[0]}")


def on_random_requests(models: list[str], seed: int) -> Counter[str]:
    dice, seen = random.Random(seed), Counter[str]()
    for model in models:
        requests = [random_request(dice, number, sees=False) for number in range(_REQUESTS)]
        drafted = [request | {"draft_tokens": dice.choice([None, 1, 2, 3, 5, 9])} for request in requests]
        for session in split(model, draft=[model, "ngram"], draft_bits=4):  # which is often right, and often wrong
            replies = [reply for at in range(0, _REQUESTS, 8) for reply in session.generate(drafted[at : at + 8])]
            with edgespec.load(model, draft="none", prefix_cache_bytes=0) as whole:
                expected = [next(whole.generate([request])) for request in requests]
            for reply, alone in zip(replies, expected, strict=True):
                stats = reply.stats
                seen.update({"requests": 1, "with the same tokens": reply.tokens == alone.tokens})
                seen.update({"accepted drafts": stats.accepted > 0, "rejected drafts": stats.drafted > stats.accepted})
                seen.update({"a shared prefix": stats.cached_tokens > 0})
    return seen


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
    _compare("Decoding", _in_turn(options.model, options.bits, decoding_rate, turns=3 * _TURNS, repeats=2))


def reading(options: argparse.Namespace) -> None:
    """A prompt of 2,000 tokens on two ranks, against one process."""
    _compare("Reading", _in_turn(options.model, options.bits, reading_rate, turns=_TURNS, repeats=1))


def crossing(options: argparse.Namespace) -> None:
    """The time that a split adds to a round, on a model that takes almost none."""
    with tempfile.TemporaryDirectory() as folder:
        pairs = _in_turn(make_model(folder), 8, decoding_rate, turns=_TURNS, repeats=15)
    print(f"Two ranks add {median(1e3 / ranks - 1e3 / whole for ranks, whole in pairs):.2f} ms to a round")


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


def decoding_rate(session: edgespec.Session, prompt: str = PROMPTS["chat"], tokens: int = 24, **settings: Any) -> float:
    with session.chat() as chat:
        stream = chat.stream(prompt, min_tokens=tokens, max_tokens=tokens, temperature=0, **settings)
        times = [chunk.seconds for chunk in stream if chunk.token is not None]
    return sum(each > times[0] for each in times) / (times[-1] - times[0])


def reading_rate(session: edgespec.Session) -> float:
    prompt = session.encode(TEXT)[:2000]
    began = time.perf_counter()
    with session.sequence(prompt, max_tokens=1) as sequence:
        sequence.run()
    return len(prompt) / (time.perf_counter() - began)


def delay(options: argparse.Namespace) -> None:
    """`auto` against plain decoding on two ranks, over the prompts of `edgespec bench`, as each hop gets slower."""
    ratios = _run(2, on_slow_hops, options.model, options.bits)[0]
    for milliseconds, each in zip(_DELAYS, zip(*ratios, strict=True), strict=True):
        print(f"{milliseconds} ms a hop: {median(each):.2f} times plain ({', '.join(f'{one:.2f}' for one in each)})")


def on_slow_hops(model: str, bits: int) -> list[list[float]]:
    return [[_gain(model, bits, milliseconds) for milliseconds in _DELAYS] for _ in range(_TURNS)]


def _gain(model: str, bits: int, milliseconds: int) -> float:
    write = Ring._write

    def late(ring: Ring, frame: Frame) -> None:
        if milliseconds and frame.kind == Kind.MESSAGE:
            time.sleep(milliseconds / 1e3)
        write(ring, frame)

    with mock.patch.object(Ring, "_write", late):
        for session in split(model, bits=bits):
            decoding_rate(session, "Describe a harbour at dawn.", 48)  # in which the pacer learns the new costs
            drafted = plain = 0.0  # seconds a token
            for prompt in PROMPTS.values():
                drafted += 1 / decoding_rate(session, prompt, 64)
                plain += 1 / decoding_rate(session, prompt, 16, draft_tokens=0)
            return plain / drafted
    return 0.0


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
    measures = {each.__name__: each for each in (same, memory, decoding, reading, crossing, delay)}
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
