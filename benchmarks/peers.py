"""Compares edgespec with llama.cpp and stock mlx-lm on SmolLM2, on Linux.

python benchmarks/peers.py --llama-cpp FOLDER --ggufs FOLDER [--json FILE] [MEASURE ...]

The first folder holds llama-bench, llama-speculative-simple, llama-lookup and llama-perplexity, built for this machine.
The second holds {1.7B,135M}-{f16,q8_0,q4_0}.gguf. Both sides get the same threads, which EDGESPEC_THREADS sets. They
run in turn, and a ratio is the median of the turns' ratios.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import geometric_mean, median

import mlx.core as mx
import mlx_lm
import numpy as np
from llama_cpp import KL_CONTEXT, LlamaCpp
from transformers import AutoTokenizer

import edgespec
from edgespec.cli.bench import PROMPTS, is_repetitive
from edgespec.cli.terminal import table
from edgespec.mlx_kernels.backend import native
from edgespec.models.loading.hub import fetch
from edgespec.models.loading.progress import ignore
from edgespec.models.model import load_model
from edgespec.models.protocols import Rows

DRAFTER = "135M"
TEXT = "\n".join(topics[name] for name in sorted(topics))[:40_000]  # prose and code that every Python has
START = """
import re, sys, time, edgespec
session = edgespec.load(sys.argv[1], bits=8)
times = [time.time() for chunk in session.chat().stream(sys.argv[2], max_tokens=32) if chunk.token is not None]
print(times[0], re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], session.memory_bytes)
"""


@dataclass(frozen=True)
class Row:
    measure: str
    ours: float
    theirs: float
    ratio: float
    against: str


def hub_id(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def decode_rate(session: edgespec.Session, tokens: int) -> float:
    return reply_stats(session, 1, tokens).decode_tps


def reply_stats(session: edgespec.Session, read: int, write: int) -> edgespec.Stats:
    sequence = session.sequence(session.encode(TEXT[: 8 * read])[:read], max_tokens=write)
    stats = sequence.run().stats
    assert stats.generated_tokens == write
    sequence.close()
    return stats


@dataclass(frozen=True)
class Measures:
    llama: LlamaCpp
    size: str
    repeats: int
    tokens: int

    def plain(self) -> Iterator[Row]:
        for size, bits, tokens in ((self.size, 8, 32), (self.size, 4, 32), (DRAFTER, 8, 128)):
            with edgespec.load(hub_id(size), bits=bits, draft="none", prefix_cache_bytes=0) as session:
                theirs = partial(self.llama.rate, self.llama.gguf(size, bits), write=tokens)
                yield self._in_turn(f"Plain, {size}, {bits} bits", partial(decode_rate, session, tokens), theirs)

    def bandwidth(self) -> Iterator[Row]:
        with tempfile.TemporaryDirectory() as folder:
            program, source = Path(folder) / "bandwidth", Path(__file__).with_name("bandwidth.cpp")
            subprocess.run(["c++", "-O2", "-pthread", source, "-o", program], check=True)
            for bits in (8, 4):
                with self._load(bits) as session:
                    yield self._in_turn(
                        f"Weights read, {bits} bits, GB/s",
                        lambda size=session.memory_bytes: size * decode_rate(session, 32) / 1e9,
                        lambda: float(subprocess.check_output([program, str(self.llama.threads)])) / 1e9,
                        "memory bandwidth",
                    )

    def prompt(self) -> Iterator[Row]:
        for bits in (8, 4):
            with self._load(bits) as session:
                theirs = partial(self.llama.rate, self.llama.gguf(self.size, bits), read=512)
                yield self._in_turn(
                    f"Reading 512 tokens, {bits} bits", lambda: reply_stats(session, 512, 1).prefill_tps, theirs
                )

    def context(self) -> Iterator[Row]:
        with self._load(8) as session:
            theirs = partial(self.llama.rate, self.llama.gguf(self.size, 8), write=32, context=2048)
            yield self._in_turn(
                "Plain at 2,048 tokens, 8 bits", lambda: reply_stats(session, 2048, 32).decode_tps, theirs
            )

    def stock(self) -> Iterator[Row]:
        """mlx-lm runs the weights as they are stored, in bfloat16."""
        model, tokenizer = mlx_lm.load(str(fetch(hub_id(self.size))))

        def theirs() -> float:
            times = [time.perf_counter() for _ in mlx_lm.stream_generate(model, tokenizer, "Once", max_tokens=5)]
            return 3 / (times[3] - times[0])

        with self._load(8) as session:
            yield self._in_turn("Plain, 8 bits", partial(decode_rate, session, 32), theirs, "mlx-lm")

    def greedy(self) -> Iterator[Row]:
        return self._speculative(0)

    def sampled(self) -> Iterator[Row]:
        return self._speculative(0.7)

    def start(self) -> Iterator[Row]:
        """A first start, which quantizes, and a second. Each is a new process, with the preset's drafter."""
        with tempfile.TemporaryDirectory() as home:
            for name in ("First start", "Second start"):
                began, command = time.time(), [sys.executable, "-c", START, hub_id(self.size), PROMPTS["chat"]]
                output = subprocess.check_output(command, env=os.environ | {"EDGESPEC_HOME": home})
                first_token, peak_kib, held = map(float, output.split())
                peak, waited = peak_kib * 1024, first_token - began
                yield Row(f"{name}, peak MB", peak / 1e6, held / 1e6, peak / held, "weights and caches")
                yield Row(f"{name}, seconds to a token", waited, 3, waited / 3, "the goal for a second start")

    def kl(self) -> Iterator[Row]:
        """Each side against its own unquantized model, on the same tokens. Lower is better."""
        with tempfile.TemporaryDirectory() as folder:
            text, reference = Path(folder) / "text", Path(folder) / "reference"
            text.write_text(TEXT)
            chunks = self.llama.write_reference(self.llama.gguf(self.size, None), text, 4, reference)
            expected = self._log_probabilities(chunks, None)
            for bits in (8, 4):
                ours = float((np.exp(expected) * (expected - self._log_probabilities(chunks, bits))).sum(-1).mean())
                theirs = self.llama.kl(self.llama.gguf(self.size, bits), reference)
                yield Row(f"Mean KL, {bits} bits", ours, theirs, ours / theirs, "llama.cpp")

    def _log_probabilities(self, chunks: np.ndarray, bits: int | None) -> np.ndarray:
        runner = load_model(hub_id(self.size), bits=bits, progress=ignore).runner
        batches = ([Rows(mx.array(chunk[:-1]), runner.new_cache(), KL_CONTEXT // 2 - 1)] for chunk in chunks)
        logits = np.concatenate([np.array(runner.run(batch).logits) for batch in batches])
        return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True, dtype=np.float64).astype(np.float32)

    def _speculative(self, temperature: float) -> Iterator[Row]:
        model, drafter = self.llama.gguf(self.size, 8), self.llama.gguf(DRAFTER, 8)
        tokenizer = AutoTokenizer.from_pretrained(fetch(hub_id(self.size)))
        rows = []
        for kind, prompt in PROMPTS.items():
            text = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
            )
            turns = []
            for _ in range(self.repeats):
                # Loaded afresh, so that no drafter has seen this reply before.
                with edgespec.load(hub_id(self.size), bits=8, draft="auto", prefix_cache_bytes=0) as session:
                    (reply,) = session.generate([prompt], max_tokens=self.tokens, temperature=temperature, seed=1)
                rates = self.llama.speculative_rates(model, drafter, text, self.tokens, temperature)
                turns.append((reply.stats.decode_tps, rates | {"plain": self.llama.rate(model, write=16)}))
            best = max(turns[0][1], key=lambda way: median(rates[way] for _, rates in turns))
            name = f"Temperature {temperature}, {kind}" + (" (the text loops)" if is_repetitive(reply.tokens) else "")
            rows.append(_summary(name, [(ours, rates[best]) for ours, rates in turns], f"llama.cpp, {best}"))
            yield rows[-1]
        means = map(geometric_mean, zip(*((row.ours, row.theirs, row.ratio) for row in rows), strict=True))
        yield Row(f"Temperature {temperature}, geometric mean", *means, "llama.cpp's best")

    def _load(self, bits: int) -> edgespec.Session:
        return edgespec.load(hub_id(self.size), bits=bits, draft="none", prefix_cache_bytes=0)

    def _in_turn(
        self, name: str, ours: Callable[[], float], theirs: Callable[[], float], against: str = "llama.cpp"
    ) -> Row:
        return _summary(name, [(ours(), theirs()) for _ in range(self.repeats)], against)


def _summary(name: str, turns: list[tuple[float, float]], against: str) -> Row:
    return Row(name, *map(median, zip(*turns, strict=True)), median(a / b for a, b in turns), against)


def main() -> None:
    measures = {name: method for name, method in vars(Measures).items() if callable(method) and name[0] != "_"}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"any of {', '.join(measures)}; default: all")
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--ggufs", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--size", default="1.7B", help="of the target; default: %(default)s")
    parser.add_argument("--repeats", type=int, default=3, help="turns of each side; default: %(default)s")
    parser.add_argument("--tokens", type=int, default=128, help="in a speculative reply; default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    options = parser.parse_args()
    if unknown := set(options.measures) - set(measures):
        parser.error(f"there is no measure called {unknown.pop()}")
    llama = LlamaCpp(options.llama_cpp, options.ggufs, native().thread_count())
    subject, rows = Measures(llama, options.size, options.repeats, options.tokens), []
    for name in options.measures or measures:
        for row in measures[name](subject):
            print(row, file=sys.stderr)
            rows.append(row)
            if options.json:
                options.json.write_text(
                    json.dumps({"threads": llama.threads, "rows": list(map(asdict, rows))}, indent=1)
                )
    lines = [[row.measure, f"{row.ours:.4g}", f"{row.theirs:.4g}", f"{row.ratio:.2f}", row.against] for row in rows]
    print(table([["measure (tokens/s unless named)", "edgespec", "other", "ratio", "other is"], *lines]), end="")


if __name__ == "__main__":
    main()
