"""Measures edgespec with no drafter against its limits, on Linux.

python benchmarks/plain.py MODEL long [--tokens 8000]   reading a long prompt, against reading 512 tokens
python benchmarks/plain.py MODEL bandwidth              the weights read while decoding, against the memory's bandwidth
python benchmarks/plain.py MODEL stock                  decoding, against mlx-lm with the weights as they are stored

The sides take turns. Reading is timed from empty caches to the first token, and decoding from the first token.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import harmonic_mean, median

import edgespec
from edgespec.mlx_kernels.backend import native
from edgespec.models.loading.hub import fetch

SHORT = 512
TURN_SECONDS = 75  # of reading the long prompt, between readings of the short one
TURNS = 3


def any_prompt(length: int) -> list[int]:
    """The speed does not depend on the text."""
    return [1000 + index % 1000 for index in range(length)]


def reading_rate(session: edgespec.Session, length: int) -> float:
    began = time.perf_counter()
    with session.sequence(any_prompt(length), max_tokens=1) as sequence:
        sequence.run()
        return length / (time.perf_counter() - began)


def decoding_rate(session: edgespec.Session) -> float:
    with session.sequence(session.encode("Once upon a time"), max_tokens=32, temperature=0) as sequence:
        return sequence.run().stats.decode_tps


def print_ratio(unit: str, ours: Callable[[], float], theirs: Callable[[], float]) -> None:
    turns = [(ours(), theirs()) for _ in range(TURNS)]
    our_rate, their_rate = map(median, zip(*turns, strict=True))
    print(f"{our_rate:.3g} {unit} against {their_rate:.3g}: {median(a / b for a, b in turns):.2f}")


def long(session: edgespec.Session, options: argparse.Namespace) -> None:
    short_rates, seconds = [reading_rate(session, SHORT)], 0.0
    with session.sequence(any_prompt(options.tokens), max_tokens=1) as sequence:
        while not sequence.finished:
            began = time.perf_counter()
            while not sequence.finished and time.perf_counter() - began < TURN_SECONDS:
                session.advance([sequence])
            seconds += time.perf_counter() - began
            short_rates.append(reading_rate(session, SHORT))
    rate, short_rate = options.tokens / seconds, harmonic_mean(short_rates)
    print(f"{SHORT} tokens: {short_rate:.1f} tokens/s, from {[round(each, 1) for each in short_rates]}")
    print(f"{options.tokens} tokens: {rate:.1f} tokens/s, which is {rate / short_rate:.2f} of that")


def bandwidth(session: edgespec.Session, options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder) / "bandwidth", Path(__file__).with_name("bandwidth.cpp")
        subprocess.run(["c++", "-O2", "-pthread", source, "-o", program], check=True)
        print_ratio(
            "GB/s",
            lambda: session.memory_bytes * decoding_rate(session) / 1e9,
            lambda: float(subprocess.check_output([program, str(native().thread_count())])) / 1e9,
        )


def stock(session: edgespec.Session, options: argparse.Namespace) -> None:
    import mlx_lm

    model, tokenizer = mlx_lm.load(str(fetch(options.model)))

    def stock_rate() -> float:
        times = [time.perf_counter() for _ in mlx_lm.stream_generate(model, tokenizer, "Once", max_tokens=5)]
        return 3 / (times[3] - times[0])

    print_ratio("tokens/s", lambda: decoding_rate(session), stock_rate)


def main() -> None:
    measures = {"long": long, "bandwidth": bandwidth, "stock": stock}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--bits", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=8000, help="in the long prompt; default: %(default)s")
    options = parser.parse_args()
    with edgespec.load(options.model, bits=options.bits, draft="none", prefix_cache_bytes=0) as session:
        decoding_rate(session)  # so that no side pays for a first use
        measures[options.measure](session, options)


if __name__ == "__main__":
    main()
