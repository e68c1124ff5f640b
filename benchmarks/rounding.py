"""Measures what 8 bits lose on each instruction set of this machine, on Linux.

python benchmarks/rounding.py [--model NAME] [--chunks 4] [SET ...]

The figure is the mean KL divergence from the unquantized model, on the tokens of the `kl` measure of peers.py.
"""

import argparse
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="*", metavar="SET", default=native().supported_isas(), help="default: all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--chunks", type=int, default=4, help="default: %(default)s")
    options = parser.parse_args()
    whole, quantized = (load_model(options.model, bits=bits, progress=ignore) for bits in (None, 8))
    expected = [log_probabilities(whole, chunk) for chunk in range(options.chunks)]
    for name in options.sets:
        native().use_isa(name)
        each = [mean_kl(right, log_probabilities(quantized, chunk)) for chunk, right in enumerate(expected)]
        print(f"{name}: {np.mean(each):.5f}, by chunk {np.round(each, 5)}")


if __name__ == "__main__":
    main()
