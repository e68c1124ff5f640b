"""RoPE's base and scaling, in the keys that mlx-lm reads."""

import math

import numpy as np

from edgespec.models.loading.gguf.architectures.metadata import Metadata
from edgespec.models.loading.gguf.architectures.sources import Config, Sources

FACTORS = "rope_freqs.weight"  # each frequency is divided by one of these
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def base(metadata: Metadata, key: str = "rope.freq_base", default: float = 10_000.0) -> float:
    """What Transformers calls `rope_theta`."""
    value = metadata.number(key, default)
    if value <= 1:
        raise metadata.damaged(f"RoPE cannot have the base {value}")
    return value


def scaled(metadata: Metadata, context: int) -> Config:
    """`rope_theta` and `rope_scaling`."""
    return {"rope_theta": base(metadata), "rope_scaling": scaling(metadata, context)}


def scaling(metadata: Metadata, context: int, default: str = "linear") -> Config | None:
    """Linear scaling, YaRN or none."""
    kind = metadata.get("rope.scaling.type") or default
    factor = metadata.number(metadata.either("rope.scaling.factor", "rope.scale_linear"), 1.0)
    original = original_context(metadata, context)
    metadata.require("rope.scaling.attn_factor", 1)
    if kind not in ("none", "default", "linear", "yarn"):
        raise metadata.unsupported(f"RoPE with the scaling {kind!r:.80}")
    keys = _yarn(metadata, factor, original) if kind == "yarn" else {}
    return None if factor == 1 or kind in ("none", "default") else {"type": kind, "factor": factor, **keys}


def original_context(metadata: Metadata, context: int) -> int:
    """The context that the model had before it was stretched."""
    return metadata.count("rope.scaling.original_context_length", 0, least=0, most=1 << 32) or context


def rotated_width(metadata: Metadata, head_width: int) -> tuple[int, float]:
    """How much of a head RoPE turns, and the `partial_rotary_factor` from which mlx-lm gets that by rounding down."""
    width = metadata.count("rope.dimension_count", head_width, most=head_width)
    if width % 2:
        raise metadata.damaged(f"RoPE cannot turn {width} numbers")
    return width, share(width, head_width)


def share(part: int, whole: int) -> float:
    """The fraction whose product with `whole` rounds down to `part`."""
    fraction = part / whole
    return fraction if int(whole * fraction) == part else math.nextafter(fraction, 1)


def with_factors(sources: Sources, context: int, head_width: int) -> Config:
    """As `scaled`, for the families whose converter turns Llama 3's scaling into a tensor."""
    keys = scaled(sources.metadata, context)
    if FACTORS not in sources:
        return keys
    if keys["rope_scaling"]:
        raise sources.metadata.unsupported("RoPE that is scaled twice")
    factors = sources.factors(FACTORS, head_width // 2)
    most = float(factors.max())
    if np.allclose(factors, _llama3_factors(most, keys["rope_theta"], head_width), rtol=1e-5):
        return keys | {"rope_scaling": {"type": "llama3", "factor": most, **_LLAMA3}}
    return keys | {"rope_scaling": longrope(factors, factors, context)}  # which takes any, at one more operation


def longrope(short: np.ndarray, long: np.ndarray, original: int) -> Config:
    """The `rope_scaling` that divides each frequency by a factor. It has a gain only in a longer context."""
    factors = {"short_factor": short.tolist(), "long_factor": long.tolist()}
    return {"type": "longrope", "original_max_position_embeddings": original, **factors}


def _llama3_factors(factor: float, theta: float, width: int) -> np.ndarray:
    low, high, context = _LLAMA3.values()
    turns = context / (2 * math.pi * theta ** (np.arange(0, width, 2) / width))
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return 1 / (kept + (1 - kept) / factor)


def _yarn(metadata: Metadata, factor: float, original: int) -> Config:
    def number(default: float, *names: str) -> float:  # llama.cpp's name, then Ollama's
        return metadata.number(metadata.either(*(f"rope.scaling.{name}" for name in names)), default)

    if number(1.0, "yarn_ext_factor", "extrapolation_factor") != 1:
        raise metadata.unsupported("YaRN with an extrapolation factor")
    # The converter puts two keys here: Transformers' gain, and vLLM's multiplier of the usual one, which is below 1.
    # Transformers and llama.cpp both ignore the second, which DeepSeek-R1-0528-Qwen3 has.
    gain = number(0.0, "yarn_attn_factor")
    return {
        "original_max_position_embeddings": original,
        "beta_fast": number(32.0, "yarn_beta_fast", "beta_fast"),
        "beta_slow": number(1.0, "yarn_beta_slow", "beta_slow"),
        "truncate": metadata.flag("rope.scaling.yarn_truncate", True),
        "mscale": number(1.0, "mscale"),
        "mscale_all_dim": number(0.0, "yarn_log_multiplier", "mscale_all_dim"),
        "attention_factor": gain if gain >= 1 else None,
    }
