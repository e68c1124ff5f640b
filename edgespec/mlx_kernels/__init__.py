"""Sampling and verification, each choosing among Metal, the native CPU kernels and plain MLX. See docs/kernels.md."""

from edgespec.mlx_kernels.calls import NO_TOKEN, NOT_FINITE, Claim, RowSettings, Samples, Verdict, Verdicts
from edgespec.mlx_kernels.operations import check_token, logprobs, prepare, probes_for, sample, verify

__all__ = [
    "NOT_FINITE",
    "NO_TOKEN",
    "Claim",
    "RowSettings",
    "Samples",
    "Verdict",
    "Verdicts",
    "check_token",
    "logprobs",
    "prepare",
    "probes_for",
    "sample",
    "verify",
]
