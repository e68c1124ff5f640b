"""What mlx-lm ignores of RoPE's scaling: all of it in some families, two keys of YaRN, and LongRoPE's short factors."""

import math

import mlx.core as mx
from mlx import nn
from mlx_lm.models.rope_utils import SuScaledRoPE, YarnRoPE, initialize_rope

from edgespec.models.patches.configs import Config, older_keys

# By `model_type`. mlx-lm gives these a plain RoPE whatever the config says, where Transformers scales every layer's.
_UNSCALED = (
    *("cohere", "cohere2", "gemma", "gemma2", "glm", "glm4", "glm4_moe", "gpt_neox", "helium", "lfm2", "lfm2_moe"),
    *("minimax_m2", "mixtral", "phi", "qwen2_moe", "qwen3_moe", "solar_open", "stablelm", "starcoder2"),
)
_LONGROPE = ("longrope", "su")  # the second is its older name


def mend_rope(module: nn.Module, config: Config) -> None:
    """Give each RoPE the gain and the frequencies that Transformers would."""
    yarn, keys = _yarn(config), ignored_rope_keys(config)
    for layer in module.modules() if "rope_scaling" in keys else ():
        if type(plain := layer.get("rope")) is nn.RoPE:
            context = _text(config).get("max_position_embeddings")
            layer.rope = initialize_rope(plain.dims, plain.base, plain.traditional, keys["rope_scaling"], context)
    if _kind(_text(config)) in _LONGROPE and not any(isinstance(layer, SuScaledRoPE) for layer in module.modules()):
        raise ValueError("mlx-lm ignores LongRoPE in this family")
    for rope in (layer for layer in module.modules() if isinstance(layer, YarnRoPE)) if keys else ():
        rope.mscale = keys.get("attention_factor", rope.mscale)
        if "truncate" in keys:
            rope._freqs = _untruncated(yarn, rope.dims)


def ignored_rope_keys(config: Config) -> Config:
    """Those that change the numbers."""
    yarn = _yarn(config)
    keys: Config = {"truncate": False} if yarn.get("truncate") is False else {}
    if gain := yarn.get("attention_factor"):
        usual, against = (1 + each * math.log(max(yarn["factor"], 1)) / 10 for each in _mscales(yarn))
        if not math.isclose(gain, usual / against, rel_tol=1e-6):
            keys["attention_factor"] = gain
    text = _text(config)
    is_scaled = _kind(text) not in ("default", "dynamic")  # dynamic scaling begins only past the context
    if is_scaled and text.get("model_type") in _UNSCALED:
        keys["rope_scaling"] = text["rope_scaling"]
    return keys


def short_context(config: Config) -> int | None:
    """The most tokens for which LongRoPE has other numbers than the long ones, which are all that mlx-lm uses."""
    text = _text(config)
    if _kind(text) not in _LONGROPE:
        return None
    scaling, key = text["rope_scaling"], "original_max_position_embeddings"
    differs = any(scaling.get(f"short_{part}") != scaling.get(f"long_{part}") for part in ("factor", "mscale"))
    return text.get(key) or scaling.get(key, 4096) if differs else None


def use_short_factors(module: nn.Module, config: Config) -> None:
    """For a model that is held to its `short_context`."""
    scaling = _text(config)["rope_scaling"]
    for rope in (layer for layer in module.modules() if isinstance(layer, SuScaledRoPE)):
        rope._freqs = rope._freqs / mx.array(scaling["long_factor"]) * mx.array(scaling["short_factor"])
        if config["model_type"] == "phimoe":  # the only family with gains of its own
            rope._scale = scaling["short_mscale"]


def _mscales(yarn: Config) -> tuple[float, float]:
    return yarn.get("mscale", 1), yarn.get("mscale_all_dim", 0)


def _yarn(config: Config) -> Config:
    """Its keys, with the base. Empty for any other RoPE."""
    text = _text(config)
    return {"rope_theta": text.get("rope_theta", 10_000.0)} | text["rope_scaling"] if _kind(text) == "yarn" else {}


def _text(config: Config) -> Config:
    text = config.get("text_config") or config
    return text | older_keys(text)


def _kind(text: Config) -> str:
    scaling = text.get("rope_scaling")
    return (isinstance(scaling, dict) and (scaling.get("type") or scaling.get("rope_type"))) or "default"


def _untruncated(yarn: Config, width: int) -> mx.array:
    """The inverse frequencies, where the ramp between the two betas may begin and end between two pairs."""
    theta, context = yarn["rope_theta"], yarn.get("original_max_position_embeddings", 4096)
    fast, slow = (
        width / 2 * math.log(context / (2 * math.pi * turns), theta)
        for turns in (yarn.get("beta_fast", 32), yarn.get("beta_slow", 1))
    )
    first, last, pairs = max(fast, 0), min(slow, width - 1), mx.arange(width // 2)
    stretched = mx.clip((pairs - first) / (last - first or 1e-3), 0, 1)
    return theta ** (2 * pairs / width) / (1 - stretched + stretched / yarn["factor"])
