"""EAGLE-3 (arXiv 2503.01840), as its authors, SpecForge, speculators and DeepSpec save it."""

from collections.abc import Sequence
from typing import ClassVar

import mlx.core as mx
import mlx.nn as nn

from edgespec.drafters.trained.config import Config
from edgespec.drafters.trained.layers import MLP, Attention, AttentionPattern
from edgespec.drafters.trained.state import Past
from edgespec.drafters.trained.stepwise import StepDrafter
from edgespec.models.model import Model

# Older checkpoints keep the architecture of the config that they were made from.
LLAMA_ARCHITECTURES = ("LlamaForCausalLM", "LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM")
DEEPSPEC_ARCHITECTURE = "Qwen3Eagle3Model"
TAPS = "eagle_aux_hidden_state_layer_ids"


def is_eagle3(config: Config) -> bool:
    if config.speculators:
        return config.get("speculators_model_type") == "eagle3"
    llama = config.architecture in LLAMA_ARCHITECTURES and "draft_vocab_size" in config
    return llama or config.architecture == DEEPSPEC_ARCHITECTURE


class EagleLayer(nn.Module):
    """A decoder layer whose attention, if `fused`, reads the token's embedding beside the hidden state."""

    def __init__(self, config: Config, *, fused: bool, window: int | None, qk_norm: bool) -> None:
        super().__init__()
        sizes = config.sizes()
        self.window = window
        self.norm_before_residual = config.get("norm_before_residual", False)
        self.input_layernorm = nn.RMSNorm(sizes.hidden, sizes.eps)
        self.hidden_norm = nn.RMSNorm(sizes.hidden, sizes.eps) if fused else None
        rope = config.rope(sizes.head_dim, layer_type="sliding_attention", partial=config.speculators)
        inputs = 2 * sizes.hidden if fused else sizes.hidden
        self.self_attn = Attention(
            sizes, rope, qk_norm=qk_norm, inputs=inputs, bias=config.get("attention_bias", False)
        )
        self.post_attention_layernorm = nn.RMSNorm(sizes.hidden, sizes.eps)
        self.mlp = MLP(sizes)

    def __call__(self, hidden: mx.array, embedded: mx.array, past: Past, drafted: int) -> mx.array:
        if self.hidden_norm is None:
            inputs = self.input_layernorm(hidden)
        else:
            normed = self.hidden_norm(hidden)
            inputs = mx.concatenate([self.input_layernorm(embedded), normed], axis=-1)
            hidden = normed if self.norm_before_residual else hidden
        # In training, a window stays where it was for the round's first token.
        hidden = hidden + self.self_attn(
            inputs, past, AttentionPattern(causal=True, window=self.window and self.window + drafted)
        )
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class Eagle3(StepDrafter):
    name = "eagle3"
    renames: ClassVar = {r"midlayer\.": "layers.0."}

    def __init__(self, config: Config, target: Model) -> None:
        super().__init__(config, target)
        sizes = config.sizes()
        config.check_width(config.count("target_hidden_size", sizes.hidden), target)
        self.taps = _taps(config, target)
        self.layers = _layers(config)

        features = len(self.taps) * target.hidden_size
        self.input_norm = nn.RMSNorm(features, sizes.eps) if config.get("norm_before_fc") else nn.Identity()
        self.fc_norm = [nn.RMSNorm(target.hidden_size, sizes.eps) for _ in self.taps if config.get("fc_norm")]
        self.fc = nn.Linear(features, sizes.hidden, bias=False)
        self.norm = nn.RMSNorm(sizes.hidden, sizes.eps)
        self.norm_output = config.get("norm_output", False)  # EAGLE 3.1: the next step reads the normed output

    def project(self, features: mx.array) -> mx.array:
        if self.fc_norm:
            parts = mx.split(features, len(self.taps), axis=-1)
            features = mx.concatenate([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], axis=-1)
        return self.fc(self.input_norm(features))

    def step(self, index: int, hidden: mx.array, embedded: mx.array, pasts: Sequence[Past]) -> mx.array:
        for layer, past in zip(self.layers, pasts, strict=True):
            hidden = layer(hidden, embedded, past, index)
        return self.norm(hidden) if self.norm_output else hidden

    def logits(self, hidden: mx.array) -> mx.array:
        return self.head(hidden if self.norm_output else self.norm(hidden))


def _taps(config: Config, target: Model) -> tuple[int, ...]:
    if "target_layer_ids" in config:
        return config.taps(config.get("target_layer_ids"), target, shift=1)
    if TAPS in config:
        return config.taps(config.get(TAPS), target)
    if ids := config.get("eagle_config", {}).get(TAPS):
        # SpecForge counts layers' outputs and starts at 1; others count their inputs and start at 2. SGLang tells
        # them apart in this way.
        return config.taps(ids, target, shift=int(ids[0] == 1))
    low, middle, high = 2, target.depth // 2, target.depth - 3
    if not low < middle < high:
        config.misfit(target, f"it reads a low, a middle and a high layer, and the target has only {target.depth}")
    return low, middle, high


def _layers(config: Config) -> list[nn.Module]:
    deepspec = config.architecture == DEEPSPEC_ARCHITECTURE
    if config.speculators and config.layer_type not in ("llama", "qwen3"):
        config.unsupported(f"{config.layer_type} layers")
    if config.get("hidden_act", "silu") != "silu":
        config.unsupported(f"the activation {config.get('hidden_act')}")
    count = config.count("num_hidden_layers", 1) if config.speculators or deepspec else 1
    kinds = config.get("layer_types", []) if config.speculators else []
    qk_norm = deepspec or (config.speculators and config.layer_type == "qwen3")
    return [
        EagleLayer(
            config,
            fused=deepspec or index == 0,
            window=config.count("sliding_window") if kinds and kinds[index] == "sliding_attention" else None,
            qk_norm=qk_norm,
        )
        for index in range(count)
    ]
