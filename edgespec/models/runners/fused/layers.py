"""A model as data, which the fused step runs. The native extension reads these objects by their fields' names.

A norm is the gain of an RMS norm, or None where there is no norm.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import mlx.core as mx

Matrix = Any  # the extension's `Weights`
Norm = mx.array | None
Activation = Literal["silu", "gelu"]


@dataclass(frozen=True)
class Rope:
    frequencies: mx.array  # [pairs], in radians per position
    interleaved: bool  # a pair is two neighbours, and not one number from each half
    gain: float = 1.0
    axes: mx.array | None = None  # [pairs]: whether each follows a row's time (0), height (1) or width (2)


@dataclass(frozen=True, kw_only=True)
class Attention:
    query: Matrix
    key: Matrix | None  # None to attend to the keys and values of the layer `source`
    value: Matrix | None  # None if the values come from the key matrix too
    output: Matrix
    width: int  # of a head
    scale: float
    rope: Rope | None
    query_norm: Norm = None
    key_norm: Norm = None
    value_norm: bool = False  # one with no gain
    window: int = 0  # how many positions a row sees, its own included; 0 for all
    source: int | None = None
    gated: bool = False  # each query is followed by a sigmoid gate for its result
    sees_ahead: bool = False  # the rows of a picture see each other


@dataclass(frozen=True)
class Convolution:
    """Causal, with each channel apart."""

    weights: mx.array  # [taps, channels], the oldest first
    bias: mx.array | None


@dataclass(frozen=True, kw_only=True)
class ShortConv:
    """output(c * convolution(b * x)), where the input matrix gives b, c and x."""

    input: Matrix
    convolution: Convolution
    output: Matrix


@dataclass(frozen=True, kw_only=True)
class GatedDelta:
    """Linear attention by the gated delta rule, which mlx_kernels/cpu/delta.h states."""

    input: Matrix  # gives the queries, keys and values, which go through the convolution
    convolution: Convolution
    strength: Matrix
    decay: Matrix  # a head decays by exp(-decay_rate * softplus(decay + decay_bias))
    decay_rate: mx.array
    decay_bias: mx.array
    norm: Norm
    gate: Matrix
    output: Matrix
    key_heads: int
    key_width: int
    value_heads: int
    value_width: int


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate) * up), times sigmoid(share) if there is such a matrix."""

    gate: Matrix
    up: Matrix
    down: Matrix
    activation: Activation = "silu"
    share: Matrix | None = None


@dataclass(frozen=True, kw_only=True)
class Experts:
    """The MLPs that the router finds likeliest, weighted by its softmax."""

    router: Matrix
    gate: Matrix  # these three are stacks, of one matrix for each expert
    up: Matrix
    down: Matrix
    activation: Activation
    chosen: int
    renormalize: bool  # the softmax is over the chosen ones alone
    router_norm: Norm = None  # in place of the branch's own, for the router
    scales: mx.array | None = None  # [experts], which multiply the weights


@dataclass(frozen=True)
class LayerInput:
    """output(gelu(gate) * this layer's share of the `LayerEmbedding`)."""

    gate: Matrix
    output: Matrix


@dataclass(frozen=True)
class Branch:
    norm_before: Norm
    operation: Attention | ShortConv | GatedDelta | Mlp | Experts | LayerInput
    norm_after: Norm = None


@dataclass(frozen=True)
class Sublayer:
    """The branches read the residual stream, and their sum is added to it."""

    branches: Sequence[Branch]
    norm_after: Norm = None


@dataclass(frozen=True)
class Layer:
    sublayers: Sequence[Sublayer]
    scale: float = 1.0  # of the residual stream, afterwards


@dataclass(frozen=True)
class LayerEmbedding:
    """An input for each layer, from a second embedding table and a projection of the first."""

    table: Matrix
    projection: Matrix
    norm: Norm


@dataclass(frozen=True, kw_only=True)
class Stack:
    embedding: Matrix
    layers: list[Layer]
    norm: Norm
    head: Matrix
    epsilon: float  # of every norm
    embedding_scale: float = 1.0
    layer_embedding: LayerEmbedding | None = None
    logit_cap: float = 0.0  # logits become cap * tanh(logits / cap); 0 for none
