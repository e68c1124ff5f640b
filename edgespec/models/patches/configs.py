"""What a config.json means to Transformers, where mlx-lm's definitions would read it otherwise."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

from mlx import nn

from edgespec.models.families import family_named

Config = dict[str, Any]

# All by `model_type`. mlx-lm gives the sliding layers of these an unscaled RoPE, whose base is under this key.
_LOCAL_BASES = {"gemma3_text": "rope_local_base_freq", "gemma3n_text": "rope_local_base_freq", "olmo3": "rope_theta"}
_PATTERNED = ("gemma3_text", "cohere2")  # mlx-lm gives every nth layer full attention, whatever `layer_types` says
# mlx-lm ignores the sliding window of these. Each has the one that Transformers assumes if the config names none.
_WINDOWS = {"gemma2": 4096, "mistral": 4096, "mixtral": None, "phi3": None, "phimoe": None, "starcoder2": None}
_OPTIONAL_WINDOWS = {"qwen2": 4096, "qwen2_moe": 4096, "qwen3": 4096, "qwen3_moe": 4096, "smollm3": None}


def older_keys(config: Config) -> Config:
    """mlx-lm reads these, and Transformers 5 saves them under other names, such as `rope_parameters`."""
    keys = _rope_keys(config) | _pattern_keys(config) | _global_keys(config)
    if config.get("model_type") == "qwen3_moe" and "num_local_experts" in config:
        keys["num_experts"] = config["num_local_experts"]
    if (text := config.get("text_config")) and (inner := older_keys(text)):
        keys["text_config"] = text | inner
    return keys


def corrections(config: Config, module: nn.Module) -> Config:
    """Those of `older_keys` without which mlx-lm would have made this module compute other numbers."""
    text = config.get("text_config") or config
    if family_named(config.get("model_type")).nested_llama or not (keys := older_keys(text)):
        return {}
    held = (each for layer in module.modules() for each in vars(layer).values() if is_dataclass(each))
    args: Any = next((each for each in held if hasattr(each, "rope_theta")), None)
    if args is None:
        return {}
    without = {field.name: text.get(field.name, field.default) for field in fields(args) if field.name in keys}
    if ropes := getattr(args, "rope_parameters", None):  # such a definition fills in some of the keys by itself
        filled = replace(args, **without)
        without = {key: value for key in without if (value := getattr(filled, key)) != ropes}
    return {key: keys[key] for key, value in without.items() if value != getattr(args, key)}


def ignored_window(config: Config) -> int | None:
    """A sliding window that mlx-lm attends beyond, so that only a sequence which fits in it comes out right."""
    family, types = str(config.get("model_type")), config.get("layer_types")
    windows = _WINDOWS | (_OPTIONAL_WINDOWS if config.get("use_sliding_window") else {})
    if family not in windows:
        return None
    if types:  # which mlx-lm's Llama follows
        ignored = "sliding_attention" in types and family not in ("mistral", "smollm3")
    else:  # a dense Qwen slides only after its first layers
        ignored = family not in ("qwen2", "qwen3") or config.get("max_window_layers", 28) < config["num_hidden_layers"]
    window = config.get("sliding_window", windows[family])
    return window if ignored and isinstance(window, int) and window > 0 else None


def _rope_keys(config: Config) -> Config:
    rope, keys = config.get("rope_parameters") or {}, {}
    if "full_attention" in rope:  # one for each type of layer
        if (base := _LOCAL_BASES.get(config.get("model_type", ""))) is None:
            return {}
        rope, local = rope["full_attention"], rope.get("sliding_attention") or {}
        if "rope_theta" in local:
            keys[base] = local["rope_theta"]
        if _scaling(local) or keys.get("rope_theta") not in (None, rope.get("rope_theta")):
            raise ValueError("edgespec does not support the rope_parameters of its sliding layers")
    keys |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope and not config.get("rope_scaling"):  # which comes first in Transformers too
        keys["rope_scaling"] = _scaling(rope)
    return keys


def _scaling(rope: Config) -> Config | None:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    return None if kind == "default" else rope | {"type": kind}


def _pattern_keys(config: Config) -> Config:
    if config.get("model_type") not in _PATTERNED or not (types := config.get("layer_types")):
        return {}
    full = [number for number, each in enumerate(types, 1) if each == "full_attention"]
    if not full or full != list(range(full[0], len(types) + 1, full[0])):
        raise ValueError("its layer_types follow no pattern that edgespec supports")
    return {"sliding_window_pattern": full[0]}


def _global_keys(config: Config) -> Config:
    """The sizes of Gemma 4's full layers."""
    if config.get("model_type") != "gemma4_text" or not (layers := config.get("per_layer_config")):
        return {}
    names = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    return {names[key]: value for layer in layers.values() for key, value in layer.items() if key in names}
