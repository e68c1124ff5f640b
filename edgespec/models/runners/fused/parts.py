"""Describing the parts that mlx-lm's families have in common."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models import gemma3_text, smollm3
from mlx_lm.models.rope_utils import Llama3RoPE, ProportionalRoPE, YarnRoPE

from edgespec.models.runners.embedded import rope_axes
from edgespec.models.runners.fused.layers import (
    Activation,
    Attention,
    Branch,
    Convolution,
    Experts,
    Layer,
    Matrix,
    Mlp,
    Norm,
    Rope,
    Stack,
    Sublayer,
)
from edgespec.models.runners.native import rope_frequencies
from edgespec.models.runners.native_layers import Native


class NotFusedError(Exception):
    """The model has a part that the fused step lacks."""


def matrix(layer: nn.Module | None) -> Matrix:
    if layer is None:
        return None
    if not isinstance(layer, Native):
        raise NotFusedError
    return layer.matrix


def gain(norm: nn.Module | None) -> Norm:
    if norm is None:
        return None
    return 1 + norm.weight.astype(mx.float32) if isinstance(norm, gemma3_text.RMSNorm) else norm.weight


def rope(module: nn.Module, sections: Sequence[int] | None = None) -> Rope | None:
    if isinstance(module, smollm3.NoPE):
        return None
    if isinstance(module, nn.RoPE):
        frequencies = rope_frequencies(module.dims, module.base, module.scale)
    elif isinstance(module, Llama3RoPE | YarnRoPE | ProportionalRoPE):
        frequencies = 1 / module._freqs
    else:
        raise NotFusedError
    axes = mx.array(rope_axes(np.arange(frequencies.size), sections)) if sections else None
    return Rope(frequencies, module.traditional, module.mscale if isinstance(module, YarnRoPE) else 1.0, axes)


def attention(module: nn.Module, heads: int, **differences: Any) -> Attention:
    """Attention whose parts have Llama's and Qwen's names, but for the `differences`."""
    output = module.get("o_proj") or module.out_proj
    usual: dict[str, Any] = {
        "query": matrix(module.q_proj),
        "key": matrix(module.get("k_proj")),
        "value": matrix(module.get("v_proj")),
        "output": matrix(output),
        "width": matrix(output).inputs // heads,
        "scale": module.scale,
        "rope": rope(module.rope),
        "query_norm": gain(module.get("q_norm")),
        "key_norm": gain(module.get("k_norm")),
    }
    return Attention(**usual | differences)


def convolution(module: nn.Conv1d) -> Convolution:
    return Convolution(module.weight.squeeze(-1).T, module.get("bias"))


def mlp(module: nn.Module, activation: Activation = "silu", share: nn.Module | None = None) -> Mlp:
    return Mlp(matrix(module.gate_proj), matrix(module.up_proj), matrix(module.down_proj), activation, matrix(share))


def experts(module: nn.Module, router: nn.Module, activation: Activation, **routing: Any) -> Experts:
    each = mlp(module)
    return Experts(router=matrix(router), gate=each.gate, up=each.up, down=each.down, activation=activation, **routing)


def sublayer(before: nn.Module | None, *operations: Any, after: nn.Module | None = None) -> Sublayer:
    """Operations between the same two norms."""
    return Sublayer([Branch(gain(before), operation) for operation in operations], gain(after))


def stack(model: nn.Module, layers: list[Layer], **differences: Any) -> Stack:
    body = model.model
    norm = body.get("norm") or body.embedding_norm
    return Stack(
        embedding=matrix(body.embed_tokens),
        layers=layers,
        norm=gain(norm),
        head=matrix(model.get("lm_head") or body.embed_tokens),
        epsilon=norm.eps,
        **differences,
    )
