"""The decoder of an embedding model, whose checkpoint has no output head and may not call its body `model`."""

from importlib import import_module
from typing import Any

import mlx.core as mx
from mlx import nn


def headless_options(config: dict[str, Any]) -> dict[str, Any]:
    """What mlx-lm's `load_model` needs to be told about it. A tied head has no weights, and is never run."""
    family = import_module(f"mlx_lm.models.{config['model_type'].replace('mistral', 'llama')}")

    def build(args: Any) -> nn.Module:
        model = family.Model(args)  # not a subclass, which the fused runner would not trust
        sanitize = model.sanitize
        model.sanitize = lambda weights: sanitize(_body(weights))
        return model

    return {
        "model_config": _older_keys(config) | {"tie_word_embeddings": True},
        "get_model_classes": lambda config: (build, family.ModelArgs),
    }


def _older_keys(config: dict[str, Any]) -> dict[str, Any]:
    """mlx-lm reads these, and Transformers now saves them as `rope_parameters` and `layer_types`."""
    ropes = config.get("rope_parameters") or {}  # one, or one for each type of layer
    rope, local = ropes.get("full_attention", ropes), ropes.get("sliding_attention")
    keys = {"rope_theta": rope["rope_theta"], "rope_scaling": rope} if "rope_theta" in rope else {}
    if local:
        keys["rope_local_base_freq"] = local["rope_theta"]
    if config["model_type"] == "gemma3_text" and (types := config.get("layer_types")):
        full = [number for number, each in enumerate(types, 1) if each == "full_attention"]
        if not full or full != list(range(full[0], len(types) + 1, full[0])):
            raise ValueError("its layer_types follow no pattern that edgespec supports")
        keys["sliding_window_pattern"] = full[0]
    return keys


def _body(weights: dict[str, mx.array]) -> dict[str, mx.array]:
    return {f"model.{name.removeprefix('model.')}": each for name, each in weights.items() if "lm_head." not in name}
