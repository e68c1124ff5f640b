"""Measures what quantizing loses on each instruction set of this machine, and in llama.cpp, on Linux.

python benchmarks/rounding.py [SET ...] [--bits 8] [--llama-cpp PROGRAM WHOLE QUANTIZED]

The figure is the mean KL divergence from each side's own unquantized model, on the same tokens. Lower is better.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import mlx.core as mx
import numpy as np

from edgespec.mlx_kernels.backend import native
from edgespec.models.loading.progress import ignore
from edgespec.models.model import Model, load_model
from edgespec.models.protocols import Rows

TEXT = "\n".join(topics[name] for name in sorted(topics))[:40_000]
CONTEXT = 512  # tokens in a chunk, whose second half is scored


def log_probabilities(model: Model, chunk: int) -> np.ndarray:
    tokens = model.tokenizer.encode(TEXT)[chunk * CONTEXT : (chunk + 1) * CONTEXT - 1]
    logits = np.array(model.runner.run([Rows(mx.array(tokens), model.runner.new_cache(), CONTEXT // 2 - 1)]).logits)
    logits -= logits.max(axis=-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True, dtype=np.float64))


def mean_kl(expected: np.ndarray, found: np.ndarray) -> float:
    return float((np.exp(expected) * (expected - found)).sum(axis=-1).mean())


def llama_cpp_kl(program: str, whole: str, quantized: str, chunks: int) -> float:
    """llama-perplexity cuts and scores the text as `log_probabilities` does."""
    with tempfile.TemporaryDirectory() as folder:
        text, reference = Path(folder) / "text", Path(folder) / "reference"
        text.write_text(TEXT, encoding="utf-8")
        shared = ("-t", native().thread_count(), "-c", CONTEXT, "-b", CONTEXT, "--kl-divergence-base", reference)
        for arguments in (("-m", whole, "-f", text, "--chunks", chunks), ("-m", quantized, "--kl-divergence")):
            words = [str(word) for word in (program, *shared, *arguments)]
            result = subprocess.run(words, capture_output=True, text=True, errors="replace")
            if result.returncode:
                raise SystemExit(f"{program} failed:\n{result.stderr[-1000:]}")
    return float(re.findall(r"Mean +KLD: +([\d.]+)", result.stdout + result.stderr)[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="*", metavar="SET", default=native().supported_isas(), help="default: all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--chunks", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--bits", type=int, default=8, help="default: %(default)s")
    parser.add_argument(
        "--llama-cpp", nargs=3, metavar=("PROGRAM", "WHOLE", "QUANTIZED"), help="llama-perplexity and two GGUF files"
    )
    options = parser.parse_args()
    whole, quantized = (load_model(options.model, bits=bits, progress=ignore) for bits in (None, options.bits))
    expected = [log_probabilities(whole, chunk) for chunk in range(options.chunks)]
    for name in options.sets:
        native().use_isa(name)
        each = [mean_kl(right, log_probabilities(quantized, chunk)) for chunk, right in enumerate(expected)]
        print(f"{name}: {np.mean(each):.5f}, by chunk {np.round(each, 5)}")
    if options.llama_cpp:
        print(f"llama.cpp: {llama_cpp_kl(*options.llama_cpp, options.chunks):.5f}")


if __name__ == "__main__":
    main()
