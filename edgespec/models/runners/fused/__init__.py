"""Running a model as one native operation per pass."""

from edgespec.models.runners.fused.runner import FusedRunner, fused_runner

__all__ = ["FusedRunner", "fused_runner"]
