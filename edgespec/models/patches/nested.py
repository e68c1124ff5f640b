"""The Llama inside an Idefics3 or SmolVLM checkpoint, a family that mlx-lm does not load."""

import re
from typing import Any

import mlx.core as mx
from mlx_lm.models import llama

from edgespec.models.families import family_named
from edgespec.models.host import quietly
from edgespec.models.patches.configs import older_keys

_HEAD = re.compile(r"^(language_model\.)?(?=lm_head\.)")
_BODY = re.compile(r"^(model\.text_model|language_model(\.model)?)\.")  # as transformers, and as mlx-vlm, saves it


def loading_options(config: dict[str, Any]) -> dict[str, Any]:
    """What mlx-lm's `load_model` needs to be told about a model with this config.json."""
    if not family_named(config.get("model_type")).nested_llama:
        return {}
    with quietly():
        from transformers import LlamaConfig

        text = LlamaConfig.from_dict(config["text_config"]).to_dict()  # the files omit what is its default
    text |= older_keys(text) | {"model_type": "llama"}
    text["tie_word_embeddings"] = config.get("tie_word_embeddings", False)
    return {"model_config": text, "get_model_classes": lambda config: (_llama, llama.ModelArgs)}


def _llama(args: llama.ModelArgs) -> llama.Model:
    """Not a subclass, which the fused runner would not trust."""
    model = llama.Model(args)
    sanitize = model.sanitize
    model.sanitize = lambda weights: sanitize(_text_weights(weights))  # type: ignore[method-assign]
    return model


def _text_weights(weights: dict[str, mx.array]) -> dict[str, mx.array]:
    named = {_BODY.sub("model.", _HEAD.sub("", name)): tensor for name, tensor in weights.items()}
    return {name: tensor for name, tensor in named.items() if not re.search(r"vision_model\.|connector\.", name)}
