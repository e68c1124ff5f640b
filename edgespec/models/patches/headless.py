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
        "model_config": {"tie_word_embeddings": True},
        "get_model_classes": lambda config: (build, family.ModelArgs),
    }


def _body(weights: dict[str, mx.array]) -> dict[str, mx.array]:
    return {f"model.{name.removeprefix('model.')}": each for name, each in weights.items() if "lm_head." not in name}
