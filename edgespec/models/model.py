"""A loaded model: its weights, its tokenizer and the fastest way to run it here."""

import hashlib
import json
import math
import struct
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from edgespec import limits
from edgespec.errors import EdgespecError, InputError, ModelError
from edgespec.mlx_kernels.backend import MLX_VERSION, backend
from edgespec.models.caches import Layout
from edgespec.models.fused import fused_runner
from edgespec.models.hub import content_hash, fetch, read_config
from edgespec.models.machine import total_memory
from edgespec.models.native import NUMERICS, accelerate
from edgespec.models.progress import Progress, Report
from edgespec.models.protocols import Rows, Runner
from edgespec.models.recurrent import record_recurrences
from edgespec.models.stock import StockRunner
from edgespec.models.stores import flattened
from edgespec.models.taps import Trunk
from edgespec.models.tokenizer import Tokenizer
from edgespec.models.weights import load_weights

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")
_EMBEDDINGS = ("embed_tokens", "embeddings", "embedding", "wte", "tok_embeddings", "word_embeddings")


@dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    name: str
    bits: int | None  # these three as they were asked for
    kv_bits: int | None
    adapter: str | None
    folder: Path
    config: dict[str, Any]  # with any text_config merged in
    module: nn.Module
    tokenizer: Tokenizer
    runner: Runner
    backend: str
    identity: str  # equal for two models exactly when they fill their caches with the same numbers
    width: int  # of the logits, which may be padded past the tokenizer's ids

    @property
    def vocabulary(self) -> int:
        """Ids from this one on are never drawn."""
        return min(self.width, self.tokenizer.size)

    @cached_property
    def context_length(self) -> int:
        declared = [self.config[key] for key in _CONTEXT_KEYS if isinstance(self.config.get(key), int)]
        return min([*(length for length in declared[:1] if length > 0), limits.SEQUENCE_TOKENS])

    @property
    def prompt_step(self) -> int:
        """How many tokens of a prompt to read in one pass. A cancel waits for at most that many."""
        return 1024 if mx.default_device() == mx.gpu else 128

    @property
    def depth(self) -> int:
        return len(self.module.layers)

    @cached_property
    def hidden_size(self) -> int:
        return self.embed(mx.array([0])).shape[-1]

    def embed(self, ids: mx.array) -> mx.array:
        """Rows of the embedding table, without any scale that the model applies."""
        return self._embedding(ids)

    def head(self, hidden: mx.array) -> mx.array:
        """Logits, without any cap that the model applies."""
        return self._embedding.as_linear(hidden) if self._head is None else self._head(hidden)

    @cached_property
    def _embedding(self) -> Any:
        trunk = Trunk(self.module).module
        for name in _EMBEDDINGS:
            if name in trunk:
                return trunk[name]
        raise ModelError(f"The embedding of {self.name} cannot be found, so a trained drafter cannot be used with it.")

    @cached_property
    def _head(self) -> Any:
        return next((part["lm_head"] for part in self.module.modules() if "lm_head" in part), None)


def load_model(
    name: str, *, bits: int | None = None, kv_bits: int | None = None, adapter: str | None = None, progress: Report
) -> Model:
    for label, value in (("bits", bits), ("kv_bits", kv_bits)):
        check_bits(label, value)
    chosen = backend()
    adapter_folder = None if adapter is None else _adapter_folder(adapter)
    folder = fetch(name, progress, pickled=False)
    read_config(folder)
    files = sorted(folder.glob("model*.safetensors"))
    if not files:
        raise ModelError(f"{folder} has no model*.safetensors. Convert the model with mlx_lm.convert.")
    _check_memory(name, files, bits)
    tokenizer = Tokenizer(folder)

    def report(stage: Any, done: int, total: int) -> None:
        progress(Progress(stage=stage, model=name, done=done, total=total))

    try:
        fingerprint = content_hash([folder / "config.json", *files])
        prepare = accelerate if chosen == "cpu" else lambda layer: None
        module, config = load_weights(
            folder, bits=bits, adapter=adapter_folder, fingerprint=fingerprint, report=report, prepare=prepare
        )
        runner = _runner(module, chosen, kv_bits)
        # One token shows that the model runs, and pays the costs of a first pass before anything is timed.
        logits = runner.run([Rows(mx.array([0]), runner.new_cache(), 1)]).logits
        assert logits is not None
        mx.eval(logits)
    except EdgespecError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:240]
        raise ModelError(f"{name} cannot be loaded ({cause}). Check that mlx-lm supports it as given.") from error
    mx.clear_cache()
    tuned = adapter_folder and content_hash(adapter_folder.glob("adapter*"))
    numerics = (fingerprint, bits, kv_bits, tuned, chosen, type(runner).__name__, NUMERICS, MLX_VERSION)
    return Model(
        name=name,
        bits=bits,
        kv_bits=kv_bits,
        adapter=adapter,
        folder=folder,
        config=config | (config.get("text_config") or {}),
        module=module,
        tokenizer=tokenizer,
        runner=runner,
        backend=chosen,
        identity=hashlib.sha256(repr(numerics).encode()).hexdigest(),
        width=logits.shape[-1],
    )


def check_bits(label: str, value: object) -> None:
    if value not in (None, 4, 8):
        raise InputError(f"{label} must be 4 or 8, not {value!r}.")


def _runner(module: nn.Module, chosen: str, kv_bits: int | None) -> Runner:
    native = chosen == "cpu"
    if native:
        accelerate(module)
    # mlx-lm keeps some arrays, such as RoPE's frequencies, outside the parameters.
    mx.eval([leaf for leaf in flattened(module).values() if isinstance(leaf, mx.array)])
    fused = fused_runner(module) if native and kv_bits is None else None
    return fused or StockRunner(
        Layout(module=module, kv_bits=kv_bits, native=native, recorded=record_recurrences(module))
    )


def _adapter_folder(adapter: str) -> Path:
    folder = Path(adapter).expanduser()
    for name in ("adapter_config.json", "adapters.safetensors"):
        if not (folder / name).is_file():
            raise ModelError(f"{adapter} is not an adapter from mlx-lm: it has no {name}.")
    return folder


def _check_memory(name: str, files: list[Path], bits: int | None) -> None:
    needed = sum(_loaded_bytes(file, bits) for file in files)
    if needed > 0.9 * total_memory():
        raise ModelError(
            f"{name} needs {needed / 1e9:.1f} GB for its weights, and this machine has {total_memory() / 1e9:.1f} GB. "
            "Choose a smaller model, or fewer bits."
        )


def _loaded_bytes(file: Path, bits: int | None) -> float:
    """What the tensors of a safetensors file will take in memory, from its header alone."""
    try:
        with file.open("rb") as stream:
            (length,) = struct.unpack("<Q", stream.read(8))
            header = json.loads(stream.read(min(length, 2**27)))
        header.pop("__metadata__", None)
        total, end = 0.0, 0
        for tensor in header.values():
            first, last = tensor["data_offsets"]
            shrinks = bits and len(tensor["shape"]) > 1 and tensor["dtype"] in ("F32", "F16", "BF16")
            total += math.prod(tensor["shape"]) * (bits + 1) / 8 if bits and shrinks else last - first
            end = max(end, last)
        if 8 + length + end > file.stat().st_size:
            raise ValueError("it is cut off")
    except (OSError, ValueError, LookupError, TypeError, AttributeError, struct.error) as error:
        raise ModelError(f"{file} is damaged or incomplete. Download the model again.") from error
    return total
