"""Times the native kernels by weight format and by the rows in a pass, on Linux.

python benchmarks/matrices.py [--formats 8 6 mxfp4] [--rows 1 4 8]

The model has SmolLM2-1.7B's shape and random weights. Every format and number of rows takes its turn, again and again.
"""

import argparse
import time
from statistics import median

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models import llama

from edgespec.cli.terminal import table
from edgespec.models.loading.quantizing import leaves
from edgespec.models.patches.native_ops import accelerate
from edgespec.models.protocols import Rows, Runner
from edgespec.models.runners.fused import fused_runner

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "vocab_size": 49152}
FORMATS = {str(bits): {"group_size": 64, "bits": bits} for bits in (8, 6, 5, 4, 3, 2)}
FORMATS["mxfp4"] = {"group_size": 32, "bits": 4, "mode": "mxfp4"}  # type: ignore[dict-item]


def random_runner(name: str, layers: int) -> Runner:
    module = llama.Model(llama.ModelArgs(model_type="llama", num_hidden_layers=layers, rms_norm_eps=1e-5, **SHAPE))
    module.set_dtype(mx.bfloat16)
    nn.quantize(module, **FORMATS[name])
    generator = np.random.default_rng(0)
    for layer in leaves(module).values():
        if "scales" in layer:
            layer.weight = mx.array(generator.integers(2**32, size=layer.weight.shape, dtype=np.uint32))
            if layer.mode == "mxfp4":
                layer.scales = mx.full(layer.scales.shape, 120, mx.uint8)  # 2 ** -7
            else:
                layer.scales = mx.full(layer.scales.shape, 0.1 / (2**layer.bits - 1), mx.bfloat16)
                layer.biases = mx.full(layer.scales.shape, -0.05, mx.bfloat16)
            accelerate(layer)
    runner = fused_runner(module)
    assert runner
    return runner


def pass_seconds(runner: Runner, rows: int) -> float:
    batch = [Rows(mx.arange(rows), runner.new_cache(), rows)]
    began = time.perf_counter()
    mx.eval(runner.run(batch).logits)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS), help="the first is the base")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 4, 6, 8])
    parser.add_argument("--layers", type=int, default=24, help="default: %(default)s")
    parser.add_argument("--repeats", type=int, default=9, help="turns; default: %(default)s")
    options = parser.parse_args()
    runners = {name: random_runner(name, options.layers) for name in options.formats}
    cases = [(name, rows) for rows in options.rows for name in runners]
    turns = [{(name, rows): pass_seconds(runners[name], rows) for name, rows in cases} for _ in range(options.repeats)]
    lines = [["format", *(f"ms for {rows}" for rows in options.rows), f"speed against {options.formats[0]}"]]
    for name in runners:
        times = [f"{1000 * median(turn[name, rows] for turn in turns):.0f}" for rows in options.rows]
        lines.append([name, *times, f"{median(turn[cases[0]] / turn[name, options.rows[0]] for turn in turns):.2f}"])
    print(table(lines), end="")


if __name__ == "__main__":
    main()
