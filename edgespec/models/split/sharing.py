"""How a model's layers and the memory for its caches are shared out among the ranks."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

from mlx import nn
from mlx_lm.models.cache import KVCache, make_prompt_cache

from edgespec.errors import ModelError
from edgespec.models.caches.stores import flattened
from edgespec.models.families import SPLITTABLE, UNSPLITTABLE_KEYS, family_name
from edgespec.models.loading import quantizing
from edgespec.models.loading.hub import read_config
from edgespec.models.loading.weights import open_weights
from edgespec.models.machine import MOST_WEIGHTS_SHARE
from edgespec.models.protocols import MOST_MARKS, Cache
from edgespec.models.vision.vision import tower_bytes


class Share(NamedTuple):
    start: int
    stop: int
    nbytes: int  # of its weights

    @property
    def layers(self) -> range:
        return range(self.start, self.stop)


def share_layers(name: str, folder: Path, bits: int | None, memories: Sequence[int]) -> list[Share]:
    """Each rank's weights come as near as whole layers allow to its part of all the memory."""
    module = _planned_module(name, folder, bits)
    sizes = [_nbytes(layer) for layer in module.layers]
    if len(sizes) < len(memories):
        raise ModelError(f"{name} has {len(sizes)} layers, too few for {len(memories)} ranks. Launch fewer.")
    sizes[0] += _nbytes(module) - sum(sizes) + tower_bytes(folder, read_config(folder))
    before, ends = [0, *accumulate(sizes)], [0]
    for rank, memory in enumerate(accumulate(memories[:-1])):
        latest = len(sizes) - (len(memories) - 1 - rank)
        earliest = ends[-1] + 1 if rank else min(_least_first_stage(module), latest)
        distances = {end: abs(before[end] / before[-1] - memory / sum(memories)) for end in range(earliest, latest + 1)}
        ends.append(min(distances, key=distances.__getitem__))
    shares = [Share(start, end, before[end] - before[start]) for start, end in pairwise([*ends, len(sizes)])]
    if any(share.nbytes > MOST_WEIGHTS_SHARE * memory for share, memory in zip(shares, memories, strict=True)):
        raise ModelError(
            f"{name} needs {before[-1] / 1e9:.1f} GB for its weights, and these {len(memories)} ranks have "
            f"{sum(memories) / 1e9:.1f} GB between them. Add a machine, or choose a smaller model or fewer bits."
        )
    return shares


def describe(shares: Sequence[Share], hosts: Sequence[str]) -> str:
    """The split, as a notice."""
    stages = [
        f"rank {rank} on {host} has layers {share.layers[0]} to {share.layers[-1]} ({share.nbytes / 1e9:.1f} GB)"
        for rank, (share, host) in enumerate(zip(shares, hosts, strict=True))
    ]
    return f"The model is split: {'; '.join(stages)}."


def cache_prices(cache: Cache, context: int) -> list[int]:
    """What a stage's cache costs at lengths from one row to the context, with no marks and with the most."""
    lengths = [*(4**power for power in range(context.bit_length() // 2)), context]
    return [cache.bytes_for(rows) + marks * cache.mark_bytes for rows in lengths for marks in (0, MOST_MARKS)]


def cache_ratio(prices: Sequence[int], first_prices: Sequence[int]) -> float:
    """The most that a stage's caches hold for each byte of rank 0's, since every rank holds the same sequences."""
    return max(price / max(1, first) for price, first in zip(prices, first_prices, strict=True))


def _planned_module(name: str, folder: Path, bits: int | None) -> nn.Module:
    """In the form that loading will give it. No weight is read."""
    module, config = open_weights(folder, bits, None)
    crossing = next((key for key in UNSPLITTABLE_KEYS if getattr(_text_arguments(module), key, 0)), None)
    if crossing or family_name(module) not in SPLITTABLE:
        family = f"{read_config(folder)['model_type']} family" + (f" with {crossing}" if crossing else "")
        raise ModelError(f"{name} is of the {family}, which cannot be split. Run it on one machine.")
    if bits and not config.get("quantization"):
        quantizing.quantized_layers(module, bits)
    return module


def _text_arguments(module: nn.Module) -> object:
    return getattr(module.get("language_model") or module, "args", None)


def _least_first_stage(module: nn.Module) -> int:
    """Rank 0's memory stands for every rank's, so it needs a layer whose cache grows with the text."""
    return 1 + next((index for index, cache in enumerate(make_prompt_cache(module)) if type(cache) is KVCache), 0)


def _nbytes(module: nn.Module) -> int:
    return sum(array.nbytes for array in flattened(module.parameters()).values())
